"""Agents on their makers' libraries, as they are written, on a real sampler and trainer."""

import json
import shutil
import sys
from pathlib import Path

from tests.support import audit
from tests.support.stage import call

ROOT = Path(__file__).parents[2]
SDK = '''
import json, sys
from agents import Agent, Runner, function_tool, set_tracing_disabled

@function_tool
def double(n: int) -> int:
    """Doubles."""
    return 2 * n

set_tracing_disabled(True)
result = Runner.run_sync(Agent(name="A", instructions="Rules.", tools=[double]), json.load(sys.stdin)["prompt"])
print(sum(map(str.islower, result.final_output)))
'''
ANTHROPIC = '''
import anthropic

@anthropic.beta_tool
def double(n: int) -> str:
    """Doubles."""
    return str(2 * n)

def agent(base_url, api_key, messages):
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
    asked = {"model": "m", "max_tokens": 9, "messages": messages, "tools": [double]}
    for stream in client.beta.messages.tool_runner(**asked, stream=True):
        text = "".join(stream.text_stream)
    return sum(map(str.islower, text))
'''


def test_each_trains_to_the_token(project, chat_models):
    project.model = chat_models["chatml"]
    project.write("sdk.py", SDK)
    project.write("claude.py", ANTHROPIC)
    shutil.copytree(
        ROOT / "examples/verifiers", project.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*")
    )
    play = [str(ROOT / ".venv-verifiers/bin/python"), "play.py", "higher_lower"]
    # A random model calls no tool, so the prefill does that for it.
    calling = {"prefill": call("double", n=21)}
    project.manifest(
        tasks=[
            project.task("sdk", agent={"command": [sys.executable, "sdk.py"]}, **calling),
            project.task("anthropic", agent={"python": "claude.py:agent"}, **calling),
            project.task("verifiers", agent={"command": play}, rewards=[], data={"path": "rows.jsonl", "limit": 12}),
        ],
        algorithm={"groupSize": 2, "groupsPerStep": 3, "maxStaleness": 0},
        training={"steps": 2, "learningRate": 1e-3},
        checkpoint={"everySteps": 1},
        environment={"workers": 2},
    )
    project.train()
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    for line in project.lines():
        assert (line["episodes"], line["sequences_mean"], line["tool_calls"]) == (6, 1, 4)
        assert line["logprob_gap"] < 1e-4 and line["scores"]["agent/brevity"] > 0
    rows = [row for step in project.journal().values() for row in step]
    for row in rows:
        messages = json.loads(row["messages"])
        if row["task"] == "verifiers":
            assert messages[0]["content"].startswith("Guess my number") and len(messages) in (2, 4, 6)
        else:
            assert [each["content"] for each in messages if each["role"] == "tool"] == ["42"]
    assert {row["task"] for row in rows if row["advantage"]} == {"sdk", "anthropic", "verifiers"}
