"""From logits to a token, with each request's own temperature and its own random numbers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256


def sample(logits: Tensor, temperatures: Tensor, top_ps: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """One token per row, and its log-probability. Temperature 0 is greedy, and reports the model's own."""
    greedy = temperatures == 0
    logprobs = (logits / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
    if (cut := top_ps < 1).any():
        logprobs[cut] = _nucleus(logprobs[cut], top_ps[cut])
    tokens = _draw(logprobs.exp(), uniforms)
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(-1), tokens)
    return tokens, logprobs.gather(-1, tokens[:, None])[:, 0]


def _draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """First a block of the vocabulary, and then a token in it. A running sum over all tokens would be slow."""
    blocks = pad(probabilities, (0, -probabilities.shape[1] % _BLOCK)).view(len(probabilities), -1, _BLOCK)
    block, rest = _locate(blocks.sum(-1), uniforms)
    token, _ = _locate(blocks[torch.arange(len(blocks), device=block.device), block], rest)
    return (block * _BLOCK + token).clamp(max=probabilities.shape[1] - 1)


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the entry at which that share of the weight is passed, and the share of that entry."""
    # Summed in float64, or the rarest tokens would be rounded out of the distribution.
    ends = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    points = shares.clamp(max=1 - 1e-15)[:, None] * ends[:, -1:]
    # Only a row of NaNs needs the limits.
    found = torch.searchsorted(ends, points, right=True).clamp(1, weights.shape[1])
    start, end = ends.gather(-1, found - 1), ends.gather(-1, found)
    return found[:, 0] - 1, ((points - start) / (end - start))[:, 0]


def _nucleus(logprobs: Tensor, top_ps: Tensor) -> Tensor:
    probabilities, order = logprobs.exp().sort(-1, descending=True)
    outside = probabilities.cumsum(-1) - probabilities >= top_ps[:, None]
    return logprobs.masked_fill(outside.scatter(-1, order, outside), -torch.inf).log_softmax(-1)
