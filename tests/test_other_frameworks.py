"""Environments and tools that were written for TRL and for verl."""

from pathlib import Path

import pytest

from kuberl.environment import catalogue
from kuberl.errors import InputError
from kuberl.launch.preflight import preflight
from kuberl.runs.folder import RunFolder
from kuberl.spec import document
from kuberl.verl.convert import convert
from tests.support.stage import call, observations

VERL = Path(__file__).parents[1] / ".cache"
TRL = """
import sqlite3, time

class Ledger:
    made = 0

    def __init__(self):
        Ledger.made += 1
        self.db = sqlite3.connect(":memory:")

    def reset(self, start, **kwargs) -> str | None:
        self.total = start
        return f" Begin at {start}, for {kwargs['answer']}."

    def add(self, answer: int) -> int:
        '''Adds to the total.

        Args:
            answer: How much.

        Returns:
            The total.
        '''
        time.sleep(0.2 if answer > 0 else 600)
        self.total += answer
        return self.total

    async def step(self, by: int) -> str:
        '''Multiplies the total.'''
        self.total = self.total * by // by * by
        return str(self.total)

    def get_reward(self):
        return self._asked("select 0.5")

    def _asked(self, query):
        return self.db.execute(query).fetchone()[0]

def factory():
    return Ledger()

def total(environments, **kwargs):
    return [each._asked(f"select {each.total}") for each in environments]

async def made(completions, **kwargs):
    return [type(kwargs["environments"][0]).made]

def slow(completions, **kwargs):
    time.sleep(3)
    return [1]

class Bare:
    def reset(self, **kwargs): ...
    def act(self, n: int): ...
"""


@pytest.mark.parametrize("name", ["Ledger", "factory"])
async def test_a_trl_environment_runs_unchanged(stage, project, name):
    project.write("trl_code.py", TRL)
    project.rows("train.jsonl", [{"prompt": "Count.", "start": 1, "answer": 9}])
    rewards = [{"python": "trl_code.py:total"}, {"python": "trl_code.py:made", "weight": 0}]
    task = {"environment": {"python": f"trl_code.py:{name}"}, "rewards": rewards, "timeoutSeconds": 3}
    await stage.start(task)
    assert [(each["function"]["name"], each["function"]["description"]) for each in stage.source.tools] == [
        ("add", "Adds to the total."),
        ("step", "Multiplies the total."),
    ]
    for _ in range(2):
        episode = await stage.play(call("add", answer=2) + call("step", by=3), call("step", by=0), "Nine.")
        assert observations(episode) == ["3", "9", "Error: ZeroDivisionError: integer division or modulo by zero"]
        assert (episode.reward, episode.scores) == (9.5, {"environment": 0.5, "total": 9, "made": 1}), episode.error
        assert episode.messages[0]["content"] == "Count. Begin at 1, for 9." and len(episode.sequences) == 1
        assert "Count. Begin at 1, for 9.<|im_end|>" in stage.model.prompts[0]


@pytest.mark.exhaustive
async def test_one_that_runs_out_of_time_scores_0_but_its_rewards_have_their_own_time(stage, project):
    project.write("trl_code.py", TRL)
    project.rows("train.jsonl", [{"prompt": "Count.", "start": 1, "answer": 9}])
    task = {"environment": {"python": "trl_code.py:Ledger"}, "timeoutSeconds": 2}
    rewards = [{"python": f"trl_code.py:{name}"} for name in ("total", "made", "slow")]
    await stage.start(task | {"rewards": rewards})
    assert (await stage.play("Done.")).reward == 0.5 + 1 + 1 + 1
    episode = await stage.play(call("add", answer=0))
    assert (episode.ending, episode.reward) == ("timeout", 0)


def test_check_offers_environments_only_to_the_rewards_of_such_a_task(project, chat_models):
    project.model = chat_models["chatml"]
    project.write("trl_code.py", f"{TRL}\nclass Steps:\n    def reset(self): ...\n    def step(self, reply): ...")

    def check(name):
        rewards = [{"python": "trl_code.py:total"}]
        project.manifest(tasks=[project.task(environment={"python": f"trl_code.py:{name}"}, rewards=rewards)])
        return preflight(project.job().spec, project.folder, RunFolder(project.run))

    assert len(check("Ledger").tasks[0].tools) == 2
    with pytest.raises(InputError, match="nothing supplies the parameter 'environments'"):
        check("Steps")


async def test_a_method_needs_a_docstring(project):
    project.write("trl_code.py", TRL)
    project.manifest(tasks=[project.task(environment={"python": "trl_code.py:Bare"})])
    with pytest.raises(InputError, match=r"environment\.python: act: the function needs a docstring"):
        await catalogue.load(project.job().spec, project.folder)


SCRIPT = """
PROJECT_DIR="$(pwd)"
python3 -m verl.trainer.main_ppo --config-path="$PROJECT_DIR/config" --config-name='turns' \\
    algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=2 actor_rollout_ref.model.path=org/model \\
    data.train_files=train.jsonl
"""
CONFIG = """
defaults: [ppo_trainer, _self_]
data: {max_response_length: 900}
actor_rollout_ref: {rollout: {multi_turn: {enable: True, max_assistant_turns: 5, max_user_turns: 3}}}
"""
TOOLS = """
tools:
  - class_name: verl.tools.gsm8k_tool.Gsm8kTool
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: check
        description: Checks an answer.
        parameters: {type: object, properties: {answer: {type: string}}, required: [answer]}
  - {class_name: mine.echo.Echo, config: {type: native, times: 400}}
"""
ECHO = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse

class Echo(BaseTool):
    def get_openai_tool_schema(self):
        return OpenAIFunctionToolSchema(type="function", function={"name": "echo", "description": "Echoes."})

    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=parameters["text"] * self.config["times"]), 0, {}
"""
FUNCTIONS = """
from verl.tools.function_tool import function_tool

@function_tool("twice")
def double(n: int) -> str:
    '''Doubles.

    Args:
        n: A number.
    '''
    return str(2 * n)
"""


@pytest.fixture
def imported(project, monkeypatch):
    def of(release, **keys):
        if release:
            (project.folder / "verl").symlink_to(VERL / f"verl-{release}/verl")
        overrides = [f"actor_rollout_ref.rollout.multi_turn.{key}={value}" for key, value in keys.items()]
        return document.parse(convert(project.write("run.sh", SCRIPT), overrides)[0])[0]["spec"]

    monkeypatch.chdir(project.folder)
    project.write("config/turns.yaml", CONFIG)
    of_tools = {"check": {"create_kwargs": {"ground_truth": "4"}}}
    extra = {"tools_kwargs": of_tools, "interaction_kwargs": {"name": "gsm8k", "ground_truth": "4"}}
    row = {"prompt": "2 + 2?", "data_source": "openai/gsm8k", "reward_model": {"ground_truth": "4"}}
    project.rows("train.jsonl", [row | {"extra_info": extra}])
    return of


async def run(stage, spec):
    (task,) = spec["tasks"]
    task["data"]["maxPromptTokens"] = 2000
    await stage.start(task | {"name": "t"}, sampling=spec["sampling"])


async def test_verls_own_tool_and_interaction_and_a_users_tool_run_through_the_importer(stage, project, imported):
    project.write("tools.yaml", TOOLS)
    project.write("mine/echo.py", ECHO)
    project.write("user.yaml", "interaction: [{class_name: verl.interactions.gsm8k_interaction.Gsm8kInteraction}]")
    spec = imported("0.7.0", tool_config_path="tools.yaml", interaction_config_path="user.yaml")
    assert (spec["tasks"][0]["maxTurns"], spec["sampling"]["maxResponseTokens"]) == (4, 900)
    assert spec["code"] == {"include": ["mine/echo.py"]}
    await run(stage, spec)
    episode = await stage.play("#### 5", call("check", answer="4") + call("echo", text="e"), "#### 4")
    wrong, checked, echoed = observations(episode)
    assert "incorrect" in wrong and "reward=1.0" in checked and echoed == "...(truncated)...".join(["e" * 128] * 2)
    assert (episode.reward, episode.scores["environment/turn_score"], episode.ending) == (1, 1, "stop")


async def test_verls_function_tools(stage, project, imported):
    project.write("functions.py", FUNCTIONS)
    await run(stage, imported("0.9.1", function_tool_path="functions.py"))
    episode = await stage.play(call("twice", n=2), "#### 4")
    assert (observations(episode), episode.reward) == (["4"], 1)


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (None, "import in the folder where you launch verl"),
        ("tools: {a: 1}", "should have a list `tools`"),
        ("tools: [{class_name: a.B, config: {type: mcp}}]", "add {mcp: URL}"),
        ("tools: [{class_name: a.B, config: {url: '${oc.env:URL}'}}]", "write out"),
    ],
)
def test_a_tool_config_that_cannot_be_kept_is_refused(project, imported, content, error):
    if content:
        project.write("tools.yaml", content)
    with pytest.raises(InputError, match="tool_config_path") as caught:
        imported(None, tool_config_path="tools.yaml")
    assert error in str(caught.value)
