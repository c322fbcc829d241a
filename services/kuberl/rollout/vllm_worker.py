"""The part that runs inside each vLLM worker: a weight-transfer back end that reads the replica's staging memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from kuberl.models.source import as_published, skeleton
from kuberl.spec.model import Model
from kuberl.v1.weights_pb2 import Manifest
from kuberl.weights.layout import Layout

BACKEND = "kuberl"


class Extension:
    """Named as `worker_extension_cls`, which is how a worker comes to import this module."""


@dataclass
class Source(WeightTransferInitInfo):  # type: ignore[misc]
    path: str
    manifest: str
    model: str


class StagedWeights(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = Source
    update_info_cls = WeightTransferUpdateInfo

    def init_transfer_engine(self, init_info: Source) -> None:
        self._layout = Layout.from_manifest(Manifest.FromString(bytes.fromhex(init_info.manifest)))
        self._staging = torch.from_file(init_info.path, shared=True, size=self._layout.size, dtype=torch.uint8)
        self._skeleton = skeleton(Model.model_validate_json(init_info.model))
        # Taken now, since during an update a tied head counts as a parameter of its own.
        self._wanted = {name for name, _ in self.model.named_parameters()}

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, object]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        # The base class synchronises an accelerator whether or not there is one.
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: object) -> None:
        tensors = as_published(self._skeleton, self._layout.views(self._staging))
        loaded = self.model.load_weights(
            _by_expert(tensors) if self._skeleton.config.model_type == "gpt_oss" else tensors
        )
        missing = set() if loaded is None else self._wanted - loaded
        # A loader that writes to a parameter directly reports success, but during an update that write is lost.
        for path, layer in self.model.named_modules():
            if (info := get_layerwise_info(layer)).can_load() and not info.load_numel:
                missing |= self._wanted & {name for name, _ in layer.named_parameters(path, recurse=False)}
        if missing:
            raise RuntimeError(f"vLLM got no weights for {len(missing)} parameters, such as {min(missing)}")

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        self._staging = torch.empty(0)


def _by_expert(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM can update gpt-oss's experts only one at a time."""
    for name, tensor in tensors:
        layer, experts, part = name.partition(".mlp.experts.")
        if experts:
            yield from ((f"{layer}{experts}{index}.{part}", each) for index, each in enumerate(tensor))
        else:
            yield name, tensor


WeightTransferEngineFactory.register_engine(BACKEND, StagedWeights)
