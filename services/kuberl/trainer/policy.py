"""The model as the trainer sees it: sharded, and giving log-probabilities at trained positions only."""

import functools

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl.models.attention import Bundle, Packed
from kuberl.models.forward import hidden_states, logits

# The most logits in memory at once: 256 MiB of float32.
CHUNK_LOGITS = 1 << 26


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, token_ids: Tensor, bundles: list[Bundle], sources: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy of the distribution that it came from."""
        packed = Packed(bundles, token_ids.device)
        hidden = hidden_states(self.model, token_ids, packed.positions, packed)[sources]
        rows = max(1, CHUNK_LOGITS // self.model.config.vocab_size)
        if len(targets) <= rows:
            return self._head(hidden, targets, temperature)
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        logprobs, entropy = zip(
            *(checkpoint(self._head, *chunk, temperature, use_reentrant=False) for chunk in chunks), strict=True
        )
        return torch.cat(logprobs), torch.cat(entropy)

    def _head(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs = (logits(self.model, hidden) / temperature).log_softmax(-1)
        with torch.no_grad():
            entropy = -(logprobs.exp() * logprobs).sum(-1)
        return logprobs.gather(-1, targets[:, None])[:, 0], entropy


def shard(model: PreTrainedModel, mesh: DeviceMesh, compute: torch.dtype, *, recompute: bool) -> Policy:
    """The parameters stay float32. They are cast to `compute` as they are gathered."""
    # Inputs are left alone: the model chooses the precision of its position embeddings.
    precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # On CPU memory is plentiful, and gathering again for the backward pass is slow.
    reshard = mesh.device_type != "cpu" and mesh.size() > 1
    for layer in [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]:
        if recompute:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        fully_shard(layer, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
    policy = Policy(model)
    fully_shard(policy, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    return policy
