"""From a checkpoint to a Hugging Face model folder, one file's worth of weights at a time."""

import contextlib
import json
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.state_dict_loader import load
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import cached_file

from kuberl.chat.template import Chat, load_tokenizer
from kuberl.models import lora
from kuberl.models.source import is_multimodal, neighbourhood, skeleton, stored_buffers, weights
from kuberl.models.stored import StoredWeights
from kuberl.runs import files
from kuberl.runs.checkpoints import Saved, for_torch
from kuberl.spec.model import Model

FILE_PARAMETERS = 1 << 30
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def export(model: Model, saved: Saved | None, target: Path, dtype: str) -> None:
    """With the tokenizer and template that it was trained with, and any adapters merged. None is the model itself."""
    built = skeleton(model)
    multimodal = is_multimodal(built.config)
    held = _names_in(saved) if saved else set()  # the first release saved no buffers
    whole = saved and not needs_first_weights(model, built) and stored_buffers(built).keys() <= held
    stored = None if whole else StoredWeights(model, built)
    parts = list(_parts(built))
    with _replacing(target) as (folder, hand_over):
        index: dict[str, str] = {}
        size = 0
        for number, names in enumerate(parts, 1):
            file = f"model-{number:05d}-of-{len(parts):05d}.safetensors" if len(parts) > 1 else "model.safetensors"
            found = _weights(model, built, stored, saved, held, names, getattr(torch, dtype))
            tensors = {}
            if stored and multimodal:
                # Publishers do not all use the names that transformers would.
                tensors = {key: found.pop(name) for name in names if (key := stored.whole_key(name))}
                tensors |= stored.others() if number == len(parts) else ()
            tensors |= revert_weight_conversion(built, found)
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
            index |= dict.fromkeys(tensors, file)
            size += sum(tensor.nbytes for tensor in tensors.values())
            hand_over(folder / file)
        if len(parts) > 1:
            content = {"metadata": {"total_size": size}, "weight_map": index}
            (folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=2))
        _describe(model, built, dtype, folder)


def export_adapter(model: Model, saved: Saved, target: Path, base: str) -> None:
    """As PEFT saves one, with the tokenizer and template. `base` names the model that it goes on."""
    assert model.lora
    built = skeleton(model)
    config = lora.peft_config(
        built,
        model.lora,
        base_model_name_or_path=base,
        revision=model.revision,
        task_type=None if is_multimodal(built.config) else "CAUSAL_LM",
        inference_mode=True,
    )
    tensors = {
        f"base_model.model.{name.replace('.default.weight', '.weight')}": tensor
        for name, tensor in _adapters(model, saved).items()
    }
    with _replacing(target) as (folder, _):
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        config.save_pretrained(folder)
        load_tokenizer(model).save_pretrained(folder)


def _adapters(model: Model, saved: Saved) -> dict[str, Tensor]:
    assert model.lora
    adapted = lora.adapt(skeleton(model), model.lora).named_parameters()
    return _read(saved, {name: torch.empty(each.shape) for name, each in adapted if each.requires_grad})


def needs_first_weights(model: Model, built: PreTrainedModel) -> bool:
    """Whether some of the model is frozen, and so is in no checkpoint."""
    return bool(model.lora) or is_multimodal(built.config) or not all(each.requires_grad for each in built.parameters())


def _parts(built: PreTrainedModel) -> Iterator[list[str]]:
    names = list[str]()
    count = 0
    for name, tensor in weights(built).items():
        if names and count + tensor.numel() > FILE_PARAMETERS and neighbourhood(name) != neighbourhood(names[-1]):
            yield names
            names = []
            count = 0
        names.append(name)
        count += tensor.numel()
    yield names


def _weights(
    model: Model,
    built: PreTrainedModel,
    stored: StoredWeights | None,
    saved: Saved | None,
    held: set[str],
    names: list[str],
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    every = weights(built)
    buffers = stored_buffers(built)
    dtypes = {name: buffers[name].dtype if name in buffers else dtype for name in names}
    found = {}
    adapters = {}
    if saved and model.lora:
        adapters = _adapters(model, saved)
    elif saved:
        kept = [name for name in names if every[name].requires_grad or (name in buffers and name in held)]
        found = _read(saved, {name: torch.empty(every[name].shape, dtype=dtypes[name]) for name in kept})
    scale = model.lora.scale if model.lora else 0
    for name in (name for name in names if name not in found):
        assert stored
        found[name] = lora.merged(built, name, stored.read(name), adapters.get, scale).to(dtypes[name])
    return found


def _names_in(saved: Saved) -> set[str]:
    metadata = pickle.loads(files.read(saved.path / ".metadata"))
    return {name.removeprefix("model.") for name in metadata.state_dict_metadata}


def _read(saved: Saved, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # it warns that there is only one process
        wanted = {f"model.{name}": tensor for name, tensor in tensors.items()}
        load(wanted, checkpoint_id=for_torch(saved.path), no_dist=True)
    return tensors


def _describe(model: Model, built: PreTrainedModel, dtype: str, folder: Path) -> None:
    generation = GenerationConfig()
    with contextlib.suppress(OSError):
        generation = GenerationConfig.from_pretrained(model.location, revision=model.revision or "main")
    chat = Chat(model)
    generation.eos_token_id = chat.stop_token_ids
    generation.to_json_file(folder / "generation_config.json")
    load_tokenizer(model).save_pretrained(folder)
    for name in _PROCESSOR_FILES if is_multimodal(built.config) else ():
        if path := cached_file(
            model.location, name, revision=model.revision, _raise_exceptions_for_missing_entries=False
        ):
            shutil.copyfile(path, folder / name)
    if not chat.why_text_only:
        chat.processor.save(folder)
        # A processor reads this file first. It needs a template that has a place for images.
        if chat.processor.template and not chat.template_shows_images:
            (folder / "chat_template.json").write_text(json.dumps({"chat_template": chat.processor.template}))
    for config in (built.config, *filter(None, (getattr(built.config, name) for name in built.config.sub_configs))):
        config.dtype = dtype
    built.config.architectures = [type(built).__name__]
    if built.is_remote_code():
        custom_object_save(built, folder, config=built.config)  # type: ignore[arg-type]
    built.config.save_pretrained(folder)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """A folder of this machine to write in, and a function to call with each large file that is done."""
    if files.is_remote(target):

        def upload(path: Path) -> None:
            files.copy(path, target / path.name)
            files.remove(path)

        # A model folder is whole if it has its config.json.
        files.remove(target / "config.json")
        files.remove_tree(target)
        with tempfile.TemporaryDirectory(prefix="kuberl-") as scratch:
            yield Path(scratch), upload
            for path in sorted(Path(scratch).glob("*.*"), key=lambda path: path.name == "config.json"):
                upload(path)
        return
    staged, old = target.with_name(f".{target.name}.new"), target.with_name(f".{target.name}.old")
    for leftover in (staged, old):
        shutil.rmtree(leftover, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        yield staged, files.sync
        for path in staged.iterdir():
            files.sync(path)
    except Exception:
        shutil.rmtree(staged, ignore_errors=True)
        raise
    if target.exists():
        target.rename(old)
    staged.rename(target)
    shutil.rmtree(old, ignore_errors=True)
