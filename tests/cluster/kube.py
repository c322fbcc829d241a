"""A real cluster, driven as a user would: by kubectl and helm."""

import contextlib
import functools
import io
import json
import os
import subprocess
import tarfile
import uuid
from pathlib import Path

import pytest

from kuberl import __version__
from tests.support import jobs

CHART = Path(__file__).parents[2] / "charts/kuberl"
SYSTEM = "kuberl-system"
REGISTRY = os.environ.get("KUBERL_TEST_REGISTRY", "localhost")
TAG = os.environ.get("KUBERL_TEST_TAG", __version__)
# Keeps a role's pods off every node, where a test does not need them to run.
PARKED = {"podTemplate": {"spec": {"nodeSelector": {"kuberl.dev/test": "nowhere"}}}}
ROLES = ("coordinator", "trainer", "broadcast", "rollout", "reward")
# Where the tests run, in the cluster that the suite starts. A test that uses this or its nodes is skipped in any other.
HOST = "10.244.0.1"
IS_OWN = TAG in ("thin", "built")
needs_own_cluster = pytest.mark.skipif(not IS_OWN, reason="must run inside the cluster that the suite starts")
# Pods that only take their place.
_SLEEP = {"name": "main", "command": ["sleep", "600"], "args": []}
IDLE = {"podTemplate": {"spec": {"containers": [_SLEEP], "terminationGracePeriodSeconds": 0}}}
until = functools.partial(jobs.until, every=0.5)


def run(*command, stdin=None, fails=False):
    """The command's output, or its error if it is meant to fail."""
    content = stdin if stdin is None or isinstance(stdin, bytes) else json.dumps(stdin).encode()
    env = os.environ | {"KUBECONFIG": os.environ["KUBERL_TEST_KUBECONFIG"]}
    result = subprocess.run(list(map(str, command)), input=content, capture_output=True, env=env, timeout=400)
    assert bool(result.returncode) == fails, f"{command}: {result.stdout[-2000:]}\n{result.stderr.decode()}"
    return result.stderr if fails else result.stdout


def kubectl(*args, **options):
    return run("kubectl", *args, **options).decode()


def install(*settings, chart=CHART, **options):
    values = [f"images.registry={REGISTRY}", "operator.resyncSeconds=5", "operator.replicas=1", *settings]
    flags = [f"--set-string=images.tag={TAG}", *(f"--set={value}" for value in values)]
    return run(
        "helm", "upgrade", "--install", "kuberl", chart, "-n", SYSTEM, "--wait", "--timeout=2m", *flags, **options
    ).decode()


@contextlib.contextmanager
def cordoned(node):
    kubectl("cordon", node)
    try:
        yield
    finally:
        kubectl("uncordon", node)


@contextlib.contextmanager
def silent(node):
    """Its pods run on, and can still write to the volumes."""
    run("ip", "link", "set", node, "down")
    try:
        yield
    finally:
        run("ip", "link", "set", node, "up")
        kubectl("wait", f"node/{node}", "--for=condition=Ready", "--timeout=120s")


def make_namespace(name, level="restricted"):
    labels = {"pod-security.kubernetes.io/enforce": level}
    kubectl(
        "apply", "-f-", stdin={"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    )
    until(lambda: kubectl("get", "serviceaccount/default", "-n", name, "--ignore-not-found"))


class Disk:
    """A folder that the nodes share, behind every test's volume, and a pod through which to reach it."""

    FOLDER, NAMESPACE = "/var/lib/kuberl-test", "kuberl-test-disk"

    def __init__(self):
        make_namespace(self.NAMESPACE, "privileged")
        container = {
            "name": "disk",
            "image": f"{REGISTRY}/kuberl-cpu:{TAG}",
            "command": ["sleep", "86400"],
            "securityContext": {"runAsUser": 0},
            "volumeMounts": [{"name": "disk", "mountPath": "/disk"}],
        }
        volume = {"name": "disk", "hostPath": {"path": self.FOLDER, "type": "DirectoryOrCreate"}}
        spec = {"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": 0}
        spec |= {"nodeName": "node1"} if IS_OWN else {}  # the tests harm node2
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "disk"}, "spec": spec}
        kubectl("apply", "-n", self.NAMESPACE, "-f-", stdin=pod)
        kubectl("wait", "-n", self.NAMESPACE, "--for=condition=Ready", "pod/disk", "--timeout=120s")

    def sh(self, script, stdin=b""):
        return run("kubectl", "exec", "-i", "-n", self.NAMESPACE, "disk", "--", "sh", "-ec", script, stdin=stdin)

    def put(self, folder, files):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, path in files.items():
                archive.add(path, name)
        self.sh(f"mkdir -p /disk/{folder}; cd /disk/{folder}; tar x; chmod -R a+rwX .", packed.getvalue())

    def fetch(self, folder, target):
        target.mkdir(exist_ok=True)
        run("tar", "x", "-C", target, stdin=self.sh(f"tar c -C /disk/{folder} ."))


class Space:
    """A namespace under Pod Security `restricted`, with one RLJob, named `test`."""

    def __init__(self, disk=None):
        self.name, self.disk = f"kuberl-test-{uuid.uuid4().hex[:6]}", disk
        self._volumes = []
        make_namespace(self.name)

    def kubectl(self, *args, **options):
        return kubectl("-n", self.name, *args, **options)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o=json"))

    def make(self, version, kind, name, **content):
        self.kubectl("apply", "-f-", stdin={"apiVersion": version, "kind": kind, "metadata": {"name": name}, **content})

    def volume(self, mode, claim="", folder=""):
        """Of a storage class that is named for the namespace. It may be kept for one claim."""
        place = {"hostPath": {"path": f"{Disk.FOLDER}/{self.name}/{folder}"}, "capacity": {"storage": "1Ti"}}
        place |= {"claimRef": {"namespace": self.name, "name": claim}} if claim else {}
        self._volumes.append(name := self.name + folder)
        self.make("v1", "PersistentVolume", name, spec={**place, "accessModes": [mode], "storageClassName": self.name})

    def claim(self, mode="ReadWriteMany"):
        spec = {"accessModes": [mode], "storageClassName": self.name, "resources": {"requests": {"storage": "1Gi"}}}
        self.make("v1", "PersistentVolumeClaim", "data", spec=spec)

    def mount(self, files):
        """A bound claim, `data`, with these files on it."""
        self.disk.put(self.name, files)
        self.volume("ReadWriteMany")
        self.claim()

    def apply(self, *flags, fails=False, name="test", **sections):
        task = {"name": "t", "data": {"path": "/data/train.jsonl"}, "rewards": [{"builtin": "exact"}]}
        spec = {"model": {"name": "/data/model"}, "tasks": [task], "training": {"steps": 3}}
        spec |= {"storage": {"claimName": "data"}, "mounts": [{"claimName": "data", "path": "/data"}]} | sections
        job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": spec}
        return self.kubectl("apply", "-f-", *flags, stdin=job, fails=fails)

    def apply_parked(self, **sections):
        """Only the roles that are given run."""
        return self.apply(**dict.fromkeys(ROLES, PARKED) | sections)

    def patch(self, fails=False, **spec):
        return self.kubectl("patch", "rljob/test", "--type=merge", "-p", json.dumps({"spec": spec}), fails=fails)

    def status(self):
        """Empty until the operator has seen the latest edit."""
        job = self.get("rljob/test")
        status = job.get("status", {})
        if status.get("observedGeneration") != job["metadata"]["generation"]:
            return {}
        return status | {"reason": next(each["reason"] for each in status["conditions"] if each["type"] == "Ready")}

    def wait(self, **wanted):
        """For a status with these values, or with values that these functions accept."""

        def reached():
            status = self.status()
            if all(
                key in status and (v(status[key]) if callable(v) else status[key] == v) for key, v in wanted.items()
            ):
                return status
            assert status.get("phase") != "Failed", status["message"]
            return None

        return until(reached)

    def pods(self):
        """Those that are neither ended nor going, by role and index."""
        return {
            f"{labels['kuberl.dev/role']}-{labels['kuberl.dev/index']}": pod
            for pod in self.get("pods")["items"]
            if (labels := pod["metadata"].get("labels"))
            and "deletionTimestamp" not in pod["metadata"]
            and pod["status"]["phase"] in ("Pending", "Running")
        }

    def names(self):
        return {place: pod["metadata"]["name"] for place, pod in self.pods().items()}

    def nodes(self):
        return {place: pod["spec"].get("nodeName") for place, pod in self.pods().items()}

    def events(self):
        events = self.get("events", "--field-selector=involvedObject.kind=RLJob")["items"]
        return {event["reason"]: event["message"] for event in events}

    def assert_the_journal_is_whole(self):
        """Each step so far has one line, and one file."""
        run = f"/disk/{self.name}/{self.name}/test"
        recorded = [json.loads(line)["step"] for line in self.disk.sh(f"cat {run}/metrics.jsonl").splitlines()]
        journalled = self.disk.sh(f"cd {run}/journal; ls step-*").decode().split()
        assert recorded == list(range(1, len(recorded) + 1)) and len(journalled) >= len(recorded)
        assert journalled == [f"step-{step:06d}.parquet" for step in range(1, len(journalled) + 1)]

    def describe(self):
        text = self.kubectl("get", "rljobs,pods,pvc", "-o=wide") + self.kubectl("events")[-3000:]
        text += self.kubectl("logs", "-l", "kuberl.dev/job", "--prefix", "--tail=15", "--ignore-errors")
        return text + kubectl("logs", "-n", SYSTEM, "-l", "app.kubernetes.io/name=kuberl-operator", "--tail=30")

    def close(self):
        self.kubectl("delete", "rljobs", "--all")
        kubectl("delete", f"namespace/{self.name}", *(f"pv/{name}" for name in self._volumes), "--wait=false")
