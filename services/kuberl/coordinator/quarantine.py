"""Finding the rows that kill a process, without failing the rows that ran beside them.

A group during which processes keep dying comes back as a suspect. It is run again with no other group running. If they
still die, its row is left out.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable

from kuberl.episodes import Episode
from kuberl.mesh.waiting import Changes
from kuberl.runner.interface import GroupRequest
from kuberl.samples import SampleBuilder

log = logging.getLogger(__name__)

RunGroup = Callable[[GroupRequest], Awaitable[list[Episode]]]


class Quarantine:
    def __init__(self, run: RunGroup, on_left_out: Callable[[str], Awaitable[None]]) -> None:
        self._run = run
        self._on_left_out = on_left_out
        self._running = 0
        self._suspects = 0
        self._alone = asyncio.Lock()
        self._changes = Changes()
        self._left_out: dict[tuple[str, int], Episode] = {}  # by task's place and row, with an episode that shows why

    async def run(self, request: GroupRequest) -> list[Episode]:
        if self._suspects:
            await self._changes.until(lambda: not self._suspects, None)
        if known := self._known(request):
            return known
        self._running += 1
        try:
            episodes = await self._run(request)
        finally:
            self._running -= 1
            if self._suspects:
                self._changes.notify()
        if numbers := [episode.number for episode in episodes if episode.killed]:
            again = iter(await self._run_alone(dataclasses.replace(request, numbers=numbers)))
            return [next(again) if episode.killed else episode for episode in episodes]
        return episodes

    async def _run_alone(self, request: GroupRequest) -> list[Episode]:
        self._suspects += 1
        log.warning("%s is a suspect, and will run alone; %d are waiting", request.row.where, self._suspects)
        try:
            async with self._alone:
                await self._changes.until(lambda: not self._running, None)
                if known := self._known(request):
                    return known
                episodes = await self._run(request)
                if killer := next((episode for episode in episodes if episode.killed), None):
                    why = f"{request.row.where}: it kills the {killer.killed} process even alone, so it is left out"
                    episodes = [dataclasses.replace(each, error=why) if each.killed else each for each in episodes]
                    self._left_out[request.place, request.group.row] = dataclasses.replace(killer, error=why)
                    await self._on_left_out(why)
                return episodes
        finally:
            self._suspects -= 1
            self._changes.notify()

    def _known(self, request: GroupRequest) -> list[Episode]:
        """Failed episodes for a row that is left out, and otherwise none."""
        if not (killer := self._left_out.get((request.place, request.group.row))):
            return []
        unplayed = dataclasses.replace(killer, sequences=[SampleBuilder().build()], messages=request.row.messages)
        return [dataclasses.replace(unplayed, group=request.group, number=each, counts={}) for each in request.numbers]
