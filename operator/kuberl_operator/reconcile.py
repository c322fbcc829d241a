"""One reconcile of one job: observe, plan, carry out. All of the operator's writes are here."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterable
from datetime import UTC, datetime
from typing import Any

from kuberl.cluster.api import Api, ApiError, Object
from kuberl.cluster.layout import GRPC_PORT, MAIN, ROLE_LABEL
from kuberl.mesh.identity import OBSERVER
from kuberl.mesh.node import join_address
from kuberl.spec.job import RLJob
from kuberl.telemetry import logs
from kuberl.text import printable
from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl_operator import certificates, children, metrics, pending, storage
from kuberl_operator.cache import Cache, job_label
from kuberl_operator.observed import Observed, Refusal, condition, is_deleted, is_from_admission, owns
from kuberl_operator.plan import Plan, Settings, parse, plan
from kuberl_operator.progress import Progress
from kuberl_operator.report import Event
from kuberl_operator.status import PodFailure, Status
from kuberl_operator.watching import WATCHED
from kuberl_operator.work import Key, about

log = logging.getLogger(__name__)

_LOG_LINES = 20
_LOG_CHARACTERS = 2000


class Reconciler:
    def __init__(self, api: Api, cache: Cache, settings: Settings, progress: Progress) -> None:
        self._api = api
        self._cache = cache
        self._settings = settings
        self._progress = progress
        # Each job's last refusal by the API server, with the job's uid and generation at the time.
        self._refusals: dict[Key, tuple[tuple[str, int], Refusal]] = {}
        self._claims: dict[Key, list[str]] = {}
        # Jobs whose last reconcile broke off. One of its writes may have landed, and not be in the cache yet.
        self._unsure: set[Key] = set()
        self.jobs = metrics.Jobs()

    def users_of(self, namespace: str, claim: str) -> list[Key]:
        return [key for key, claims in self._claims.items() if key[0] == namespace and claim in claims]

    def forget_secrets(self, key: Key) -> None:
        for name in self._cache.labelled("Secret", *key):
            self._cache.forget(("Secret", key[0], name))

    async def reconcile(self, key: Key) -> float | None:
        """Returns in how many seconds to look again, if nothing else prompts it."""
        if key in self._unsure:
            await self._read("RLJob", *key)
        self._unsure.add(key)
        again_in = await self._reconcile(key)
        self._unsure.remove(key)
        return again_in

    async def _reconcile(self, key: Key) -> float | None:
        raw = self._cache.get("RLJob", *key)
        if raw is None or is_deleted(raw):
            self._refusals.pop(key, None)
            self._claims.pop(key, None)
            self.forget_secrets(key)
            self.jobs.note(key, None)
            await self._progress.forget(key)
            return None
        job = parse(raw)
        now = datetime.now(UTC).replace(microsecond=0)
        seen = await self._observe(key, raw, job, now)
        planned = plan(seen, job, self._settings, now)
        await self._write_status(key, raw, planned)
        self.jobs.note(key, planned.status)
        refusal = await self._carry_out(seen, planned, now)
        self._refusals.pop(key, None)
        if refusal:
            self._refusals[key] = (_version(raw), refusal)
        # New pods have yet to be noted in the status.
        if (refusal is None) != (seen.refusal is None) or (planned.create and not refusal):
            return 0
        return (planned.again_at - now).total_seconds() if planned.again_at else None

    async def _observe(self, key: Key, raw: Object, job: RLJob | str, now: datetime) -> Observed:
        namespace = key[0]

        def labelled(kind: str) -> dict[str, Object]:
            return {each: thing for each, thing in self._cache.labelled(kind, *key).items() if owns(raw, thing)}

        async def named(wanted: Iterable[tuple[str, str]], known: dict[str, Object]) -> dict[str, Object]:
            """What the cache lacks is read, since it may be someone else's and have no label."""
            absent = [(kind, each) for kind, each in wanted if each not in known]
            found = await asyncio.gather(*(self._read(kind, namespace, each) for kind, each in absent))
            return known | {each["metadata"]["name"]: each for each in found if each}

        pods = labelled("Pod")
        names = self._claims[key] = [] if isinstance(job, str) else storage.claim_names(job)
        cached = {each: claim for each in names if (claim := self._cache.get("PersistentVolumeClaim", namespace, each))}
        claims = await named((("PersistentVolumeClaim", each) for each in names), cached)
        stuck = list(pending.needing_events(list(pods.values()), list(claims.values()), now))
        denies_egress = any(
            map(children.is_default_deny, self._cache.labelled("NetworkPolicy", namespace, "").values())
        )
        around = labelled("PodDisruptionBudget") | labelled("NetworkPolicy")
        if not isinstance(job, str):
            wanted = children.kinds_and_names(raw, job.spec, denies_egress=denies_egress)
            around |= {each: found for each, found in labelled("Service").items() if ("Service", each) in wanted}
            # Whatever removed a child may have removed a Secret too, and a stuck pod may be waiting for one.
            if stuck or any(kind != "Secret" and each not in around for kind, each in wanted):
                self.forget_secrets(key)
            # A new job's children are simply created. If a name is taken that fails, and the next look reads them.
            around = await named(wanted if "status" in raw else (), around | labelled("Secret"))
        notices = {each["metadata"]["name"]: notice for each in stuck if (notice := await self._notice(each))}
        version, refusal = self._refusals.get(key, (None, None))
        progress = await self._follow(key, pods.values(), around.get(children.name_of(raw, "identities")))
        refusal = refusal if version == _version(raw) else None
        return Observed(raw, pods, around, claims, notices, progress, refusal, denies_egress)

    async def _read(self, kind: str, namespace: str, name: str) -> Object | None:
        found = await self._api.get(kind, namespace, name)
        # No watch would say that someone else's object has gone.
        if found and (job_label(found) or WATCHED.get(kind) == ""):
            self._cache.put(found)
        return found

    async def _keep(self, written: Awaitable[Object]) -> None:
        """So that the next plan sees our own write, however late the watch is."""
        self._cache.put(await written)

    async def _notice(self, thing: Object) -> str | None:
        names = thing["metadata"]
        listed = self._api.list("Event", names["namespace"], fieldSelector=f"involvedObject.uid={names['uid']}")
        events = sorted([event async for event in listed], key=lambda event: event.get("lastTimestamp") or "")
        warnings = [
            event for event in events if event.get("type") == "Warning" and event["reason"] != "FailedScheduling"
        ]
        # A claim's reasons for waiting are ordinary events.
        chosen = warnings or (events if thing["kind"] != "Pod" else [])
        return chosen[-1].get("message") if chosen else None

    async def _follow(self, key: Key, pods: Iterable[Object], identities: Object | None) -> JobStatus | None:
        serving = [
            pod
            for pod in pods
            if pod["metadata"]["labels"].get(ROLE_LABEL) == "coordinator" and condition(pod, "Ready")
        ]
        if serving and (identity := certificates.read_identity(identities, OBSERVER)):
            address = join_address(min(serving, key=is_deleted)["status"]["podIP"], GRPC_PORT)
            return await self._progress.follow(key, address, identity)
        await self._progress.forget(key)
        return None

    async def _write_status(self, key: Key, raw: Object, planned: Plan) -> None:
        status = planned.status
        before = Status.model_validate(raw.get("status", {}))
        if status == before:
            return
        for field in ("first_failure", "last_restart"):
            if (
                (failure := getattr(status, field)) != getattr(before, field)
                and failure
                and failure.exit_code is not None
            ):
                status = status.but(**{field: await self._with_log(key[0], failure)})
        await self._keep(self._api.replace_status(raw | {"status": status.json_value()}))
        for event in planned.events:
            log.info("%s: %s", event.reason, event.message, extra=about(key))
            with contextlib.suppress(ApiError):  # the status says the same
                await self._api.create(_event(raw, event))

    async def _with_log(self, namespace: str, failure: PodFailure) -> PodFailure:
        try:
            tail = await self._api.log_tail(namespace, failure.pod, MAIN, _LOG_LINES)
        except (ApiError, TimeoutError) as error:
            tail = f"(the log could not be read: {error})"
        return failure.but(log_tail=printable("\n".join(map(logs.readable, tail.splitlines())))[-_LOG_CHARACTERS:])

    async def _carry_out(self, seen: Observed, planned: Plan, now: datetime) -> Refusal | None:
        api = self._api

        def write(thing: Object) -> Awaitable[None]:
            is_there = thing["metadata"]["name"] in seen.children
            return self._keep(api.apply(thing) if is_there else api.create(thing))

        await _all(api.delete(each.target, each.grace_seconds) for each in planned.delete)
        try:
            for secret in certificates.issue(seen.job, seen.children, now) if planned.issue_certificates else ():
                await write(secret)
            await _all(map(write, planned.apply))
            await _all(self._keep(api.create(each)) for each in planned.create)
        except ApiError as error:
            if error.code not in (400, 403, 422) and not is_from_admission(str(error)):
                raise
            return Refusal(error.code, str(error)[:2000])
        return None


async def _all(calls: Iterable[Awaitable[Any]]) -> None:
    """Lets every call end, and raises the error of the first in order, so that it is the same each time."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


def _version(job: Object) -> tuple[str, int]:
    return job["metadata"]["uid"], job["metadata"]["generation"]


def _event(job: Object, event: Event) -> Object:
    names = job["metadata"]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    subject = {key: job[key] for key in ("apiVersion", "kind")} | {
        key: names[key] for key in ("name", "namespace", "uid")
    }
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{names['name']}.", "namespace": names["namespace"]},
        "involvedObject": subject,
        "type": "Warning" if event.warns else "Normal",
        "reason": event.reason,
        "message": event.message[:1000],
        "source": {"component": "kuberl-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
