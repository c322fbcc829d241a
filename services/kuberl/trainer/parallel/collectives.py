"""Collectives that have a backward pass. In a group of one, each does nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Group:
    processes: dist.ProcessGroup | None  # None is all ranks
    index: int  # this rank's
    size: int

    ALONE: ClassVar["Group"]

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Group":
        return cls(mesh.get_group(), mesh.get_local_rank(), mesh.size())

    def summed(self, part: Tensor) -> Tensor:
        """The sum of the ranks' parts. All ranks must then do the same with it."""
        return self._apply(part, self._sum, _same)

    def shared(self, whole: Tensor) -> Tensor:
        """A tensor that all ranks have, and with which each does something else. Its gradient is the sum of theirs."""
        return self._apply(whole, _same, self._sum)

    def gathered(self, part: Tensor) -> Tensor:
        """The ranks' rows, end to end. All ranks must then do the same with them."""
        return self._apply(part, self._gather, self.part_of)

    def scattered(self, whole: Tensor) -> Tensor:
        """This rank's rows of a tensor that all ranks have. Its gradient is gathered."""
        return self._apply(whole, self.part_of, self._gather)

    def exchanged(self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """All to all. The lists say how many rows go to each rank and come from it, unless those are equal parts."""

        def exchange(given: Tensor, out: list[int] | None, back: list[int] | None) -> Tensor:
            result = given.new_empty(len(given) if back is None else sum(back), *given.shape[1:])
            dist.all_to_all_single(result, given.contiguous(), back, out, self.processes)
            return result

        return self._apply(rows, lambda x: exchange(x, sent, received), lambda x: exchange(x, received, sent))

    def part_of(self, whole: Tensor) -> Tensor:
        """Ranks have equal runs of rows."""
        rows = len(whole) // self.size
        return whole[self.index * rows : (self.index + 1) * rows]

    def _sum(self, part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format), group=self.processes)
        return total

    def _gather(self, part: Tensor) -> Tensor:
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        dist.all_gather(list(whole.view(self.size, *part.shape)), part.contiguous(), self.processes)
        return whole

    def _apply(self, given: Tensor, forward: _Step, backward: _Step) -> Tensor:
        result: Tensor = given if self.size == 1 else _Paired.apply(given, forward, backward)  # type: ignore[no-untyped-call]
        return result


Group.ALONE = Group(None, 0, 1)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, given: Tensor, forward: _Step, backward: _Step) -> Tensor:
        context.step = backward
        return forward(given)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step(gradient), None, None


def _same(given: Tensor) -> Tensor:
    return given
