"""Showing how a long pass over rows is getting on: a bar on a terminal, and else a line in the log."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 30.0


@contextlib.contextmanager
def shown(what: str) -> Iterator[Callable[[int, float | None], None]]:
    """Gives a function to call with the rows so far and, if it is known, their share of all."""
    console = Console(stderr=True)
    due = time.monotonic() + _QUIET_SECONDS
    columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn())
    bar = bars.Progress(*columns, bars.TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(what, total=None)

    def advance(rows: int, share: float | None) -> None:
        nonlocal due
        if (now := time.monotonic()) < due:
            return
        due = now + (0.1 if console.is_terminal else _LOG_SECONDS)
        if console.is_terminal:
            bar.update(task, description=f"{what}: {rows:,} rows", completed=share, total=share and 1)
            bar.start()
        else:
            log.info("%s: %d rows so far", what, rows)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
