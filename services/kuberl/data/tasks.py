"""A task's rows, read and checked against the model's limits."""

import json
from dataclasses import dataclass

import xxhash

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

    def digest(self) -> str:
        """The journal names rows by index, so a run can go on only while this stays the same."""
        digest = xxhash.xxh3_64()
        for row in self.rows.values():
            digest.update(json.dumps([row.index, row.messages, row.answer], sort_keys=True).encode())
        return digest.hexdigest()


def load_tasks(spec: JobSpec, chat: Chat, *, evaluate_only: bool = False) -> list[TaskRows]:
    chosen = [
        (place, task, evaluation) for place, task, evaluation in spec.all_tasks() if evaluation or not evaluate_only
    ]
    return [_load(spec, chat, *each) for each in chosen]


def _load(spec: JobSpec, chat: Chat, place: str, task: Task, evaluation: bool) -> TaskRows:
    limit, reason = _prompt_limit(spec, chat, task, place)
    rows, skipped, longest = {}, 0, 0
    for row in read_rows(task, place, evaluation, spec.training.seed):
        where = f"{row.where}: field {task.data.prompt_field!r}"
        try:
            length = len(chat.prompt_ids(row.messages, task.prefill))
        except TemplateError as error:
            raise InputError(f"{where}: the chat template refuses these messages: {error}") from None
        if limit is None or length <= limit:
            rows[row.index], longest = row, max(longest, length)
        elif task.data.overlong == "skip":
            skipped += 1
        else:
            raise InputError(
                f"{where}: the prompt is {length} tokens after templating, but {reason}; "
                f"change that, or set {place}.data.overlong to skip"
            )
    if not rows:
        raise InputError(
            f"{place}.data: " + (f"all {skipped} prompts are too long: {reason}" if skipped else "has no rows")
        )
    return TaskRows(task, place, evaluation, rows, skipped, longest)


def _prompt_limit(spec: JobSpec, chat: Chat, task: Task, place: str) -> tuple[int | None, str]:
    context, reply, chosen = chat.context, spec.sampling.max_new_tokens, task.data.max_prompt_tokens
    if isinstance(engine_context := spec.rollout.engine_args.get("max_model_len"), int) and engine_context > 0:
        context = min(context or engine_context, engine_context)
    if context is not None and (chosen or 1) + reply > context:
        prompt = f"{place}.data.maxPromptTokens ({chosen})" if chosen else "a prompt"
        raise InputError(
            f"spec.sampling.maxNewTokens: {reply} and {prompt} do not fit the context of {context}; lower it"
        )
    if chosen or context is None:
        return chosen, f"data.maxPromptTokens is {chosen}"
    return context - reply, f"a context of {context} less sampling.maxNewTokens leaves {context - reply}"
