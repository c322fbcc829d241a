"""Jobs on a real Ray cluster, each node with its own address.

Left alone, Ray asks cloud metadata services where it is, and finds its address by the route to a public host.
The bootstrap file stops the first. QUIET and START stop the second.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.support import audit, nodes, starts
from tests.support.jobs import REWARDS, until

HEAD = "10.77.0.1"
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
START = """
import sys
from ray._private import ray_constants, services
from ray.scripts import scripts
address = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER, services.node_ip_address_from_perspective = True, lambda *_: address
sys.argv += ["--node-ip-address", address, "--object-store-memory=100000000", '--resources={"TPU": 0}', "--block"]
scripts.main()
"""
RAY = str(Path(sys.executable).with_name("ray"))


def join(node, *flags):
    command = [sys.executable, "-c", START, nodes.ADDRESSES[node], "start", f"--address={HEAD}:6379", *flags]
    started = subprocess.Popen(nodes.on(node, *command), stdout=subprocess.PIPE, text=True)
    assert any("Ray runtime started" in line for line in started.stdout)


@pytest.fixture(scope="module", autouse=True)
def head():
    """It has no CPUs to give, as is usual."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        nodes.UNSHARED.mkdir(exist_ok=True)
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        for name, value in {**QUIET, "HOME": home, "RAY_TMPDIR": str(nodes.UNSHARED), "PYTHONUNBUFFERED": "1"}.items():
            patch.setenv(name, value)
        checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 1000,
            "health_check_failure_threshold": 4,
        }
        flags = ["--head", "--num-cpus=0", "--disable-usage-stats", f"--system-config={json.dumps(checks)}"]
        command = [sys.executable, "-c", START, HEAD, "start", *flags, f"--dashboard-host={HEAD}"]
        started = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert any("Ray runtime started" in line for line in started.stdout)
        patch.setenv("RAY_ADDRESS", f"{HEAD}:6379")
        yield
        started.terminate()
        started.wait()


@pytest.fixture(autouse=True)
def _two_nodes(head):
    for node in ("n1", "n2"):
        join(node, "--num-cpus=4")
    yield
    for node in nodes.ADDRESSES:
        nodes.power_off(node)


def test_a_job_gets_its_files_and_outlives_the_node_of_its_coordinator(project):
    project.manifest(trainer={"replicas": 2}, training={"steps": 3, "learningRate": 1e-3}, checkpoint={"everySteps": 1})
    project.hold_at(1)
    # The nodes see the run folder and the model, but not the manifest's folder.
    own = nodes.UNSHARED / "job"
    shutil.copytree(project.folder, own, ignore=shutil.ignore_patterns("hold"))
    (own / "rewards.py").write_text(REWARDS.replace("__file__", repr(str(project.path))))
    project.launch("run", own / "job.yaml", "--launcher=ray", "--dir=run")
    project.wait_for(project.lines)
    before = nodes.places(project)
    assert set(before.values()) == {"10.77.0.11", "10.77.0.12"}
    nodes.assert_keys_are_private()

    [lost] = (node for node, address in nodes.ADDRESSES.items() if address == before["coordinator-0"])
    nodes.power_off(lost)
    project.hold_at(None)
    project.finish()
    assert "Restarting coordinator-0: its node was lost" in (project.folder / "launcher.log").read_text()
    assert not nodes.services()
    assert [line["step"] for line in project.lines()] == [1, 2, 3]
    assert str(own / "rewards.py") in (project.run / "job.yaml").read_text()
    assert (project.run / "code/step-000001/rewards.py").exists()
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


def test_a_process_that_dies_right_after_it_is_ready_is_restarted(project):
    fault = project.write("fault/sitecustomize.py", starts.fault(project, "rollout", after="os._exit(1)"))
    project.manifest(rollout={"env": [{"name": "PYTHONPATH", "value": str(fault.parent)}]}, training={"steps": 1})
    said = project.kuberl("run", "job.yaml", "--launcher=ray", "--dir=run").stderr
    assert "Restarting rollout-0: it ended with status 1" in said
    assert [line["step"] for line in project.lines()] == [1]


def of_job():
    return json.load(urllib.request.urlopen(f"http://{HEAD}:8265/api/jobs/test"))


@pytest.mark.exhaustive
def test_as_a_ray_job_it_scales_and_stops(project):
    project.manifest(training={"steps": 9, "learningRate": 1e-3}, rollout={"replicas": 1})
    project.hold_at(1)
    project.write("rewards.py", REWARDS.replace("__file__", repr(str(project.path))))
    jobs = {"env": os.environ | {"RAY_ADDRESS": f"http://{HEAD}:8265"}, "check": True}
    entry = [*project.command, "run", "job.yaml", "--launcher=ray", f"--dir={project.run}"]
    flags = ["--no-wait", "--submission-id=test", f"--working-dir={project.folder}"]
    subprocess.run([RAY, "job", "submit", *flags, "--", *entry], **jobs)
    until(lambda: project.lines() or of_job()["status"] == "FAILED", every=0.5)
    assert project.lines(), of_job()["message"]
    project.kuberl("scale", "run", 2)
    until(lambda: project.is_ready("rollout-1"))
    assert json.loads(project.kuberl("status", "run", "--json").stdout)["state"] == "running"
    assert "serving on 10.77.0.1" in project.kuberl("logs", "run", "rollout-1").stdout
    subprocess.run([RAY, "job", "stop", "test"], **jobs)
    until(lambda: not nodes.services())
