"""A plan in words: its figures and settings, and what would help a job that does not fit."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from kuberl.errors import InputError
from kuberl.memory.needs import GIB, Parts
from kuberl.memory.plan import Plan, Problem, host_for_offload, plan, total
from kuberl.memory.shape import Lengths
from kuberl.spec.job import JobSpec
from kuberl.spec.model import Lora

_MOST_RANKS = 256
_MOST_TENSOR_PARALLEL = 8
_COMBINE = "No one change is enough. Use a larger GPU, or combine model.lora, trainer.offload and more GPUs."


def size(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / 2**20:.0f} MiB"


def describe(problem: Problem, made: Plan, role: str) -> list[str]:
    """Nothing for a role that holds no model."""
    spec = problem.spec
    if role == "broadcast":
        return [f"up to {size(made.broadcast_host)} of host memory{' in each' * (spec.broadcast.replicas > 1)}"]
    if role == "trainer" and (trainer := made.trainer):
        settings = trainer.settings
        chosen = [
            f"maxTokensPerMicroBatch {settings.micro_batch_tokens}",
            f"gradientCheckpointing {str(settings.gradient_checkpointing).lower()}",
            f"offload {str(settings.offload).lower()}",
            f"weights gathered for each {'update' if settings.keeps_gathered else 'micro-batch'}",
            *["state on the host during the replicas' turn"] * settings.parks,
        ]
        lines = [*_figures(trainer.device, trainer.host, bool(spec.trainer.gpus), "rank"), ", ".join(chosen)]
        if trainer.longest < problem.lengths.longest:
            lines.append(
                f"an episode of more than {trainer.longest:,} tokens may not fit; "
                f"limit them with sampling.maxResponseTokens or rollout.engineArgs.{_context_argument(spec)}"
            )
        return lines
    if role == "rollout" and (replica := made.replica):
        chosen = [f"{name} {value}" for name, value in replica.engine_args.items()]
        arguments = ", ".join(chosen + ["staging buckets"] * replica.buckets)
        return [*_figures(replica.device, replica.host, bool(spec.rollout.gpus), "replica"), *filter(None, [arguments])]
    return []


def require_fit(problem: Problem, *, proven: bool, warn: Callable[[str], None]) -> Plan:
    """Raises if the job cannot fit, unless it is `proven`: a run that has taken steps is not ended by an estimate."""
    if (made := plan(problem)).fits:
        return made
    if not proven:
        raise InputError(refusal(problem, made))
    # Such a run was made when this argument did not apply to a shared card.
    if problem.hardware.shared and (other := plan(_without(problem, "gpu_memory_utilization"))).fits:
        warn("rollout.engineArgs.gpu_memory_utilization leaves the trainer no room, so the run goes on without it.")
        return other
    warn(f"The run goes on, since it has taken steps before, but by the estimates:\n{refusal(problem, made)}")
    return made


def refusal(problem: Problem, made: Plan) -> str:
    hardware = problem.hardware
    lines = []
    roles = [
        (role, card)
        for role, planned, card in (
            ("trainer", made.trainer, hardware.trainer_card),
            ("rollout", made.replica, hardware.rollout_card),
        )
        if planned and card and (hardware.shared or not planned.fits)
    ]
    for role, _ in roles:
        lines += [f"{role}: {line}" for line in describe(problem, made, role)[:2]]
    where = "trainer and replica share a GPU" if hardware.shared else "a GPU"
    host = f", beside {size(hardware.host)} of host memory" if hardware.host and roles[0][0] == "trainer" else ""
    fixes = [fix for fix, changed in _changes(problem) if plan(changed).fits] + list(_larger_changes(problem))
    return "\n  ".join(
        [
            f"spec.{roles[0][0]}.gpus: the job does not fit: {where} of {size(roles[0][1])}{host}, "
            f"with sequences of {problem.lengths.longest:,} tokens. At the least it needs:",
            *lines,
            "Any one of these would make it fit:" if fixes else _COMBINE,
            *(f"- {fix}" for fix in fixes),
        ]
    )


def _figures(device: Parts, host: int, on_gpu: bool, process: str) -> list[str]:
    parts = ", ".join(f"{name} {size(count)}" for name, count in device.items())
    if not on_gpu:
        return [f"{size(total(device) + host)} on each {process}: {parts}, staging and runtime {size(host)}"]
    return [f"{size(total(device))} on each GPU: {parts}", f"{size(host)} of host memory for each {process}"]


def _changes(problem: Problem) -> Iterator[tuple[str, Problem]]:
    """Each change of one setting, and the problem after it."""
    spec = problem.spec
    if not spec.model.lora:
        yield "train adapters, with model.lora: {}", _with(problem, "model", lora=Lora())
    for section, field in (
        ("training", "max_tokens_per_micro_batch"),
        ("training", "gradient_checkpointing"),
        ("trainer", "offload"),
    ):
        settings = getattr(spec, section)
        if getattr(settings, field) is not None:
            fix = f"remove {section}.{settings.key(field)}, so that it is planned"
            yield fix, _with(problem, section, **{field: None})
    for name in ("gpu_memory_utilization", "kv_cache_memory_bytes", "mem_fraction_static", "max_total_tokens"):
        if name in spec.rollout.engine_args:
            yield f"remove rollout.engineArgs.{name}, so that it is planned", _without(problem, name)
    if problem.hardware.host:
        unbounded = dataclasses.replace(problem.hardware, host=None)
        fix = f"{size(host_for_offload(problem))} of host memory, for trainer.offload"
        yield fix, dataclasses.replace(problem, hardware=unbounded)


def _larger_changes(problem: Problem) -> Iterator[str]:
    """The fewest GPUs, and the longest sequences, with which it fits."""
    spec = problem.spec
    apart = dataclasses.replace(problem, hardware=dataclasses.replace(problem.hardware, shared=False))
    if problem.hardware.shared and plan(apart).fits:
        yield "a second GPU"
    else:
        for ranks in _doubled(spec.trainer.ranks, _MOST_RANKS) if spec.trainer.gpus else ():
            gpus = min(ranks, 8)
            if plan(_with(apart, "trainer", gpus=gpus, replicas=-(-ranks // gpus), processes=None)).fits:
                yield f"more GPUs: {ranks} for the trainer"
                break
        for gpus in _doubled(spec.rollout.gpus, _MOST_TENSOR_PARALLEL) if spec.rollout.gpus and problem.paged else ():
            if problem.shape.heads % gpus == 0 and plan(_with(apart, "rollout", gpus=gpus)).fits:
                yield f"more GPUs: {gpus} for each replica, with rollout.gpus"
                break

    layout = spec.trainer.parallelism
    for context in _doubled(layout.context, layout.context * spec.trainer.data_ranks) if problem.shape.packs else ():
        wider = layout.model_copy(update={"context": context})
        is_possible = wider.within(spec.trainer.ranks) == wider and not problem.shape.heads % (context * layout.tensor)
        if is_possible and plan(_with(problem, "trainer", parallelism=wider)).fits:
            yield f"trainer.parallelism.context: {context}, which divides each sequence among so many GPUs"
            break

    def too_long(tokens: int) -> bool:
        lengths = Lengths(min(problem.lengths.expected, tokens), tokens)
        return not plan(dataclasses.replace(_without(problem, _context_argument(spec)), lengths=lengths)).fits

    given = spec.rollout.engine_arg("max_model_len")
    tried = range(256, max(problem.lengths.longest, given if isinstance(given, int) else 0), 256)
    if fitting := bisect.bisect(tried, False, key=too_long):
        yield (
            f"sequences of at most {tried[fitting - 1]:,} tokens, by sampling.maxNewTokens, "
            f"sampling.maxResponseTokens or rollout.engineArgs.{_context_argument(spec)}"
        )


def _context_argument(spec: JobSpec) -> str:
    return spec.rollout.engine_name_of("max_model_len")


def _doubled(start: int, most: int) -> Iterator[int]:
    return (start << times for times in range(1, (most // start).bit_length()))


def _without(problem: Problem, engine_arg: str) -> Problem:
    rest = {name: value for name, value in problem.spec.rollout.engine_args.items() if name != engine_arg}
    return _with(problem, "rollout", engine_args=rest)


def _with(problem: Problem, section: str, **changes: Any) -> Problem:
    changed = getattr(problem.spec, section).model_copy(update=changes)
    return dataclasses.replace(problem, spec=problem.spec.model_copy(update={section: changed}))
