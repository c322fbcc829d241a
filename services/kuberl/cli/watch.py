"""`kuberl status`, `logs`, `episodes` and `report`, on a run folder or on an RLJob."""

import argparse
import asyncio
import contextlib
import dataclasses
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kuberl.cli import logs
from kuberl.errors import InputError
from kuberl.inspection import status
from kuberl.runs import files
from kuberl.runs.folder import RunFolder, names_a_folder

COMMANDS = ("status", "logs", "episodes", "report")


def add_commands(command: Callable[[str, str], argparse.ArgumentParser]) -> None:
    def on_a_run(name: str, summary: str) -> Callable[..., Any]:
        add = command(name, summary).add_argument
        add("run", metavar="RUN", help="a run folder, its URI, or the name of an RLJob in the current cluster")
        add("-n", "--namespace", help="the RLJob's (default: that of the current context)")
        return add

    add = on_a_run("status", "Show whether a job learns, what holds it back, and what broke.")
    add("--watch", action="store_true", help="show it again and again, until the job ends")
    add("--json", action="store_true", help="as a line of JSON")
    add = on_a_run("logs", "Show the logs of a job's processes, in order of time.")
    add(
        "role", nargs="?", metavar="ROLE", help="only this role's, such as rollout, or one replica's, such as rollout-1"
    )
    add("-f", "--follow", action="store_true", help="go on until the job ends")
    add("--tail", type=_count, metavar="N", help="only the last N lines of each")
    add = on_a_run("episodes", "Show episodes from the journal, the newest step first, with trained tokens marked.")
    add("--step", type=_count, metavar="N", help="only of this step")
    add("--task", metavar="NAME", help="only of this task")
    add("--min-reward", type=_number, metavar="X", help="only with at least this reward")
    add("--max-reward", type=_number, metavar="X", help="only with at most this reward")
    add("--ending", choices=("stop", "length", "max_turns", "timeout", "error"), help="only with this ending")
    add("--outcome", choices=("trained", "filtered", "failed"), help="only with this outcome")
    add("--limit", type=_count, default=8, metavar="N", help="how many (default: %(default)s; 0 for all)")
    add("--json", action="store_true", help="as JSON lines")
    add = on_a_run("report", "Write a run's curves, time and a sample of its episodes as one HTML file.")
    add("--to", default="report.html", metavar="FILE", help="default: %(default)s; - for stdout")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number from 0, not {text!r}")
    return int(text)


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise argparse.ArgumentTypeError(f"should be a number, not {text!r}")


def dispatch(args: argparse.Namespace) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logs.check_role(getattr(args, "role", None))
    if not names_a_folder(args.run, args.namespace):
        asyncio.run(_in_the_cluster(args))
        return
    run = RunFolder.at(args.run)
    match args.command:
        case "status":
            if args.watch and not run.exists():  # `kuberl run` checks the job before it makes the folder
                print(f"Waiting for a run in {run.path}", file=sys.stderr)
            while args.watch and not run.exists():
                time.sleep(1)
            while _show_status(status.of_folder(run), args):
                time.sleep(2)
        case "logs":
            logs.of_folder(run, args.role, args.tail, follow=args.follow)
        case "episodes":
            from kuberl.inspection.episodes import EpisodeFilter, Reader

            _show_episodes(
                itertools.islice(Reader(run).find(EpisodeFilter(**_filter_of(args))), args.limit or None), args
            )
        case "report":
            from kuberl.inspection import report

            _save(report.page(run).encode(errors="replace"), args.to)


async def _in_the_cluster(args: argparse.Namespace) -> None:
    from kuberl.cli.remote import RemoteRun

    async with RemoteRun.open(args.run, args.namespace) as run:
        match args.command:
            case "status":
                while _show_status(await run.status(), args):
                    await asyncio.sleep(5)
            case "logs":
                await logs.of_cluster(run, args.role, args.tail, follow=args.follow)
            case "episodes":
                chosen = (_filter_of(args) | {"limit": args.limit}).items()
                flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen if value is not None]
                _show_episodes(map(json.loads, (await run.output("episodes", "--json", *flags)).splitlines()), args)
            case "report":
                _save(await run.output("report", "--to=-"), args.to)


def _filter_of(args: argparse.Namespace) -> dict[str, Any]:
    from kuberl.inspection.episodes import EpisodeFilter

    return {field.name: getattr(args, field.name) for field in dataclasses.fields(EpisodeFilter)}


def _show_status(found: status.Status, args: argparse.Namespace) -> bool:
    """Returns whether to look again."""
    if args.json:
        print(json.dumps(found), flush=True)
    else:
        clear = "\x1b[H\x1b[J" if args.watch and sys.stdout.isatty() else ""
        print(clear + status.text(found, time.time()) + ("\n" if args.watch else ""), flush=True)
    return args.watch and found["state"] not in status.ENDED


def _show_episodes(found: Iterable[dict[str, Any]], args: argparse.Namespace) -> None:
    from kuberl.inspection.episodes import text

    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    shown = None
    for shown in found:
        print(json.dumps(shown) if args.json else text(shown, colour=colour))
    if shown is None:
        print("No episode in the journal matches.", file=sys.stderr)


def _save(page: bytes, target: str) -> None:
    if target == "-":
        sys.stdout.buffer.write(page)
        return
    if Path(target).is_dir():
        raise InputError(f"--to {target}: is a folder; name a file")
    try:
        files.replace(Path(target), page)
    except OSError as error:
        raise InputError(f"--to {target}: cannot be written: {error.strerror}") from None
    print(target)
