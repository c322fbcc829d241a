"""Keeps the cache current, and says which jobs a change concerns."""

from collections.abc import Callable, Sequence
from typing import Any

import kopf

from kuberl.cluster import api
from kuberl.cluster.api import Api, Object
from kuberl.cluster.layout import JOB_LABEL
from kuberl_operator.cache import Cache, address

# Each kind, with its label selector. Secrets are read by name, so that the operator needs no right to list them.
WATCHED = {
    "Pod": JOB_LABEL,
    "Service": JOB_LABEL,
    "PodDisruptionBudget": JOB_LABEL,
    "NetworkPolicy": "",
    "PersistentVolumeClaim": "",
    "RLJob": "",
}


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy every object at every event, for kinds of handler that are not used here."""

    def build(self, **_: Any) -> Any:
        return {}


class Watcher:
    def __init__(
        self, cluster: Api, cache: Cache, namespaces: Sequence[str], on_change: Callable[[Object], None]
    ) -> None:
        """With no `namespaces`, it watches all."""
        self._api = cluster
        self._cache = cache
        self._namespaces = namespaces
        self._on_change = on_change
        self._old_deletions = cache.deletions()
        self._listed_again: set[str] = set()  # kinds whose watch has started over since the last resync

    async def watch(self) -> None:
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.persistence.diffbase_storage = _NoDiffs()
        settings.watching.chunk_size = 200
        settings.queueing.idle_timeout = 0.1  # it keeps a task for each object that long
        login: Any = kopf.login_with_service_account if api.in_cluster() else kopf.login_via_client
        kopf.on.login(registry=registry)(login)

        async def on_event(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            thing: Object = {**event["object"], "kind": param}
            if event["type"] is None:
                self._listed_again.add(param)
            if self._cache.delete(thing) if event["type"] == "DELETED" else self._cache.put(thing):
                self._on_change(thing)

        for kind, labels in WATCHED.items():
            if labels:
                settings.watching.label_selectors[api.KINDS[kind]] = labels
            kopf.on.event(*api.KINDS[kind], registry=registry, id=kind, param=kind)(on_event)
        namespaces = list(self._namespaces)
        await kopf.operator(
            registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
        )

    async def fill(self) -> None:
        for kind in WATCHED:
            for namespace in self._namespaces or [""]:
                await self._compare(kind, namespace, whole=True)

    async def resync(self, *, everything: bool = False) -> None:
        """A watch that starts over lists what is there, and says nothing of what was deleted meanwhile."""
        self._cache.forget_deletions(self._old_deletions)
        self._old_deletions = self._cache.deletions()
        for kind in WATCHED:
            is_suspect = everything or kind in self._listed_again
            self._listed_again.discard(kind)
            try:
                for namespace in self._namespaces or [""]:
                    # If nothing is left, there was no event to show that the watch started over.
                    if is_suspect or await self._is_empty(kind, namespace):
                        await self._compare(kind, namespace, whole=False)
            except BaseException:
                self._listed_again.add(kind)
                raise

    async def _is_empty(self, kind: str, namespace: str) -> bool:
        listed = self._api.list(kind, namespace, metadata_only=True, labelSelector=WATCHED[kind])
        return await anext(listed, None) is None

    async def _compare(self, kind: str, namespace: str, *, whole: bool) -> None:
        """Mends the cache. Unless `whole`, it lists only metadata, and reads the objects that differ."""
        unlisted = {place: thing for place, thing in self._cache.all(kind).items() if namespace in ("", place[1])}
        async for listed in self._api.list(kind, namespace, metadata_only=not whole, labelSelector=WATCHED[kind]):
            unlisted.pop(address(listed), None)
            if self._cache.is_news(listed):
                thing = listed if whole else await self._api.get(*address(listed))
                if thing and self._cache.put(thing):
                    self._on_change(thing)
        for thing in unlisted.values():
            if self._cache.delete(thing):
                self._on_change(thing)
