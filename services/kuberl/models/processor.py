"""A vision-language model's own processor: the tokens that stand for an image, and the tower's inputs."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import PIL.Image
from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoTokenizer, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kuberl.errors import InputError, check_reachable
from kuberl.images import ImageError
from kuberl.models import source
from kuberl.spec.model import Model
from kuberl.text import suggest

# These decide the form of the output, which is not the user's to choose.
_FIXED_ARGS = ("return_tensors", "data_format", "input_data_format", "device", "chat_template", "kwargs")
# Qwen's processors want these when they are made.
_ONLY_WHEN_MADE = ("min_pixels", "max_pixels")


class TextOnlyError(InputError):
    """The model takes no images. The message says why."""


class Processor:
    """Each image goes through it alone, so an image's pixels never depend on its neighbours."""

    def __init__(self, model: Model) -> None:
        config = source.load_config(model)
        slot = getattr(config, "image_token_id", None)
        if not source.takes_images(config):
            raise TextOnlyError(f"{model.location} is a text-only model")
        if slot is None or type(config) not in PROCESSOR_MAPPING:
            raise TextOnlyError(f"{model.location} takes images in a way that KubeRL cannot follow")
        self.slot_id: int = slot  # of the tokens whose embeddings an image replaces
        kind = _for_images_alone(PROCESSOR_MAPPING[type(config)])
        own_names = set(inspect.signature(kind.__init__).parameters) - {"self", *kind.get_attributes()}
        self._own_args = {name: value for name, value in model.processor_args.items() if name in own_names}
        self._image_args: dict[str, Any] = {
            name: value for name, value in model.processor_args.items() if name not in own_names
        }
        try:
            self._processor = self._load(model, kind, own_names)
        except Exception as error:
            check_reachable(error, model.location)
            reason = " ".join(str(error).split())[:300]
            problem = f"the image processor of {model.location} cannot be loaded: {reason}"
            if model.processor_args:
                raise InputError(f"spec.model.processorArgs: {problem}") from None
            raise TextOnlyError(problem) from None
        known = sorted((own_names | set(self._processor.image_processor.valid_kwargs.__annotations__)) - {*_FIXED_ARGS})
        for name in model.processor_args.keys() - known:
            raise InputError(f"spec.model.processorArgs.{name}: is no setting of the processor; {suggest(name, known)}")
        self.token: str = getattr(self._processor, "image_token", None) or self._processor.tokenizer.decode([slot])
        self.template: str | None = self._processor.chat_template
        self._for_size = functools.lru_cache(1024)(self._process_blank)

    def inputs(self, images: Sequence[PIL.Image.Image], text: str | None = None) -> dict[str, Tensor]:
        """The model's arguments for a text that has `token` for each image. Raises ImageError."""
        options = {name: value for name, value in self._image_args.items() if name not in _ONLY_WHEN_MADE}
        options |= {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            found = self._processor(text=[text or self.token], images=[list(images)], **options)
        except Exception as error:
            size = " by ".join(map(str, images[0].size))
            raise ImageError(f"is {size} pixels, and the model's processor refuses it: {error}") from None
        return {name: value for name, value in found.items() if name != "attention_mask"}

    def in_text(self, images: Sequence[PIL.Image.Image]) -> dict[str, Tensor]:
        """The same, with each image as the template would mark it, and a word before and after it."""
        return self.inputs(images, f"a{self.placeholder}" * len(images) + "a")

    def text_for(self, width: int, height: int) -> str:
        """What takes the place of `token`. It is text, since its ends may merge with the text around it."""
        return self._for_size(width, height)[0]

    def slots_for(self, width: int, height: int) -> int:
        return self._for_size(width, height)[1]

    @functools.cached_property
    def placeholder(self) -> str:
        """What the model's own template writes for an image. It holds `token`."""
        text = [{"type": "text", "text": word} for word in ("A", "B")]
        for template in filter(None, (self.template, self._processor.tokenizer.chat_template)):
            shown, bare = (self._rendered(template, parts) for parts in ([text[0], {"type": "image"}, text[1]], text))
            shown = shown.removeprefix(same := os.path.commonprefix([shown, bare]))  # noqa: RUF071
            shown = shown.removesuffix(bare.removeprefix(same))
            if shown.count(self.token) == 1 and "B" not in shown.replace(self.token, ""):
                return shown
        return self.token

    def save(self, folder: Path) -> None:
        """Writes `model.processorArgs` into the processor's files there."""
        whole, images = folder / "processor_config.json", folder / "preprocessor_config.json"
        settings = json.loads(whole.read_bytes()) if whole.exists() else {}
        if "image_processor" in settings:
            settings["image_processor"] |= self._image_args
        elif self._image_args:
            images.write_text(json.dumps(json.loads(images.read_bytes()) | self._image_args, indent=2))
        if settings or self._own_args:
            whole.write_text(json.dumps(settings | self._own_args, indent=2))

    def _process_blank(self, width: int, height: int) -> tuple[str, int]:
        token_ids = self.inputs([PIL.Image.new("RGB", (width, height), "teal")])["input_ids"][0].tolist()
        text = self._processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return sys.intern(text), token_ids.count(self.slot_id)

    def _rendered(self, template: str, parts: list[dict[str, str]]) -> str:
        try:
            messages = [{"role": "user", "content": parts}]
            return str(self._processor.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
        except Exception:  # one that takes only text
            return ""

    def _load(self, model: Model, kind: Any, own_names: set[str]) -> Any:
        options = source.hub_options(model)
        # Pillow's back end everywhere. torchvision's resizes differently, and not every role has it.
        images = AutoImageProcessor.from_pretrained(model.location, backend="pil", **options, **self._image_args)
        # Qwen's min_pixels and max_pixels, if the model was published with them, take the place of `size`.
        size = self._image_args.get("size")
        if isinstance(size, dict) and any(images.size.get(name) != value for name, value in size.items()):
            raise ValueError("this model's files override `size`; set min_pixels and max_pixels")
        parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images}
        parts["tokenizer"] = AutoTokenizer.from_pretrained(model.location, **options)
        published = {name: value for name, value in published_settings(model).items() if name in own_names}
        return kind(**parts, **published | self._own_args)


def published_settings(model: Model) -> dict[str, Any]:
    """Those of the processor as a whole, with its `chat_template` if it has one."""
    settings: dict[str, Any] = ProcessorMixin.get_processor_dict(model.location, revision=model.revision or "main")[0]
    return settings


def _for_images_alone(kind: Any) -> Any:
    """Its part for video needs torchvision, and is never used."""

    def check(self: Any, name: str, part: Any) -> Any:
        return None if part is None else kind.check_argument_for_proper_class(self, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
