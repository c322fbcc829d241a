"""The command line. Each command imports what it needs, so that a mistake is reported before torch loads."""

import argparse
import errno
import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import shtab

from kuberl import __version__
from kuberl.cli import watch
from kuberl.cli.examples import EXAMPLES, FIRST
from kuberl.errors import InputError, JobError
from kuberl.launch.serve import serve
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import RLJob
from kuberl.text import printable

INTERRUPTED = 130


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="kuberl",
        description="Train language models with reinforcement learning, from one RLJob manifest.",
        epilog=f"{_shown(FIRST)}\n\nExit status: 0 done, 1 the job failed, 2 bad input, 130 interrupted.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action="version", version=__version__)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, takes_job: bool = True) -> argparse.ArgumentParser:
        texts = {"help": summary, "description": summary, "epilog": _shown(f"{name} {each}" for each in EXAMPLES[name])}
        added = commands.add_parser(name, formatter_class=root.formatter_class, allow_abbrev=False, **texts)  # type: ignore[arg-type]
        if takes_job:
            added.add_argument("job", type=Path, metavar="JOB", help="an RLJob manifest")
            added.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="PATH=VALUE",
                help="change a setting, as in training.steps=5 or tasks.0.data.limit=8; null removes one",
            )
        return added

    run = command("run", "Run a job, or go on with it.")
    run.add_argument("--dir", help="the run folder, or an s3:// or gs:// URI (default: runs/NAME)")
    run.add_argument(
        "--launcher",
        choices=("local", "slurm", "ray"),
        default="local",
        help="on this machine (the default), in the current Slurm allocation, or on the Ray cluster at RAY_ADDRESS",
    )
    run.add_argument("--manifest-folder", type=Path, help=argparse.SUPPRESS)  # where JOB is a copy
    check = command("check", "Check a job's manifest, data, template and rewards, without loading weights.")
    check.add_argument("--rows", action="store_true", help="print each row as it was understood, as JSON lines")
    check.add_argument(
        "--gpu-memory",
        type=_card,
        metavar="SIZE",
        help="plan memory for such a GPU, as in 24Gi; exit 2 if it cannot fit",
    )
    score = command("score", "Score completions or whole conversations with the first task's rewards.")
    score.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help='JSON lines of {"row": INDEX, "completion": TEXT}, or with "messages" for a whole conversation',
    )
    evaluate = command("eval", "Run a job's evaluation on its model, without training.")
    evaluate.add_argument("--dir", help="a new or empty folder, or a URI, in which to keep the episodes")
    submit = command("submit", "Check a job, and hand it to the current Kubernetes cluster or to Slurm.")
    submit.add_argument(
        "--launcher",
        choices=("kubernetes", "slurm"),
        default="kubernetes",
        help="default: %(default)s. With slurm, whatever follows -- goes to sbatch",
    )
    submit.add_argument("--dir", help="with slurm: the run folder, or a URI (default: runs/NAME)")
    submit.set_defaults(sbatch=[])
    submit.add_argument("-n", "--namespace", help="default: the manifest's, or else that of the current context")
    submit.add_argument("--no-check", action="store_true", help="for rewards or data that load only in the cluster")
    export = command("export", "Write a checkpoint as a Hugging Face model folder.", takes_job=False)
    export.add_argument("run", metavar="RUN", help="a run folder, or its URI")
    export.add_argument("--step", type=int, metavar="N", help="the checkpoint's step (default: the newest)")
    export.add_argument("--to", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    export.add_argument("--adapter", action="store_true", help="only the LoRA adapters, as a PEFT folder")
    replay = command("replay", "Train again from a run's journal alone, with no generation.", takes_job=False)
    replay.add_argument("run", metavar="RUN", help="a run folder, or its URI")
    replay.add_argument("--dir", required=True, help="a new or empty folder")
    scale = command("scale", "Set the replicas of a job that is running.", takes_job=False)
    scale.add_argument("run", metavar="RUN", help="a run folder, or the name of an RLJob in the current cluster")
    scale.add_argument("replicas", type=int, metavar="N")
    scale.add_argument("--role", choices=("rollout", "teacher"), default="rollout", help="default: %(default)s")
    scale.add_argument("-n", "--namespace", help="the RLJob's (default: that of the current context)")
    watch.add_commands(functools.partial(command, takes_job=False))
    convert = command("import", "Print the manifest that means the same as another system's job.", takes_job=False)
    convert.add_argument("system", choices=["verl"])
    convert.add_argument(
        "file", type=Path, metavar="FILE", help="a launch script, which is never run, or a YAML config"
    )
    convert.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as on verl's command line")
    completion = command("completion", "Print the script that completes this command in a shell.", takes_job=False)
    completion.add_argument("shell", choices=["bash", "zsh"])
    ServeFlags.add_to(
        command("serve", "Run one service of a job. `kuberl run` and the operator start these.", takes_job=False)
    )
    for added in commands.choices.values():
        for action in added._actions:
            if action.dest in ("job", "file", "run", "others", "dir", "to"):
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    return root


def _card(size: str) -> int:
    """A card's "24 GB" means GiB, so both spellings do."""
    found = re.fullmatch(r"\s*(\d{1,7}(?:\.\d+)?)\s*([mg])i?b?\s*", size.lower())
    count = int(float(found[1]) * 2 ** {"m": 20, "g": 30}[found[2]]) if found else 0
    if not count:
        raise argparse.ArgumentTypeError(f"{size!r} is not the size of a GPU; write it with its unit, as in 24Gi")
    return count


def _shown(examples: Iterable[str]) -> str:
    return "examples:" + "".join(f"\n  kuberl {each}" for each in examples)


def dispatch(args: argparse.Namespace) -> None:
    if args.command == "serve":
        serve(ServeFlags.parsed(args))
    elif args.command in watch.COMMANDS:
        watch.dispatch(args)
    elif args.command == "completion":
        print(shtab.complete(parser(), args.shell))
    elif args.command == "import":
        from kuberl.verl.convert import convert

        text, notes = convert(args.file, args.overrides)
        print(text, end="")
        print(printable(notes), file=sys.stderr)
    elif args.command == "export":
        from kuberl.cli.export import export_run

        export_run(RunFolder.at(args.run), args.step, args.to, adapter=args.adapter)
    elif args.command == "replay":
        from kuberl.cli.run import replay

        replay(RunFolder.at(args.run), RunFolder.at(args.dir))
    elif args.command == "scale":
        from kuberl.cli.scale import scale

        scale(args.run, args.replicas, args.namespace, args.role)
    else:
        job = manifest.load(args.job, args.set)
        try:
            _dispatch_job(args, job)
        except InputError as error:
            raise InputError(f"{args.job}: {error}" if str(error).startswith("spec.") else str(error)) from None


def _dispatch_job(args: argparse.Namespace, job: RLJob) -> None:
    if args.command == "score":
        from kuberl.cli.score import score

        score(job.spec, args.file, RunFolder.default(job))
    elif args.command == "check":
        from kuberl.cli.check import check

        check(job.spec, args.job.parent.resolve(), RunFolder.default(job), show_rows=args.rows, card=args.gpu_memory)
    elif args.command == "submit" and args.launcher == "slurm":
        from kuberl.cli.launchers import submit_to_slurm

        if args.namespace:
            raise InputError("--namespace: it is for Kubernetes; give Slurm's own flags after --")
        submit_to_slurm(job, args.job.parent.resolve(), _folder(args, job), args.sbatch, check=not args.no_check)
    elif args.command == "submit":
        from kuberl.cli.submit import submit

        if args.dir or args.sbatch:
            raise InputError(f"{'--dir' if args.dir else args.sbatch[0]}: it is for --launcher slurm")
        submit(manifest.read(args.job, args.set), args.job.parent.resolve(), args.namespace, check=not args.no_check)
    elif args.command == "eval":
        from kuberl.cli.run import evaluate

        evaluate(job, args.job.parent.resolve(), RunFolder.at(args.dir) if args.dir else None)
    else:
        from kuberl.cli import launchers, run

        start = {"local": run.run, "slurm": launchers.run_on_slurm, "ray": launchers.run_on_ray}[args.launcher]
        start(job, args.manifest_folder or args.job.parent.resolve(), _folder(args, job))


def _folder(args: argparse.Namespace, job: RLJob) -> RunFolder:
    return RunFolder.at(args.dir) if args.dir else RunFolder.default(job)


def _arguments() -> argparse.Namespace:
    words = sys.argv[1:]
    # Flags after -- are for sbatch.
    if words[:1] == ["submit"] and "--" in words[:-1] and words[(cut := words.index("--")) + 1].startswith("-"):
        return argparse.Namespace(**vars(parser().parse_args(words[:cut])) | {"sbatch": words[cut + 1 :]})
    args, rest = parser().parse_known_args()
    # Before Python 3.12, argparse takes no optional positional after a flag.
    if args.command == "logs" and not args.role and len(rest) == 1 and not rest[0].startswith("-"):
        args.role = rest.pop()
    if args.command == "report":
        args.others += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    return parser().parse_args() if rest else args


def main() -> NoReturn:
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "GRPC_VERBOSITY": "NONE",
        # Or pyarrow starts a thread as it loads, which gets a heap of its own: see `host.use_one_heap`.
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
        "HF_HUB_VERBOSITY": "error",
    }.items():
        os.environ.setdefault(name, value)
    try:
        dispatch(_arguments())
    except JobError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, InputError) else JobError.exit_status)
    except ModuleNotFoundError as error:
        print(f"error: this needs {error.name}; install KubeRL with its `train` extra", file=sys.stderr)
        sys.exit(JobError.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # as with `| head`
        os._exit(0)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(
            f"error: {error.filename or 'the run folder'}: the disk is full; make room, and try again", file=sys.stderr
        )
        sys.exit(JobError.exit_status)
    sys.exit(0)
