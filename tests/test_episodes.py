"""Episodes with tools and environments."""

import asyncio
import json

import pytest

from kuberl.errors import InputError
from tests.support.jobs import until
from tests.support.stage import call, observations

CODE = '''
import asyncio, pathlib, threading, time
from typing import Literal

here = pathlib.Path(__file__).parent
both = threading.Barrier(2, timeout=60)

def add(a: int, b: int = 0, unit: Literal["m", "s"] = "m", *, scale: int, row) -> dict:
    """Adds two numbers.

    Args:
        a: The first.
    """
    return {"sum": (a + b) * scale // (a or None), "row": row["answer"]} if a < 0 else {"sum": (a + b) * scale}

def meet(schema: str):
    """Returns once another call is in here too."""
    both.wait()
    return schema

async def wait(name: str):
    """Waits for a file."""
    (here / "waiting").touch()
    while not (here / name).exists():
        await asyncio.sleep(0.01)

def fail():
    """Raises."""
    raise KeyError("no such thing")

def flood():
    """Prints a lot."""
    return "start " + "x" * 10**7 + " end"

def count(sandbox):
    """Counts its calls in the sandbox, once the file `go` is there."""
    (here / "waiting").touch()
    while not (here / "go").exists():
        time.sleep(0.01)
    return sandbox.run("echo . >> calls; wc -l < calls").stdout

def echo(completion, ending, solution_str):
    return {"score": 1, "seen": [completion, ending, solution_str]}

def trl(completions, completion_ids, log_extra):
    log_extra("turns", completions)
    return [len(completion_ids[0])]

def slow():
    time.sleep(600)

def saved(sandbox):
    return float(sandbox.run(["cat", "result"]).stdout or 0)

def undocumented(x: int): ...

def submit(answer: str):
    """Submits."""

async def block():
    """Holds up the loop that it shares with all async code."""
    (here / "waiting").touch()
    time.sleep(4)

class Labelled:
    def reset(self): ...
    def step(self, answer): ...

class Guess:
    def __init__(self, first=None):
        self.first, self.thread, self.turn = first, threading.get_ident(), 0

    def reset(self, row):
        return self.first

    def step(self, action, answer):
        assert threading.get_ident() == self.thread
        self.turn += 1
        if action in ("raise", "nan"):
            return {"nan": ("", float("nan"), True)}[action]
        right = action == str(answer)
        return "No." * (2000 if action == "long" else 1), 1.0 if right else -0.25, right, {"turns": self.turn}

    async def close(self):
        with (here / "closed").open("a") as file:
            file.write(".")
'''
ECHO = [{"python": "code.py:echo"}]


@pytest.fixture(autouse=True)
def _code(project):
    project.write("code.py", CODE)


def tools(*names, **task):
    return {
        "tools": [{"python": f"code.py:{name}"} if isinstance(name, str) else name for name in names],
        "rewards": ECHO,
    } | task


ADD = {"python": "code.py:add", "args": {"scale": 10}}


async def test_tools(stage):
    await stage.start(tools(ADD, "meet", "fail", {"python": "code.py:flood", "maxOutputTokens": 20}))
    assert stage.source.tools[0]["function"] == {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer", "default": 0},
                "unit": {"type": "string", "enum": ["m", "s"], "default": "m"},
            },
            "required": ["a"],
        },
    }
    replies = [call("add", a=1, b="2"), call("meet", schema="x") + call("meet", schema="y"), "It is 30."]
    episode = await stage.play(*replies)
    assert (observations(episode), episode.ending, episode.reward) == (['{"sum": 30}', "x", "y"], "stop", 1)
    assert stage.trained(episode) == ["".join(f"{reply}<|im_end|>" for reply in replies)]
    assert '"It is 30.", "stop", "<tool_call>' in episode.details_json
    assert episode.messages[1]["tool_calls"][0]["id"] == episode.messages[2]["tool_call_id"]

    wrong = [call("add2"), call("add", a="x", scale=1), '<tool_call>{"name": "add", "arg', call("fail"), call("flood")]
    unknown, arguments, broken, raised, long = observations(await stage.play(*wrong, "Done."))
    assert unknown == "Error: there is no tool 'add2'. The tools are: add, meet, fail, flood."
    assert "a: Input should be a valid integer" in arguments and "scale: Extra inputs" in arguments
    assert broken.startswith("Error: the call is not valid JSON") and raised == "Error: KeyError: 'no such thing'"
    assert long.startswith("start") and "characters were cut" in long and long.endswith("end") and len(long) < 100


async def test_trouble_is_counted_and_each_kind_is_logged_once(stage, project, caplog):
    noting = (
        f"import logging; logging.getLogger('kuberl').addHandler(logging.FileHandler({str(project.folder / 'log')!r}))"
    )
    project.write("code.py", f"{(project.folder / 'code.py').read_text()}\n{noting}")
    task = tools(ADD, "fail", rewards=[{"python": "code.py:slow", "timeoutSeconds": 0.2}])
    await stage.start(task)
    for _ in range(2):
        episode = await stage.play(call("fail") * 2 + call("add", a=1), call("add", a="x") + call("none"), "Done.")
        assert episode.counts == {
            "turns": 3,
            "tool_calls": 5,
            "tool_errors": 2,
            "malformed_calls": 2,
            "reward_timeouts": 1,
        }
    logged = (project.folder / "log").read_text()
    assert logged.count('raise KeyError("no such thing")') == caplog.text.count("passed its timeoutSeconds") == 1


async def test_a_trl_reward_gets_every_turn(stage, project):
    project.rows("train.jsonl", [{"prompt": [{"role": "user", "content": "Add."}], "answer": 1}])
    await stage.start(tools(ADD, rewards=[{"python": "code.py:trl"}]))
    episode = await stage.play("I add.\n" + call("add", a=1), "10")
    first, result, last = json.loads(episode.details_json)["trl/turns"]
    assert (first["content"], first["tool_calls"][0]["function"]) == ("I add.", {"name": "add", "arguments": {"a": 1}})
    assert (result["role"], result["name"], result["content"]) == ("tool", "add", '{"sum": 10}')
    assert last == {"role": "assistant", "content": "10"}
    assert episode.reward == len(mask := episode.sequences[0].loss_mask) - mask.argmax()


async def test_every_request_has_its_own_seed_and_the_same_one_again(stage):
    await stage.start(tools(ADD))
    for row in (0, 1, 0):
        await stage.group(lambda prompt: "Done." if "<tool_response>" in prompt else call("add", a=1), 8, row)
    first, other, again = (set(stage.model.seeds[start : start + 16]) for start in (0, 16, 32))
    assert len(first | other) == 32 and first == again


async def test_a_sandbox_that_is_stopping_opens_no_folder(stage, project):
    await stage.start(tools({"builtin": "shell"}))
    node, task = stage.services["sandbox"]
    node.stop()
    await task  # its server still answers, as it does until the process closes it
    playing = asyncio.create_task(stage.play(call("shell", command="echo 1"), "Done."))
    await asyncio.wait([playing], timeout=0.5)
    await stage.stop("sandbox")
    await stage.serve("sandbox")
    assert observations(await playing) == ["1"]


async def test_every_limit_is_a_named_ending_that_is_scored(stage):
    await stage.start(tools(ADD, "wait", "flood", maxTurns=3, timeoutSeconds=5), sampling={"maxResponseTokens": 600})
    for reply, ending, turns in (
        (call("add", a=1), "max_turns", 3),
        (call("wait", name="never"), "timeout", 1),
        (call("flood"), "length", 1),
        ("x" * 999, "length", 1),
    ):
        episode = await stage.play(reply)
        assert (episode.ending, episode.reward, len(stage.model.prompts)) == (ending, 1, turns)
        assert episode.sequences[0].loss_mask[-1] and episode.messages[-1]["role"] == "assistant"


async def test_a_slow_tool_holds_up_only_its_own_episode(stage, project):
    await stage.start(tools(ADD, "wait"))

    def script(prompt):
        return (
            "Done."
            if "<tool_response>" in prompt
            else call("wait", name="go")
            if "number 0" in prompt
            else call("add", a=1)
        )

    slow = asyncio.create_task(stage.group(script, 2, row=0))
    await asyncio.to_thread(until, (project.folder / "waiting").exists)
    assert [episode.ending for episode in await stage.group(script, 8, row=1)] == ["stop"] * 8 and not slow.done()
    project.write("go", "")
    assert [episode.ending for episode in await slow] == ["stop"] * 2


async def test_time_lost_to_other_episodes_is_not_held_against_one(stage, project):
    reward = {"python": "code.py:saved", "timeoutSeconds": 2}
    task = tools({"builtin": "shell"}, "block", "wait", rewards=[reward], timeoutSeconds=2)
    await stage.start(task)

    def script(prompt):
        return "Done." if "<tool_response>" in prompt else replies[int(prompt.partition("number ")[2][0])]

    # Each of the first is over its time, and takes a turn of the sandbox meanwhile. The rest queue behind them.
    replies = [
        call("shell", command="sleep 9"),
        call("shell", command="echo 7 > result"),
        call("block"),
        call("wait", name="code.py"),
    ]
    hogs = asyncio.create_task(stage.group(script, 12, row=0))
    await asyncio.sleep(1)
    assert [(each.ending, each.reward) for each in await stage.group(script, 2, row=1)] == [("stop", 7)] * 2
    assert {each.ending for each in await hogs} == {"timeout"}
    blocker = asyncio.create_task(stage.group(script, 1, row=2))
    await asyncio.to_thread(until, (project.folder / "waiting").exists)
    assert (await stage.group(script, 1, row=3))[0].ending == "stop"
    await blocker


async def test_the_built_in_tools_share_a_folder_with_the_reward_and_with_no_other_episode(stage):
    await stage.start(tools({"builtin": "python"}, {"builtin": "shell"}, rewards=[{"python": "code.py:saved"}]))
    replies = (
        call("shell", command="ls; echo 20 > n"),
        call("python", code="print(int(open('n').read()) + 1, file=open('result', 'w'))\n1/0"),
    )
    for _ in range(2):
        episode = await stage.play(*replies, "Done.")
        first, second = observations(episode)
        assert (first, episode.reward) == ("[no output]", 21)
        assert second.endswith("ZeroDivisionError: division by zero\n[exit status 1]")


@pytest.mark.parametrize("role", ["environment", "sandbox"])
async def test_an_episode_starts_over_when_its_service_is_lost(stage, project, role):
    await stage.start(tools("count", {"builtin": "shell"}))
    playing = asyncio.create_task(stage.play(call("shell", command="echo . >> calls"), call("count"), "Done."))
    await asyncio.to_thread(until, (project.folder / "waiting").exists)
    await stage.stop(role)
    project.write("go", "")
    await stage.serve(role)
    episode = await playing
    assert (observations(episode), episode.reward, len(stage.model.prompts)) == (["[no output]", "2\n"], 1, 5)


async def test_an_environment(stage, project):
    await stage.start(
        {"environment": {"python": "code.py:Guess", "args": {"first": "Go."}}, "maxTurns": 3},
        sampling={"maxNewTokens": 6},
    )
    episode = await stage.play("1", "too long", "0")
    assert [message["content"] for message in episode.messages[1:]] == ["Go.", "1", "No.", "too lo", "No.", "0"]
    assert (episode.ending, episode.reward, episode.scores) == (
        "stop",
        0.5,
        {"environment": 0.5, "environment/turns": 3},
    )
    assert (
        stage.trained(episode) == ["1<|im_end|>too lo0<|im_end|>"] and "too lo<|im_end|>\n" in stage.model.prompts[-1]
    )
    for reply, outcome in {"1": ("max_turns", -0.75), "long": ("length", -0.25)}.items():
        episode = await stage.play(reply)
        assert (episode.ending, episode.reward) == outcome
    assert (project.folder / "closed").read_text() == "..."
    for reply, error in {"raise": "KeyError: 'raise'", "nan": "step returned ('', nan, True)"}.items():
        episode = await stage.play(reply)
        assert (
            episode.failed and episode.ending == "error" and error in episode.error and "train.jsonl:1" in episode.error
        )


async def test_tools_and_an_environment_together(stage):
    await stage.start(tools(ADD, environment={"python": "code.py:Guess"}))
    episode = await stage.play("1", call("add", a=0), "0")
    assert (observations(episode), episode.reward) == (["No.", '{"sum": 0}'], 1.75)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (tools("undocumented"), "tools.0.python: the function needs a docstring"),
        (tools("submit"), "'answer' is given the row's own answer"),
        (tools("fail", "fail"), "already has a tool named 'fail'"),
        (tools("count"), "add `sandbox: {}`"),
        (tools({"mcp": "python -c pass"}), "tools.0.mcp: cannot list the tools"),
        ({"environment": {"python": "code.py:Labelled"}}, "step never gets the model's reply"),
        ({"environment": {"python": "code.py:fail"}}, "should be a class"),
        ({"environment": {"python": "code.py:Guess", "args": {"frist": 1}}}, "did you mean 'first'?"),
        ({"agent": {"python": "code.py:fail"}}, "must take base_url and api_key"),
        (
            tools(ADD, data={"path": "train.jsonl", "maxPromptTokens": 100}),
            "train.jsonl:1: field 'prompt': the prompt is",
        ),
    ],
)
async def test_bad_code_is_refused_at_the_start(stage, task, message):
    with pytest.raises(InputError) as caught:
        await stage.start(task)
    assert message in str(caught.value)
