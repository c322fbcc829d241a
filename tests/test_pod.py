import signal
import subprocess
import sys

from kuberl import restarts
from kuberl.launch import pod

RANK = """
import http.server, os, signal

class Probe(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Probe)
print(server.server_port, flush=True)
for _ in range(10):
    server.handle_request()
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_rank_that_the_kubelet_does_not_probe_is_ended_when_it_freezes(monkeypatch):
    monkeypatch.setattr(restarts, "FROZEN_SECONDS", 3)
    with subprocess.Popen([sys.executable, "-c", RANK], stdout=subprocess.PIPE) as rank:
        pod._end_if_frozen(rank, "127.0.0.1", int(rank.stdout.readline()))
    assert rank.returncode == -signal.SIGKILL
