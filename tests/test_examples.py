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
        ("agent", "tasks.0.data.limit=1", [call("count", item="bolts") + call("count", item="nuts"), "509"], 1),
    ],
)
async def test_a_good_episode_is_rewarded(stage, project, name, setting, replies, reward):
    rows = project.rows("rows/train.jsonl", [{"prompt": "2 + 2?", "question": "2 + 2?", "answer": 4} | MBPP])
    setting = setting.replace("ROWS", str(rows)).replace("FOLDER", str(rows.parent))
    await stage.start(
        manifest.load(EXAMPLES / name / "job.yaml", [setting]).spec.tasks[0].model_dump(exclude_defaults=True)
    )
    episode = await stage.play(*replies)
    assert (episode.reward, len(stage.model.prompts)) == (reward, len(replies)), episode.error
    assert "Error" not in stage.model.prompts[-1]
