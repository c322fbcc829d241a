"""Episodes whose tools or environment are on an MCP or OpenEnv server."""

import sys

import pytest

from kuberl.environment.mcp_tools import McpServer
from kuberl.errors import InputError
from kuberl.runner import groups
from kuberl.spec.tasks import Tool
from tests.support.jobs import alive
from tests.support.stage import call, observations
from tests.test_episodes import CODE, tools


@pytest.fixture(autouse=True)
def _code(project):
    project.write("code.py", CODE)


MCP_SERVER = '''
import os, sys
from mcp.server import MCPServer

server, notes = MCPServer("notes"), []

@server.tool()
def note(text: str, prefix: str) -> str:
    """Keeps a note, and returns all."""
    notes.append(prefix + text)
    return f"{os.getpid()} {' '.join(notes)}"

@server.tool()
def crash() -> str:
    """Ends the server."""
    os._exit(1)

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


async def test_each_episode_has_its_own_process_of_an_mcp_command(stage, project):
    project.write("server.py", MCP_SERVER)
    await stage.start(tools({"mcp": "server.py", "args": {"prefix": "-"}}))
    assert list(stage.source.tools[0]["function"]["parameters"]["properties"]) == ["text"]
    for _ in range(2):
        first, second, wrong = observations(
            await stage.play(call("note", text="a"), call("note", text="b\ud83d"), call("note"), "Done.")
        )
        assert second == f"{first} -b?" and first.endswith(" -a") and wrong.startswith("Error:")
        assert not alive(int(first.split()[0]))
    assert "cannot be reached" in (await stage.play(call("crash"))).error


async def test_one_tool_of_an_mcp_server_at_a_url(stage, project, server):
    url = server(sys.executable, project.write("server.py", MCP_SERVER))
    await stage.start(tools({"mcp": f"{url}/mcp", "name": "note"}))
    said, refused = observations(await stage.play(call("note", text="a", prefix="+"), call("crash"), "Done."))
    assert said.endswith(" +a") and "The tools are: note." in refused


GUARDED_MCP_SERVER = '''
import pathlib, sys, uvicorn
from mcp.server import MCPServer
from mcp.types import EmbeddedResource, TextResourceContents
from starlette.responses import HTMLResponse

server, refusals = MCPServer("guarded"), pathlib.Path(__file__).with_name("refusals")

@server.tool()
def page() -> EmbeddedResource:
    """Gives a page."""
    return EmbeddedResource(type="resource", resource=TextResourceContents(uri="file:///a", text="The text."))

inner = server.streamable_http_app()

async def app(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    status = scope["type"] == "http" and headers.get(b"authorization") != b"Bearer k" and 401
    if headers.get(b"mcp-method") == b"tools/call" and (left := refusals.read_text().split()):
        status = int(left.pop())
        refusals.write_text(" ".join(left))
    await (HTMLResponse("No.", status) if status else inner)(scope, receive, send)

uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
'''


async def test_an_mcp_servers_refusal_is_never_an_observation(stage, project, server, monkeypatch):
    monkeypatch.setattr(groups, "OUTAGE_PAUSES", [0] * 6)
    url = server(sys.executable, project.write("server.py", GUARDED_MCP_SERVER))
    tool = {"mcp": f"{url}/mcp", "headersEnv": {"Authorization": "MCP_AUTH"}}
    for settings, message in (({"mcp": tool["mcp"]}, "HTTP 401.*headersEnv"), (tool, "MCP_AUTH is not set")):
        with pytest.raises(InputError, match=message):
            await McpServer(Tool(**settings), project.folder).schemas("")
    monkeypatch.setenv("MCP_AUTH", "Bearer k")
    await stage.start(tools(tool))
    project.write("refusals", "401 429 503 404 400 200")
    assert observations(await stage.play(call("page"), "Done.")) == ["The text."]
    assert not (project.folder / "refusals").read_text()
    project.write("refusals", "503 " * 7)
    episode = await stage.play(call("page"), "Done.")
    assert episode.reward is None and "HTTP 503" in episode.error


OPENENV_SERVER = """
import sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

PINGS = {"ws_ping_interval": 0.2, "ws_ping_timeout": 2}

class Move(Action):
    steps: int

class Place(Observation):
    text: str

class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, goal=0):
        self.left = goal
        return Place(text=f"seed {seed}")

    def step(self, action):
        self.left -= action.steps
        return Place(text=f"{self.left} to go", reward=float(not self.left), done=not self.left)

uvicorn.run(create_fastapi_app(Walk, Move, Place, max_concurrent_envs=2), port=int(sys.argv[1]), **PINGS)
"""


async def test_an_openenv_server_with_fewer_places_than_episodes(stage, project, server, openenv_python):
    url = server(openenv_python, project.write("walk.py", OPENENV_SERVER))
    await stage.start({"environment": {"openenv": url, "args": {"goal": 4}}})
    episodes = await stage.group(lambda _: 'I go {"steps": 2}.', 5)
    assert [(observations(each), each.reward) for each in episodes] == [(["2 to go"], 1)] * 5
    assert len({each.messages[1]["content"] for each in episodes}) == 1
    stage.model.pause = 3
    assert (await stage.play('{"steps": 4}')).reward == 1
    stage.model.pause = 0
    missing, invalid = observations(await stage.play("two", '{"steps": "far"}', '{"steps": 4}'))
    assert missing.startswith("Error: no JSON object") and "valid integer" in invalid
