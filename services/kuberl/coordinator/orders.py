"""What the trainer should do next, from how things stand and nothing else.

So it does not matter who restarted: a new trainer is simply behind the journal, and a new broadcast service simply
lacks the trainer's version.
"""

from dataclasses import dataclass

from kuberl.spec.job import Checkpoint
from kuberl.v1.coordinator_pb2 import Order, TrainerState


@dataclass(frozen=True)
class Standing:
    journalled: int  # the last step in the journal
    recorded: int  # the last step in metrics.jsonl
    final: bool  # no more steps will be journalled
    published: int = 0  # the newest version that any broadcast service has had
    broadcast: str = ""  # the id of the one that is up, if any
    seconds_since_checkpoint: float = 0.0
    stopping: bool = False
    trainer_stopping: bool = False


def next_action(trainer: TrainerState, standing: Standing, policy: Checkpoint) -> Order.Action.ValueType:
    version = trainer.version
    replaying = version < max(standing.recorded, standing.published)
    at_end = standing.final and version == standing.journalled
    # The weights still go out, since the step's metrics wait for that.
    leaving = standing.trainer_stopping and not standing.stopping
    if not (standing.stopping or replaying) and standing.broadcast not in ("", trainer.published_to):
        return Order.PUBLISH
    checkpoint_due = (
        at_end
        or standing.stopping
        or leaving
        or (policy.every_steps is not None and version % policy.every_steps == 0)
        or standing.seconds_since_checkpoint >= policy.every_minutes * 60
    )
    if checkpoint_due and version > trainer.saved:
        # A step behind a checkpoint is never replayed, so its metrics must be on disk first.
        return Order.CHECKPOINT if standing.recorded >= version else Order.WAIT
    if standing.stopping or leaving:
        return Order.STOP if standing.trainer_stopping else Order.WAIT
    if version < standing.journalled:
        return Order.TRAIN
    return Order.EXPORT if at_end and not trainer.exported else Order.WAIT
