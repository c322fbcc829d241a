"""Host memory that other processes of this machine can map. It needs no room in /dev/shm, and dies with its owner."""

import mmap
import os
import uuid
from pathlib import Path

import torch
from torch import Tensor

from kuberl.v1.broadcast_pb2 import SharedMemory


def allocate(size: int) -> tuple[Tensor, SharedMemory | None]:
    """Off Linux it is plain memory, with no handle."""
    if not (size and hasattr(os, "memfd_create")):
        return torch.empty(size, dtype=torch.uint8), None
    descriptor = os.memfd_create(name := f"kuberl-{uuid.uuid4().hex}")
    os.ftruncate(descriptor, size)
    data = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    return data, SharedMemory(pid=os.getpid(), descriptor=descriptor, name=name)


def path_of(memory: SharedMemory) -> Path:
    return Path(f"/proc/{memory.pid}/fd/{memory.descriptor}")


def attach(memory: SharedMemory) -> Tensor:
    """Raises OSError. In another container the same numbers mean something else, which the name shows."""
    if not str((path := path_of(memory)).readlink()).startswith(f"/memfd:{memory.name} "):
        raise FileNotFoundError(path)
    return torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8)
