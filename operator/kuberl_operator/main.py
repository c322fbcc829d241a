"""The operator's main loop.

kopf's watches, the resync and the progress poll --> a queue of job names --> workers, which reconcile from live state

An event only ever says which job to look at, so one that is missed costs time and nothing else.
"""

import argparse
import asyncio
import logging
import time
from collections import Counter
from typing import Any

import aiohttp
import kopf
import prometheus_client

from kuberl.cluster import api
from kuberl.cluster.api import Api, ApiError
from kuberl.cluster.layout import JOB_LABEL
from kuberl.mesh.probes import open_probes
from kuberl.mesh.waiting import first_of
from kuberl.telemetry import logs
from kuberl_operator import metrics
from kuberl_operator.plan import Settings
from kuberl_operator.progress import Progress
from kuberl_operator.reconcile import Reconciler
from kuberl_operator.status import Images
from kuberl_operator.work import Key, WorkQueue, about

log = logging.getLogger(__name__)

WORKERS = 8
RECONCILE_SECONDS = 120
# Secrets and claims are left to the resync, so that the operator needs no right to list them.
WATCHED = ("Pod", "Service", "NetworkPolicy", "PodDisruptionBudget")
_TRANSIENT = (ApiError, aiohttp.ClientError, TimeoutError)


class Operator:
    def __init__(self, cluster: Api, options: argparse.Namespace) -> None:
        self._api = cluster
        self._options = options
        self._queue = WorkQueue()
        self._progress = Progress(self._queue.add)
        settings = Settings(Images(cpu=options.cpu_image, cuda=options.cuda_image), options.own_namespace)
        self._reconciler = Reconciler(cluster, settings, self._progress)
        self._errors: Counter[Key] = Counter()
        self._resynced = time.monotonic()
        self._ready = asyncio.Event()

    async def run(self) -> None:
        metrics.QUEUED().set_function(lambda: len(self._queue))
        prometheus_client.REGISTRY.register(self._reconciler.jobs)
        options = self._options
        await open_probes(options.host, options.http_port, {"role": "operator"}, self._ready.is_set, self._is_alive)
        await first_of(self._watch(), self._resync(), self._progress.run(), *(self._work() for _ in range(WORKERS)))

    async def _work(self) -> None:
        while True:
            key = await self._queue.take()
            try:
                with metrics.RECONCILE_SECONDS().time():
                    again_in = await asyncio.wait_for(self._reconciler.reconcile(key), RECONCILE_SECONDS)
                metrics.RECONCILES("ok").inc()
                del self._errors[key]
            except Exception as error:
                self._errors[key] += 1
                again_in = min(0.1 * 2 ** min(self._errors[key], 10), 60)
                # A conflict only means that the job changed meanwhile.
                conflict = isinstance(error, ApiError) and error.code == 409
                metrics.RECONCILES("conflict" if conflict else "error").inc()
                if not conflict:
                    log.warning("%r", error, exc_info=not isinstance(error, _TRANSIENT), extra=about(key))
            self._queue.done(key, again_in)

    async def _resync(self) -> None:
        while True:
            try:
                for namespace in self._options.namespace or [None]:
                    async for job in self._api.list("RLJob", namespace):
                        self._queue.add((job["metadata"]["namespace"], job["metadata"]["name"]))
            except _TRANSIENT as error:
                log.warning("cannot list RLJobs: %r", error)
                await asyncio.sleep(2)
                continue
            self._resynced = time.monotonic()
            self._ready.set()
            await asyncio.sleep(self._options.resync_seconds)

    async def _watch(self) -> None:
        # kopf looks for resources only once, so the CRD must be there first.
        await self._ready.wait()
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.watching.chunk_size = 200
        settings.queueing.idle_timeout = 0.1  # it keeps a task for each object that long
        login: Any = kopf.login_with_service_account if api.in_cluster() else kopf.login_via_client
        kopf.on.login(registry=registry)(login)

        async def on_job(body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
            # Ignore the event that our own status write causes.
            news = body.meta.get("generation") != body.status.get("observedGeneration")
            if news or event["type"] != "MODIFIED":
                self._queue.add((body.meta["namespace"], body.meta["name"]), urgent=news)

        async def on_child(body: kopf.Body, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            self._reconciler.heard_of(param, int(body.meta["resourceVersion"]))
            # A new pod has yet to be noted in the status. Any other new child is just what was planned.
            if param == "Pod" or event["type"] != "ADDED":
                self._queue.add((body.meta["namespace"], body.meta["labels"][JOB_LABEL]))

        kopf.on.event(*api.KINDS["RLJob"], registry=registry)(on_job)
        for kind in WATCHED:
            settings.watching.label_selectors[api.KINDS[kind]] = JOB_LABEL
            kopf.on.event(*api.KINDS[kind], registry=registry, id=kind, param=kind, labels={JOB_LABEL: kopf.PRESENT})(
                on_child
            )
        namespaces = self._options.namespace
        await kopf.operator(
            registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
        )

    def _is_alive(self) -> bool:
        return bool(time.monotonic() - self._resynced <= 2 * self._options.resync_seconds + 300)


def main() -> None:
    parser = argparse.ArgumentParser(prog="kuberl-operator", description="Run RLJobs. The Helm chart starts this.")
    add = parser.add_argument
    add("--cpu-image", required=True, help="the default image of roles without GPUs")
    add("--cuda-image", required=True, help="the default image of roles with GPUs")
    add("--own-namespace", required=True, help="where the operator runs, for jobs' NetworkPolicies")
    add("--namespace", action="append", default=[], help="a namespace to serve; repeat it for more (default: all)")
    add("--resync-seconds", type=float, default=300, help="how often to look at every job (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address of /healthz, /readyz and /metrics (default: %(default)s)")
    add("--http-port", type=int, default=8080, help="their port (default: %(default)s)")
    options = parser.parse_args()
    logs.FIELDS.update(role="operator")
    logs.configure("kuberl_operator", as_json=True)

    async def run() -> None:
        async with api.connect("kuberl-operator") as cluster:
            await Operator(cluster, options).run()

    asyncio.run(run())
