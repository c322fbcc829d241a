"""Finding all that can be known to be wrong before any weights load."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash
from transformers import PreTrainedModel

from kuberl import conventions
from kuberl.algorithms import functions
from kuberl.chat.template import Chat
from kuberl.data import progress
from kuberl.data.rows import Row, answer_field
from kuberl.data.tasks import TaskRows, load_tasks, may_have_images, sequence_lengths
from kuberl.environment import catalogue
from kuberl.environment.catalogue import TaskCode
from kuberl.errors import InputError
from kuberl.host import reward_workers
from kuberl.launch import teacher_check
from kuberl.memory.hardware import Hardware
from kuberl.memory.plan import Problem
from kuberl.memory.shape import ModelShape
from kuberl.mesh.client import MAX_MESSAGE_BYTES
from kuberl.models import division, image_trial, loading, lora, routing, stored
from kuberl.models.source import context_of
from kuberl.reward import graders
from kuberl.reward.code_tests import check_tests
from kuberl.reward.scorer import Scorer
from kuberl.rollout.engine_selection import SGLANG_IS_CAUSAL, check_engine_args
from kuberl.runs import origin
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles, teachers
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import Mode
from kuberl.spec.services import Sandbox
from kuberl.spec.tasks import Teacher
from kuberl.text import excerpt, printable
from kuberl.usercode import NoSandboxError

_LABELS_AT_ONCE = 256


class Checked(NamedTuple):
    spec: JobSpec  # with a sandbox added, if its code turned out to want one
    tasks: list[TaskRows]
    chat: Chat
    skeleton: PreTrainedModel
    teachers: Mapping[Teacher, PreTrainedModel]  # their skeletons

    def problem(self, hardware: Hardware, *, paged: bool, mode: Mode = "train") -> Problem:
        """What the memory plan starts from."""
        lengths = sequence_lengths(self.spec, self.tasks, self.chat)
        return Problem(ModelShape.of(self.skeleton), self.spec, lengths, hardware, paged, mode)

    def teacher_problems(self, card: int | None, *, paged: bool) -> dict[Teacher, Problem]:
        lengths = sequence_lengths(self.spec, self.tasks, self.chat)
        return {
            teacher: Problem(
                ModelShape.of(built),
                teachers.as_job(self.spec, teacher),
                lengths.within(context_of(built.config)),
                Hardware(rollout_card=card),
                paged,
                "evaluate",
            )
            for teacher, built in self.teachers.items()
        }


def preflight(
    spec: JobSpec, folder: Path, run: RunFolder, mode: Mode = "train", *, elsewhere: Collection[str] = ()
) -> Checked:
    """`folder` is the manifest's. The user's code for the roles in `elsewhere` is not loaded."""
    built = loading.checked_skeleton(model := origin.described(spec, run))
    if not spec.model.origin and stored.are_here(model):
        stored.StoredWeights(model, built).check()
    if model.lora:
        lora.targets(lora.linear_layers(built), model.lora)
    if mode == "train" and "trainer" not in elsewhere:
        with _variables(spec.trainer.plain_env):
            functions.check(spec.algorithm)
    if mode != "evaluate":
        division.check(built, spec.trainer.parallelism)
    check_engine_args(spec, mode)
    try:
        with _variables(spec.environment.plain_env):
            task_code = {} if "environment" in elsewhere else asyncio.run(catalogue.load(spec, folder))
        tools = {place: code.schemas for place, code in task_code.items()}
        tasks = load_tasks(spec, chat := Chat(model), tools, mode, run.checked_rows)
        with _variables(spec.reward.plain_env):
            asyncio.run(check_labels(spec, tasks) if "reward" in elsewhere else _check_rewards(spec, tasks, task_code))
    except NoSandboxError:
        return preflight(spec.model_copy(update={"sandbox": Sandbox()}), folder, run, mode, elsewhere=elsewhere)
    if any(each.with_images for each in tasks) or model.processor_args or model.train_vision:
        trained = [each for each in tasks if not each.evaluation]
        if mode == "train" and model.train_vision and not may_have_images(trained, chat):
            raise InputError("spec.model.trainVision: has no effect, since no task trains on images; remove it")
        image_trial.check_before_loading(built, chat.processor)
        if spec.rollout.engine == "sglang" and image_trial.looks_ahead(built, chat.processor):
            raise InputError(f"spec.rollout.engine: {SGLANG_IS_CAUSAL}")
    if spec.algorithm.router_replay and mode != "evaluate":
        routing.check(built)
        _check_size_of_routes(built, sequence_lengths(spec, tasks, chat).longest)
    skeletons = {each: teacher_check.check(spec, each, chat, tasks) for each in roles.teachers(spec, mode)}
    return Checked(spec, tasks, chat, built, skeletons)


def _check_size_of_routes(built: PreTrainedModel, longest: int) -> None:
    """A sequence travels in one message."""
    entries = len(routing.routed_layers(built)) * ModelShape.of(built).experts_per_token
    most = MAX_MESSAGE_BYTES // (entries * routing.entry_type(built)().itemsize + 16)
    if longest > most:
        raise InputError(
            f"spec.algorithm.routerReplay: with this model's routes a sequence may have {most:,} tokens, and the job's "
            f"may reach {longest:,}; limit them with sampling.maxResponseTokens"
        )


def summary(tasks: Sequence[TaskRows]) -> Iterator[str]:
    for each in tasks:
        skipped = f", {each.skipped} longer ones skipped" if each.skipped else ""
        kind = "evaluation" if each.evaluation else "task"
        rows = f"{len(each.rows):,} rows" + (f", {each.with_images:,} with images" if each.with_images else "")
        yield f"{kind} {each.task.name}: {rows}, prompts of up to {max(each.lengths)} tokens{skipped}"
        for tool in (schema["function"] for schema in each.tools):
            yield printable(f"  tool {tool['name']}({', '.join(tool['parameters'].get('properties', ()))})")


@contextlib.contextmanager
def _variables(env: Mapping[str, str]) -> Iterator[None]:
    """A role's code may read these as it is imported."""
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


async def check_labels(spec: JobSpec, tasks: Sequence[TaskRows]) -> None:
    """Loads no user's reward, which may need the reward role's own image and variables."""
    async with Scorer(spec, 2, builtins_only=True) as scorer:
        for each in tasks:
            await _check_labels(scorer, each)


async def _check_rewards(spec: JobSpec, tasks: Sequence[TaskRows], task_code: Mapping[str, TaskCode]) -> None:
    def offered(each: TaskRows) -> set[str]:
        """Where the environment's code is not loaded, any may be one of TRL's."""
        is_trls = task_code[each.place].environment_has_tools if each.place in task_code else each.task.environment
        return {*each.columns, conventions.ENVIRONMENTS} if is_trls else set(each.columns)

    columns = {each.place: offered(each) for each in tasks}
    async with Scorer(spec, reward_workers(), columns, weights=False) as scorer:
        for each in tasks:
            await _check_labels(scorer, each)


async def _check_labels(scorer: Scorer, source: TaskRows) -> None:
    task = source.task
    check_tests(task, source.rows.values())
    rows = _with_new_labels(source) if any(reward.builtin == "math" for reward in task.rewards) else iter(())
    while batch := list(itertools.islice(rows, _LABELS_AT_ONCE)):
        tries = (
            scorer.rejects_label(task.name, source.evaluation, row.for_rewards(task, "", [], "stop")) for row in batch
        )
        for row, grader in zip(batch, await asyncio.gather(*tries), strict=True):
            if grader:
                raise InputError(
                    f"{row.where}: field {answer_field(task, row.record)!r}: the {grader} reward does not accept "
                    f"the label {excerpt(row.answer)} as its own answer; write a number, LaTeX, or a solution "
                    "that ends in '#### N'"
                )


def _with_new_labels(source: TaskRows) -> Iterator[Row]:
    """The first row with each label that is more than a plain number."""
    seen = set()
    with progress.shown(f"Grading the labels of {source.task.name}") as advance:
        for count, row in enumerate(source.rows.values()):
            advance(count, count / len(source.rows))
            label = "\n".join(graders.model_answers("math", row.answer))
            if label and (key := xxhash.xxh3_64_intdigest(label.encode())) not in seen:
                seen.add(key)
                yield row
