"""From hidden states to log-probabilities and entropies, with only a chunk of the softmax in memory at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl.models.forward import Scaling
from kuberl.trainer.compiler import compiled

# 256 MiB of float32. The compiled kernel keeps them in bfloat16 and makes no copies, so it takes four times as many.
CHUNK_LOGITS = 1 << 26
# On a CPU, so many stay in its cache through the steps of a softmax.
_CACHED_LOGITS = 1 << 19


@dataclass(frozen=True)
class Head:
    compiles: bool
    # Whether the backward pass computes the logits again. Else they are kept, in the compute precision.
    recomputes: bool

    def __call__(
        self, model: PreTrainedModel, hidden: Tensor, targets: Tensor, temperature: float, entropy_learns: bool
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy of the distribution that it came from."""
        project = model.get_output_embeddings()
        settings = (Scaling.of(model), temperature, entropy_learns and torch.is_grad_enabled())
        scaling = settings[0]
        in_place = hidden.is_cpu and hidden.dtype == torch.float32 and not (self.compiles or scaling.cap or settings[2])

        def from_scores(raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            if in_place:
                return _InPlace.apply(raw, targets, scaling.factor / temperature)[:2]  # type: ignore[no-untyped-call, no-any-return]
            # torch would compile no row, and one row, as cases of their own.
            if not self.compiles or len(targets) <= 1:
                return _from_scores(raw, targets, *settings)
            torch._dynamo.mark_static(raw, 1)  # so that the kernel is tuned for the vocabulary
            results: tuple[Tensor, Tensor] = compiled(_from_scores)(raw, targets, *settings)
            return results

        def from_hidden(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return from_scores(project(hidden), targets)

        rows = max(1, CHUNK_LOGITS * (4 if self.compiles else 1) // model.config.get_text_config().vocab_size)
        if len(targets) <= rows:
            return from_hidden(hidden, targets)
        count = -(-len(targets) // rows)
        results = []
        for states, chosen in zip(hidden.chunk(count), targets.chunk(count), strict=True):
            if self.recomputes:
                results.append(checkpoint(from_hidden, states, chosen, use_reentrant=False))
            elif in_place:
                results.append(from_hidden(states, chosen))
            else:
                results.append(checkpoint(from_scores, project(states), chosen, use_reentrant=False))
        logprobs, entropy = zip(*results, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)


def from_logits(logits: Tensor, targets: Tensor, temperature: float, entropy_learns: bool) -> tuple[Tensor, Tensor]:
    """The same for the plain path, on which the model makes all its logits itself."""
    settings = (Scaling(1, None), temperature, entropy_learns and torch.is_grad_enabled())
    rows = max(1, CHUNK_LOGITS // logits.shape[1])
    chunks = zip(logits.split(rows), targets.split(rows), strict=True)
    results = [checkpoint(_from_scores, *chunk, *settings, use_reentrant=False) for chunk in chunks]
    logprobs, entropy = zip(*results, strict=True)
    return torch.cat(logprobs), torch.cat(entropy)


class _InPlace(torch.autograd.Function):
    """`_from_scores` for a CPU, where passes over memory take the time. Probabilities take the logits' place."""

    @staticmethod
    def forward(context: Any, raw: Tensor, targets: Tensor, factor: float) -> tuple[Tensor, Tensor, Tensor]:
        rows = max(2, _CACHED_LOGITS // raw.shape[1])
        results = []
        for part, chosen in zip(raw.split(rows), targets.split(rows), strict=True):
            logprobs = part.mul_(factor).log_softmax(-1)
            of_targets = logprobs.gather(-1, chosen[:, None])[:, 0]
            results.append((of_targets, -logprobs.mul_(torch.exp(logprobs, out=part)).sum(-1)))
        of_targets, entropy = map(torch.cat, zip(*results, strict=True))
        context.mark_dirty(raw)
        context.mark_non_differentiable(entropy)
        context.set_materialize_grads(False)
        context.save_for_backward(raw, targets)
        context.factor = factor
        return of_targets, entropy, raw

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: None) -> tuple[Tensor, None, None]:
        probabilities, targets = context.saved_tensors
        scaled = gradient[:, None] * context.factor
        return probabilities.mul_(-scaled).scatter_add_(1, targets[:, None], scaled), None, None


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
