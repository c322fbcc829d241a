"""Asynchrony and scale, simulated: `make bench-scale`. simulated.py says what is real."""

import argparse
import asyncio
import contextlib
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.simulated import Job, Timing


@contextlib.asynccontextmanager
async def job(timing: Timing, groups: int, size: int, staleness: int, rows: int = 10_000, workers: int = 0):
    algorithm = {"groupsPerStep": groups, "groupSize": size, "maxStaleness": staleness}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        async with Job(Path(scratch), timing, algorithm, rows, workers).running() as running:
            yield running


async def asynchrony() -> None:
    """64 slots at 2,000 tokens a second, against a trainer 1.5 times as slow and one 1.5 times as fast."""
    for trained in (85_000, 192_000):
        pace = {}
        for staleness in (0, 1, 4):
            async with job(timing := Timing(8, 8, 2000, trained), 32, 8, staleness) as running:
                marks = []
                for step in (2 + staleness, 14 + staleness):
                    await running.reach(step)
                    marks.append(
                        [
                            time.monotonic(),
                            *map(sum, zip(*((e.tokens, e.reading) for e in running.engines), strict=True)),
                        ]
                    )
                lines = running.project.lines()[1:]
            seconds = lines[-1]["time"] - lines[0]["time"]
            pace[staleness] = sum(line["sampled_tokens"] for line in lines[1:]) / seconds
            spent, tokens, reading = (end - start for start, end in zip(*marks, strict=True))
            spent *= timing.replicas * timing.slots
            print(
                f"trainer of {trained} tokens/s, maxStaleness {staleness}:",
                f"trainer {pace[staleness] / trained:.0%} busy,",
                f"slots {tokens / timing.decoded / spent:.0%} decoding and {reading / spent:.0%} reading,",
                f"{pace[staleness] / pace[0]:.2f} x synchronous",
            )


async def many_replicas() -> None:
    """Steps of 4,096 episodes at 50 tokens a second, with the swaps that a staleness of 1 brings."""
    for workers in (2, 0):
        await _many_replicas(workers)


async def _many_replicas(workers: int) -> None:
    async with job(Timing(256, 32, 50, 2e6, longest=4000, tick=1), 256, 16, 1, workers=workers) as running:
        most = [0]

        def watch() -> None:
            most[0] = max(most[0], sum(engine.open for engine in running.engines))

        await running.reach(2, watch)
        before = (running.cpu(), running.workers_cpu(), time.monotonic())
        await running.reach(4, watch)
        after = (running.cpu(), running.workers_cpu(), time.monotonic())
        cpu, workers_cpu, seconds = (end - start for start, end in zip(before, after, strict=True))
        steps = list(running.project.journal().values())[2:4]
        tokens = sum(sum(row["loss_mask"]) for rows in steps for row in rows)
        turns = sum(map(len, steps))
        print(
            f"256 replicas, {workers} workers, up to {most[0]} open episodes, {tokens / seconds:,.0f} tokens a second.",
            f"The coordinator's own process: {tokens / cpu:,.0f} tokens and {turns / cpu:.0f} turns a CPU second;",
            f"{cpu / seconds:.1%} of a core; {running.coordinator.memory_info().rss >> 20} MiB.",
            f"Workers: {tokens / workers_cpu:,.0f} tokens a CPU second." if workers else "",
            flush=True,
        )


async def growth() -> None:
    timing = Timing(4, 4096, 1e6, 1e9, median=100, longest=1000)
    for rows, steps, groups in ((10_000, 20, 8), (100_000, 20, 8), (10_000, 200, 8), (10_000, 20, 80)):
        async with job(timing, groups, 8, 0, rows) as running:
            await running.reach(1)
            before = running.cpu()
            await running.reach(1 + steps)
            print(
                f"{rows} rows, {steps} steps of {8 * groups} episodes: {running.cpu_to_start:.1f} CPU seconds to start "
                f"and {running.cpu() - before:.1f} to run; {running.coordinator.memory_info().rss >> 20} MiB"
            )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (asynchrony, many_replicas, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def main() -> None:
        for name in parser.parse_args().parts or parts:
            await parts[name]()

    asyncio.run(main())
