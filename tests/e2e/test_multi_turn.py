"""Every kind of episode on a real sampler and trainer, for each style of template."""

import itertools
import json

import pytest
from transformers import AutoTokenizer

from tests.support import audit
from tests.support.stage import call
from tests.support.templates import STYLES

CODE = '''
import openai

def run(command: str, sandbox):
    """Runs a command."""
    return sandbox.run(command).stdout

class Again:
    def reset(self): ...
    def step(self, reply):
        return "Again<|im_end|><|eot_id|>", sum(map(str.islower, reply)) / 100, False

def agent(base_url, api_key, messages):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    for _ in range(3):
        reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
        messages += [reply, {"role": "user", "content": "Again"}]
    return sum(map(str.islower, reply.content))
'''


@pytest.mark.parametrize(
    "style", [pytest.param(each, marks=[pytest.mark.exhaustive] * (each == "llama3")) for each in STYLES]
)
def test_trainer_and_sampler_agree_and_only_sampled_tokens_bear_loss(project, chat_models, style):
    # A random model neither thinks nor calls a tool, so the prefill does both for it.
    thought, command = "<think>\nhm\n</think>\n\n" * (style == "qwen3"), {"command": "expr 6 \\* 7"}
    called = json.dumps({"name": "run", "parameters": command}) + " ." if style == "llama3" else call("run", **command)
    project.model = chat_models[style]
    project.write("code.py", CODE)
    project.manifest(
        tasks=[
            project.task("tools", tools=[{"python": "code.py:run"}], prefill=thought + called),
            project.task("environment", environment={"python": "code.py:Again"}, maxTurns=3, prefill=thought or None),
            project.task("agent", agent={"python": "code.py:agent"}, rewards=[], prefill=thought or None),
        ],
        algorithm={"groupSize": 3, "groupsPerStep": 3, "maxStaleness": 0},
        checkpoint={"everySteps": 1},
    )
    assert "tool run(command)" in project.train().stderr
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    assert all(line["logprob_gap"] < 1e-4 and line["episodes"] == 9 for line in project.lines())

    tokenizer, episodes = AutoTokenizer.from_pretrained(project.model), {}
    for row in project.journal()[1]:
        episodes.setdefault(row["episode_id"], []).append(row)
    for rows in episodes.values():
        task, messages = rows[0]["task"], json.loads(rows[0]["messages"])
        replies = [message["content"] for message in messages if message["role"] == "assistant"]
        replies[0] = replies[0].removeprefix(thought + called * (task == "tools"))
        runs = [
            [token if trained else None for token, trained in zip(row["token_ids"], row["loss_mask"], strict=True)]
            for row in rows
        ]
        spans = [
            list(span) for run in runs for trained, span in itertools.groupby(run, lambda t: t is not None) if trained
        ]
        assert tokenizer.batch_decode(spans, skip_special_tokens=True) == replies
        if task == "tools":
            assert len(rows) == 1 and messages[2]["content"] == "42\n"
        else:
            assert len(replies) == 3 and (len(rows) > 1) == (style == "qwen3")
