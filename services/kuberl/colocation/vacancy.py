"""Freeing the memory behind tensors for a while. The tensors stay, so whatever refers to them need not know."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Vacancy:
    def __init__(self, tensors: Iterable[Tensor], *, keep: bool) -> None:
        """With `keep`, their contents wait on the host. Nothing may use them until `end`."""
        self._storages = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if (size := storage.nbytes()) and storage.resizable():
                self._storages.append((storage, size, torch.UntypedStorage(size).copy_(storage) if keep else None))
                storage.resize_(0)
        torch.cuda.empty_cache()

    def end(self) -> None:
        while self._storages:
            storage, size, kept = self._storages.pop()
            storage.resize_(size)
            if kept is not None:
                storage.copy_(kept)
