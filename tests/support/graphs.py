"""CUDA graphs on a CPU. As on a GPU, a capture changes nothing, and a replay runs no Python of the model.

A replay repeats the captured operations on the same memory, with the same numbers for arguments.
"""

import contextlib
import random
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kuberl.rollout import decoding
from kuberl.rollout.rows import Asked

aten = torch.ops.aten
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.lift_fresh)


def tensors(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


class NoWaiting(TorchDispatchMode):
    """Refuses what would read from a GPU, or copy to it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with self:
            if (result := operation.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        is_masked = operation is aten.index.Tensor and any(each.dtype == torch.bool for each in tensors(args[1]))
        if operation.overloadpacket in WAITING or is_masked:
            raise RuntimeError(f"called a synchronizing CUDA operation: {operation}")
        return self.run(operation, args, kwargs or {})

    def run(self, operation, args, kwargs):
        return operation(*args, **kwargs)


class Graph(NoWaiting):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0

    def run(self, operation, args, kwargs):
        if operation._schema.is_mutable:
            self.overwritten += [(each, each.clone()) for each in tensors(kwargs.get("out", args[0]))]
        result = operation(*args, **kwargs)
        if not operation.is_view:
            memory = [each.data_ptr() for each in tensors(args, kwargs)]
            self.calls.append((operation, args, kwargs, memory, tensors(result)))
        return result

    def replay(self):
        self.replays += 1
        for operation, args, kwargs, memory, results in self.calls:
            assert memory == [each.data_ptr() for each in tensors(args, kwargs)], "its memory has moved"
            for old, new in zip(results, tensors(operation(*args, **kwargs)), strict=True):
                old.copy_(new)


def pretend(monkeypatch):
    """Returns a list, to which each captured graph is added."""
    captured, debugging = [], contextlib.ExitStack()

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        with graph:
            yield
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)
        captured.append(graph)

    def set_sync_debug_mode(mode):
        debugging.enter_context(NoWaiting()) if mode == "error" else debugging.close()

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "set_sync_debug_mode": set_sync_debug_mode}
    stand_ins |= {"Stream": Mock, "current_stream": Mock, "stream": contextlib.nullcontext, "graph_pool_handle": object}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(decoding, "has_graphs", lambda _: True)
    return captured


@torch.inference_mode()
def assert_decodes_as(plain, rows, steps=45):
    """While rows join and leave, and the cache grows in rows and in tokens."""
    draw, sequences = random.Random(0), []
    for step in range(steps):
        if step % 20 == 0:
            joining = [[draw.randrange(200) for _ in range(draw.randrange(1, 9))] for _ in range(7)]
            rows.add([Asked(tuple(each)) for each in joining])
            sequences += joining
        if step % 6 == 5:
            rows.remove(row := draw.randrange(1, len(sequences)))
            sequences[row] = sequences[-1]
            sequences.pop()
        sequences = [[*each, draw.randrange(200)] for each in sequences]
        found = rows.extend([each[-1] for each in sequences]).cpu()
        for row in (0, -1):
            expected = plain(torch.tensor([sequences[row]])).logits[0, -1]
            torch.testing.assert_close(found[row], expected, atol=2e-4, rtol=0)
