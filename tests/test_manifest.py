from pathlib import Path

import pytest

from kuberl.errors import InputError
from kuberl.spec import manifest
from kuberl.spec.continuation import changes

JOB = """\
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: gsm8k
spec:
  model: {name: Qwen/Qwen2.5-1.5B-Instruct}
  tasks:
    - name: gsm8k
      data: {path: train.jsonl, promptField: question, answerField: answer}
      rewards: [{builtin: math}]
  training:
    steps: 300
    learningRate: 1e-6
  trainer: {gpus: 3}
  broadcast: {gpus: 1}
  rollout: {replicas: 4, gpus: 1}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=JOB):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return manifest.load(tmp_path / "job.yaml", overrides)

    return load


def test_a_short_manifest_is_a_complete_job(load, tmp_path):
    spec = load().spec
    assert (spec.training.learning_rate, spec.trainer.ranks, spec.algorithm.group_size) == (1e-6, 3, 8)
    assert (spec.tasks[0].data.path, spec.model.name) == (str(tmp_path / "train.jsonl"), "Qwen/Qwen2.5-1.5B-Instruct")


def test_the_filled_in_manifest_loads_as_the_same_job(load):
    job = load(
        'sampling.stop=["1e3", "no", "010", "null", "\\n"]', "tasks.0.prefill=é: #1", "model.templateArgs={a: null}"
    )
    assert job.spec.tasks[0].prefill == "é: #1"
    assert load(text=manifest.dump(job)) == job


@pytest.mark.parametrize(
    "text",
    [
        JOB.replace("\n", "\r\n"),
        "\ufeff" + JOB,
        JOB.encode("utf-16"),
        f"---\n{JOB}---\n",
        JOB.replace("1e-6", "1.0E-06"),
    ],
)
def test_manifests_as_editors_save_them(load, text):
    assert load(text=text) == load()


def test_set(load):
    spec = load(
        "training.steps=null",
        "spec.training.epochs=2",
        "tasks.0.data.limit=8",
        "sampling.maxNewTokens=4",
        "tasks.0.rewards.1={builtin: exact, weight: 1e-1}",
        "sampling.stop.0=no",
    ).spec
    assert (spec.training.steps, spec.training.epochs, spec.tasks[0].data.limit) == (None, 2, 8)
    assert (spec.tasks[0].rewards[1].weight, spec.sampling.stop) == (0.1, ["no"])


def test_set_takes_the_place_of_the_manifests_own_choice(load):
    text = JOB.replace("path: train.jsonl", "hub: openai/gsm8k, subset: main")
    spec = load("tasks.0.data.path=/rows.jsonl", "training.epochs=2", text=text).spec
    assert spec.tasks[0].data.model_dump(exclude_defaults=True) == {
        "path": "/rows.jsonl",
        "promptField": "question",
        "answerField": "answer",
    }
    assert (spec.training.steps, spec.training.epochs) == (None, 2)
    with pytest.raises(InputError, match="found steps and epochs"):
        load("training.epochs=2", "training.steps=5", "training.epochs=3", text=JOB.replace("steps: 300", "epochs: 1"))


def test_set_changes_only_one_user_of_an_alias(load):
    text = (
        JOB.replace("data: {", "data: &d {")
        + "  evaluation: {tasks: [{name: e, data: *d, rewards: [{builtin: math}]}]}\n"
    )
    assert load("tasks.0.data.limit=8", text=text).spec.evaluation.tasks[0].data.limit is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learningRate",
            "learning_rte",
            "job.yaml:13: spec.training.learning_rte: unknown key; did you mean 'learningRate'?",
        ),
        (
            "learningRate: 1e-6",
            "groupSize: 4",
            "job.yaml:13: spec.training.groupSize: unknown key; it belongs under spec.algorithm",
        ),
        ("learningRate: 1e-6", "steps: 5", "job.yaml:13: spec.training.steps: given twice, first on line 12"),
        ("1e-6", "-1e-6", "job.yaml:13: spec.training.learningRate: should be greater than 0, not -1e-06"),
        ("1e-6", ".nan", "spec.training.learningRate: should be a finite number"),
        ("300", "true", "job.yaml:12: spec.training.steps: should be a valid integer, not True"),
        ("steps: 300", "seed: 1", "job.yaml:11: spec.training: set exactly one of steps, epochs; found none"),
        (
            "builtin: math",
            "builtin: maths",
            "job.yaml:10: spec.tasks.0.rewards.0.builtin: should be 'math', 'exact', 'regex' or 'code'",
        ),
        (
            "answerField: answer",
            "split: test",
            "job.yaml:9: spec.tasks.0.data.split: has no effect without hub; remove it",
        ),
        ("  model: {name: Qwen/Qwen2.5-1.5B-Instruct}\n", "", "job.yaml:5: spec.model: is required"),
        ("    steps", "\tsteps", "job.yaml:12: "),
        (JOB, JOB + "---\n" + JOB, "job.yaml:18: a second document"),
        (JOB, "", "not an RLJob"),
        (JOB, "a: &a [*a]", "too deeply nested"),
    ],
)
def test_a_bad_manifest_names_the_place_and_the_cure(load, old, new, message):
    with pytest.raises(InputError) as caught:
        load(text=JOB.replace(old, new))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.step=5", "--set training.step=5: spec.training.step: unknown key; did you mean 'steps'?"),
        ("trainng.steps=5", "--set trainng.steps=5: spec.trainng: unknown key; did you mean 'training'?"),
        ("training.stepz=null", "did you mean 'steps'?"),
        ("training.steps", "write path=value"),
        ("tasks.3.name=x", "spec.tasks is a list of 1"),
        ("training.steps.x=1", "is a single value"),
        ("training={steps: 1, epochs: 1}", "found steps and epochs"),
        ("algorithm.groupSize=1", "must be at least 2"),
        ("sampling.temperature=0", "greater than 0"),
        ("sampling.topP=0.7", "it belongs under spec.evaluation"),
        ("tasks.0.weight=2", "spec.tasks.0.weight: has no effect with one task"),
        ("tasks.0.rewards.0.weight=0", "nothing to learn"),
        ("tasks.0.rewards.0.args={a: 1}", "has no effect with builtin math"),
        ("tasks.0.rewards.1={builtin: math}", "'math' is used twice"),
        ("tasks.0.rewards.0={python: rewards.py}", "write file.py:name"),
        ("tasks.0.rewards.0={builtin: regex}", "regex needs a pattern"),
        ("tasks.0.rewards.0={builtin: regex, args: {pattern: '('}}", "not a regular expression"),
        ("tasks.0.rewards.0={builtin: regex, args: {pattern: '(a)'}}", "write (?P<answer>...)"),
        ("trainer.processes=2", "each rank takes one GPU"),
        ("broadcast.transport=gloo", "spec.broadcast.gpus: has no effect with transport gloo"),
        ("rollout.gpus=0", "has no effect unless the replicas have GPUs"),
        ("rollout.engineArgs.dtype=half", "use model.dtype"),
        ("rollout={engine: transformers, gpus: 1, engineArgs: {a: 1}}", "has no effect with engine transformers"),
        ("teacher={engine: transformers, engineArgs: {max_model_len: 64}}", "has no effect with engine transformers"),
        (
            "evaluation={samples: 4, tasks: [{name: e, data: {path: x}, rewards: [{builtin: math}]}]}",
            "at temperature 0",
        ),
    ],
)
def test_a_bad_setting_is_refused(load, override, message):
    with pytest.raises(InputError) as caught:
        load(override)
    assert message in str(caught.value)


def test_each_worker_needs_a_place_in_the_environment_service(load):
    with pytest.raises(InputError, match=r"spec\.coordinator\.workers: .* at most 2"):
        load("tasks.0.tools=[{builtin: shell}]", "environment.maxEpisodes=2", "coordinator.workers=3")


def forbidden_changes(*args):
    return [str(each) for each in changes(*args) if not each.is_allowed]


def test_what_a_run_may_be_continued_with(load, tmp_path):
    before, here = load().spec, (str(tmp_path), str(tmp_path))
    free = ["training.steps=400", "training.learningRate=1e-5", "training.maxTokensPerMicroBatch=9", "trainer.gpus=1"]
    free += ["training.maxFailedFraction=0.5", "tasks.0.rewards.0.timeoutSeconds=3"]
    assert forbidden_changes(before, load(*free, "checkpoint.keep=1").spec, here) == []
    assert forbidden_changes(before, load("algorithm.groupSize=4").spec, here) == ["spec.algorithm.groupSize: 8 -> 4"]
    moved = manifest.with_absolute_paths(manifest.read(tmp_path / "job.yaml"), Path("/elsewhere")).spec
    assert forbidden_changes(before, moved, (str(tmp_path), "/elsewhere")) == []
    assert len(forbidden_changes(before, moved, here)) == 1


def test_a_preset_fills_in_what_is_not_set(load):
    job = load("algorithm={name: dapo, miniBatches: 4, clipLow: 0.1, overlongBuffer: {penalty: 0}}")
    algorithm = job.spec.algorithm
    assert (algorithm.clip_low, algorithm.clip_high, algorithm.filters.metric) == (0.1, 0.28, "reward")
    assert algorithm.overlong_buffer.penalty == 0 and load(text=manifest.dump(job)) == job


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algorithm.clipHigh=0.3", "algorithm.clipHigh: has no effect with one mini-batch"),
        ("algorithm={name: gspo, miniBatches: 2, dualClip: 5}", "algorithm.dualClip: has no effect with gspo"),
        ("algorithm.critic.gamma=0.9", "algorithm.critic: has no effect with grpo"),
        ("algorithm={name: rloo, groupSize: 1}", "algorithm.groupSize: must be at least 2"),
        ("algorithm.miniBatches=257", "a step has only 256 episodes"),
        ("algorithm.filterGroups.metric=maths", "has no such score; did you mean 'math'"),
        ("algorithm.overlongBuffer.length=513", "a response is at most 512 tokens"),
        ("algorithm.name=sft", "tasks.0.rewards: has no effect with sft"),
        ("tasks.0.data.messagesField=talk", "messagesField: has no effect except in a task that sft trains"),
        ("trainer={offload: true}", "trainer.offload: has no effect without gpus"),
        ("trainer={compile: false}", "trainer.compile: has no effect without gpus"),
        ("reward.gpus=1", "reward.gpus: has no effect unless a reward is a model"),
        ("storage={uri: 's3://runs', size: 1Gi}", "storage.size: has no effect with uri"),
    ],
)
def test_a_setting_that_can_do_nothing_is_refused(load, setting, message):
    with pytest.raises(InputError, match=message):
        load(setting)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_manifest_as_editors_save_it(project, encoding, ending):
    job, text = project.job(), f"# café\n---\n{project.path.read_text()}\n---\n"
    project.path.write_bytes(text.replace("\n", ending).encode(encoding))
    assert project.job() == job


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"kind: RLJob\n# caf\xe9\n", "job.yaml:2: not UTF-8"),
        ("kind:\xa0RLJob\nspec: {}\n".encode(), "job.yaml:2: .*line 1 has a no-break space"),
        (b"metadata: {name: My Job}", "job.yaml:1: metadata.name: should be lower-case letters"),
        (b"spec: {training: {steps: '5'}}", "steps: should be a number; write 5 without quotes"),
        (b"spec:\n\tmodel: {}\n", "job.yaml:2: .*a tab, where YAML needs spaces"),
        (b"kind: RLJob\n\n\x1a", "job.yaml:3: .*control character 0x1a"),
        (b"#" * (1 << 20) + b"\n", "job.yaml: is over the limit of 1 MiB"),
        (b"a: " + b"[" * 100_000, "job.yaml:1: too deeply nested: the limit is 50"),
        (b"a: &a " + b"x" * 100_000 + b"\nb: [" + b"*a, " * 100 + b"]", "too large once its aliases are written out"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_no_manifest_is_refused_with_its_cause(project, content, message):
    project.path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        project.job()


@pytest.mark.parametrize(("items", "message"), [(500_000, "keys and values"), (10_000, r"spec\.tasks\.0")])
def test_a_huge_list_is_refused(project, items, message):
    project.write("job.yaml", project.path.read_text().partition("  tasks:")[0] + f"  tasks: [{'1,' * items}]")
    with pytest.raises(InputError, match=message):
        project.job()
