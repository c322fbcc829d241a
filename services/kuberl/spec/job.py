"""The RLJob schema. Each field's docstring is its entry in the reference."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from kuberl.spec.algorithm import Algorithm
from kuberl.spec.cluster import Code, Mount, ObjectName, Storage
from kuberl.spec.model import Model
from kuberl.spec.section import FieldError, Section
from kuberl.spec.services import (
    Broadcast,
    CoordinatorRole,
    EnvironmentRole,
    EnvVar,
    RewardRole,
    Rollout,
    Sandbox,
    TeacherRole,
    Trainer,
)
from kuberl.spec.tasks import Task, Teacher, Text, check_distinct
from kuberl.text import suggest


def _refuse_weights(tasks: list[Task], reason: str) -> None:
    for index, task in enumerate(tasks):
        if task.weight != 1:
            raise FieldError(("tasks", index, "weight"), f"has no effect {reason}; remove it")


def _check_temperature(temperature: float) -> None:
    # vLLM silently raises a lower one to 0.01, which the trainer would not know.
    if 0 < temperature < 0.01:
        raise FieldError(("temperature",), "must be at least 0.01")


class Evaluation(Section):
    CEL: ClassVar = {
        "self.temperature > 0.0 || (self.samples == 1 && self.topP == 1.0)": (
            "samples and topP have no effect at temperature 0"
        )
    }

    tasks: list[Task] = Field(min_length=1)
    """Held-out tasks. They are evaluated at step 0 and after the last step."""
    every_steps: int | None = Field(None, ge=1)
    """Also evaluate after every so many steps."""
    samples: int = Field(1, ge=1)
    """Episodes per row."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this much probability."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        check_distinct("tasks", [task.name for task in self.tasks])
        _refuse_weights(self.tasks, "in an evaluation, which runs every row")
        for index, task in enumerate(self.tasks):
            task.data.refuse("shuffle", "in an evaluation, which runs every row", ("tasks", index, "data"))
        _check_temperature(self.temperature)
        if self.temperature == 0:
            self.refuse("samples", "at temperature 0")
            self.refuse("top_p", "at temperature 0")
        return self


class Sampling(Section):
    temperature: float = Field(1.0, gt=0)
    """The temperature of training episodes. The trainer uses the same."""
    max_new_tokens: int = Field(512, ge=1)
    """The longest reply."""
    max_response_tokens: int | None = Field(None, ge=1)
    """All that follows the prompt in an episode, observations too. Unset: only the model's context limits it."""
    stop: list[Text] = Field(default_factory=list)
    """A reply also ends with the token that completes one of these strings."""

    @property
    def longest_response(self) -> int:
        return self.max_response_tokens or self.max_new_tokens

    @model_validator(mode="after")
    def _rules(self) -> Self:
        _check_temperature(self.temperature)
        return self


class Training(Section):
    ONE_OF = ("steps", "epochs")

    steps: int | None = Field(None, ge=1)
    """How many steps to take."""
    epochs: int | None = Field(None, ge=1)
    """Or how many times to train every row of every task."""
    learning_rate: float = Field(1e-6, gt=0, le=1)
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """The rate rises linearly over this many steps."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this norm."""
    max_tokens_per_micro_batch: int | None = Field(None, ge=1)
    """Bounds a rank's memory, and changes no gradient. A longer sequence goes alone. Unset: planned; 4096 on a CPU."""
    gradient_checkpointing: bool | None = None
    """Saves memory by computing each layer's activations again in the backward pass. Unset: if the GPU needs it."""
    max_failed_fraction: float = Field(0.1, ge=0, lt=1)
    """The job stops when more than this share of recent episodes could not be scored."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the order of rows and the sampling."""


class Checkpoint(Section):
    every_steps: int | None = Field(None, ge=1)
    """Save after every so many steps. The last step is always saved."""
    every_minutes: float = Field(15.0, gt=0)
    """Also save when this long has passed since the last checkpoint."""
    keep: int | None = Field(None, ge=1)
    """Keep only the newest so many checkpoints. Unset: all."""
    journal_steps: int | None = Field(None, ge=1)
    """Keep only the newest so many steps of the journal, and those after the oldest checkpoint. Unset: all."""


class Wandb(Section):
    project: Text = "kuberl"
    """The W&B project. The run is named after the job, and the key comes from `WANDB_API_KEY`."""
    entity: Text | None = None
    """The team. Unset: the key's default."""


class Tracking(Section):
    tensorboard: bool = False
    """Writes every figure to `tensorboard/` in the run folder."""
    wandb: Wandb | None = None
    """Sends every figure to Weights & Biases, if set, even to `{}`."""


class JobSpec(Section):
    CEL: ClassVar = {
        "self.broadcast.transport != 'nccl' || self.broadcast.gpus > 0": "broadcast.transport: nccl needs its gpus",
        "self.broadcast.gpus == 0 || self.rollout.gpus > 0": "broadcast.gpus has no effect without rollout.gpus",
        "!self.rollout.colocate || (self.trainer.replicas == 1 && self.broadcast.replicas == 1)": (
            "rollout.colocate is for one machine, so trainer.replicas and broadcast.replicas must be 1"
        ),
        "!self.rollout.colocate || self.rollout.replicas * self.rollout.gpus <= self.trainer.gpus": (
            "with rollout.colocate the replicas have only the trainer's GPUs"
        ),
        "(size(self.tasks) > 1 && has(self.training.steps)) || self.tasks.all(task, task.weight == 1.0)": (
            "a task's weight has no effect with one task, or with training.epochs"
        ),
        "self.teacher.replicas == 1 || self.tasks.exists(t, has(t.teacher)) || "
        "(has(self.evaluation) && self.evaluation.tasks.exists(t, has(t.teacher)))": (
            "teacher has no effect unless a task has a teacher"
        ),
        "self.algorithm.name != 'distill' || self.tasks.all(t, has(t.teacher))": "with distill, a task needs a teacher",
        "self.algorithm.name in ['sft', 'distill'] || "
        "self.tasks.all(t, size(t.rewards) > 0 || has(t.environment) || has(t.agent))": "a task's rewards is required",
    }

    model: Model
    """The model to train."""
    tasks: list[Task] = Field(min_length=1)
    """What to train on."""
    evaluation: Evaluation | None = None
    """What to measure."""
    algorithm: Algorithm = Algorithm()
    """How episodes become gradients."""
    sampling: Sampling = Sampling()
    """How replies are sampled. The model's own generation defaults are never used."""
    training: Training
    """The optimiser, and how long to run."""
    checkpoint: Checkpoint = Checkpoint()
    """When to save, and what to keep."""
    tracking: Tracking = Tracking()
    """Where else the figures go. These need the `tracking` extra, and their failure never stops training."""
    coordinator: CoordinatorRole = CoordinatorRole()
    """The service that runs episodes and keeps the journal."""
    trainer: Trainer = Trainer()
    """The FSDP2 trainer."""
    broadcast: Broadcast = Broadcast()
    """The service that carries weights from the trainer to the replicas."""
    rollout: Rollout = Rollout()
    """The replicas that generate."""
    teacher: TeacherRole = TeacherRole()
    """The replicas that score tokens. They start if a task has a teacher."""
    reward: RewardRole = RewardRole()
    """The service that scores episodes."""
    environment: EnvironmentRole = EnvironmentRole()
    """The service that hosts tools, environments and agents. It starts if a task has any."""
    sandbox: Sandbox | None = None
    """The service that runs the model's code. It starts for built-in tools and `code`, or if set, even to `{}`."""
    image: Text | None = None
    """Cluster only. The image of every role. Unset: the chart's CUDA image for roles with GPUs, else its CPU image."""
    env: list[EnvVar] = Field(default_factory=list)
    """Cluster only. Environment variables for every role but the sandbox."""
    mounts: list[Mount] = Field(default_factory=list)
    """Cluster only. Volumes for every role but the sandbox, such as data or a model."""
    code: Code = Code()
    """Cluster only. Your own files and packages."""
    storage: Storage = Storage()
    """Cluster only. The volume or object store that holds the run folder, at `NAMESPACE/NAME`."""
    suspend: bool = False
    """Cluster only. True saves a checkpoint and frees every pod; false goes on from there."""
    backoff_limit: int = Field(6, ge=0)
    """Cluster only. How many crashes with no step between them the job survives. An eviction does not count."""
    active_deadline_seconds: int | None = Field(None, ge=1)
    """Cluster only. The job fails this long after it started, or was last resumed."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0)
    """Cluster only. The RLJob is deleted this long after it completes or fails. Its storage stays."""
    queue_name: Annotated[ObjectName, Field(max_length=63)] | None = None
    """Cluster only. The Kueue LocalQueue that admits the job's pods."""

    @property
    def evaluation_tasks(self) -> list[Task]:
        return self.evaluation.tasks if self.evaluation else []

    @property
    def generates(self) -> bool:
        return self.evaluation is not None or not self.algorithm.supervised

    @property
    def max_staleness(self) -> int:
        """Nothing is sampled while a colocated trainer steps, so stale samples would save no time."""
        return 0 if self.rollout.colocate and not self.algorithm.supervised else self.algorithm.max_staleness

    @property
    def interacts(self) -> bool:
        return any(task.interacts for _, task, _ in self.all_tasks())

    def teachers(self, *, evaluation_only: bool = False) -> list[Teacher]:
        """Each once, however many tasks name it."""
        tasks = (task for _, task, evaluation in self.all_tasks() if evaluation or not evaluation_only)
        return list(dict.fromkeys(task.teacher for task in tasks if task.teacher))

    @property
    def sandbox_in_use(self) -> Sandbox | None:
        return self.sandbox or (Sandbox() if any(task.runs_code for _, task, _ in self.all_tasks()) else None)

    def with_model(self, model: Model) -> Self:
        return self.model_copy(update={"model": model})

    def all_tasks(self) -> Iterator[tuple[str, Task, bool]]:
        """Each task's place in the manifest, the task, and whether it is for evaluation."""
        yield from ((f"spec.tasks.{index}", task, False) for index, task in enumerate(self.tasks))
        yield from ((f"spec.evaluation.tasks.{index}", task, True) for index, task in enumerate(self.evaluation_tasks))

    @model_validator(mode="after")
    def _rules(self) -> Self:
        check_distinct("tasks", [task.name for task in self.tasks])
        if len(self.tasks) == 1:
            _refuse_weights(self.tasks, "with one task")
        if self.training.epochs is not None:
            _refuse_weights(self.tasks, "with training.epochs, which trains every row once an epoch")
        self._check_tasks()
        self._check_algorithm()
        self._check_teachers()
        tasks = [task for _, task, _ in self.all_tasks()]
        if not self.interacts:
            self.refuse("environment", "unless a task has tools, an environment or an agent")
        elif self.coordinator.workers > self.environment.max_episodes:
            problem = f"each needs a share of environment.maxEpisodes, so at most {self.environment.max_episodes}"
            raise FieldError(("coordinator", "workers"), problem)
        if not any(task.runs_code or task.has_user_code for task in tasks):
            self.refuse("sandbox", "unless a task runs code")
        if not any(task.rewards for task in tasks):
            self.refuse("reward", "unless a task has rewards")
        if self.reward.gpus and not any(reward.model for task in tasks for reward in task.rewards):
            raise FieldError(("reward", "gpus"), "has no effect unless a reward is a model; remove it")
        if self.model.tool_parser != "auto" and not any(task.interacts for task in tasks):
            raise FieldError(("model", "toolParser"), "has no effect unless a task has tools or an agent; remove it")
        check_distinct("mounts", [mount.path for mount in self.mounts], "path")
        if self.broadcast.transport == "nccl" and not (self.broadcast.gpus and self.rollout.gpus):
            raise FieldError(("broadcast", "transport"), "nccl needs broadcast.gpus and rollout.gpus")
        if self.broadcast.gpus and not self.rollout.gpus:
            raise FieldError(("broadcast", "gpus"), "has no effect unless the replicas have GPUs; remove it")
        if self.rollout.colocate:
            self._check_colocation()
        return self

    def _check_colocation(self) -> None:
        for name, role in (("trainer", self.trainer), ("broadcast", self.broadcast)):
            if role.replicas > 1:
                raise FieldError((name, "replicas"), "must be 1 with rollout.colocate, which is for one machine")
        wanted, there = self.rollout.replicas * self.rollout.gpus, self.trainer.gpus
        if wanted > there or (there and not wanted):
            problem = f"with colocate the replicas run on the trainer's {there} GPUs, but they ask for {wanted}"
            raise FieldError(("rollout", "gpus"), problem)

    def _check_tasks(self) -> None:
        for place, task, evaluation in self.all_tasks():
            path = tuple(int(part) if part.isdigit() else part for part in place.split(".")[1:])
            if self.algorithm.supervised and not evaluation:
                for field in ("rewards", "tools", "environment", "agent", "prefill", "teacher"):
                    task.refuse(field, "with sft, which trains the rows as they are", path)
                continue
            task.data.refuse("messages_field", "except in a task that sft trains", (*path, "data"))
            if self.algorithm.distills and not (evaluation or task.teacher):
                raise FieldError((*path, "teacher"), "is required with distill")
            if task.teacher and (evaluation or self.algorithm.distills):
                continue
            if not (task.rewards or task.environment or task.agent):
                raise FieldError((*path, "rewards"), "is required, unless there is an environment or an agent")
            if not (evaluation or any(reward.weight for reward in task.rewards) or task.environment or task.agent):
                raise FieldError((*path, "rewards"), "every weight is 0, so there is nothing to learn")

    def _check_teachers(self) -> None:
        algorithm = self.algorithm
        taught = [index for index, task in enumerate(self.tasks) if task.teacher]
        if not self.teachers():
            self.refuse("teacher", "unless a task has a teacher")
        if not taught:
            algorithm.refuse("teacher_coefficient", "unless a training task has a teacher", ("algorithm",))
        elif not (algorithm.distills or algorithm.teacher_coefficient or algorithm.loss):
            fix = "set algorithm.name to distill, or give algorithm.teacherCoefficient"
            raise FieldError(("tasks", taught[0], "teacher"), f"nothing would be learnt from it; {fix}")

    def _check_algorithm(self) -> None:
        algorithm = self.algorithm
        longest = self.sampling.longest_response
        if algorithm.supervised:
            self.sampling.refuse("temperature", "with sft; an evaluation has its own", ("sampling",))
            if not self.evaluation:
                reason = "with sft and no evaluation"
                for section in ("rollout", "broadcast"):
                    self.refuse(section, reason)
                self.training.refuse("max_failed_fraction", reason, ("training",))
                divides = algorithm.loss_aggregation == "seq-mean-token-sum-norm"
                for field in ("stop", "max_new_tokens", "max_response_tokens")[: 1 if divides else None]:
                    self.sampling.refuse(field, reason, ("sampling",))
            self.rollout.refuse("autoscale", "with sft, where the trainer never waits for episodes", ("rollout",))
        buffer = algorithm.overlong_buffer
        several_turns = any(task.interacts for task in self.tasks)
        if several_turns and not self.sampling.max_response_tokens and buffer and buffer.penalty:
            raise FieldError(("sampling", "maxResponseTokens"), "is required: the overlong buffer counts back from it")
        if buffer and (buffer.length or 0) > longest:
            raise FieldError(("algorithm", "overlongBuffer", "length"), f"a response is at most {longest} tokens")
        metric = algorithm.filters.metric if algorithm.filters else "reward"
        for task in self.tasks:
            names = ["reward", *(reward.score_name for reward in task.rewards)]
            names += [name for name in ("environment", "agent") if getattr(task, name)]
            if metric.partition("/")[0] not in names:
                problem = f"task {task.name} has no such score; {suggest(metric, names)}"
                raise FieldError(("algorithm", "filterGroups", "metric"), problem)


class Metadata(Section):
    name: str = Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=40)
    """The job's name: lower-case letters, digits and dashes."""
    namespace: Text | None = None
    """As in Kubernetes."""
    labels: dict[str, str] = Field(default_factory=dict)
    """As in Kubernetes."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """As in Kubernetes."""


class RLJob(Section):
    api_version: Literal["kuberl.dev/v1alpha1"]
    kind: Literal["RLJob"]
    metadata: Metadata
    spec: JobSpec
