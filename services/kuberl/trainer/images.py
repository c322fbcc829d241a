"""The trainer's images: from their hashes to what a network's tower makes of them."""

from collections.abc import Callable, Sequence

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl import images
from kuberl.models import image_trial, vision
from kuberl.models.processor import Processor
from kuberl.models.splice import Placed
from kuberl.models.vision import Encoded
from kuberl.samples import PlacedImage
from kuberl.spec.model import Model

# Of a frozen tower's output, on the device. A step with more encodes some images again.
MOST_KEPT_BYTES = 512 << 20

# From a hash to the image's file.
ReadImage = Callable[[str], bytes]


class ImageEncoder:
    """A frozen tower is the same in the policy, the reference and the critic, so they share what it has made."""

    def __init__(self, model: Model, read: ReadImage | None, *, packs: bool, recomputes: bool) -> None:
        self._model = model
        self._read = read
        self._packs = packs
        self._recomputes = recomputes
        self._processor: Processor | None = None
        self._kept: dict[str, Encoded] = {}

    def encode(self, model: PreTrainedModel, placed: Sequence[PlacedImage]) -> list[Placed]:
        """Call it within the network's forward pass. The tower is gathered then, so it needs no collective."""
        names = dict.fromkeys(name for name, _ in placed)
        found = {name: self._kept.get(name) or self._encode(model, name) for name in names}
        if not self._model.train_vision:
            self._kept |= found
            while sum(each.nbytes for each in self._kept.values()) > MOST_KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
        return [(found[name], start) for name, start in placed]

    def forget(self) -> None:
        self._kept.clear()

    def _encode(self, model: PreTrainedModel, name: str) -> Encoded:
        assert self._read
        if self._processor is None:
            self._processor = Processor(self._model)
            image_trial.check(model, self._processor, packs=self._packs)
        inputs = self._processor.in_text([images.pixels(self._read(name))])
        learns = self._model.train_vision and torch.is_grad_enabled()
        if learns and self._recomputes:
            # So that the backward pass holds one image's activations at a time.
            encoded: Encoded = checkpoint(vision.encode, model, inputs, use_reentrant=False)
            return encoded
        with torch.set_grad_enabled(learns):
            return vision.encode(model, inputs)
