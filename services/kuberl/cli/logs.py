"""`kuberl logs`: the logs of a job's processes as one, in order of time."""

import asyncio
import re
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kuberl.errors import InputError
from kuberl.inspection import status
from kuberl.runs import files, lines
from kuberl.runs.folder import RunFolder
from kuberl.spec.roles import ROLES
from kuberl.telemetry.logs import readable
from kuberl.text import printable, suggest

if TYPE_CHECKING:
    from kuberl.cli.remote import RemoteRun

# When, who and what.
Entry = tuple[str, str, str]
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}")


def check_role(role: str | None) -> None:
    if role and re.sub(r"-\d+$", "", role) not in (*ROLES, "launcher"):
        raise InputError(f"ROLE: there is no {role!r}; {suggest(role, ROLES)}")


def of_folder(run: RunFolder, role: str | None, tail: int | None, *, follow: bool) -> None:
    run.state()
    if not run.logs.is_dir():
        raise InputError(f"{run.path}: has no logs here; for a job in a cluster, give the RLJob's name")
    places: dict[str, tuple[int, str]] = {}  # how far each has been read, and its latest time
    while True:
        follow = follow and status.liveness(run)["state"] not in status.ENDED
        entries: list[Entry] = []
        for path in sorted(path for path in run.logs.glob("*.log") if _is_chosen(path.stem, role)):
            offset, when = places.get(path.stem, (0, ""))
            content = files.read_from(path, offset)
            content = lines.whole(content) if follow else content
            own = []
            for line in content.splitlines():
                words = line.decode(errors="replace")
                when = found[0] if (found := _TIME.match(words)) else when
                own.append((when, path.stem, words))
            entries += own if tail is None else own[max(len(own) - tail, 0) :]
            places[path.stem] = (offset + len(content), when)
        _show(entries)
        if not follow:
            return _check_any(places, role)
        tail = None
        time.sleep(0.3)


async def of_cluster(run: "RemoteRun", role: str | None, tail: int | None, *, follow: bool) -> None:
    from kuberl.cluster.api import ApiError, Object
    from kuberl.cluster.layout import INDEX_LABEL, MAIN, ROLE_LABEL

    latest: dict[str, str] = {}  # by pod

    async def read(pod: Object, place: str, last: int | None, *, live: bool) -> list[Entry]:
        entries = []
        name = pod["metadata"]["name"]
        seen = latest.setdefault(name, "")
        try:
            async for line in run.cluster.log_lines(pod, MAIN, last, follow=live):
                when, _, words = line.partition(" ")
                if when > seen:
                    latest[name] = max(latest[name], when)
                    entries.append((when, place, readable(words)))
                if live:
                    _show(entries)
                    entries.clear()
        except ApiError as error:
            if error.code not in (400, 404):  # it has yet to start, or has gone
                raise
        return entries

    async def chosen() -> list[tuple[Object, str]]:
        pods = [pod for pod in await run.pods() if pod["status"]["phase"] != "Pending"]
        places = ("{}-{}".format(*map(pod["metadata"]["labels"].get, (ROLE_LABEL, INDEX_LABEL))) for pod in pods)
        return [(pod, place) for pod, place in zip(pods, places, strict=True) if _is_chosen(place, role)]

    so_far = await asyncio.gather(*(read(pod, place, tail, live=False) for pod, place in await chosen()))
    _show(entry for entries in so_far for entry in entries)
    streams: dict[str, asyncio.Task[list[Entry]]] = {}
    while follow:
        follow = (await run.job()).get("status", {}).get("phase", "").lower() not in status.ENDED
        for ended in filter(asyncio.Task.done, streams.values()):
            ended.result()
        for pod, place in await chosen():
            # The API server ends a stream that has long been idle.
            if (stream := streams.get(name := pod["metadata"]["name"])) is None or (
                stream.done() and pod["status"]["phase"] == "Running"
            ):
                streams[name] = asyncio.create_task(read(pod, place, 1000 if latest.get(name) else tail, live=True))
        await asyncio.sleep(2)
    _check_any(latest, role)


def _is_chosen(place: str, role: str | None) -> bool:
    return role in (None, place, place.rpartition("-")[0])


def _check_any(found: Iterable[str], role: str | None) -> None:
    if not list(found):
        raise InputError(f"the job has no log of {role or 'any process'}: none has started, or its pods are gone")


def _show(entries: Iterable[Entry]) -> None:
    for _, place, words in sorted(entries, key=lambda entry: entry[0]):
        for line in printable(words).split("\n"):
            print(f"{place:<13} | {line}", flush=True)
