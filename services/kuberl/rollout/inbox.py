"""The memory through which new weights go from a replica to its engine's worker processes."""

import asyncio
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler

import torch
from torch import Tensor

from kuberl.models.source import Publishing, neighbourhood, skeleton
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.spec.model import Model
from kuberl.v1.weights_pb2 import Manifest
from kuberl.weights import collective, shared
from kuberl.weights.layout import Layout


@dataclass
class Address:
    """The inbox is a file to map, or else a pickled handle of GPU memory. It holds a whole version, or one bucket."""

    path: str
    handle: str
    size: int
    whole: bool
    manifest: str
    model: str


class Inbox:
    """The replica's end."""

    def __init__(self, spec: JobSpec, layout: Layout, *, buckets: bool) -> None:
        size = min(collective.BUCKET_BYTES, layout.size) if buckets else layout.size
        path = handle = ""
        if buckets and roles.transport(spec) == "nccl":
            self._data = torch.empty(size, dtype=torch.uint8, device="cuda")
            handle = bytes(ForkingPickler.dumps(self._data)).hex()  # by CUDA IPC
        else:
            self._data, memory = shared.allocate(size)
            assert memory
            path = str(shared.path_of(memory))
        self.staging = None if buckets else self._data
        manifest = layout.manifest().SerializeToString().hex()
        self.address = Address(path, handle, size, not buckets, manifest, spec.model.model_dump_json())

    async def put(self, bucket: Tensor) -> None:
        def copy() -> None:
            if self._data[: len(bucket)].copy_(bucket).is_cuda:
                torch.cuda.current_stream().synchronize()

        await asyncio.to_thread(copy)


class Reader:
    """A worker's end. Only the first worker reads a bucket, and `share` passes it on to the others."""

    def __init__(self, address: Address, device: torch.device, share: Callable[[Tensor], Tensor], *, first: bool):
        self.layout = Layout.from_manifest(Manifest.FromString(bytes.fromhex(address.manifest)))
        self._shapes = dict(self.layout.shapes)
        self._whole = address.whole
        self._device = device
        self._share = share
        if not (self._whole or first):
            self._data = torch.empty(address.size, dtype=torch.uint8, device=device)
        elif address.handle:
            self._data = pickle.loads(bytes.fromhex(address.handle))
        else:
            self._data = torch.from_file(address.path, shared=True, size=address.size, dtype=torch.uint8)
        built = skeleton(Model.model_validate_json(address.model))
        self.model_type: str = built.config.model_type
        self._publishing = Publishing(built)
        self._arriving: dict[str, Tensor] = {}

    def read(self, offset: int, length: int) -> Iterator[tuple[str, Tensor]] | None:
        """The tensors that these bytes of a version complete, if any, under the names of the model's checkpoints."""
        data = self._data[:length]
        arrived = list(self.layout.views(data)) if self._whole else self._take(offset, data)
        return self._publishing.renamed(arrived) if arrived else None

    def _take(self, offset: int, bucket: Tensor) -> list[tuple[str, Tensor]]:
        """An engine loads only whole tensors, and some only with their neighbours."""
        if offset == 0:  # the last update may have broken off
            self._arriving = {}
        bucket = self._share(bucket.to(self._device))
        complete = list[tuple[str, Tensor]]()
        for name, elements, values in self.layout.slices(offset, bucket):
            if any(neighbourhood(each) != neighbourhood(name) for each in self._arriving):
                complete += self._arriving.items()
                self._arriving = {}
            if name not in self._arriving:
                self._arriving[name] = values.new_empty(self._shapes[name])
            self._arriving[name].view(-1)[elements].copy_(values)
        if offset + len(bucket) == self.layout.size:
            complete += self._arriving.items()
            self._arriving = {}
        return complete
