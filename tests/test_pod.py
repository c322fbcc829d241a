import json
import signal
import subprocess
import sys

import pytest

from kuberl import restarts
from kuberl.errors import InputError
from kuberl.launch import pod, pod_check
from kuberl.spec.flags import ServeFlags

RANK = """
import http.server, os, pathlib, signal, sys

class Probe(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Probe)
print(server.server_port, flush=True)
pathlib.Path(sys.argv[1]).touch()
for _ in range(int(sys.argv[2])):
    server.handle_request()
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.parametrize("answers", [0, 10])
def test_a_rank_that_the_kubelet_does_not_probe_is_ended_when_it_freezes(monkeypatch, tmp_path, answers):
    monkeypatch.setattr(restarts, "FROZEN_SECONDS", 3)
    with subprocess.Popen(
        [sys.executable, "-c", RANK, tmp_path / "ready", str(answers)], stdout=subprocess.PIPE
    ) as rank:
        pod._end_if_frozen(rank, "127.0.0.1", int(rank.stdout.readline()), tmp_path / "ready")
    assert rank.returncode == -signal.SIGKILL


def test_the_check_loads_a_roles_code_only_if_that_role_is_set_up_like_the_coordinator(project):
    project.write("rewards.py", "import only_in_the_rewards_image")
    flags = ServeFlags("coordinator", job=project.path, manifest_folder=project.folder, dir=str(project.run))
    with pytest.raises(InputError, match="only_in_the_rewards_image"):
        pod_check.check(flags)
    project.manifest(reward={"image": "theirs"}, trainer={"gpus": 4}, rollout={"gpus": 1})
    needs = {each["role"]: each for each in json.loads(pod_check.check(flags))}
    assert needs.keys() == {"trainer", "broadcast", "rollout"} and needs["trainer"]["disk"] == 0
    assert needs["trainer"]["memory"] > 3 * needs["broadcast"]["memory"] > 0
