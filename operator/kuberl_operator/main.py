"""The operator's main loop.

kopf's watches and the resync --> the cache --> a queue of job names --> workers, which reconcile from the cache

The progress poll adds to the queue too.
"""

import argparse
import asyncio
import functools
import gc
import itertools
import logging
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp
import prometheus_client

from kuberl.cluster import api
from kuberl.cluster.api import Api, ApiError, Object
from kuberl.mesh.probes import open_probes
from kuberl.mesh.waiting import first_of
from kuberl.telemetry import logs
from kuberl_operator import metrics
from kuberl_operator.cache import Cache, job_label
from kuberl_operator.election import Election
from kuberl_operator.plan import Settings
from kuberl_operator.progress import Progress
from kuberl_operator.reconcile import Reconciler
from kuberl_operator.status import Images
from kuberl_operator.watching import Watcher
from kuberl_operator.work import Key, WorkQueue, about

log = logging.getLogger(__name__)

WORKERS = 8
RECONCILE_SECONDS = 120
# Once in so many resyncs, each job is looked at with its Secrets read again, and the whole cache is checked.
FULL_RESYNC = 24
# kopf lists everything again as it starts, and would miss what was deleted since our own list.
_FIRST_RESYNC_SECONDS = 15
_TRANSIENT = (ApiError, aiohttp.ClientError, TimeoutError)


class Operator:
    def __init__(self, cluster: Api, options: argparse.Namespace) -> None:
        self._api = cluster
        self._options = options
        self._queue = WorkQueue()
        self._progress = Progress(self._queue.add)
        images = Images(cpu=options.cpu_image, cuda=options.cuda_image, sglang=options.sglang_image)
        settings = Settings(images, options.own_namespace)
        self._cache = Cache()
        self._watcher = Watcher(cluster, self._cache, options.namespace, self._on_change)
        self._reconciler = Reconciler(cluster, self._cache, settings, self._progress)
        self._errors: Counter[Key] = Counter()
        self._resynced: float | None = None  # unset while it stands by

    async def run(self) -> None:
        options = self._options
        metrics.QUEUED().set_function(lambda: len(self._queue))
        metrics.LEADER().set(0)
        prometheus_client.REGISTRY.register(self._reconciler.jobs)
        await open_probes(options.host, options.http_port, {"role": "operator"}, lambda: True, self._is_alive)
        if options.lease:
            await Election(self._api, options.own_namespace, options.lease).lead(self._lead)
        else:
            await self._lead()

    async def _lead(self) -> None:
        self._resynced = time.monotonic()
        # A plan takes a pod that is not in the cache for a deleted one. And kopf looks for the CRD only once.
        await self._patiently(self._watcher.fill)
        metrics.LEADER().set(1)
        workers = (self._work() for _ in range(WORKERS))
        await first_of(self._watcher.watch(), self._keep_resyncing(), self._progress.run(), *workers)

    def _on_change(self, thing: Object) -> None:
        names = thing["metadata"]
        namespace = names["namespace"]
        if thing["kind"] == "RLJob":
            is_edit = names.get("generation") != thing.get("status", {}).get("observedGeneration")
            self._queue.add((namespace, names["name"]), urgent=is_edit)
        elif thing["kind"] == "PersistentVolumeClaim":
            for key in self._reconciler.users_of(namespace, names["name"]):
                self._queue.add(key)
        elif job := job_label(thing):
            self._queue.add((namespace, job))
        else:
            # Someone else's NetworkPolicy may concern every job of its namespace.
            for _, where, name in self._cache.all("RLJob"):
                if where == namespace:
                    self._queue.add((namespace, name))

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

    async def _keep_resyncing(self) -> None:
        await asyncio.sleep(min(_FIRST_RESYNC_SECONDS, self._options.resync_seconds))
        for turn in itertools.cycle(range(FULL_RESYNC)):
            await self._patiently(functools.partial(self._watcher.resync, everything=turn == 0))
            for _, namespace, name in self._cache.all("RLJob"):
                if hash(key := (namespace, name)) % FULL_RESYNC == turn:
                    self._reconciler.forget_secrets(key)
                    self._queue.add(key)
            await asyncio.sleep(self._options.resync_seconds)

    async def _patiently(self, listing: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await listing()
            except _TRANSIENT as error:
                log.warning("cannot list: %r", error)
                await asyncio.sleep(2)
            else:
                self._resynced = time.monotonic()
                return

    def _is_alive(self) -> bool:
        return self._resynced is None or time.monotonic() - self._resynced <= 2 * self._options.resync_seconds + 300


def main() -> None:
    parser = argparse.ArgumentParser(prog="kuberl-operator", description="Run RLJobs. The Helm chart starts this.")
    add = parser.add_argument
    add("--cpu-image", required=True, help="the default image of roles without GPUs")
    add("--cuda-image", required=True, help="the default image of roles with GPUs")
    add("--sglang-image", default="", help="the default image of pods that run SGLang (default: the CUDA image)")
    add("--own-namespace", required=True, help="where the operator runs, for jobs' NetworkPolicies")
    add("--namespace", action="append", default=[], help="a namespace to serve; repeat it for more (default: all)")
    add(
        "--resync-seconds",
        type=float,
        default=300,
        help="how often to check what the watches have said (default: %(default)s)",
    )
    add("--lease", help="a Lease in its own namespace; of the replicas that name it, one acts at a time")
    add("--host", default="127.0.0.1", help="the address of /healthz, /readyz and /metrics (default: %(default)s)")
    add("--http-port", type=int, default=8080, help="their port (default: %(default)s)")
    options = parser.parse_args()
    logs.FIELDS.update(role="operator")
    logs.configure("kuberl_operator", as_json=True)

    async def run() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (told := asyncio.Event()).set)
        async with api.connect("kuberl-operator") as cluster:
            await first_of(Operator(cluster, options).run(), told.wait())

    # The collector would otherwise walk the whole cache again and again.
    gc.set_threshold(50_000, 20, 20)
    asyncio.run(run())
