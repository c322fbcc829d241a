"""The operator's copy of the objects that it watches. No I/O here.

Watches, the answers to our own writes and the resync all put objects here, in any order. The newest version stands.
"""

from collections import defaultdict
from collections.abc import Mapping

from kuberl.cluster.api import Object
from kuberl.cluster.layout import JOB_LABEL

# Kind, namespace and name.
Address = tuple[str, str, str]
# What a plan reads of a pod's spec. The rest would be most of the cache.
_OF_A_POD = ("nodeName", "nodeSelector", "schedulingGates")


def address(thing: Object) -> Address:
    return thing["kind"], thing["metadata"]["namespace"], thing["metadata"]["name"]


def version(thing: Object) -> int:
    return int(thing["metadata"]["resourceVersion"])


def job_label(thing: Object) -> str:
    return str(thing["metadata"].get("labels", {}).get(JOB_LABEL, ""))


class Cache:
    def __init__(self) -> None:
        self._objects: dict[Address, Object] = {}
        # By kind, namespace and the job in their label.
        self._labelled: dict[Address, dict[str, Object]] = defaultdict(dict)
        # The last versions of deleted objects, so that a late answer does not bring one back.
        self._deleted: dict[Address, int] = {}

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._objects.get((kind, namespace, name))

    def labelled(self, kind: str, namespace: str, job: str) -> Mapping[str, Object]:
        """By name. With no `job`, those that have no job's label."""
        return dict(self._labelled.get((kind, namespace, job), {}))

    def all(self, kind: str) -> dict[Address, Object]:
        return {place: thing for place, thing in self._objects.items() if place[0] == kind}

    def is_news(self, thing: Object) -> bool:
        known = self._objects.get(place := address(thing))
        return version(thing) > (version(known) if known else self._deleted.get(place, 0))

    def put(self, thing: Object) -> bool:
        """Whether it was news."""
        if not self.is_news(thing):
            return False
        self.forget(place := address(thing))
        self._objects[place] = self._labelled[*place[:2], job_label(thing)][place[2]] = _trimmed(thing)
        return True

    def delete(self, thing: Object) -> bool:
        """Whether it was news. A newer object of the same name stays."""
        known = self._objects.get(place := address(thing))
        if known and version(known) > version(thing):
            return False
        self._deleted[place] = version(thing)
        self.forget(place)
        return known is not None

    def forget(self, place: Address) -> None:
        if known := self._objects.pop(place, None):
            shelf = self._labelled[key := (*place[:2], job_label(known))]
            del shelf[place[2]]
            if not shelf:
                del self._labelled[key]

    def deletions(self) -> dict[Address, int]:
        return dict(self._deleted)

    def forget_deletions(self, old: Mapping[Address, int]) -> None:
        self._deleted = {place: last for place, last in self._deleted.items() if old.get(place) != last}


def _trimmed(thing: Object) -> Object:
    unread = ("managedFields", "annotations")
    kept = thing | {"metadata": {key: value for key, value in thing["metadata"].items() if key not in unread}}
    if thing["kind"] == "Pod":
        spec = thing["spec"]
        claims = [volume for volume in spec.get("volumes", ()) if "persistentVolumeClaim" in volume]
        kept["spec"] = {key: spec[key] for key in _OF_A_POD if key in spec} | {"volumes": claims}
    return kept
