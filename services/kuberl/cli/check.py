"""`kuberl check`, and what it shows of a sound job: a prompt, the lengths, the roles and their memory."""

import itertools
import json
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import PreTrainedModel

from kuberl import host
from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat
from kuberl.cli import fit
from kuberl.cli.preflight import preflight, summary
from kuberl.data.tasks import TaskRows, context_length
from kuberl.models import memory
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.text import printable, without_middle

_SHOWN_CHARACTERS = 3000


def check(spec: JobSpec, folder: Path, run: RunFolder, *, show_rows: bool) -> None:
    checked, tasks, chat, built = preflight(spec, folder, run)
    if checked != spec:
        print("Your code takes `sandbox`. For kubectl apply, add `sandbox: {}` to the spec.", file=sys.stderr)
    for line in (*summary(tasks), *([] if show_rows else _preview(checked, tasks, chat, built))):
        print(line, file=sys.stderr if show_rows else sys.stdout)
    for each in tasks if show_rows else ():
        for row in each.rows.values():
            shown = {"task": each.task.name, "row": row.index, "messages": row.messages, "answer": row.answer}
            print(json.dumps(shown | ({"evaluation": True} if each.evaluation else {})))


def _preview(spec: JobSpec, tasks: Sequence[TaskRows], chat: Chat, built: PreTrainedModel) -> Iterator[str]:
    yield "\nTokens in a prompt, after templating:"
    for each in tasks:
        yield f"  {each.task.name}: {distribution(each.lengths)}"
    yield from _first_prompt(spec, tasks[0], chat)

    sampling, context = spec.sampling, context_length(spec, chat)
    reply = sampling.max_response_tokens or (spec.interacts and context) or sampling.max_new_tokens
    supervised = spec.algorithm.supervised
    longest = max(max(each.lengths) + (0 if supervised and not each.evaluation else reply) for each in tasks)
    longest = min(longest, context or longest)
    weights, activations = memory.of_trainer(spec, built, longest)
    served, cache = memory.of_replica(spec, built, longest)
    trainer = f"{_size(weights + activations)} on each {'GPU' if spec.trainer.gpus else 'rank'}"
    replica = f"{_size(served)} on each {'GPU' if spec.rollout.gpus else 'replica'}"
    needs = {
        "trainer": f"{trainer}: {_size(weights)} of weights and optimiser, {_size(activations)} of activations",
        "rollout": f"{replica} for weights, and {_size(cache)} for each open sequence",
    }
    yield f"\nRoles, and roughly their memory with sequences of {longest:,} tokens:"
    for workload in roles.workloads(spec):
        yield f"  {fit.describe(workload):<26}{needs.get(workload.role, '')}".rstrip()
    yield from fit.fit(spec, len(host.visible_gpus()), host.cores()).notes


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


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
