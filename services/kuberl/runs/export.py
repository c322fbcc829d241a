"""From a checkpoint to a Hugging Face model folder."""

import contextlib
import shutil
import warnings
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict_loader import load
from transformers import GenerationConfig

from kuberl.chat.template import Chat, load_tokenizer
from kuberl.models.loading import uninitialised
from kuberl.runs import files
from kuberl.runs.checkpoints import Saved
from kuberl.spec.job import Model


def export(model: Model, saved: Saved, target: Path) -> None:
    """Writes the weights as they were served, with the tokenizer and template that they were trained with."""
    built = uninitialised(model, getattr(torch, saved.dtype))
    with warnings.catch_warnings(action="ignore"):  # it warns that there is only one process
        load({f"model.{name}": p.data for name, p in built.named_parameters()}, checkpoint_id=saved.path, no_dist=True)
    built.config._attn_implementation = "eager"
    with contextlib.suppress(OSError):
        built.generation_config = GenerationConfig.from_pretrained(model.name, revision=model.revision or "main")
    assert built.generation_config
    built.generation_config.eos_token_id = Chat(model).stop_token_ids

    staged, old = target.with_name(f".{target.name}.new"), target.with_name(f".{target.name}.old")
    for leftover in (staged, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        built.save_pretrained(staged)
        load_tokenizer(model).save_pretrained(staged)
    except Exception:
        shutil.rmtree(staged, ignore_errors=True)
        raise
    for path in staged.iterdir():
        files.sync(path)
    if target.exists():
        target.rename(old)
    staged.rename(target)
    shutil.rmtree(old, ignore_errors=True)
