"""The part that runs inside each vLLM worker: a weight-transfer back end that reads the replica's inbox."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from vllm.distributed.parallel_state import get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from kuberl.models.source import Publishing, neighbourhood, skeleton
from kuberl.spec.model import Model
from kuberl.v1.weights_pb2 import Manifest
from kuberl.weights.layout import Layout

BACKEND = "kuberl"


class Extension:
    """Named as `worker_extension_cls`, which is how a worker comes to import this module."""


@dataclass
class Source(WeightTransferInitInfo):  # type: ignore[misc]
    # The inbox is a file to map, or else a pickled handle of GPU memory. It holds a whole version, or one bucket.
    path: str
    handle: str
    size: int
    whole: bool
    manifest: str
    model: str


@dataclass
class InInbox(WeightTransferUpdateInfo):  # type: ignore[misc]
    offset: int
    length: int


class StagedWeights(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = Source
    update_info_cls = InInbox

    def init_transfer_engine(self, init_info: Source) -> None:
        self._layout = Layout.from_manifest(Manifest.FromString(bytes.fromhex(init_info.manifest)))
        self._shapes = dict(self._layout.shapes)
        self._whole = init_info.whole
        if not (self._whole or get_tp_group().is_first_rank):
            self._inbox = torch.empty(init_info.size, dtype=torch.uint8, device=self.device)
        elif init_info.handle:
            self._inbox = pickle.loads(bytes.fromhex(init_info.handle))
        else:
            self._inbox = torch.from_file(init_info.path, shared=True, size=init_info.size, dtype=torch.uint8)
        built = skeleton(Model.model_validate_json(init_info.model))
        self._publishing = Publishing(built)
        self._by_expert = built.config.model_type == "gpt_oss"
        # Taken now, since during an update a tied head counts as a parameter of its own.
        self._wanted = {name for name, _ in self.model.named_parameters()}

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)
        self._unloaded = set(self._wanted)
        self._arriving: dict[str, torch.Tensor] = {}

    def update_weights(self, update_info: dict[str, object]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        # The base class synchronises an accelerator whether or not there is one.
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: InInbox) -> None:
        data = self._inbox[: update_info.length]
        is_last = update_info.offset + update_info.length == self._layout.size
        if arrived := list(self._layout.views(data)) if self._whole else self._take(update_info.offset, data, is_last):
            tensors = self._publishing.renamed(arrived)
            loaded = self.model.load_weights(_by_expert(tensors) if self._by_expert else tensors)
            self._unloaded -= self._wanted if loaded is None else loaded
        if is_last:
            self._check_all_are_loaded()

    def _take(self, offset: int, bucket: torch.Tensor, is_last: bool) -> list[tuple[str, torch.Tensor]]:
        """The tensors that this bucket completes. vLLM loads only whole ones, and some only with their neighbours."""
        bucket = get_tp_group().broadcast(bucket.to(self.device))
        complete = list[tuple[str, torch.Tensor]]()
        for name, elements, values in self._layout.slices(offset, bucket):
            if any(neighbourhood(each) != neighbourhood(name) for each in self._arriving):
                complete += self._arriving.items()
                self._arriving = {}
            if name not in self._arriving:
                self._arriving[name] = values.new_empty(self._shapes[name])
            self._arriving[name].view(-1)[elements].copy_(values)
        if is_last:
            complete += self._arriving.items()
            self._arriving = {}
        return complete

    def _check_all_are_loaded(self) -> None:
        missing = self._unloaded
        # A loader that writes to a parameter directly reports success, but during an update that write is lost.
        for path, layer in self.model.named_modules():
            if (info := get_layerwise_info(layer)).can_load() and not info.load_numel:
                missing |= self._wanted & {name for name, _ in layer.named_parameters(path, recurse=False)}
        if missing:
            raise RuntimeError(f"vLLM got no weights for {len(missing)} parameters, such as {min(missing)}")

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        self._inbox = torch.empty(0)


def _by_expert(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM can update gpt-oss's experts only one at a time."""
    for name, tensor in tensors:
        layer, experts, part = name.partition(".mlp.experts.")
        if experts:
            yield from ((f"{layer}{experts}{index}.{part}", each) for index, each in enumerate(tensor))
        else:
            yield name, tensor


WeightTransferEngineFactory.register_engine(BACKEND, StagedWeights)
