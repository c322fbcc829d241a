"""Holding our splicing of images to what the model's own forward pass gives its language model."""

import copy
from typing import Any

import PIL.Image
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.initialization import no_init_weights

from kuberl.errors import InputError
from kuberl.images import ImageError
from kuberl.models import plain, source, trial, vision
from kuberl.models.attention import Layer, Packed, PrefixGroup, masked
from kuberl.models.processor import Processor
from kuberl.models.splice import Splice
from kuberl.models.vision import UnfollowedError


def check_before_loading(skeleton: PreTrainedModel, processor: Processor) -> None:
    """On a copy whose tower has random weights and layers that do nothing. The trainer tries the real one too."""
    try:
        check(_hollow_copy(skeleton), processor, packs=trial.path_of(skeleton).packs)
    except InputError:
        raise
    except Exception:  # not every tower runs with its layers taken out, which says nothing of the real one
        return


@torch.no_grad()
def looks_ahead(skeleton: PreTrainedModel, processor: Processor) -> bool:
    """Whether an image's tokens see its later ones, as in Gemma 3. False where only the real tower could tell."""
    try:
        image = PIL.Image.linear_gradient("L").resize((96, 64)).convert("RGB")
        return bool(vision.encode(_hollow_copy(skeleton), processor.in_text([image])).mutual)
    except Exception:
        return False


@torch.no_grad()
def check(model: PreTrainedModel, processor: Processor, *, packs: bool) -> None:
    """Two images in one text, each encoded alone, must come to the same as the whole. Raises InputError."""
    # Of one size, since some processors pad images to the largest.
    images = [PIL.Image.linear_gradient("L").rotate(angle).resize((96, 64)).convert("RGB") for angle in (0, 90)]
    try:
        encoded = [vision.encode(model, processor.in_text([image])) for image in images]
        inputs = processor.in_text(images)
    except ImageError as error:
        raise InputError(f"spec.model.processorArgs: an image that {error}") from None
    except ValueError as error:
        if "match" not in str(error):
            raise
        raise InputError(f"spec.model.processorArgs: the processor does not fit the vision tower: {error}") from None
    if not packs and (encoded[0].mutual or plain.switches(model)):
        raise UnfollowedError(model, "its images need the packed path, and it takes the plain one")
    token_ids = inputs["input_ids"][0]
    slots = (token_ids == processor.slot_id).nonzero()[:, 0].tolist()
    if len(slots) != 2 * len(encoded[0].slots):
        raise UnfollowedError(model, "an image's tokens depend on the other images")
    own = vision.language_inputs(model, inputs)
    device = own["inputs_embeds"].device
    packed = Packed([PrefixGroup(len(token_ids))], device)
    splice = Splice(packed, token_ids.to(device), list(zip(encoded, slots[:: len(slots) // 2], strict=True)))
    ours = {"position_ids": packed.positions[None]} | splice.arguments()
    ours["inputs_embeds"] = splice.embedded(model.get_input_embeddings()(splice.token_ids[None]))
    for name, value in ours.items():
        if own.get(name) is not None and not _agree(value, own[name]):
            raise UnfollowedError(model, f"with two images, its {name} are not those of each alone")
    for kind, seen in vision.visibility(own).items() if encoded[0].mutual else ():
        window = model.config.get_text_config().sliding_window if kind == "sliding_attention" else None
        if not _attends_alike(splice, packed, Layer(1.0, window, None), seen):
            raise UnfollowedError(model, f"its {kind} has a mask that KubeRL does not make")


def _agree(ours: Any, own: Any) -> bool:
    if isinstance(ours, list):
        return all(map(_agree, ours, own))
    if ours.shape != own.shape or not ours.is_floating_point():
        return bool(ours.equal(own))
    # bfloat16 rounds differently in a batch of two.
    return bool((ours.float() - own.float()).norm() <= (1e-3 if own.dtype == torch.float32 else 0.2) * own.norm())


def _attends_alike(splice: Splice, packed: Packed, layer: Layer, seen: Tensor) -> bool:
    draw = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 1, len(seen), 8, generator=draw).to(seen.device) / 2
    own = masked(layer, query, key, value, torch.where(seen, 0.0, -torch.inf))
    return _agree(splice.attention(packed)(layer, query, key, value), own)


def _hollow_copy(skeleton: PreTrainedModel) -> PreTrainedModel:
    with init_empty_weights(include_buffers=False), no_init_weights():
        model: PreTrainedModel = type(skeleton)._from_config(copy.deepcopy(skeleton.config), dtype=torch.float32)
    model.tie_weights()
    towers = source.tower_modules(model)
    layers = [each for each in towers if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = lambda hidden_states, *_, **__: hidden_states
    draw = torch.Generator().manual_seed(0)
    for parameter in source.towers(model) - {each for layer in layers for each in layer.parameters()}:
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.randn(parameter.shape, generator=draw) / 20))
    # One row stands for all of a table, which may be gigabytes.
    for table in (each for each in source.decoder(model).modules() if isinstance(each, nn.Embedding)):
        table.weight = nn.Parameter(torch.ones(table.embedding_dim).expand(table.weight.shape))
    model.eval()
    return model
