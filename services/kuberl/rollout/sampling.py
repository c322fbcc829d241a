"""From logits to a token, with each request's own temperature and its own random numbers."""

import torch
from torch import Tensor


def sample(logits: Tensor, temperatures: Tensor, top_ps: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """One token per row, and its log-probability. Temperature 0 is greedy, and reports the model's own."""
    greedy = temperatures == 0
    logprobs = (logits / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
    if (cut := top_ps < 1).any():
        logprobs[cut] = _nucleus(logprobs[cut], top_ps[cut])
    # Summed in float64, or the rarest tokens would be rounded out of the distribution.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
    tokens = torch.where(greedy, logits.argmax(-1), drawn.clamp(max=logits.shape[-1] - 1))
    return tokens, logprobs.gather(-1, tokens[:, None])[:, 0]


def _nucleus(logprobs: Tensor, top_ps: Tensor) -> Tensor:
    probabilities, order = logprobs.exp().sort(-1, descending=True)
    outside = probabilities.cumsum(-1) - probabilities >= top_ps[:, None]
    return logprobs.masked_fill(outside.scatter(-1, order, outside), -torch.inf).log_softmax(-1)
