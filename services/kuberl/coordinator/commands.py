"""The trainer's next command, which depends only on the job's state.

So it does not matter who restarted: a new trainer is behind the journal, and a new broadcast replica lacks the
trainer's version.
"""

from kuberl.coordinator.state import JobState
from kuberl.mesh.members import ids_of
from kuberl.spec.job import Checkpoint
from kuberl.v1.coordinator_pb2 import Order, TrainerState


def next_command(
    trainer: TrainerState, state: JobState, policy: Checkpoint, seconds_since_checkpoint: float
) -> Order.Action.ValueType:
    if state.failure or state.finished:
        return Order.WAIT
    version = trainer.version
    replaying = version < max(state.recorded, state.published or 0)
    wanted = state.on_policy or (state.evaluation_owed and version == state.journalled)
    # A trainer that is leaving still publishes, since the step's metrics wait for that.
    if wanted and not (state.stopping or replaying) and ids_of(state.broadcasts) not in ("", trainer.published_to):
        return Order.PUBLISH
    at_end = state.final and version == state.journalled
    stopping = state.stopping or state.trainer_stopping
    checkpoint_due = (
        at_end
        or stopping
        or (policy.every_steps is not None and version % policy.every_steps == 0)
        or seconds_since_checkpoint >= policy.every_minutes * 60
    )
    if checkpoint_due and version > trainer.saved:
        # A step behind a checkpoint is never replayed, so its metrics must be on disk first.
        return Order.CHECKPOINT if state.recorded >= version else Order.WAIT
    if stopping:
        return Order.STOP if state.trainer_stopping else Order.WAIT
    if version < state.journalled:
        return Order.TRAIN
    return Order.EXPORT if at_end and not trainer.exported else Order.WAIT
