"""The operator with many jobs, in the test cluster: `make bench-operator`. The jobs' pods are made but not scheduled.

Times and writes come from the API server's audit log, and memory from the operator's process.
"""

import asyncio
import json
import os
import statistics
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from kuberl.cluster import api
from tests.cluster import kube

PRESENT, PROBES, JOBS = 200, 100, 1000
RESYNC_SECONDS = 60
# Five pods, a Service, two Secrets and two NetworkPolicies.
CHILDREN = 10
# No scheduler has this name, so the operator does not share two cores with one that retries 5,000 pods.
UNSCHEDULED = {"podTemplate": {"spec": {"schedulerName": "nobody"}}}


class Audit:
    """The operator's writes."""

    def __init__(self) -> None:
        self._log = Path(os.environ["S"], "logs/audit.log").open()  # noqa: SIM115
        self.writes = 0
        self.made: dict[str, dict[str, float]] = defaultdict(dict)  # by job and child

    def read(self) -> None:
        while (line := self._log.readline()).endswith("\n"):
            entry = json.loads(line)
            self.writes += 1
            subject = entry["objectRef"]
            if entry["responseStatus"]["code"] == 201 and subject["resource"] != "events":
                when = datetime.fromisoformat(entry["stageTimestamp"]).timestamp()
                self.made[subject["name"].partition("-")[0]][subject["name"]] = when
        self._log.seek(self._log.tell() - len(line))


def operator_figure(name: str) -> float:
    pod = json.loads(kube.kubectl("get", "pods", "-n", kube.SYSTEM, "-o=json"))["items"][0]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
    text = kube.kubectl(
        "get", f"--raw=/api/v1/namespaces/{kube.SYSTEM}/pods/{pod['metadata']['name']}:8080/proxy/metrics"
    )
    return next(float(line.split()[-1]) for line in text.splitlines() if line.startswith(name))


def peak_memory() -> float:
    command = ("exec", "-n", kube.SYSTEM, "deploy/kuberl-operator", "--", "grep", "VmHWM", "/proc/1/status")
    return int(kube.kubectl(*command).split()[1]) / 1024


async def measure(cluster: api.Api, namespace: str) -> None:
    audit, applied = Audit(), {}

    async def apply(number: int) -> None:
        task = {"name": "t", "data": {"path": "x"}, "rewards": [{"builtin": "math"}]}
        spec = {"model": {"name": "m"}, "tasks": [task], "training": {"steps": 1}, "storage": {"claimName": "data"}}
        names = {"name": f"job{number}", "namespace": namespace}
        applied[names["name"]] = time.time()
        job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": names}
        await cluster.apply(job | {"spec": spec | dict.fromkeys(kube.ROLES, UNSCHEDULED)})

    async def settled() -> float:
        """When every child existed and the operator had last written."""
        deadline, last_write, writes = time.time() + 1800, time.time(), -1
        while time.time() < last_write + 10 or any(len(audit.made[job]) < CHILDREN for job in applied):
            assert time.time() < deadline, "it did not settle"
            await asyncio.sleep(0.5)
            audit.read()
            if audit.writes != writes:
                last_write, writes = time.time(), audit.writes
        return last_write

    for number in range(PRESENT):
        await apply(number)
    await settled()
    for number in range(PRESENT, PRESENT + PROBES):
        await apply(number)
        await asyncio.sleep(1)
    await settled()
    delays = [max(audit.made[job].values()) - applied[job] for job in list(applied)[PRESENT:]]
    p99 = statistics.quantiles(delays, n=100, method="inclusive")[98]
    print(f"apply to last child, {PROBES} jobs at one a second with {PRESENT} present: ", end="")
    print(f"median {statistics.median(delays):.2f} s, p99 {p99:.2f} s", flush=True)

    kube.kubectl("delete", f"--raw=/apis/kuberl.dev/v1alpha1/namespaces/{namespace}/rljobs")
    for group, kinds in {"api/v1": "pods services secrets", "apis/networking.k8s.io/v1": "networkpolicies"}.items():
        for kind in kinds.split():
            kube.kubectl("delete", f"--raw=/{group}/namespaces/{namespace}/{kind}")
    applied.clear()
    await settled()
    started, cpu = time.time(), operator_figure("process_cpu_seconds_total")
    for number in range(JOBS):
        await apply(1000 + number)
    seconds = await settled() - started
    cpu = operator_figure("process_cpu_seconds_total") - cpu
    print(f"{JOBS} jobs applied at once settle in {seconds:.0f} s ({cpu:.0f} s of the operator's CPU)", flush=True)

    writes, cpu = audit.writes, operator_figure("process_cpu_seconds_total")
    await asyncio.sleep(2 * RESYNC_SECONDS)
    audit.read()
    cpu = operator_figure("process_cpu_seconds_total") - cpu
    print(f"writes in {2 * RESYNC_SECONDS} s with nothing changing: {audit.writes - writes} ({cpu:.1f} s of CPU)")
    print(f"peak resident memory: {peak_memory():.0f} MiB")


async def main() -> None:
    kube.make_namespace(kube.SYSTEM)
    kube.install(f"operator.resyncSeconds={RESYNC_SECONDS}")
    space = kube.Space()
    space.volume("ReadWriteMany")
    space.claim()
    async with api.connect("benchmark") as cluster:
        await measure(cluster, space.name)


if __name__ == "__main__":
    asyncio.run(main())
