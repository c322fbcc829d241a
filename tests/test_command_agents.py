"""Agents that are programs."""

import asyncio
import io
import json
import sys
import tarfile

import psutil
import pytest

from kuberl.environment import catalogue
from kuberl.errors import InputError
from kuberl.launch import bundle
from tests.support.jobs import alive, until

# It asks once, and then runs the model's reply as a line of its own.
AGENT = """
import json, os, pathlib, subprocess, sys, time, urllib.request

row, messages = json.load(sys.stdin), json.load(open(os.environ["KUBERL_MESSAGES_FILE"]))
key = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
asked = urllib.request.Request(url, json.dumps({"messages": messages}).encode(), key)

def daemon():
    child = "import os, time; os.setsid(); os.fork() and os._exit(0)"
    child += "; open('pids', 'a').write(f'{os.getpid()} '); time.sleep(600)"
    subprocess.run([sys.executable, "-c", child])
    while not pathlib.Path("pids").exists() or not pathlib.Path("pids").read_text():
        time.sleep(0.01)

exec(json.load(urllib.request.urlopen(asked))["content"][0]["text"])
"""


async def start(stage, **task):
    stage.project.write("agent.py", AGENT)
    await stage.start({"agent": {"command": [sys.executable, "agent.py", "$HOME; x"]}} | task)


async def test_it_gets_the_row_as_data_and_its_last_line_may_be_the_reward(stage, project):
    row = {"prompt": "$(touch shell) `touch shell` é", "more": "x" * 200_000}
    project.rows("train.jsonl", [row])
    await start(stage, systemPrompt="Rules.")
    episode = await stage.play("json.dump([row, sys.argv[1:]], open('got', 'w')); print('x' * 10**6); print(' 0.5\\n')")
    assert episode.reward == 0.5 and "Rules." in stage.model.prompts[0]
    assert json.loads((project.folder / "got").read_text()) == [row, ["$HOME; x"]]
    assert not (project.folder / "shell").exists()
    episode = await stage.play("print(json.dumps({'reward': 2, 'steps': 3, 'note': 'a'}))")
    assert episode.scores == {"agent": 2, "agent/steps": 3}
    errors = {
        "print('Done: 1')": "no reward applied",
        "print(1); print({})": "no reward applied",
        "print('nan')": "print a finite number",
        "print(1); 1 / 0": "status 1:\nTraceback",
        "os.abort()": "status 134",
    }
    for reply, error in errors.items():
        assert error in (await stage.play(reply)).error


async def test_all_that_it_started_ends_with_the_episode(stage, project):
    await start(stage, timeoutSeconds=4)
    pids = project.folder / "pids"
    for reply, ending in (("daemon(); print(1)", "stop"), ("daemon(); time.sleep(600)", "timeout")):
        assert (await stage.play(reply)).ending == ending
        await asyncio.to_thread(until, lambda: not alive(int(pids.read_text())), 30)
        pids.unlink()
    playing = asyncio.create_task(stage.play("daemon(); time.sleep(600)"))
    pid = int(await asyncio.to_thread(until, lambda: pids.exists() and pids.read_text()))
    psutil.Process(pid).parent().parent().kill()  # its worker
    await asyncio.to_thread(until, lambda: not alive(pid), 30)
    playing.cancel()


@pytest.mark.parametrize(
    ("agent", "error"),
    [
        ({"command": "no-such-program"}, "agent.command: there is no program 'no-such-program'"),
        ({"command": "./agent.py"}, "make it executable"),
        ({"command": "sh agnet.sh"}, "agnet.sh: no such file"),
        ({"command": "sh a && sh b"}, "no shell runs it"),
        ({"command": "sh 'a"}, "cannot be split"),
        ({"command": []}, "agent.command"),
        ({"command": 1}, "agent.command"),
        ({"command": "sh", "args": {"a": 1}}, "has no effect with a command"),
        ({"command": "sh", "python": "a.py:b"}, "exactly one of python, command"),
    ],
)
async def test_what_cannot_run_is_refused_at_the_start(project, agent, error):
    project.write("agent.py", AGENT)
    project.manifest(tasks=[project.task(agent=agent)])
    with pytest.raises(InputError, match=error):
        await catalogue.load(project.job().spec, project.folder)


def test_its_files_go_to_the_cluster_and_stay_executable(project):
    project.write("bin/run", "#!/bin/sh").chmod(0o755)
    project.write("agent.py", "import helper")
    project.write("helper.py", "")
    project.manifest(model={"name": "a/b"}, tasks=[project.task(agent={"command": "bin/run agent.py --fast"})])
    files = bundle.collect(project.job().spec, project.folder).files
    with tarfile.open(fileobj=io.BytesIO(bundle.pack(files))) as archive:
        modes = {each.name: each.mode for each in archive}
    assert modes.items() >= {"bin/run": 0o755, "agent.py": 0o644, "helper.py": 0o644}.items()
