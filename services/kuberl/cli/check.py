"""`kuberl check`, and what it shows of a sound job: a prompt, the lengths, the roles and their memory."""

import dataclasses
import itertools
import json
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kuberl import host
from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat
from kuberl.data.tasks import TaskRows
from kuberl.errors import InputError
from kuberl.launch import fit
from kuberl.launch.preflight import Checked, preflight, summary
from kuberl.memory import report
from kuberl.memory.hardware import Hardware
from kuberl.memory.plan import Plan, Problem, plan
from kuberl.models import stored, trial
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles, teachers
from kuberl.spec.caveats import caveats
from kuberl.spec.job import JobSpec
from kuberl.text import printable, without_middle

_SHOWN_CHARACTERS = 3000
_NO_RDMA = (
    "the trainer has several pods, and asks for no RDMA device. Between nodes NCCL will use TCP, which is far slower. "
    "Add the device to trainer.resources or trainer.podTemplate; see docs/large-models.md."
)


def check(spec: JobSpec, folder: Path, run: RunFolder, *, show_rows: bool, card: int | None = None) -> None:
    """`card` is the size of the GPUs to plan for."""
    if card and not roles.total_gpus(spec):
        raise InputError("--gpu-memory: the job asks for no GPU; set trainer.gpus and rollout.gpus")
    checked = preflight(spec, folder, run)
    if checked.spec != spec:
        print("Your code takes `sandbox`. For kubectl apply, add `sandbox: {}` to the spec.", file=sys.stderr)
    if spec.trainer.gpus and spec.trainer.replicas > 1 and not spec.trainer.asks_for_rdma:
        print(f"Warning: {_NO_RDMA}", file=sys.stderr)
    for caveat in caveats(spec):
        print(f"Note: {caveat}", file=sys.stderr)
    tasks = checked.tasks
    sections = [
        summary(tasks),
        iter([f"model {checked.skeleton.config.model_type}: {trial.path_of(checked.skeleton)}"]),
    ]
    if spec.model.name and not Path(spec.model.location).is_dir():
        stored.check_published(spec.model)
    elif spec.model.name and not stored.are_here(spec.model):
        # A configuration is enough to plan memory by.
        print(f"Warning: {spec.model.location} has no weights, so `kuberl run` will refuse it.", file=sys.stderr)
    if not show_rows:
        sections.append(_preview(checked))
    if card or not show_rows:
        sections.append(_memory(checked, card))
    for line in itertools.chain(*sections):
        print(line, file=sys.stderr if show_rows else sys.stdout)
    for each in tasks if show_rows else ():
        for row in each.rows.values():
            shown = {"task": each.task.name, "row": row.index, "messages": row.messages, "answer": row.answer}
            print(json.dumps(shown | ({"evaluation": True} if each.evaluation else {})))


def role_lines(problem: Problem, made: Plan) -> Iterator[str]:
    """Each role, with its memory and the settings that were planned for it."""
    for workload in roles.workloads(problem.spec, problem.mode):
        first, *rest = report.describe(problem, made, workload.role) or [""]
        yield f"  {fit.describe(workload):<26}{first}".rstrip()
        yield from (f"  {'':<26}{line}" for line in rest)


def teacher_lines(checked: Checked, card: int | None, *, paged: bool, proven: bool = False) -> Iterator[str]:
    """Raises if a teacher does not fit its card."""
    for teacher, problem in checked.teacher_problems(card, paged=paged).items():
        with teachers.blamed(checked.spec, teacher):
            made = report.require_fit(problem, proven=proven, warn=print)
        yield printable(f"  teacher {teacher}")
        yield from (f"  {'':<26}{line}" for line in report.describe(problem, made, "rollout"))


def _preview(checked: Checked) -> Iterator[str]:
    yield "\nTokens in a prompt, after templating:"
    for each in checked.tasks:
        yield f"  {each.task.name}: {distribution(each.lengths)}"
    yield from _first_prompt(checked.spec, checked.tasks[0], checked.chat)


def _memory(checked: Checked, card: int | None) -> Iterator[str]:
    spec = checked.spec
    problem = checked.problem(Hardware(card, card), paged=spec.rollout.prefers_paged)
    made = report.require_fit(problem, proven=False, warn=print)
    on = f" on GPUs of {report.size(card)}," if card else ""
    yield f"\nRoles, and roughly their memory{on} with sequences of {problem.lengths.longest:,} tokens:"
    yield from role_lines(problem, made)
    yield from teacher_lines(checked, card, paged=spec.teacher.prefers_paged)
    if not card:
        if roles.total_gpus(spec):
            yield "Add --gpu-memory, as in 24Gi, for the settings that fit a card."
        yield from fit.fit(spec, len(host.visible_gpus()), host.cores()).notes
    elif roles.total_gpus(spec) > 1:

        def on_one_card(alone: JobSpec) -> Problem:
            return dataclasses.replace(problem, spec=alone, hardware=fit.hardware(alone, [card], None))

        ways = [
            fit.fit(spec, 1, host.cores()),
            *([fit.colocated(spec, 1)] if fit.can_colocate(spec, 1, "train") else []),
        ]
        problems = [on_one_card(way.spec) for way in ways]
        problem = next((each for each in problems if plan(each).fits), problems[0])
        made = plan(problem)
        turns = ", with rollout.colocate" if problem.spec.rollout.colocate else ""
        yield f"\nAs `kuberl run` would fit it to a machine with one such GPU{turns}:"
        yield from role_lines(problem, made) if made.fits else [f"  {report.refusal(problem, made)}"]


def distribution(lengths: Counter[int]) -> str:
    ordered = sorted(lengths)
    upto = list(itertools.accumulate(lengths[length] for length in ordered))
    shares = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}
    return ", ".join(f"{name} {ordered[bisect_left(upto, share * upto[-1])]}" for name, share in shares.items())


def _first_prompt(spec: JobSpec, source: TaskRows, chat: Chat) -> Iterator[str]:
    row = next(iter(source.rows.values()))
    if spec.algorithm.supervised:
        token_ids = demonstration(chat, row.messages, row.tools)[-1].token_ids.tolist()
    else:
        token_ids = chat.prompt_ids(row.messages, source.task.prefill, source.tools)
    text = without_middle(chat.raw_text(token_ids), _SHOWN_CHARACTERS)
    yield printable(f"\nAs the model sees {row.where}:")
    yield from (f"  │ {line}" for line in printable(text).split("\n"))
