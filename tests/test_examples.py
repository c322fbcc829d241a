"""The examples' own manifests and code, with a scripted model, and rows of our own where theirs are on the hub."""

import shutil
import sys
from pathlib import Path

import pytest

from kuberl.algorithms.schedules import learning_rate
from kuberl.episodes import Episode
from kuberl.runner.groups import with_overlong_penalty
from kuberl.spec import manifest
from kuberl.spec.caveats import caveats
from kuberl.spec.services import Parallelism
from tests.support import tiny, vision
from tests.support.stage import call

EXAMPLES = Path(__file__).parents[1] / "examples"
STORED = Path(__file__).parent / "data/format-1"
MBPP = {"text": "Add two numbers.", "test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}


@pytest.mark.parametrize(
    ("name", "setting", "replies", "reward"),
    [
        ("retry", "tasks.0.data={path: ROWS}", [" 5.", "It is 4."], 0.7),
        ("math-tool", "tasks.0.data.path=ROWS", [call("python", code="print(2 + 2)"), "\\boxed{4}"], 1),
        ("code", "tasks.0.data.args.source=FOLDER", ["```python\ndef add(a, b):\n    return a + b\n```"], 1),
        ("dapo", "tasks.0.data={python: 'dapo.py:distinct', args: {source: FOLDER}}", ["So.\nAnswer: $4$."], 1),
        ("dapo", "tasks.0.data={python: 'dapo.py:distinct', args: {source: FOLDER}}", ["Answer: 5"], -1),
        ("agent", "tasks.0.data.limit=1", [call("count", item="bolts") + call("count", item="nuts"), "509"], 1),
    ],
)
async def test_a_good_episode_is_rewarded(stage, project, name, setting, replies, reward):
    rows = project.rows("rows/train.jsonl", [{"prompt": "2 + 2?", "question": "2 + 2?", "answer": 4} | MBPP])
    setting = setting.replace("ROWS", str(rows)).replace("FOLDER", str(rows.parent))
    task = manifest.load(EXAMPLES / name / "job.yaml", [setting]).spec.tasks[0]
    await stage.start(task.model_dump(exclude_defaults=True))
    episode = await stage.play(*replies)
    assert (episode.reward, len(stage.model.prompts)) == (reward, len(replies)), episode.error
    assert "Error" not in stage.model.prompts[-1]


def test_dapo_has_the_papers_settings():
    spec = manifest.load(EXAMPLES / "dapo/job.yaml").spec
    algorithm, evaluation = spec.algorithm, spec.evaluation
    assert algorithm.preset[:4] == ("grpo", "ppo", 0.2, 0.28) and algorithm.loss_aggregation == "token-mean"
    assert not (algorithm.needs_reference or algorithm.entropy_coefficient or algorithm.max_staleness)
    assert (algorithm.groups_per_step, algorithm.group_size, algorithm.mini_batches) == (512, 16, 16)
    assert [learning_rate(spec.training, step, 340) for step in (10, 20, 340)] == pytest.approx([5e-7, 1e-6, 1e-6])
    assert (evaluation.samples, evaluation.temperature, evaluation.top_p) == (32, 1, 0.7)
    assert algorithm.filters.metric == "correct/right" and not list(caveats(spec))
    right, limits = Episode(None, 0, [], [], "stop", 1.0), (spec.sampling.max_new_tokens, algorithm.overlong_buffer)
    assert [with_overlong_penalty(right, length, *limits).reward for length in (16384, 18432, 20480)] == [1, 0.5, 0]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_passes_kuberl_check(project, stand_in, path):
    """Small local stand-ins take the place of what is on the hub."""
    row = {"prompt": "2 + 2?", "question": "2 + 2?", "answer": "So\n#### 4"} | MBPP
    for split in ("train", "test"):
        project.rows(f"hub/{split}.jsonl", [row])
    files = "[{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]"
    project.write("hub/README.md", f"---\nconfigs: [{{config_name: main, data_files: {files}}}]\n---\n")
    project.patch = (
        f"import datasets, pathlib; datasets.config.HF_DATASETS_CACHE = pathlib.Path({str(project.folder / 'cache')!r})"
    )
    spec, settings = manifest.load(path).spec, []
    if spec.model.origin:
        shutil.copytree(STORED / "run", earlier := project.folder / "runs" / spec.model.origin.run)
        shutil.copytree(stand_in, earlier / "model")
    elif spec.trainer.parallelism != Parallelism():
        sizes = tiny.EXPERTS | {"num_experts": 8, "num_attention_heads": 4, "max_position_embeddings": 32768}
        settings.append(f"model.name={tiny.save(project.folder / 'model', 'qwen3_moe', **sizes)}")
    elif spec.model.processor_args:
        # The example's own arguments fit a tower with SmolVLM's patches and scale.
        tower = {"vision_config": vision.SIGLIP | {"image_size": 512, "patch_size": 16}, "scale_factor": 4}
        settings.append(f"model.name={vision.save(project.folder / 'model', 'idefics3', **tower)}")
    else:
        settings.append(f"model.name={stand_in}")
    for place, task, _ in spec.all_tasks():
        if task.teacher:
            settings.append(f"{place}.teacher.name={stand_in}")
        if task.agent and task.agent.argv[:1] == [".venv/bin/python"]:
            settings.append(f"{place}.agent.command.0={sys.executable}")
        if task.data.hub or "source" in task.data.args or path.parent.name == "code":
            settings.append(f"{place}.data.{'hub' if task.data.hub else 'args.source'}={project.folder / 'hub'}")
    shown = project.kuberl("check", path, *(f"--set={each}" for each in settings)).stdout
    assert f"task {spec.tasks[0].name}: " in shown and "trainer x" in shown
