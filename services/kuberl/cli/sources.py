"""The runs that `kuberl compare` and `report` are given: folders, or RLJobs, whose folders only pods can see."""

import asyncio
import dataclasses
import json
from collections.abc import Iterable

from kuberl.errors import InputError
from kuberl.inspection.episodes import EpisodeFilter, Shown
from kuberl.inspection.records import Folder, Record, Source
from kuberl.runs.folder import RunFolder, names_a_folder


def source_of(run: str, namespace: str | None) -> Source:
    """A folder may stand beside an RLJob, whose `namespace` is then no concern of its."""
    is_folder = "/" in run or names_a_folder(run, namespace)
    return Folder(RunFolder.at(run)) if is_folder else Job(run, namespace)


class Job:
    def __init__(self, name: str, namespace: str | None) -> None:
        self.label = name
        self._namespace = namespace

    def record(self, *, every_evaluation: bool) -> Record:
        found: Record = json.loads(self._output("report", f"--record={'every' if every_evaluation else 'last'}"))
        return found

    def episodes(self, wanted: EpisodeFilter) -> Iterable[Shown]:
        return map(json.loads, self._output("episodes", "--json", "--limit=0", *flags_of(wanted)).splitlines())

    def _output(self, *words: str) -> bytes:
        from kuberl.cli.remote import RemoteRun

        async def ask() -> bytes:
            async with RemoteRun.open(self.label, self._namespace) as run:
                return await run.output(*words)

        try:
            return asyncio.run(ask())
        except InputError as error:
            if "unrecognized arguments" in str(error):
                raise InputError(f"{self.label}: its image is too old for this; copy its run folder here") from None
            raise


def flags_of(wanted: EpisodeFilter) -> list[str]:
    single = dataclasses.asdict(wanted)
    flags = [f"--row={row}" for row in single.pop("row") or ()] + ["--evaluation"] * single.pop("evaluation")
    return flags + [f"--{name.replace('_', '-')}={value}" for name, value in single.items() if value is not None]
