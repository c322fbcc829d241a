"""A forward pass in two halves, so that logits are made only where they are needed."""

from torch import Tensor
from transformers import PreTrainedModel

from kuberl.models.attention import Attend


def hidden_states(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[tokens] -> [tokens, hidden]. Only `attend` knows where one sequence ends and the next begins."""
    output = model.base_model(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[tokens, hidden] -> [tokens, vocabulary], in float32."""
    config = model.config
    scores: Tensor = model.get_output_embeddings()(hidden).float()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        scores = scores * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        scores = (scores / cap).tanh() * cap
    return scores
