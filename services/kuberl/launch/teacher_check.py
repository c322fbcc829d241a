"""Whether a teacher can score what the trained model samples. No weights are loaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import PIL.Image
from transformers import PreTrainedModel

from kuberl.chat.template import Chat, pretrained_tokenizer
from kuberl.data.tasks import TaskRows, may_have_images, sequence_lengths
from kuberl.errors import InputError
from kuberl.models import loading, source, stored
from kuberl.models.processor import Processor, TextOnlyError
from kuberl.rollout.engine_selection import check_engine_args
from kuberl.spec import teachers
from kuberl.spec.job import JobSpec
from kuberl.spec.model import Model
from kuberl.spec.tasks import Teacher
from kuberl.text import excerpt

_PROBE_SIZES = ((224, 224), (1500, 700))


def check(spec: JobSpec, teacher: Teacher, chat: Chat, tasks: Sequence[TaskRows]) -> PreTrainedModel:
    """Returns its skeleton."""
    own = teachers.as_job(spec, teacher)
    model = own.model
    taught = [each for each in tasks if each.task.teacher == teacher]
    students = pretrained_tokenizer(chat.model).get_vocab()
    with teachers.blamed(spec, teacher):
        check_engine_args(own, "evaluate")
        source.load_config(model)  # it says best what is wrong with a name
        _check_vocabulary(model, students)
        built = loading.checked_skeleton(model)
        if stored.are_here(model):
            stored.StoredWeights(model, built).check()
        elif not Path(model.location).is_dir():
            stored.check_published(model)
        if may_have_images(taught, chat):
            _check_images(model, chat.processor)
    given = own.rollout.engine_arg("max_model_len")
    argument = spec.rollout.engine_name_of("max_model_len")
    context = given if isinstance(given, int) and given > 0 else source.context_of(built.config)
    for each in taught:
        if context and (longest := sequence_lengths(spec, [each], chat).longest) > context:
            raise InputError(
                f"{each.place}.teacher: the context of {teacher} is {context:,} tokens, and an episode may reach "
                f"{longest:,}; lower sampling.maxNewTokens, or set rollout.engineArgs.{argument}"
            )
    return built


def _check_vocabulary(model: Model, students: Mapping[str, int]) -> None:
    """A teacher may have further tokens, which the student never samples."""
    own = pretrained_tokenizer(model).get_vocab()
    if unlike := sorted((index, token) for token, index in students.items() if own.get(token) != index):
        index, token = unlike[0]
        there = f"is token {own[token]} there" if token in own else "is not there"
        raise InputError(
            f"spec.model.name: {model.location} has another vocabulary than the trained model, in {len(unlike):,} of "
            f"its {len(students):,} tokens. Token {index}, {excerpt(token)}, {there}. Choose one of the same family."
        )


def _check_images(model: Model, students: Processor) -> None:
    try:
        own = Processor(model)
    except TextOnlyError as error:
        raise InputError(f"spec.model.name: its task may have images, but {error}") from None
    for size in _PROBE_SIZES:
        image = PIL.Image.new("RGB", size)
        if own.in_text([image])["input_ids"].tolist() != students.in_text([image])["input_ids"].tolist():
            raise InputError(
                f"spec.model.name: {model.location} makes other tokens of an image than the trained model does; "
                "choose a model of the same family, or make the two alike with model.processorArgs"
            )
