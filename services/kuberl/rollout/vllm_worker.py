"""The part that runs inside each vLLM worker: a weight-transfer back end that reads the replica's inbox."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from vllm.distributed.parallel_state import get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from kuberl.rollout.inbox import Address, Reader

BACKEND = "kuberl"


class Extension:
    """Named as `worker_extension_cls`, which is how a worker comes to import this module."""


@dataclass
class Source(Address, WeightTransferInitInfo):  # type: ignore[misc]
    pass


@dataclass
class InInbox(WeightTransferUpdateInfo):  # type: ignore[misc]
    offset: int
    length: int


class StagedWeights(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = Source
    update_info_cls = InInbox

    def init_transfer_engine(self, init_info: Source) -> None:
        group = get_tp_group()
        self._reader = Reader(init_info, self.device, group.broadcast, first=group.is_first_rank)
        # Taken now, since during an update a tied head counts as a parameter of its own.
        self._wanted = {name for name, _ in self.model.named_parameters()}

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)
        self._unloaded = set(self._wanted)

    def update_weights(self, update_info: dict[str, object]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        # The base class synchronises an accelerator whether or not there is one.
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: InInbox) -> None:
        if tensors := self._reader.read(update_info.offset, update_info.length):
            loaded = self.model.load_weights(_by_expert(tensors) if self._reader.model_type == "gpt_oss" else tensors)
            self._unloaded -= self._wanted if loaded is None else loaded
        if update_info.offset + update_info.length == self._reader.layout.size:
            self._check_all_are_loaded()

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
        with contextlib.suppress(AttributeError):  # it may never have had an update
            del self._reader


def _by_expert(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """vLLM can update gpt-oss's experts only one at a time."""
    for name, tensor in tensors:
        layer, experts, part = name.partition(".mlp.experts.")
        if experts:
            yield from ((f"{layer}{experts}{index}.{part}", each) for index, each in enumerate(tensor))
        else:
            yield name, tensor


WeightTransferEngineFactory.register_engine(BACKEND, StagedWeights)
