"""torch.compile, as the trainer uses it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

log = logging.getLogger(__name__)

# Blocks share their code. It has a variant for each network, window and adapter state, with and without gradients.
_VARIANTS = 64


def works(device: torch.device) -> bool:
    """Tried first, since code that is meant to be compiled takes more memory if it then runs as it is."""
    try:
        torch.compile(lambda values: values + 1, fullgraph=True)(torch.ones(8, device=device))
    except torch._dynamo.exc.TorchDynamoException as error:
        log.warning("torch.compile does not work here, so training will be slower: %s", error)
        return False
    return True


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For any number of tokens. Where compiling fails, torch warns and runs it as it is."""
    inner = torch.compile(function, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Floats, such as the temperature, stay the same through a job, and so become constants in the kernels.
        with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=_VARIANTS, specialize_float=True):
            return inner(*args, **kwargs)

    return call
