import asyncio

import pytest

from kuberl.coordinator.failures import FailureWatch, TooManyFailuresError
from kuberl.coordinator.quarantine import Quarantine
from kuberl.data.rows import Row
from kuberl.episodes import Episode, GroupId
from kuberl.runner.interface import GroupRequest


def request(row, epoch=0):
    return GroupRequest("t", GroupId("t", epoch, row), Row(row, f"f:{row}", {}, "", [], None), range(4), 0, 1)


def episodes(asked, killed=False):
    failure = {"error": "f: died", "killed": "environment"} if killed else {}
    return [Episode(asked.group, number, [], [], "stop", None, **failure) for number in asked.numbers]


async def test_only_the_rows_that_kill_are_left_out_and_they_do_not_run_again():
    running, runs, named = {}, [], []

    async def run(asked):
        runs.append(row := asked.group.row)
        running[asked.group] = False
        await asyncio.sleep(0.001 * (row % 4))
        if row in (3, 8):
            running.update(dict.fromkeys(running, True))
        return episodes(asked, running.pop(asked.group))

    async def name(why):
        named.append(why.partition(": ")[0])

    quarantine = Quarantine(run, name)
    for epoch in range(2):
        runs.clear()
        groups = await asyncio.gather(*(quarantine.run(request(row, epoch)) for row in range(12)))
        failed = [each.id for group in groups for each in group if each.failed]
        assert failed == [f"t/{epoch}/{row}/{number}" for row in (3, 8) for number in range(4)]
    assert sorted(named) == ["f:3", "f:8"] and len(runs) == 10


@pytest.mark.parametrize(
    ("rows", "killers", "fraction", "stops"),
    [(12, 1, 0.1, False), (4, 1, 0.1, False), (12, 1, 0, True), (99, 6, 0.1, True), (2, 2, 0.1, True)],
)
def test_a_few_rows_that_are_left_out_do_not_stop_a_job(rows, killers, fraction, stops):
    watch = FailureWatch(fraction, 200)
    try:
        for number in range(200):
            watch.add(episodes(request(number % rows, number // rows), number % rows < killers))
            watch.check(expected=8)
    except TooManyFailuresError as error:
        assert stops and all(each.failed for each in error.episodes)
    else:
        assert not stops
