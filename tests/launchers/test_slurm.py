"""Jobs under a real slurmctld and two slurmd, each node with its own address."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import audit, nodes
from tests.support.jobs import until

SLURM = Path(__file__).parents[2] / ".cache/slurm/usr"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={controller}(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MailProg=/bin/true
GresTypes=gpu
PluginDir={libraries}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=n[1-2] CPUs=8 RealMemory=8000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def shown(job):
    return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job)))


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    folder, [libraries] = tmp_path_factory.mktemp("slurm"), SLURM.glob("lib/*/slurm-wlm")
    settings = {"controller": os.uname().nodename, "libraries": libraries, "folder": folder}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(**settings))
    for index in range(4):
        os.mknod(folder / f"gpu{index}", 0o20666, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3] Flags=nvidia_gpu_env\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which nothing uses; v2 would want systemd
    # A daemon knows by its own name that it is one, and else ignores the GPUs.
    for name in ("slurmctld", "slurmd", "slurmstepd"):
        (folder / name).symlink_to(SLURM / f"sbin/{name}-wlm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("LD_LIBRARY_PATH", f"{libraries}:{libraries.parent}")
        patch.setenv("PATH", f"{SLURM}/bin", prepend=":")
        daemons = [subprocess.Popen([folder / "slurmctld", "-D"], stderr=subprocess.DEVNULL)]
        for node in ("n1", "n2"):
            command = nodes.on(node, folder / "slurmd", "-D", "-N", node, "-d", folder / "slurmstepd")
            daemons.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        until(
            lambda: subprocess.run(["sinfo", "-hNp", "main", "-o%t"], capture_output=True).stdout == b"idle\nidle\n", 60
        )
        yield
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


@pytest.fixture(autouse=True)
def _empty_queue():
    yield
    slurm("scancel", "--user=root")
    until(lambda: not slurm("squeue", "--noheader"), every=0.5)


def submit(project, *flags, folder="run"):
    return project.kuberl("submit", "job.yaml", "--launcher=slurm", "--no-check", "--dir", folder, "--", *flags)


def status(project):
    return json.loads(project.kuberl("status", project.run, "--json").stdout)


def wait_for(project, job, condition):
    def check():
        # Read first: the job may meet the condition and end between the two reads.
        ended = shown(job)["JobState"] in ("FAILED", "COMPLETED", "CANCELLED")
        met = condition()
        assert met or not ended, project.logs()
        return met

    until(check, every=0.3)


def release(job):
    """Slurm holds a requeued job back for two minutes."""
    until(lambda: shown(job)["JobState"] == "PENDING", every=0.3)
    slurm("scontrol", "update", f"job={job}", "StartTime=now")


def test_a_job_across_nodes_outlives_a_killed_replica_and_its_time_limit(project):
    project.manifest(trainer={"replicas": 2}, training={"steps": 5, "learningRate": 1e-3})
    project.hold_at(1)
    job = submit(project, "--time=60", "--hold").stdout.strip()
    assert shown(job)["NumNodes"] == "2-2" and status(project)["state"] == "pending"
    again = project.kuberl("submit", "job.yaml", "--launcher=slurm", "--dir=run", status=2)
    assert f"Slurm job {job} is using it" in again.stderr
    manifest = project.path.read_text()
    project.write("job.yaml", "edited for the next job")
    slurm("scontrol", "release", job)
    wait_for(project, job, project.lines)
    project.write("job.yaml", manifest)
    places = nodes.places(project)
    assert {places["trainer-0"], places["trainer-1"]} == {"10.77.0.11", "10.77.0.12"} == set(places.values())
    nodes.assert_keys_are_private()

    os.kill(project.pids()["rollout-0"], signal.SIGKILL)
    project.hold_at(2)
    wait_for(project, job, lambda: len(project.lines()) == 2)
    assert "rollout-0: it was ended by SIGKILL" in status(project)["last_restart"]
    assert "serving on 10.77.0.1" in project.kuberl("logs", "run", "trainer-1").stdout

    # Slurm's own notice, since less than five minutes are then left.
    slurm("scontrol", "update", f"job={job}", "TimeLimit=5")
    wait_for(project, job, lambda: shown(job)["Restarts"] == "1")
    assert (project.run / "checkpoints/step-000002").exists() and status(project)["state"] == "pending"
    slurm("scontrol", "update", f"job={job}", "TimeLimit=60")
    project.hold_at(None)
    release(job)
    wait_for(project, job, lambda: shown(job)["JobState"] == "COMPLETED")
    assert [line["step"] for line in project.lines()] == [1, 2, 3, 4, 5] and not nodes.services()
    assert status(project)["state"] == "complete" and project.kuberl("report", "run", "--to=report.html")
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_a_preempted_job_saves_and_goes_on_and_a_cancelled_one_leaves_nothing(project):
    project.manifest(training={"steps": 9, "learningRate": 1e-3}, checkpoint={"everySteps": 100})
    project.hold_at(1)
    job = submit(project, "--nodes=2").stdout.strip()
    wait_for(project, job, project.lines)
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--mem=1", "--output=/dev/null", "--wrap=true")
    wait_for(project, job, lambda: shown(job)["Restarts"] == "1")
    assert (project.run / "checkpoints/step-000001").exists()
    project.hold_at(2)
    release(job)
    wait_for(project, job, lambda: len(project.lines()) == 2)
    project.kuberl("scale", "run", 2)
    wait_for(project, job, lambda: project.is_ready("rollout-1"))
    assert nodes.places(project)["rollout-0"] != nodes.places(project)["rollout-1"]
    project.kuberl("scale", "run", 1)
    wait_for(project, job, lambda: "rollout-1" not in slurm("squeue", "--steps", "--format=%j"))
    running = [each for service in nodes.services() for each in (service, *service.children(recursive=True))]
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "--noheader"), every=0.3)
    assert not psutil.wait_procs(running, 10)[1] and shown(job)["JobState"] == "CANCELLED"
    assert status(project)["state"] == "stopped"


def test_a_folder_that_the_nodes_do_not_share_is_reported(project):
    command = [*project.command, "run", project.path, "--launcher=slurm", f"--dir={nodes.UNSHARED}/run"]
    result = subprocess.run(["salloc", "--nodes=2", *command], capture_output=True, text=True)
    assert result.returncode == 2 and re.search(r"10.77.0.1\d, does not share this folder", result.stderr), (
        result.stderr
    )
    assert not nodes.services()


def test_gpus_are_asked_for_and_handed_out(project):
    """Slurm's GPUs here are mere device files, so each service is ended as soon as it has started."""
    project.manifest(trainer={"gpus": 4}, rollout={"replicas": 3, "gpus": 1})
    job = submit(project, "--hold").stdout.strip()
    assert (shown(job)["NumNodes"], shown(job)["TresPerNode"]) == ("2-2", "gres:gpu:4")
    command = ["salloc", "--nodes=2", "--gpus=8", sys.executable, "-m", "tests.launchers.test_slurm", project.path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert json.loads(result.stdout or "{}") == {
        "coordinator-0": "",
        **{f"trainer-{rank}": "n1 0,1,2,3" for rank in range(4)},
        "broadcast-0": "",
        "rollout-0": "n2 0",
        "rollout-1": "n2 1",
        "rollout-2": "n2 2",
        "reward-0": "",
    }, result.stderr
    project.manifest(trainer={"gpus": 8})
    refused = project.kuberl("submit", "job.yaml", "--launcher=slurm", "--dir=other", status=2)
    assert "spec.trainer.gpus: a replica needs 8 GPUs on one node, and these nodes have 4" in refused.stderr


async def gpus_of_each(path):
    from kuberl.launch.slurm import Slurm
    from kuberl.launch.spread import SpreadJob
    from kuberl.runs.folder import RunFolder
    from kuberl.spec import manifest

    job, found = manifest.load(path), {}
    spread = SpreadJob(job, job.spec, path.parent, RunFolder(path.with_name("started")), Slurm())
    for process in spread.processes:
        process.start("gang", ())
    while waiting := [each for each in spread.processes if each.name not in found]:
        for process in waiting:
            assert process.status() is None, process.error()
            if process.pid:
                env = psutil.Process(process.pid).environ()
                found[process.name] = (gpus := env["CUDA_VISIBLE_DEVICES"]) and f"{env['SLURMD_NODENAME']} {gpus}"
                process.kill()
        await asyncio.sleep(0.05)
    await spread.close()
    return found


if __name__ == "__main__":
    print(json.dumps(asyncio.run(gpus_of_each(Path(sys.argv[1])))))
