"""The manifest's sections for the roles: how many processes, on what."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator
from pydantic.alias_generators import to_camel

from kuberl.spec.section import FieldError, Section
from kuberl.spec.tasks import Text
from kuberl.text import suggest

# vLLM arguments on which the trainer's agreement with the sampler depends, and what to set instead.
RESERVED_ENGINE_ARGS = {
    "model": "model.name",
    "revision": "model.revision",
    "dtype": "model.dtype",
    "trust_remote_code": "model.trustRemoteCode",
    "tensor_parallel_size": "rollout.gpus",
    "data_parallel_size": "rollout.replicas",
    "generation_config": "sampling",
    "override_generation_config": "sampling",
    "logprobs_mode": None,
    "logits_processors": None,
    "load_format": None,
    "skip_tokenizer_init": None,
    "weight_transfer_config": None,
    "worker_extension_cls": None,
}
_RESERVED_FOR_TEACHERS = {
    "model": "a task's teacher.name",
    "revision": "a task's teacher.revision",
    "tensor_parallel_size": "teacher.gpus",
    "data_parallel_size": "teacher.replicas",
    "generation_config": None,
    "override_generation_config": None,
}
# The same for SGLang, with those that would open a port or change what is sampled.
_RESERVED_IN_SGLANG = {
    "model_path": "model.name",
    "revision": "model.revision",
    "dtype": "model.dtype",
    "trust_remote_code": "model.trustRemoteCode",
    **dict.fromkeys(("tp_size", "pp_size", "nnodes"), "the role's gpus"),
    **dict.fromkeys(("dp_size", "attn_dp_size"), "the role's replicas"),
    **dict.fromkeys(("sampling_defaults", "preferred_sampling_params"), "sampling"),
    "mm_process_config": "model.processorArgs",
    **dict.fromkeys(("load_format", "skip_tokenizer_init", "grammar_backend", "incremental_streaming_output")),
    **dict.fromkeys(("host", "port", "dist_init_addr", "tokenizer_worker_num", "enable_multimodal")),
    **dict.fromkeys(("grpc_port", "gated_launch_port", "kv_events_config", "load_publish_endpoint", "enable_trace")),
    **dict.fromkeys(("disaggregation_mode", "remote_instance_weight_loader_start_seed_via_transfer_engine")),
    **dict.fromkeys(("allow_auto_truncate", "speculative_algorithm", "enable_watermark")),
}
# SGLang's names for the arguments that the memory plan reads, by vLLM's.
_IN_SGLANG = {
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "gpu_memory_utilization": "mem_fraction_static",
    "enforce_eager": "disable_cuda_graph",
}


class EnvVar(Section):
    CEL: ClassVar = {"self.value == '' || !has(self.valueFrom)": "value has no effect with valueFrom"}

    name: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable's name."""
    value: str = ""
    """Its value."""
    value_from: dict[str, JsonValue] | None = None
    """Cluster only. As in a pod, such as `{secretKeyRef: {name: hub, key: token}}`."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.value_from is not None:
            self.refuse("value", "with valueFrom")
        return self


class Role(Section):
    env: list[EnvVar] = Field(default_factory=list)
    """Environment variables for this role."""
    image: Text | None = None
    """Cluster only. This role's image, in place of the job's."""
    resources: dict[str, JsonValue] | None = None
    """Cluster only. A container's `requests` and `limits`; `gpus` is added. Unset: 100m and 512Mi, or as planned."""
    pod_template: dict[str, JsonValue] | None = None
    """Cluster only. A pod's `metadata` and `spec`, merged last. KubeRL's container is `main`."""

    @property
    def plain_env(self) -> dict[str, str]:
        """The variables that need no cluster."""
        return {each.name: each.value for each in self.env if each.value_from is None}

    @model_validator(mode="after")
    def _pod_rules(self) -> Self:
        for field, keys in (("resources", ("requests", "limits", "claims")), ("pod_template", ("metadata", "spec"))):
            for key in (getattr(self, field) or {}).keys() - set(keys):
                raise FieldError((to_camel(field), key), f"unknown key; {suggest(key, keys)}")
        return self


class ReplicatedRole(Role):
    replicas: int = Field(1, ge=1)
    """How many there are."""


class Parallelism(Section):
    replicate: int = Field(1, ge=1)
    """How many copies of the weights and the optimiser there are (HSDP). FSDP shards each over its ranks."""
    tensor: int = Field(1, ge=1)
    """How many ranks divide the heads and the MLP of each block, and take the same tokens."""
    context: int = Field(1, ge=1)
    """How many ranks divide the tokens of each micro-batch (Ulysses)."""
    expert: int = Field(1, ge=1)
    """How many ranks divide the experts of each block. They are among the ranks of one copy, and add none."""

    def within(self, ranks: int) -> "Parallelism":
        """As much of this layout as so many ranks can have."""
        tensor = math.gcd(self.tensor, ranks)
        context = math.gcd(self.context, ranks // tensor)
        replicate = math.gcd(self.replicate, ranks // (tensor * context))
        expert = math.gcd(self.expert, ranks // replicate)
        return Parallelism(replicate=replicate, tensor=tensor, context=context, expert=expert)


_RDMA = re.compile(r"rdma|roce\b|infiniband|mlnx|hostdev|/efa\b|/ib\b", re.IGNORECASE)
_RANKS = "self.replicas * (has(self.processes) ? self.processes : self.gpus > 0 ? self.gpus : 1)"


class Trainer(ReplicatedRole):
    CEL: ClassVar = {
        f"{_RANKS} % (self.parallelism.replicate * self.parallelism.tensor * self.parallelism.context) == 0": (
            "the ranks must be a multiple of parallelism's replicate * tensor * context"
        ),
        f"{_RANKS} % (self.parallelism.replicate * self.parallelism.expert) == 0": (
            "the ranks must be a multiple of parallelism's replicate * expert"
        ),
        "self.gpus == 0 || !has(self.processes) || self.processes == self.gpus": "processes must equal gpus",
    }

    gpus: int = Field(0, ge=0)
    """GPUs per replica."""
    processes: int | None = Field(None, ge=1)
    """Ranks per replica. Unset: `gpus`, or 1."""
    offload: bool | None = None
    """Keeps weights, gradients and the optimiser in host memory, which is slower. Unset: if nothing else fits."""
    compile: bool = True
    """Compiles the head, and each block of a dense model that runs on flash attention, with `torch.compile`."""
    parallelism: Parallelism = Parallelism()
    """How the ranks divide the work. Whatever this leaves, they divide by data."""

    @property
    def ranks_per_replica(self) -> int:
        return self.processes or self.gpus or 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.ranks_per_replica

    @property
    def asks_for_rdma(self) -> bool:
        """By the names that device plugins and network attachments usually have."""
        return bool(_RDMA.search(str([self.resources, self.pod_template])))

    @property
    def data_ranks(self) -> int:
        """How many micro-batches run at once."""
        return self.ranks // (self.parallelism.tensor * self.parallelism.context)

    @property
    def ranks_per_copy(self) -> int:
        """How many hold the weights between them."""
        return self.ranks // self.parallelism.replicate

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.gpus and self.ranks_per_replica != self.gpus:
            raise FieldError(("processes",), f"each rank takes one GPU; set gpus to {self.processes}, or to 0")
        for names in (("replicate", "tensor", "context"), ("replicate", "expert")):
            sizes = {name: size for name in names if (size := getattr(self.parallelism, name)) > 1}
            if self.ranks % (product := math.prod(sizes.values())):
                asked = " with ".join(f"{name} {size}" for name, size in sizes.items())
                fix = "change it, or the trainer's gpus, processes or replicas"
                problem = f"{asked} needs a multiple of {product} ranks, and the trainer has {self.ranks}; {fix}"
                raise FieldError(("parallelism",), problem)
        if not self.gpus:
            self.refuse("compile", "without gpus")
            if self.offload:
                self.refuse("offload", "without gpus")
        return self


class Autoscale(Section):
    CEL: ClassVar = {"self.minReplicas < self.maxReplicas": "maxReplicas must be above minReplicas"}

    min_replicas: int = Field(1, ge=1)
    """The fewest."""
    max_replicas: int = Field(ge=2)
    """The most."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.max_replicas <= self.min_replicas:
            raise FieldError(("maxReplicas",), "must be above minReplicas")
        return self


class EngineRole(ReplicatedRole):
    CEL: ClassVar = {"self.engine != 'transformers' || self.gpus <= 1": "engine transformers uses one GPU"}
    EMBEDDED_ARGS: ClassVar[tuple[str, ...]] = ("enforce_eager",)

    gpus: int = Field(0, ge=0)
    """GPUs per replica: the tensor-parallel size of vLLM or SGLang."""
    engine: Literal["auto", "vllm", "sglang", "transformers"] = "auto"
    """`auto` is `vllm` where it is installed and has a GPU, else `transformers`."""
    engine_args: dict[str, JsonValue] = Field(default_factory=dict)
    """The engine's own arguments, such as vLLM's `max_num_seqs`. Those that set memory are planned, unless given."""

    @property
    def prefers_paged(self) -> bool:
        """Whether its engine is vLLM or SGLang, wherever that is installed."""
        return self.engine in ("vllm", "sglang") or (self.engine == "auto" and self.gpus > 0)

    @property
    def paged_args(self) -> list[str]:
        """The arguments that the embedded engine does not take."""
        return [key for key in self.engine_args if key not in self.EMBEDDED_ARGS]

    def engine_name_of(self, argument: str) -> str:
        """What this role's engine calls one of vLLM's arguments."""
        return _IN_SGLANG.get(argument, argument) if self.engine == "sglang" else argument

    def engine_arg(self, argument: str) -> JsonValue:
        return self.engine_args.get(self.engine_name_of(argument))

    def _check_engine(self, reserved: Mapping[str, str | None]) -> None:
        if self.engine == "transformers":
            for key in self.paged_args:
                raise FieldError(("engineArgs", key), "has no effect with engine transformers; remove it")
            if self.gpus > 1:
                raise FieldError(("gpus",), "engine transformers uses one GPU; add replicas, or use engine vllm")
        reserved = _RESERVED_IN_SGLANG if self.engine == "sglang" else reserved
        for key in self.engine_args.keys() & reserved.keys():
            fix = f"use {reserved[key]}" if reserved[key] else "remove it"
            raise FieldError(("engineArgs", key), f"KubeRL sets this itself; {fix}")


class Rollout(EngineRole):
    CEL: ClassVar = EngineRole.CEL | {
        "!self.colocate || (self.staging != 'buckets' && !has(self.autoscale))": (
            "colocate goes with neither staging: buckets nor autoscale"
        ),
    }
    # The coordinator holds episodes to max_model_len, whatever the engine.
    EMBEDDED_ARGS: ClassVar = (*EngineRole.EMBEDDED_ARGS, "max_model_len")

    autoscale: Autoscale | None = None
    """Adds replicas while the trainer waits for them, and removes idle ones. `replicas` is the number to start with."""
    staging: Literal["auto", "whole", "buckets"] = "auto"
    """`whole` keeps a copy of the weights in host memory, and `buckets` none. `auto` is `whole` where that fits."""
    colocate: bool = False
    """The replicas take turns with the trainer on its GPUs. On a cluster they run in its pod."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        self._check_engine(RESERVED_ENGINE_ARGS)
        if self.colocate:
            if self.staging == "buckets":
                raise FieldError(("staging",), "a colocated engine wakes from its whole copy; remove it, or colocate")
            self.refuse("autoscale", "with colocate, where the replicas have only the trainer's GPUs")
            for field in ("image", "resources", "pod_template"):
                self.refuse(field, "with colocate, where the replicas run in the trainer's pod")
            if len(self.plain_env) < len({each.name for each in self.env}):
                raise FieldError(("env",), "with colocate, a variable with valueFrom belongs in trainer.env")
        return self


class TeacherRole(EngineRole):
    replicas: int = Field(1, ge=1)
    """How many there are of each teacher."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        self._check_engine(RESERVED_ENGINE_ARGS | _RESERVED_FOR_TEACHERS)
        return self


class Broadcast(Role):
    CEL: ClassVar = {"self.gpus == 0 || self.transport in ['auto', 'nccl']": "gpus has no effect with this transport"}

    replicas: int = Field(1, ge=1, le=256)
    """Each holds an equal part of the model."""
    gpus: int = Field(0, ge=0, le=1)
    """1 gives each replica the GPU that NCCL needs."""
    transport: Literal["auto", "nccl", "gloo", "stream", "storage"] = "auto"
    """How weights reach the replicas. `auto` is `nccl` if this role and the replicas have GPUs, else `gloo`."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.transport not in ("auto", "nccl"):
            self.refuse("gpus", f"with transport {self.transport}")
        return self


class CoordinatorRole(Role):
    workers: int = Field(0, ge=0, le=64)
    """Processes that run episodes, each on about one core. With 0 the coordinator runs them itself."""


class RewardRole(ReplicatedRole):
    gpus: int = Field(0, ge=0, le=1)
    """1 runs each replica's reward models on a GPU."""


class EnvironmentRole(ReplicatedRole):
    max_episodes: int = Field(1024, ge=1)
    """Episodes open at once on each replica. Lower it for heavy environments, or where each starts a command."""
    workers: int = Field(1, ge=1, le=256)
    """Processes on each replica that run episodes. Raise it for code that blocks. Each loads your code for itself."""


Size = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,5}(Mi|Gi)$")]


def size_in_bytes(size: str) -> int:
    return int(size[:-2]) << {"Mi": 20, "Gi": 30}[size[-2:]]


class Limits(Section):
    seconds: float = Field(10.0, gt=0, le=86400)
    """Wall-clock time."""
    memory: Size = "1Gi"
    """Memory of all its processes together, and address space of each."""
    processes: int = Field(32, ge=1, le=4096)
    """Processes and threads alive at once."""
    disk: Size = "256Mi"
    """What the episode's folder may hold."""
    output_bytes: int = Field(1_000_000, ge=1, le=16_000_000)
    """Of stdout and stderr together."""


class Sandbox(ReplicatedRole):
    limits: Limits = Limits()
    """Of each execution."""
    runtime_class_name: Text | None = None
    """Cluster only. A RuntimeClass for the sandbox's pods, such as gVisor's or Kata's."""
    unconfined: bool = False
    """Runs the model's code without Landlock and seccomp. It can then do all that the sandbox's own process can."""
