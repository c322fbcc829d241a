"""torch.compile, as the trainer uses it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Blocks share their code. It has a variant for each network, window and adapter state, with and without gradients.
_VARIANTS = 64


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For any number of tokens. Where compiling fails, as with no C compiler, torch warns and runs it as it is."""
    inner = torch.compile(function, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=_VARIANTS):
            return inner(*args, **kwargs)

    return call
