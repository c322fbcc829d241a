"""The memory plan: the fastest settings with which a job fits its cards. No I/O here.

A plan changes speed and memory, and never a row, an episode or a gradient. It goes by a card's whole size and not by
what is free, so every process of a job arrives at the same plan.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from kuberl.memory import needs
from kuberl.memory.hardware import Hardware
from kuberl.memory.needs import CUDA_RUNTIME, GIB, Parts, TrainerSettings
from kuberl.memory.shape import Lengths, ModelShape
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import Mode, colocates

# The share of a card that a plan fills. The rest is for fragmentation, and for the error of the estimates.
FILL = 0.9
# Below the middle size, kernels are so short that checkpointing with larger micro-batches is faster.
SMALLEST_MICRO_BATCH = 256
EFFICIENT_MICRO_BATCH = 2048
LARGEST_MICRO_BATCH = 32_768
# The KV cache's share of a card that the trainer is on too, unless that would force the trainer to offload.
SHARED_CACHE = 0.15
# The embedded engine's limits. Its cache reserves up to twice the tokens that are in use.
EMBEDDED_SEQUENCES = 128
EMBEDDED_BATCHED_TOKENS = 2048
EMBEDDED_CACHE_TOKENS = 65_536
# vLLM hands out its cache in blocks, and keeps one back.
_BLOCK_SLACK_TOKENS = 512


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on."""

    shape: ModelShape
    spec: JobSpec
    lengths: Lengths
    hardware: Hardware
    paged: bool  # vLLM or SGLang, and not the embedded engine
    mode: Mode = "train"


@dataclass(frozen=True)
class TrainerPlan:
    settings: TrainerSettings
    longest: int  # the longest sequence that it is planned for
    device: Parts  # of each rank
    host: int
    fits: bool = True


@dataclass(frozen=True)
class ReplicaPlan:
    engine_args: dict[str, JsonValue]  # for vLLM or SGLang, beside the user's own
    cache_tokens: int
    device: Parts  # of each GPU
    host: int
    fits: bool = True
    buckets: bool = False  # else it stages the whole


@dataclass(frozen=True)
class Plan:
    trainer: TrainerPlan | None
    replica: ReplicaPlan | None
    broadcast_host: int

    @property
    def fits(self) -> bool:
        return all(role.fits for role in (self.trainer, self.replica) if role)


def plan(problem: Problem) -> Plan:
    """What the user has set is kept. If nothing fits, the plan has the leanest settings that are allowed."""
    spec = problem.spec
    shared = problem.hardware.shared
    engine = _Engine(problem) if spec.generates and problem.mode != "replay" else None
    broadcast = needs.broadcast_host(problem.shape, spec)
    if engine and colocates(spec, problem.mode):
        return Plan(*_in_turns(problem, engine), broadcast)
    trainer = None
    if problem.mode != "evaluate":
        trainer = _plan_trainer(problem, engine.claims() if engine and shared else [0])
    replica = engine.plan(total(trainer.device) if trainer and shared else 0) if engine else None
    return Plan(trainer, replica, broadcast)


def _in_turns(problem: Problem, engine: "_Engine") -> tuple[TrainerPlan, ReplicaPlan]:
    """Each side has the card, less what the other keeps while it waits."""
    trainer = _plan_trainer(problem, [engine.kept_asleep])
    card = problem.hardware.trainer_card if problem.spec.trainer.gpus else None
    if card is None:
        return trainer, engine.plan(0)
    state = 0 if trainer.settings.offload else needs.trainer_at_rest(problem.shape, problem.spec)
    parked = trainer.host + state
    has_room = not problem.hardware.host or _on_the_trainers_host(problem, parked) <= problem.hardware.host
    if state and has_room and CUDA_RUNTIME + state + engine.claims()[0] > FILL * card:
        trainer = dataclasses.replace(trainer, settings=dataclasses.replace(trainer.settings, parks=True), host=parked)
        state = 0
    replica = engine.plan(CUDA_RUNTIME + state)
    fits = replica.fits and total(replica.device) + CUDA_RUNTIME + state <= card
    return trainer, dataclasses.replace(replica, fits=fits)


def takes_buckets(problem: Problem) -> bool:
    """With `auto`, only if the host has no room for a whole copy. A replica on a CPU is not planned."""
    shape, spec, hardware = problem.shape, problem.spec, problem.hardware
    if spec.rollout.staging != "auto" or spec.rollout.colocate or not (spec.rollout.gpus and hardware.host):
        return spec.rollout.staging == "buckets"
    whole = needs.replica_host(shape, spec, paged=problem.paged, buckets=False)
    if hardware.local:
        whole = _on_the_trainers_host(problem, needs.trainer_host(shape, spec, offload=False), whole)
    return whole > FILL * hardware.host


def pod_memory(problem: Problem) -> dict[str, int]:
    """What a pod of each role that holds the model needs of its host. Without GPUs, that is all of its memory."""
    made, spec = plan(problem), problem.spec
    assert made.trainer
    rank = made.trainer.host + (0 if spec.trainer.gpus else total(made.trainer.device))
    trainer = spec.trainer.ranks_per_replica * rank
    if made.replica is None:
        return {"trainer": trainer}
    replica = replica_memory(problem)
    if spec.rollout.colocate:
        return {"trainer": trainer + spec.rollout.replicas * replica, "broadcast": made.broadcast_host}
    return {"trainer": trainer, "broadcast": made.broadcast_host, "rollout": replica}


def replica_memory(problem: Problem) -> int:
    replica = plan(problem).replica
    assert replica
    return replica.host + (0 if problem.spec.rollout.gpus else total(replica.device))


def allocator_share(problem: Problem, made: Plan, role: str) -> float:
    """The share of a shared card that a role's tensors may take: its own part, and half of what nobody was given."""
    card = problem.hardware.trainer_card
    assert card and made.trainer and made.replica
    spare = card - total(made.trainer.device) - total(made.replica.device)
    own = made.trainer.device if role == "trainer" else made.replica.device
    return (total(own) - own["CUDA"] + spare / 2) / card


def host_for_offload(problem: Problem) -> int:
    """What the trainer's host would have to hold."""
    return _on_the_trainers_host(problem, needs.trainer_host(problem.shape, problem.spec, offload=True))


def _on_the_trainers_host(problem: Problem, rank: int, replica: int | None = None) -> int:
    """`rank` and `replica` are what one of each holds."""
    shape, spec = problem.shape, problem.spec
    if not (problem.hardware.local or spec.rollout.colocate):
        return spec.trainer.ranks_per_replica * rank
    replica = replica or needs.replica_host(shape, spec, paged=problem.paged, buckets=takes_buckets(problem))
    broadcast = spec.broadcast.replicas * needs.broadcast_host(shape, spec) if problem.hardware.local else 0
    return spec.trainer.ranks * rank + (spec.rollout.replicas * replica + broadcast if spec.generates else 0)


def total(parts: Parts) -> int:
    return sum(parts.values())


def _plan_trainer(problem: Problem, claims: Sequence[int]) -> TrainerPlan:
    """`claims` lists the bytes that a replica on the same card could work with, largest first."""
    shape, spec, lengths = problem.shape, problem.spec, problem.lengths
    card = problem.hardware.trainer_card if spec.trainer.gpus else None

    def planned(longest: int, settings: TrainerSettings) -> TrainerPlan:
        device = needs.trainer_device(shape, spec, settings, longest) | ({"CUDA": CUDA_RUNTIME} if card else {})
        return TrainerPlan(settings, longest, device, needs.trainer_host(shape, spec, offload=settings.offload))

    def peak(longest: int, settings: TrainerSettings) -> int:
        return total(planned(longest, settings).device)

    if card is None:
        return planned(lengths.longest, TrainerSettings.unplanned(spec))
    can_offload = not problem.hardware.host or host_for_offload(problem) <= problem.hardware.host
    offloads = [False, True] if spec.trainer.offload is None and can_offload else [bool(spec.trainer.offload)]
    # Episodes with no limit of their own seldom fill the context, so that case alone forces no offload.
    for offload, longest, claim in itertools.product(offloads, (lengths.longest, lengths.expected), claims):
        for rising in _candidates(spec, longest, offload, only_leanest=longest < lengths.longest):
            if fitting := bisect.bisect(rising, FILL * card - claim, key=functools.partial(peak, longest)):
                return dataclasses.replace(planned(longest, rising[fitting - 1]), fits=can_offload or not offload)
    # These are the leanest settings. An estimate that only eats into the margin is no reason to refuse a job.
    fits = peak(longest, rising[0]) + claims[-1] <= card and (can_offload or not offload)
    return dataclasses.replace(planned(longest, rising[0]), fits=fits)


def _candidates(spec: JobSpec, longest: int, offload: bool, *, only_leanest: bool) -> Iterator[list[TrainerSettings]]:
    """From the fastest way to train to the leanest, each at rising micro-batch sizes."""
    training = spec.training
    update = needs.tokens_in_an_update(spec, longest)
    context = spec.trainer.parallelism.context  # the three sizes above are for one rank
    largest = min(math.ceil(update / SMALLEST_MICRO_BATCH) * SMALLEST_MICRO_BATCH, LARGEST_MICRO_BATCH * context)

    def sized(smallest: int, checkpointing: bool, keeps_gathered: bool) -> list[TrainerSettings]:
        given = training.max_tokens_per_micro_batch
        sizes = [given] if given else range(min(smallest * context, largest), largest + 1, SMALLEST_MICRO_BATCH)
        return [TrainerSettings(size, checkpointing, offload, keeps_gathered) for size in sizes]

    # With offload every micro-batch moves the whole model, so larger ones are worth the recomputation.
    checkpointings = [True] if offload else [False, True]
    if training.gradient_checkpointing is not None:
        checkpointings = [training.gradient_checkpointing]
    if not only_leanest:
        for checkpointing, keeps_gathered in itertools.product(checkpointings, [False] if offload else [True, False]):
            yield sized(EFFICIENT_MICRO_BATCH, checkpointing, keeps_gathered)
    yield sized(SMALLEST_MICRO_BATCH, checkpointings[-1], False)


class _Engine:
    """What a replica needs whatever its neighbour does, and its plan once that is known."""

    def __init__(self, problem: Problem) -> None:
        shape, spec, lengths, paged = problem.shape, problem.spec, problem.lengths, problem.paged
        card = problem.hardware.rollout_card if spec.rollout.gpus else None
        self._spec = spec
        self._card = card
        self._paged = paged
        self._buckets = takes_buckets(problem)
        self._host = needs.replica_host(shape, spec, paged=paged, buckets=self._buckets)
        self._token = needs.cache_bytes(shape, spec, 1)
        self._context = int(self._given("max_model_len") or lengths.longest)
        if paged:
            # vLLM's own defaults for batch work.
            large = card is not None and card >= 70 * GIB
            sequences = int(self._given("max_num_seqs") or (1024 if large else 256))
            batched = int(self._given("max_num_batched_tokens") or (16_384 if large else 8192))
            # It will not start unless its cache holds one sequence of max_model_len.
            self._least = needs.cache_bytes(shape, spec, self._context + _BLOCK_SLACK_TOKENS, batched)
            self._most = max(sequences * self._context * self._token, self._least)
        else:
            sequences = EMBEDDED_SEQUENCES
            batched = max(EMBEDDED_BATCHED_TOKENS, lengths.expected)
            self._token *= 2
            self._least = lengths.expected * self._token
            self._most = max(EMBEDDED_CACHE_TOKENS * self._token, self._least)
        self._sequences, self._batched = sequences, batched
        self._parts = needs.replica_device(shape, spec, sequences, batched, paged=paged)
        if self._buckets and paged:
            self._parts["working memory"] += needs.arriving_tensors(shape, spec)
        if card:
            # With NCCL the replica's own process has a context too, beside vLLM's worker.
            self._parts["CUDA"] = CUDA_RUNTIME * (1 + (paged and spec.broadcast.gpus > 0))
            # And each further part of the model comes by a communicator of its own.
            self._parts["CUDA"] += spec.broadcast.gpus * (spec.broadcast.replicas - 1) * CUDA_RUNTIME // 4
        graphs = paged and not spec.rollout.engine_arg("enforce_eager")
        self.kept_asleep = self._parts.get("CUDA", 0) + graphs * needs.CUDA_GRAPHS

    def claims(self) -> list[int]:
        """How much of a shared card it takes: what it would like, then ever less, down to the least."""
        assert self._card
        wanted = min(max(int(SHARED_CACHE * self._card), self._least), self._most)
        given = self._given_cache()
        # vLLM wants this share to be free when it starts, whatever its cache.
        checked = int((self._given("gpu_memory_utilization") or 0) * self._card)
        caches = [max(wanted >> halvings, self._least) for halvings in range(5)] + [self._least]
        return [max(total(self._parts) + cache, checked) for cache in (caches if given is None else [given])]

    def plan(self, beside: int) -> ReplicaPlan:
        """`beside` is what the trainer has of its card."""
        if self._card is None:
            parts = self._parts | {"KV cache": self._least}
            return ReplicaPlan({}, EMBEDDED_CACHE_TOKENS, parts, self._host, buckets=self._buckets)
        left = int(FILL * self._card) - total(self._parts) - beside
        given = self._given_cache()
        # What vLLM does not need for open sequences keeps prefixes, such as those of episodes that are calling a tool.
        usable = left if self._paged else min(left, self._most)
        cache = max(usable, self._least) if given is None else given
        parts = self._parts | {"KV cache": max(cache, self._least)}
        fits = total(parts) <= self._card and (cache >= self._least or bool(self._given("kv_cache_memory_bytes")))
        arguments: dict[str, JsonValue] = {"max_model_len": self._context}
        # On a card of its own, vLLM can measure what a user's gpu_memory_utilization leaves for the cache.
        if beside or not self._given("gpu_memory_utilization"):
            arguments["kv_cache_memory_bytes"] = cache
            # It then only checks that this share is free once it has a CUDA context.
            share = (total(parts) - parts["CUDA"]) / self._card
            arguments["gpu_memory_utilization"] = max(math.floor(100 * share), 1) / 100
        if self._spec.rollout.engine == "sglang":
            arguments = self._for_sglang(cache)
        own = self._spec.rollout.engine_args
        planned = {name: value for name, value in arguments.items() if self._paged and own.get(name) is None}
        return ReplicaPlan(planned, cache // self._token, parts, self._host, fits, self._buckets)

    def _for_sglang(self, cache: int) -> dict[str, JsonValue]:
        return {
            "context_length": self._context,
            "max_running_requests": self._sequences,
            "chunked_prefill_size": self._batched,
            # Its cache is the lesser of these tokens and what this share of the free memory leaves.
            "max_total_tokens": cache // max(self._token, 1),
            "mem_fraction_static": 0.95,
        }

    def _given_cache(self) -> int | None:
        assert self._card
        if tokens := self._given("max_total_tokens"):
            return int(tokens) * self._token
        if size := self._given("kv_cache_memory_bytes"):
            return int(size)
        if share := self._given("gpu_memory_utilization"):
            return max(int(share * self._card) - total(self._parts), 0)
        return None

    def _given(self, name: str) -> float | None:
        value = self._spec.rollout.engine_arg(name) if self._paged else None
        return value if isinstance(value, int | float) and value > 0 else None
