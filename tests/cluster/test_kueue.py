"""Jobs under the real Kueue. $KUBERL_TEST_KUEUE is a checkout of it, with its program built as `kueue`."""

import base64
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cluster import kube
from tests.cluster.kube import IDLE, ROLES, until

KUEUE = Path(os.environ.get("KUBERL_TEST_KUEUE", ""))
VERSION = "kueue.x-k8s.io/v1beta2"
pytestmark = [kube.needs_own_cluster, pytest.mark.skipif(not (KUEUE / "kueue").is_file(), reason="needs Kueue")]
READY_SECONDS = 75
SLOW_TRAINER = """
import sys, time
if "trainer" in sys.orig_argv:
    from kuberl.trainer import learner
    learner.Learner.__init__ = lambda *_: time.sleep(900)
"""


@pytest.fixture(scope="module", autouse=True)
def kueue(disk, tmp_path_factory):
    """It runs beside the API server, which calls its webhooks by address."""
    folder, parts = tmp_path_factory.mktemp("kueue"), KUEUE / "config/components"
    names = ["-subj", "/CN=kueue", "-addext", f"subjectAltName=IP:{kube.HOST}"]
    kube.run("openssl", "req", "-x509", "-nodes", *names, "-keyout", folder / "tls.key", "-out", folder / "tls.crt")
    settings = {
        "apiVersion": f"config.{VERSION}",
        "kind": "Configuration",
        "namespace": "default",
        "webhook": {"host": kube.HOST, "port": 9443, "certDir": str(folder)},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "integrations": {"frameworks": ["pod"]},
        "waitForPodsReady": {"timeout": f"{READY_SECONDS}s", "requeuingStrategy": {"backoffBaseSeconds": 1}},
        "featureGates": {"VisibilityOnDemand": False},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    hooks = list(filter(None, yaml.safe_load_all((parts / "webhook/manifests.yaml").read_text())))
    for each in hooks:
        each["webhooks"] = [hook for hook in each["webhooks"] if hook["name"][1:] in ("pod.kb.io", "workload.kb.io")]
        for hook in each["webhooks"]:
            url = f"https://{kube.HOST}:9443{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {
                "url": url,
                "caBundle": base64.b64encode((folder / "tls.crt").read_bytes()).decode(),
            }
    listed = {"apiVersion": "v1", "kind": "List", "items": hooks}
    kube.kubectl("apply", "--server-side", "-f", parts / "crd/bases")
    kube.kubectl("wait", "--for=condition=Established", "-f", parts / "crd/bases")
    env = os.environ | {"KUBECONFIG": os.environ["KUBERL_TEST_KUBECONFIG"]}
    # It reads its metrics' certificate from a fixed path, so it gets an /etc of its own.
    own_etc = f"mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics && ln -s {folder} /etc/kueue/metrics/certs"
    command = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'{own_etc} && exec "$@"',
        "sh",
        KUEUE / "kueue",
        "--config",
        folder / "config.yaml",
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=env, stderr=log) as process,
    ):
        try:
            until(lambda: "Serving webhook server" in (folder / "log").read_text(), 60)
            kube.kubectl("apply", "-f-", stdin=listed)
            yield
        finally:
            kube.kubectl("delete", "--ignore-not-found", "-f-", stdin=listed)
            process.kill()


def queue(space, name, **cores):
    """With a flavor for each of these nodes, in this order."""
    flavors = []
    for node, count in cores.items():
        space.make(VERSION, "ResourceFlavor", node, spec={"nodeLabels": {"kubernetes.io/hostname": node}})
        quotas = [{"name": "cpu", "nominalQuota": count}, {"name": "memory", "nominalQuota": "100Gi"}]
        flavors.append({"name": node, "resources": quotas})
    groups = [{"coveredResources": ["cpu", "memory"], "flavors": flavors}]
    space.make(VERSION, "ClusterQueue", space.name, spec={"namespaceSelector": {}, "resourceGroups": groups})
    space.make(VERSION, "LocalQueue", name, spec={"clusterQueue": space.name})
    space.kubectl("wait", f"localqueue/{name}", "--for=condition=Active")


def workloads(space):
    return space.get("workloads")["items"]


def test_the_default_queue_takes_a_job_whole_or_not_at_all(space):
    space.mount({})
    queue(space, "default", node1="300m")  # three of its five pods
    space.apply(**dict.fromkeys(ROLES, IDLE))
    space.wait(phase="Queued", defaultQueue=True)
    until(lambda: [sum(each["count"] for each in own["spec"]["podSets"]) for own in workloads(space)] == [5])
    assert set(space.nodes().values()) == {None}
    queue(space, "default", node1="1")
    until(lambda: list(space.nodes().values()) == ["node1"] * 5)
    # These pods are never ready, so Kueue evicts them.
    first = space.names()
    until(lambda: len(now := space.names()) == 5 and not set(now.values()) & set(first.values()))
    assert not space.wait(restarts=lambda count: count >= 1).get("failures")


def test_a_trainer_that_loads_for_long_is_not_evicted(space, project):
    site = project.write("site/sitecustomize.py", SLOW_TRAINER).parent
    space.mount({"model": project.model, "train.jsonl": project.folder / "train.jsonl", "site": site})
    queue(space, "q", node1="2")
    sooner = {"spec": {"containers": [{"name": "main", "startupProbe": {"httpGet": {"path": "/readyz?after=5"}}}]}}
    trainer = {"env": [{"name": "PYTHONPATH", "value": "/data/site"}], "podTemplate": sooner}
    space.apply(queueName="q", trainer=trainer, sampling={"maxNewTokens": 4})
    (workload,) = until(lambda: workloads(space))
    space.kubectl("wait", f"workload/{workload['metadata']['name']}", "--for=condition=PodsReady", "--timeout=120s")
    assert space.wait(phase="Running", message="waiting for trainer")["restarts"] == 0


def test_flavors_that_part_tied_pods_fail_the_job(space):
    space.volume("ReadWriteOnce")
    space.claim("ReadWriteOnce")
    queue(space, "q", node1="500m", node2="2")
    space.apply(
        queueName="q", **dict.fromkeys(ROLES, IDLE) | {"trainer": IDLE | {"resources": {"requests": {"cpu": "1"}}}}
    )
    status = space.wait(phase="Failed")
    assert status["reason"] == "StorageUnusable" and "Kueue admitted" in status["message"]
