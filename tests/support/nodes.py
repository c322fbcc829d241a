"""The nodes that tests/launchers/network.sh makes."""

import contextlib
import json
import subprocess
import urllib.parse
from pathlib import Path

import psutil

ADDRESSES = {"n1": "10.77.0.11", "n2": "10.77.0.12", "n3": "10.77.0.13"}
# Each node has an empty disk of its own here.
UNSHARED = Path("/run/unshared")


def on(node, *command):
    UNSHARED.mkdir(exist_ok=True)
    script = f'mount -t tmpfs none {UNSHARED} && hostname {node} && exec "$@"'
    return ["ip", "netns", "exec", node, "unshare", "--uts", "sh", "-c", script, "sh", *map(str, command)]


def power_off(node):
    for pid in subprocess.check_output(["ip", "netns", "pids", node]).split():
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()


def places(project):
    """The address of each process that is running."""
    path = project.run / "processes.json"
    listed = json.loads(path.read_text()) if path.exists() else []
    return {f"{each['role']}-{each['index']}": urllib.parse.urlsplit(each["metrics_url"]).hostname for each in listed}


def services():
    return [each for each in psutil.process_iter(["cmdline"]) if {"kuberl", "serve"} <= set(each.info["cmdline"] or ())]


def assert_keys_are_private():
    assert services()
    for service in services():
        assert not any("PRIVATE KEY" in word for word in [*service.cmdline(), *service.environ().values()])
        [folder] = (Path(word.partition("=")[2]) for word in service.cmdline() if word.startswith("--identity="))
        assert (folder / "tls.key").exists() and not (folder.stat().st_mode | folder.parent.stat().st_mode) & 0o077
