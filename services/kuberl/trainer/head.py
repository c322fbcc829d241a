"""From hidden states to log-probabilities and entropies, with only a chunk of the logits in memory at once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl.models.forward import Scaling

# 256 MiB of float32. A GPU's fused kernel keeps them in bfloat16 and makes no copies, so it takes four times as many.
CHUNK_LOGITS = 1 << 26


def logprobs_and_entropy(
    model: PreTrainedModel, hidden: Tensor, targets: Tensor, temperature: float, entropy_learns: bool
) -> tuple[Tensor, Tensor]:
    fuses = hidden.is_cuda and hidden.dtype == torch.bfloat16

    def head(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # torch would compile no row, and one row, as cases of their own.
        function = _fused() if fuses and len(targets) > 1 else _from_scores
        raw = model.get_output_embeddings()(hidden)
        return function(raw, targets, Scaling.of(model), temperature, entropy_learns and torch.is_grad_enabled())

    rows = max(1, CHUNK_LOGITS * (4 if fuses else 1) // model.config.vocab_size)
    if len(targets) <= rows:
        return head(hidden, targets)
    count = -(-len(targets) // rows)
    chunks = zip(hidden.chunk(count), targets.chunk(count), strict=True)
    logprobs, entropy = zip(*(checkpoint(head, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


def _from_scores(
    raw: Tensor, targets: Tensor, scaling: Scaling, temperature: float, entropy_learns: bool
) -> tuple[Tensor, Tensor]:
    logprobs = (scaling(raw) / temperature).log_softmax(-1)
    spread = logprobs if entropy_learns else logprobs.detach()
    entropy = -(spread.exp() * spread).sum(-1)
    if torch.compiler.is_compiling():  # a gather's gradient would be a scatter, which does not fuse
        chosen = torch.arange(raw.shape[-1], device=raw.device) == targets[:, None]
        return torch.where(chosen, logprobs, 0).sum(-1), entropy
    return logprobs.gather(-1, targets[:, None]).sum(-1), entropy


@functools.cache
def _fused() -> Callable[..., tuple[Tensor, Tensor]]:
    compiled = torch.compile(_from_scores)

    def call(raw: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        for tensor in (raw, targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # Without a C compiler it warns, and runs as it is.
        with torch._dynamo.config.patch(suppress_errors=True):
            return compiled(raw, targets, *rest)

    return call
