"""A task's rows, read and checked against the model's limits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from kuberl.chat.calls import ToolSchema
from kuberl.chat.conversation import check_glue
from kuberl.chat.dialect import PROBE_TOOL
from kuberl.chat.template import Chat
from kuberl.data import kept, progress
from kuberl.data.formats import Record
from kuberl.data.image_columns import Choices
from kuberl.data.inspector import Inspector
from kuberl.data.rows import read_records
from kuberl.data.store import RowStore
from kuberl.errors import InputError
from kuberl.host import cores
from kuberl.memory.shape import Lengths
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import Mode
from kuberl.spec.tasks import Task

_SUMMARY = ("columns", "skipped", "with_images", "lengths", "digest", "column_digests")


@dataclass(frozen=True)
class LoadedTask:
    """A task with the tools that the environment service has described."""

    task: Task
    place: str  # in the manifest
    evaluation: bool
    tools: Sequence[ToolSchema]
    output_limits: Mapping[str, int]  # by tool
    columns: set[str]


@dataclass(frozen=True)
class TaskRows(LoadedTask):
    rows: RowStore
    skipped: int
    with_images: int  # how many rows
    lengths: Counter[int]  # how many rows have each number of tokens
    digest: str  # The journal names rows by index, so a run can go on only while this stays the same.
    column_digests: Mapping[str, int]
    kept_as: str | None = None  # the name of the file that may hold this result

    def without_rows(self) -> LoadedTask:
        return LoadedTask(self.task, self.place, self.evaluation, self.tools, self.output_limits, self.columns)


def load_tasks(
    spec: JobSpec,
    chat: Chat,
    tools: Mapping[str, Sequence[ToolSchema]] | None = None,
    mode: Mode = "train",
    kept_in: Path | None = None,
) -> list[TaskRows]:
    """`tools` has each task's, by its place in the manifest. `kept_in` is where `keep` may have left a result."""
    chosen = [
        (place, task, evaluation) for place, task, evaluation in spec.all_tasks() if evaluation or mode == "train"
    ]
    return [_load(spec, chat, *each, (tools or {}).get(each[0], ()), kept_in) for each in chosen]


def keep(tasks: Sequence[TaskRows], folder: Path) -> None:
    """Not those with images, whose rows name files that may change or be gone."""
    results = {
        each.kept_as: (each.rows, {name: getattr(each, name) for name in _SUMMARY})
        for each in tasks
        if each.kept_as and not each.with_images
    }
    kept.write(folder, results)


def digests(tasks: Sequence[TaskRows]) -> dict[str, str]:
    return {source.task.name: source.digest for source in tasks if not source.evaluation}


def column_digests(tasks: Sequence[TaskRows]) -> dict[str, int]:
    """By words that name the column."""
    return {
        f"column {column!r} of {'evaluation ' * source.evaluation}task {source.task.name}": digest % 2**53
        for source in tasks
        for column, digest in source.column_digests.items()
    }


def context_length(spec: JobSpec, chat: Chat) -> int | None:
    if isinstance(engine := spec.rollout.engine_arg("max_model_len"), int) and engine > 0:
        return min(chat.context or engine, engine)
    return chat.context


def sequence_lengths(spec: JobSpec, tasks: Sequence[TaskRows], chat: Chat) -> Lengths:
    sampling = spec.sampling
    context = context_length(spec, chat)
    expected = longest = 0
    for source in tasks:
        task = source.task
        prompt = max(source.lengths)
        if spec.algorithm.supervised and not source.evaluation:
            expected = max(expected, prompt)
            longest = max(longest, prompt)
            continue
        response = sampling.longest_response if task.interacts else sampling.max_new_tokens
        if not task.interacts:
            most = prompt + response
        elif sampling.max_response_tokens and not (task.environment or task.agent):
            # A template that rewrites history has the replies tokenised anew, which can lengthen them.
            most = prompt + response + sampling.max_new_tokens
        else:
            # Observations have no limit here, and an environment or agent adds a prompt of its own.
            most = context or prompt + task.max_turns * response
        expected = max(expected, min(prompt + response, context or most))
        longest = max(longest, min(most, context or most))
    return Lengths(expected, longest, may_have_images(tasks, chat))


def may_have_images(tasks: Sequence[TaskRows], chat: Chat) -> bool:
    def could_give_some(task: Task) -> bool:
        return bool(task.environment or task.agent or any(not tool.builtin for tool in task.tools))

    return any(each.with_images or could_give_some(each.task) for each in tasks) and not chat.why_text_only


def _load(
    spec: JobSpec,
    chat: Chat,
    place: str,
    task: Task,
    evaluation: bool,
    tools: Sequence[ToolSchema],
    kept_in: Path | None,
) -> TaskRows:
    limits = {tool["function"]["name"]: tool["maxOutputTokens"] for tool in tools}
    tools = [{key: tool[key] for key in ("type", "function")} for tool in tools]
    if tools or task.agent:
        _ = chat.dialect.parser  # raises if there is none for this template
        check_glue(chat, tools or [PROBE_TOOL], "tool")  # an agent brings its tools only with a request
    if task.environment or task.agent:
        check_glue(chat, tools, "user")
    whole = spec.algorithm.supervised and not evaluation
    limit, reason = _row_limit(chat, task) if whole else _prompt_limit(spec, chat, task, place)
    inspector = Inspector(task, place, whole, tools, limit, reason, chat.why_text_only)
    name = kept.name_for(inspector, chat) if kept_in else None
    if kept_in and name and (earlier := kept.read(kept_in / name)):
        return TaskRows(task, place, evaluation, tools, limits, rows=earlier[0], kept_as=name, **earlier[1])
    rows = RowStore()
    skipped = with_images = 0
    lengths = Counter[int]()
    digest = xxhash.xxh3_64()
    columns = set[str]()
    choices = Choices(place, takes_images=not chat.why_text_only)
    hashes = Counter[str]()
    records = read_records(task, place, evaluation, spec.training.seed, whole=whole)

    def noting_columns(record: Record) -> Record:
        columns.update(record.value)
        return record

    most = task.data.limit
    with progress.shown(f"Checking {task.name}") as advance:
        for found in inspector.inspect_all(chat, map(noting_columns, records), cores()):
            choices.add(found.choice)
            if found.pickled is None:
                skipped += 1
            else:
                rows.add(found.number, found.pickled)
                lengths[found.tokens] += 1
                with_images += bool(found.images)
                digest.update(found.identity)
                hashes.update(found.column_hashes)
            advance(found.number + 1, max(found.number / most, found.share or 0) if most else found.share)
    if not rows:
        raise InputError(
            f"{place}.data: " + (f"all {skipped} prompts are too long: {reason}" if skipped else "has no rows")
        )
    choices.finish(shows_images=bool(with_images))
    summary = (columns, rows, skipped, with_images, lengths, digest.hexdigest(), hashes)
    return TaskRows(task, place, evaluation, tools, limits, *summary, name)


def _row_limit(chat: Chat, task: Task) -> tuple[int | None, str]:
    if (chosen := task.data.max_prompt_tokens) and chosen < (chat.context or chosen + 1):
        return chosen, f"data.maxPromptTokens is {chosen}"
    return chat.context, f"the model's context is {chat.context}"


def _prompt_limit(spec: JobSpec, chat: Chat, task: Task, place: str) -> tuple[int | None, str]:
    context = context_length(spec, chat)
    reply = spec.sampling.max_new_tokens
    chosen = task.data.max_prompt_tokens
    if context is not None and (chosen or 1) + reply > context:
        prompt = f"{place}.data.maxPromptTokens ({chosen})" if chosen else "a prompt"
        raise InputError(
            f"spec.sampling.maxNewTokens: {reply} and {prompt} do not fit the context of {context}; lower it"
        )
    if chosen or context is None:
        return chosen, f"data.maxPromptTokens is {chosen}"
    return context - reply, f"a context of {context} less sampling.maxNewTokens leaves {context - reply}"
