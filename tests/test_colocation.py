"""When a job is colocated, and what each side frees. tests/faults runs whole jobs."""

import asyncio
import dataclasses

import pytest

from kuberl.colocation.turn import Turn
from kuberl.errors import InputError
from kuberl.launch import fit, pod
from kuberl.launch.local import LocalJob
from kuberl.memory.needs import GIB, TrainerSettings
from kuberl.memory.plan import plan, total
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest
from kuberl.spec.flags import ServeFlags
from kuberl.trainer.learner import Learner
from kuberl.trainer.parallel.shards import local
from tests.support import ranks, shapes, tiny
from tests.support.jobs import pretend_gpus
from tests.test_memory import RECIPE, problem


async def test_the_sides_never_hold_the_turn_together(tmp_path):
    holding, taken = set(), []

    async def take_turns(side, index):
        turn = Turn(tmp_path, side, index)
        for _ in range(10):
            await turn.take()
            holding.add((side, index))
            taken.append({each for each, _ in holding})
            await asyncio.sleep(0.003 * (index + 1))
            holding.remove((side, index))
            turn.give_up()
            await asyncio.sleep(0.01)

    await asyncio.gather(*(take_turns(side, index) for side in ("trainer", "rollout") for index in range(2)))
    assert len(taken) == 40 and all(len(sides) == 1 for sides in taken)


def steps_around_a_pause(device, spec):
    found = []
    for parks in (False, True):
        learner = Learner(spec, device, dataclasses.replace(TrainerSettings.unplanned(spec), parks=parks))
        ranks.step(learner, spec, ranks.samples())
        parked = learner.park()
        state = [*learner.optimiser.parameters.values(), *learner.optimiser.moments()]
        held = sum(local(each).untyped_storage().nbytes() for each in state)
        parked.end()
        ranks.step(learner, spec, ranks.samples())
        found.append((held, ranks.flat(ranks.whole(learner.optimiser).values())))
    return found


def test_a_parked_trainer_holds_nothing_and_goes_on_with_the_same_bits(project):
    spec = project.job("algorithm={name: ppo, klCoefficient: 0.1}", "training.gradientCheckpointing=true").spec
    for (before, expected), (parked, found) in ranks.run(project.folder / "ranks", 2, steps_around_a_pause, spec):
        assert before > 0 == parked and found.equal(expected)


@pytest.mark.parametrize(("gibibytes", "parks"), [(80, False), (32, True)])
def test_the_trainer_parks_only_if_the_replica_needs_the_room(gibibytes, parks):
    made = plan(problem("Qwen2.5-1.5B", gibibytes, "rollout.colocate=true", "trainer.offload=false"))
    assert made.fits and made.trainer.settings.parks == parks
    assert total(made.trainer.device) + total(made.replica.device) > gibibytes * GIB


def test_it_is_chosen_only_if_sharing_does_not_fit(project):
    project.model = project.folder / "model"
    shapes.config("Qwen2.5-1.5B").save_pretrained(project.model)
    tiny.tokenizer().save_pretrained(project.model)
    project.manifest(trainer={"gpus": 1, "offload": False}, rollout={"gpus": 1}, sampling={"maxNewTokens": 1000})
    stop = "from kuberl.cli import run\nrun.LocalJob = lambda *_: __import__('os')._exit(9)"
    for gibibytes, how in ((48, "sharing the GPU"), (30, "taking turns with the trainer")):
        project.patch = pretend_gpus(1, gibibytes) + stop
        assert how in project.train(status=9).stderr


def test_taking_turns_uses_the_gpus_of_the_larger_side_and_says_what_it_leaves_out():
    spec = manifest.load(RECIPE, ["trainer.gpus=2", "rollout={replicas: 8, gpus: 1, staging: buckets}"]).spec
    fitted = fit.colocated(spec, 8)
    assert (fitted.spec.trainer.gpus, fitted.spec.rollout.replicas) == (8, 8) and "rollout.staging" in fitted.notes[-1]


def test_replicas_get_the_trainers_gpus_on_a_machine_and_in_a_pod(tmp_path, monkeypatch):
    job = manifest.load(RECIPE, ["trainer.gpus=8", "rollout={replicas: 4, gpus: 2}"])
    spec = fit.colocated(job.spec, 4).spec
    launched = LocalJob(job, spec, tmp_path, RunFolder(tmp_path), tmp_path, list("4567"), "train", None)
    asyncio.run(launched.close())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    in_a_pod = pod._services(ServeFlags("trainer", job=RECIPE), spec)
    for services in (in_a_pod, [(each.flags, each.env) for each in launched.processes]):
        found = [
            (flags.role, env["CUDA_VISIBLE_DEVICES"]) for flags, env in services if flags.role in ("trainer", "rollout")
        ]
        assert found == [("trainer", "4,5,6,7")] * 4 + [("rollout", "4,5"), ("rollout", "6,7")]


@pytest.mark.parametrize(
    ("setting", "field"),
    [
        ("trainer.replicas=2", "trainer.replicas"),
        ("broadcast.replicas=2", "broadcast.replicas"),
        ("rollout.gpus=1", "rollout.gpus"),
        ("rollout.staging=buckets", "rollout.staging"),
        ("rollout.image=other", "rollout.image"),
    ],
)
def test_what_cannot_take_turns_is_refused(project, setting, field):
    with pytest.raises(InputError, match=f"spec.{field}: .*colocate"):
        project.job("rollout.colocate=true", setting)
