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

    async def watch(self) -> None:
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.watching.chunk_size = 200
        settings.queueing.idle_timeout = 0.1  # it keeps a task for each object that long
        login: Any = kopf.login_with_service_account if api.in_cluster() else kopf.login_via_client
        kopf.on.login(registry=registry)(login)

        async def on_event(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            thing: Object = {**event["object"], "kind": param}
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

    async def resync(self, *, whole: bool) -> None:
        """Holds the cache against the API server. A watch that broke off says nothing of what was deleted meanwhile.

        Unless `whole`, it lists only metadata, and reads the objects that differ.
        """
        self._cache.forget_deletions(self._old_deletions)
        self._old_deletions = self._cache.deletions()
        for kind, labels in WATCHED.items():
            unlisted = self._cache.all(kind)
            for namespace in self._namespaces or [""]:
                async for listed in self._api.list(kind, namespace, metadata_only=not whole, labelSelector=labels):
                    unlisted.pop(address(listed), None)
                    if self._cache.is_news(listed):
                        thing = listed if whole else await self._api.get(*address(listed))
                        if thing and self._cache.put(thing):
                            self._on_change(thing)
            for thing in unlisted.values():
                if self._cache.delete(thing):
                    self._on_change(thing)
