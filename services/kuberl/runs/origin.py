"""`model.from`. A run copies what it takes from another into its own folder, and never needs that one again."""

import logging
from collections.abc import Mapping

from kuberl.chat.template import load_tokenizer
from kuberl.errors import InputError
from kuberl.models.source import load_config, skeleton
from kuberl.runs import checkpoints, code, evaluations, files, journal, lines
from kuberl.runs.checkpoints import Saved
from kuberl.runs.export import export, needs_first_weights
from kuberl.runs.folder import RunFolder
from kuberl.spec.job import JobSpec
from kuberl.spec.model import Model

log = logging.getLogger(__name__)


def first_weights(model: Model, run: RunFolder, *, weights: bool = True) -> Model:
    """The model as it was before this run's first step."""
    return model.at(str(files.on_this_machine(run.base, weights=weights))) if model.origin else model


def described(spec: JobSpec, run: RunFolder) -> Model:
    """A model with the right configuration and tokenizer, even before the run has taken anything."""
    model = spec.model
    if not model.origin or (run.has_base() and run.last_step()):
        return first_weights(model, run, weights=False)
    theirs = _model_of(_find(spec, run)[0], model, weights=False)
    inherited = {"chat_template": theirs.chat_template, "processor_args": theirs.processor_args | model.processor_args}
    return model.at(theirs.location, theirs.revision).model_copy(update=inherited)


def check_rows(spec: JobSpec, run: RunFolder, digests: Mapping[str, str]) -> None:
    if (origin := spec.model.origin) and origin.restore == "all" and not run.last_step():
        source, _ = _find(spec, run)
        if source.state().data_digests != digests:
            raise InputError(
                f"spec.model.from.restore: all goes on through the rows of {source.path}, but this job has other "
                "tasks or rows; use the same, or restore: weights"
            )


def take(spec: JobSpec, run: RunFolder, *, history: bool) -> None:
    """`base/` is written last, so a start that was cut short simply does all this again."""
    if not spec.model.origin or run.has_base():
        return
    source, saved = _find(spec, run)
    checkpoints.verify(saved)
    log.info("taking step %d of %s", saved.step, source.path)
    if branches := history and spec.model.origin.restore == "all":
        checkpoints.copy(saved, run)
        for old, new in ((source.metrics, run.metrics), (source.evaluations, run.evaluations)):
            lines.rewrite(new, (line for line in lines.read(old) if line["step"] <= saved.step))
        journal.copy(source, run, saved.step)
        evaluations.copy(source, run, saved.step)
        code.copy(source, run, saved.step)
    theirs = _model_of(source, spec.model, weights=False)
    if branches or needs_first_weights(theirs, skeleton(theirs)):
        theirs = _model_of(source, spec.model, weights=True)
    export(theirs, None if branches else saved, run.base, "float32")


def _model_of(source: RunFolder, ours: Model, *, weights: bool) -> Model:
    """The model of `source`: with `weights`, its first one. Files come from its export where possible."""
    theirs = source.job().spec.model
    try:
        if (source.model / "config.json").exists():
            final = theirs.at(str(files.on_this_machine(source.model, weights=False)))
            in_file = theirs.chat_template and "{" not in theirs.chat_template
            template = f"{final.location}/chat_template.jinja" if in_file else theirs.chat_template
            theirs = (theirs if weights else final).model_copy(update={"chat_template": template})
        theirs = first_weights(theirs, source, weights=weights)
        theirs = theirs.model_copy(update={"chat_template": ours.chat_template or theirs.chat_template})
        load_config(theirs)
        load_tokenizer(theirs)
    except InputError as error:
        raise InputError(f"spec.model.from: cannot load what {source.path} was trained with: {error}") from None
    return theirs


def _find(spec: JobSpec, run: RunFolder) -> tuple[RunFolder, Saved]:
    origin = spec.model.origin
    assert origin
    try:
        source = RunFolder(run.neighbours / origin.run) if origin.is_name else RunFolder.at(origin.run)
        theirs = source.job().spec
        saved = checkpoints.choose(source, origin.step)
    except InputError as error:
        raise InputError(f"spec.model.from: {error}") from None
    if origin.restore == "all":
        journal.check_whole(source, {"a checkpoint": saved.step})
        for name, ours, before in (
            ("model.lora", spec.model.lora, theirs.model.lora),
            ("model.trainVision", spec.model.train_vision, theirs.model.train_vision),
            ("algorithm.critic", bool(spec.algorithm.critic), bool(theirs.algorithm.critic)),
            ("algorithm.loss", bool(spec.algorithm.loss), bool(theirs.algorithm.loss)),
        ):
            if ours != before:
                raise InputError(f"spec.{name}: differs from that of {source.path}; match it, or use restore: weights")
        if (steps := spec.training.steps) and steps < saved.step:
            raise InputError(f"spec.training.steps: {steps}, but the branch begins at step {saved.step}")
    return source, saved
