"""From hidden states to log-probabilities and entropies, with only a chunk of the softmax in memory at once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl.models.forward import Scaling
from kuberl.trainer.compiler import compiled

# 256 MiB of float32. The compiled kernel keeps them in bfloat16 and makes no copies, so it takes four times as many.
CHUNK_LOGITS = 1 << 26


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

        def from_scores(raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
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
