import asyncio
import json

import pytest
import torch

from kuberl.errors import InputError
from kuberl.launch.fit import colocated, fit
from kuberl.launch.preflight import preflight
from kuberl.mesh.guard import RefusedError
from kuberl.models import loading, trial
from kuberl.rollout.embedded import EmbeddedEngine
from kuberl.rollout.teacher import TeacherService
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles
from kuberl.spec.caveats import caveats
from kuberl.spec.model import Model
from kuberl.v1.teacher_pb2 import ScoreTokensRequest
from tests.support import templates, tiny, vision
from tests.support.planner import World

DISTILL = ("algorithm.name=distill", "tasks.0.teacher.name=./teacher")


async def scores(folder, requests):
    """And the number of tokens that the model computed."""
    settings = Model(name=str(folder))
    model, computed = loading.pretrained(settings, torch.float32), []
    engine = EmbeddedEngine(model, loading.layout_of(model, "float32"), settings=settings, buckets=True)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    service, running = (
        TeacherService(engine, model.config.get_text_config().vocab_size),
        asyncio.create_task(engine.run()),
    )
    try:
        found = await asyncio.gather(*(service.Score(each, None) for each in requests))
    finally:
        running.cancel()
    return [torch.tensor(each.logprobs) for each in found], sum(computed)


@pytest.mark.parametrize("packs", [True, False])
async def test_given_tokens_score_as_in_transformers_and_a_prompt_is_computed_once(tiny_model, monkeypatch, packs):
    monkeypatch.setattr(trial, "path_of", lambda _: trial.Path(packs))
    prompt = list(range(10, 40))
    cases = [([*prompt, 5, 6, 7], [30, 31, 32]), ([*prompt, 8], [30]), ([3, 4], [1]), (prompt + [9] * 9, [30, 35, 36])]
    found, computed = await scores(tiny_model, [ScoreTokensRequest(token_ids=ids, scored=at) for ids, at in cases])
    for own, (token_ids, scored) in zip(found, cases, strict=True):
        torch.testing.assert_close(own, tiny.logprobs(tiny.plain(tiny_model), token_ids, 1)[scored], atol=1e-4, rtol=0)
    assert computed == (30 + 2 + 1 + 6 if packs else 32 + 30 + 1 + 36)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
async def test_images_in_the_prompt_and_between_turns(vision_models, kind):
    folder, requests, expected = vision_models[kind], [], []
    for files in ([vision.drawn(1), vision.drawn(2)], [vision.drawn(1), vision.drawn(3)], [vision.drawn(2)] * 2):
        first, second = (vision.tokens(folder, "aIMAGE b", [each]) for each in files)
        token_ids = [*first, 50, 51, *second, 52]
        sampled = [False] * len(first) + [True] * 2 + [False] * len(second) + [True]
        scored = [index for index, each in enumerate(sampled) if each]
        requests.append(
            ScoreTokensRequest(token_ids=token_ids, scored=scored, **vision.placed(folder, token_ids, files))
        )
        expected.append(vision.logprobs(vision.plain(folder), token_ids, sampled, files, 1).detach())
    torch.testing.assert_close((await scores(folder, requests))[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("token_ids", "scored"), [([1, 2], []), ([1, 2], [0]), ([1, 2], [2]), ([1, 2, 3], [2, 1]), ([1, 999], [1])]
)
async def test_a_bad_request_is_refused(token_ids, scored):
    with pytest.raises(RefusedError):
        await TeacherService(None, 301).Score(ScoreTokensRequest(token_ids=token_ids, scored=scored), None)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (
            {"chat": templates.STYLES["llama3"]},
            r"teacher.name: .*teacher has another vocabulary .* '<\|im_start\|>', is not there",
        ),
        ({"max_position_embeddings": 16}, "teacher: the context of .* is 16 tokens, and an episode may reach"),
        (None, "teacher.name: .*teacher"),
    ],
)
def test_check_refuses_a_teacher_that_cannot_score_the_episodes(project, teacher, message):
    if teacher:
        tiny.save(project.folder / "teacher", **teacher)
    with pytest.raises(InputError, match=f"^spec.tasks.0.{message}"):
        preflight(project.job(*DISTILL).spec, project.folder, RunFolder(project.run))


def test_check_refuses_a_text_only_teacher_of_images(project, vision_models):
    project.model = vision_models["qwen3_vl"]
    tiny.save(project.folder / "teacher")
    for file in project.model.glob("tokenizer*"):
        (project.folder / "teacher" / file.name).write_bytes(file.read_bytes())
    project.manifest(tasks=vision.two_tasks(project)[:1])
    with pytest.raises(InputError, match=r"teacher\.name: its task may have images, but .* is a text-only model"):
        preflight(project.job(*DISTILL).spec, project.folder, RunFolder(project.run))


def test_check_plans_a_teachers_memory(project):
    tiny.save(project.folder / "teacher")
    settings = [f"--set={each}" for each in (*DISTILL, "teacher.gpus=1", "teacher.engineArgs.max_num_seqs=999999")]
    said = project.kuberl("check", "job.yaml", "--gpu-memory=4Gi", *settings, status=2).stderr
    assert "spec.teacher.gpus: the job does not fit" in said and "rollout" not in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (DISTILL[:1], "tasks.0.teacher: is required with distill"),
        (DISTILL[1:], "tasks.0.teacher: nothing would be learnt from it"),
        (["algorithm.teacherCoefficient=1"], "teacherCoefficient: has no effect unless a training task has a teacher"),
        ([*DISTILL, "algorithm.teacherCoefficient=1"], "teacherCoefficient: has no effect with distill"),
        ([*DISTILL, "algorithm.klInReward={}"], "klInReward: has no effect with distill"),
        (["teacher.replicas=2"], "teacher: has no effect unless a task has a teacher"),
        ([*DISTILL, "teacher.engineArgs.model=x"], "use a task's teacher.name"),
        (["algorithm.klInReward.horizon=5"], "horizon: has no effect without target"),
        (["algorithm.klInReward={target: 1, horizon: 1}"], "could take the coefficient to 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, message):
    with pytest.raises(InputError, match=message):
        project.job(*settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["algorithm.name=cispo"], ["cispo's clipping does nothing"]),
        (["algorithm.name=gspo"], ["gspo's clipping does nothing"]),
        (["algorithm.name=gspo", "algorithm.miniBatches=2"], []),
        (["algorithm.name=dapo"], ["clip-higher does nothing", "after the length penalty"]),
        (["algorithm={name: dapo, miniBatches: 2, filterGroups: {metric: letters}}"], []),
        (DISTILL, ["sampled at 0.7"]),
    ],
)
def test_caveats(project, settings, words):
    found = list(caveats(project.job(*settings).spec))
    assert len(found) == len(words) and all(word in said for word, said in zip(words, found, strict=True))


@pytest.mark.parametrize(
    ("gpus", "expected"), [(12, (2, 2, 8)), (7, (2, 1, 4)), (6, (1, 1, 4)), (4, (2, 2, 0)), (0, (0, 0, 0))]
)
def test_teachers_keep_their_gpus_while_the_machine_has_enough(project, gpus, expected):
    tasks = [project.task(name, teacher={"name": name}) for name in "ab"]
    sizes = {"trainer": {"gpus": 2}, "rollout": {"gpus": 1, "replicas": 2}, "teacher": {"gpus": 2, "replicas": 2}}
    project.manifest(tasks=tasks, **sizes)
    spec = project.job(DISTILL[0]).spec
    used = {each.role: each.gpus * each.replicas for each in roles.workloads(fit(spec, gpus, 2).spec)}
    assert (used["trainer"], used["rollout"], used["teacher"]) == expected
    assert not gpus or roles.total_gpus(colocated(spec, gpus).spec) <= gpus


def test_kueue_admits_one_replica_of_each_teacher_with_the_job():
    tasks = [{"name": name, "data": {"path": "x"}, "teacher": {"name": name}} for name in "ab"]
    world = World(tasks=tasks, algorithm={"name": "distill"}, teacher={"replicas": 2}, queueName="q")
    world.step()
    assert [each for each in world.made() if "teacher" in each] == ["teacher-0", "teacher-1"]
    world.step()
    assert world.made() == ["teacher-2", "teacher-3"] and "pod-group-name" not in json.dumps(world.last.create)
    world.start().job["spec"]["teacher"]["replicas"] = 1
    world.step()
    assert world.deleted() == ["teacher-2", "teacher-3"]
