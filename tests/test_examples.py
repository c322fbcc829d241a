"""The examples' own manifests and code, with a scripted model, and rows of our own where theirs are on the hub."""

from pathlib import Path

import pytest

from kuberl.spec import manifest
from tests.support.stage import call

EXAMPLES = Path(__file__).parents[1] / "examples"
MBPP = {"text": "Add two numbers.", "test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}


@pytest.mark.parametrize(
    ("name", "setting", "replies", "reward"),
    [
        ("retry", "tasks.0.data={path: ROWS}", [" 5.", "It is 4."], 0.7),
        ("math-tool", "tasks.0.data.path=ROWS", [call("python", code="print(2 + 2)"), "\\boxed{4}"], 1),
        ("code", "tasks.0.data.args.source=FOLDER", ["```python\ndef add(a, b):\n    return a + b\n```"], 1),
        ("dapo", "tasks.0.data={python: 'dapo.py:distinct', args: {source: FOLDER}}", ["So.\nAnswer: $4$."], 1),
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


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_manifest_is_valid(path):
    assert manifest.load(path).kind == "RLJob"
