"""A task's rows, read and checked against the model's limits."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import xxhash

from kuberl.chat.calls import ToolSchema
from kuberl.chat.conversation import check_glue
from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat, TemplateError
from kuberl.data.rows import Row, read_rows
from kuberl.errors import InputError
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Task


@dataclass(frozen=True)
class TaskRows:
    task: Task
    place: str  # in the manifest
    evaluation: bool
    rows: dict[int, Row]  # by index in the source
    skipped: int
    longest_prompt: int
    tools: Sequence[ToolSchema] = ()
    output_limits: Mapping[str, int] = field(default_factory=dict)  # by tool

    def digest(self) -> str:
        """The journal names rows by index, so a run can go on only while this stays the same."""
        digest = xxhash.xxh3_64()
        for row in self.rows.values():
            digest.update(json.dumps([row.index, row.messages, row.answer], sort_keys=True).encode())
        return digest.hexdigest()


def load_tasks(
    spec: JobSpec, chat: Chat, tools: Mapping[str, Sequence[ToolSchema]] | None = None, *, evaluate_only: bool = False
) -> list[TaskRows]:
    """`tools` has each task's, by its place in the manifest."""
    chosen = [
        (place, task, evaluation) for place, task, evaluation in spec.all_tasks() if evaluation or not evaluate_only
    ]
    return [_load(spec, chat, *each, (tools or {}).get(each[0], ())) for each in chosen]


def context_length(spec: JobSpec, chat: Chat) -> int | None:
    if isinstance(engine := spec.rollout.engine_args.get("max_model_len"), int) and engine > 0:
        return min(chat.context or engine, engine)
    return chat.context


def _load(spec: JobSpec, chat: Chat, place: str, task: Task, evaluation: bool, tools: Sequence[ToolSchema]) -> TaskRows:
    limits = {tool["function"]["name"]: tool["maxOutputTokens"] for tool in tools}
    tools = [{key: tool[key] for key in ("type", "function")} for tool in tools]
    if task.tools:
        _ = chat.parser  # raises if there is none for this template
        check_glue(chat, tools, "tool")
    if task.environment or task.agent:
        check_glue(chat, tools, "user")
    whole = spec.algorithm.supervised and not evaluation
    limit, reason = _row_limit(chat, task) if whole else _prompt_limit(spec, chat, task, place)
    rows, skipped, longest = {}, 0, 0
    for row in read_rows(task, place, evaluation, spec.training.seed, whole=whole):
        where = row.where if whole else f"{row.where}: field {task.data.prompt_field!r}"
        try:
            if whole:
                length = max(len(each.token_ids) for each in demonstration(chat, row.messages, row.tools))
            else:
                length = len(chat.prompt_ids(row.messages, task.prefill, tools))
        except TemplateError as error:
            raise InputError(f"{where}: the chat template refuses these messages: {error}") from None
        if limit is None or length <= limit:
            rows[row.index], longest = row, max(longest, length)
        elif task.data.overlong == "skip":
            skipped += 1
        else:
            raise InputError(
                f"{where}: the {'row' if whole else 'prompt'} is {length} tokens after templating, but {reason}; "
                f"change that, or set {place}.data.overlong to skip"
            )
    if not rows:
        raise InputError(
            f"{place}.data: " + (f"all {skipped} prompts are too long: {reason}" if skipped else "has no rows")
        )
    return TaskRows(task, place, evaluation, rows, skipped, longest, tools, limits)


def _row_limit(chat: Chat, task: Task) -> tuple[int | None, str]:
    if (chosen := task.data.max_prompt_tokens) and chosen < (chat.context or chosen + 1):
        return chosen, f"data.maxPromptTokens is {chosen}"
    return chat.context, f"the model's context is {chat.context}"


def _prompt_limit(spec: JobSpec, chat: Chat, task: Task, place: str) -> tuple[int | None, str]:
    context, reply, chosen = context_length(spec, chat), spec.sampling.max_new_tokens, task.data.max_prompt_tokens
    if context is not None and (chosen or 1) + reply > context:
        prompt = f"{place}.data.maxPromptTokens ({chosen})" if chosen else "a prompt"
        raise InputError(
            f"spec.sampling.maxNewTokens: {reply} and {prompt} do not fit the context of {context}; lower it"
        )
    if chosen or context is None:
        return chosen, f"data.maxPromptTokens is {chosen}"
    return context - reply, f"a context of {context} less sampling.maxNewTokens leaves {context - reply}"
