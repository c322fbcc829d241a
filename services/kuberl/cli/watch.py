"""`kuberl status`, `logs`, `episodes`, `report` and `compare`, on run folders or on RLJobs."""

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
from typing import TYPE_CHECKING, Any

from kuberl.cli import logs
from kuberl.errors import InputError
from kuberl.inspection import status
from kuberl.runs import files
from kuberl.runs.folder import RunFolder, names_a_folder

if TYPE_CHECKING:
    from kuberl.inspection.episodes import EpisodeFilter

COMMANDS = ("status", "logs", "episodes", "report", "compare")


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
    add("--evaluation", action="store_true", help="from the evaluations instead")
    add("--step", type=_count, metavar="N", help="only of this step")
    add("--task", metavar="NAME", help="only of this task")
    add("--row", type=_count, action="append", metavar="N", help="only of this row; repeat it for more")
    add("--min-reward", type=_number, metavar="X", help="only with at least this reward")
    add("--max-reward", type=_number, metavar="X", help="only with at most this reward")
    add("--ending", choices=("stop", "length", "max_turns", "timeout", "error"), help="only with this ending")
    add("--outcome", choices=("trained", "filtered", "evaluated", "failed"), help="only with this outcome")
    add("--limit", type=_count, default=8, metavar="N", help="how many (default: %(default)s; 0 for all)")
    add("--json", action="store_true", help="as JSON lines")
    add = on_a_run("report", "Write a run's curves, time and a sample of its episodes as one HTML file.")
    add(
        "others",
        nargs="*",
        metavar="RUN",
        help="further runs, to overlay their curves and set their episodes side by side",
    )
    add("--to", default="report.html", metavar="FILE", help="default: %(default)s; - for stdout")
    add("--record", choices=("last", "every"), help=argparse.SUPPRESS)  # how a pod hands over what is compared
    add = on_a_run("compare", "Show how two runs differ: settings, code, evaluations, and the rows that changed.")
    add("others", nargs=1, metavar="RUN", help="the second, which may be the same run")
    add("--steps", type=_count, nargs=2, metavar="N", help="only these evaluations, one of each run")
    add("--limit", type=_count, default=10, metavar="N", help="rows to list each way (default: %(default)s; 0 for all)")
    add("--json", action="store_true", help="as a line of JSON")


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
    if getattr(args, "others", None):
        _of_several(args)
        return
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
            from kuberl.inspection.episodes import Reader

            _show_episodes(itertools.islice(Reader(run).find(_filter_of(args)), args.limit or None), args)
        case "report" if args.record:
            from kuberl.inspection.records import Folder

            print(json.dumps(Folder(run).record(every_evaluation=args.record == "every")))
        case "report":
            from kuberl.inspection import report

            _save(report.page(run).encode(errors="replace"), args.to)


def _of_several(args: argparse.Namespace) -> None:
    from kuberl.cli.sources import source_of
    from kuberl.inspection import comparison, overlay

    places = [args.run, *args.others]
    if all("/" in place for place in places):
        names_a_folder(args.run, args.namespace)  # which refuses a namespace
    sources = [source_of(place, args.namespace) for place in places]
    if args.command == "report":
        _save(overlay.page(sources).encode(errors="replace"), args.to)
        return
    found = comparison.compare(sources[0], sources[1], args.steps, args.limit or None)
    print(json.dumps(found) if args.json else comparison.text(found, args.limit or None))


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
                from kuberl.cli.sources import flags_of

                flags = [*flags_of(_filter_of(args)), f"--limit={args.limit}"]
                _show_episodes(map(json.loads, (await run.output("episodes", "--json", *flags)).splitlines()), args)
            case "report":
                _save(await run.output("report", "--to=-"), args.to)


def _filter_of(args: argparse.Namespace) -> "EpisodeFilter":
    from kuberl.inspection.episodes import EpisodeFilter

    return EpisodeFilter(**{field.name: getattr(args, field.name) for field in dataclasses.fields(EpisodeFilter)})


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
        print(f"No episode in the {'evaluations' if args.evaluation else 'journal'} matches.", file=sys.stderr)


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
