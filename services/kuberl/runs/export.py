"""From a checkpoint to a Hugging Face model folder, one file's worth of weights at a time."""

import contextlib
import json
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

from kuberl.chat.template import Chat, load_tokenizer
from kuberl.models import lora
from kuberl.models.source import skeleton
from kuberl.models.stored import StoredWeights
from kuberl.runs import files
from kuberl.runs.checkpoints import Saved, for_torch
from kuberl.spec.model import Model

FILE_PARAMETERS = 1 << 30


def export(model: Model, saved: Saved | None, target: Path, dtype: str) -> None:
    """With the tokenizer and template that it was trained with, and any adapters merged. None is the model itself."""
    built = skeleton(model)
    parts = list(_parts(built))
    with _replacing(target) as (folder, hand_over):
        index: dict[str, str] = {}
        for number, names in enumerate(parts, 1):
            file = f"model-{number:05d}-of-{len(parts):05d}.safetensors" if len(parts) > 1 else "model.safetensors"
            tensors = revert_weight_conversion(built, _weights(model, built, saved, names, getattr(torch, dtype)))
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
            index |= dict.fromkeys(tensors, file)
            hand_over(folder / file)
        if len(parts) > 1:
            size = built.num_parameters() * getattr(torch, dtype).itemsize
            content = {"metadata": {"total_size": size}, "weight_map": index}
            (folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=2))
        _describe(model, built, dtype, folder)


def _parts(built: PreTrainedModel) -> Iterator[list[str]]:
    names = list[str]()
    count = 0
    for name, parameter in built.named_parameters():
        if names and count + parameter.numel() > FILE_PARAMETERS:
            yield names
            names = []
            count = 0
        names.append(name)
        count += parameter.numel()
    yield names


def _weights(
    model: Model, built: PreTrainedModel, saved: Saved | None, names: list[str], dtype: torch.dtype
) -> dict[str, Tensor]:
    if saved and not model.lora:
        return _read(saved, {name: torch.empty(built.get_parameter(name).shape, dtype=dtype) for name in names})
    stored = StoredWeights(model, built)
    adapters = {}
    if saved and model.lora:
        adapted = lora.adapt(skeleton(model), model.lora).named_parameters()
        adapters = _read(saved, {name: torch.empty(each.shape) for name, each in adapted if each.requires_grad})
    scale = model.lora.scale if model.lora else 0
    return {name: lora.merged(built, name, stored.read(name), adapters.get, scale).to(dtype) for name in names}


def _read(saved: Saved, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # it warns that there is only one process
        wanted = {f"model.{name}": tensor for name, tensor in tensors.items()}
        load(wanted, checkpoint_id=for_torch(saved.path), no_dist=True)
    return tensors


def _describe(model: Model, built: PreTrainedModel, dtype: str, folder: Path) -> None:
    generation = GenerationConfig()
    with contextlib.suppress(OSError):
        generation = GenerationConfig.from_pretrained(model.location, revision=model.revision or "main")
    generation.eos_token_id = Chat(model).stop_token_ids
    generation.to_json_file(folder / "generation_config.json")
    load_tokenizer(model).save_pretrained(folder)
    built.config.dtype = dtype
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
            path.unlink()

        # A model folder is whole if it has its config.json.
        (target / "config.json").unlink(missing_ok=True)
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
