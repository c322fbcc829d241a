"""A cut-down copy of a model, with random weights. It keeps every layer, and the size of a head.

Settings are recognised by their names, which are much the same in all families.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from kuberl.models import source

VOCABULARY = 256
# Windows and chunks end after the first, and rotary positions switch after the second, if not sooner.
WINDOW, SWITCH = 8, 16
MOST_PARAMETERS = 150_000_000

_HEADS = re.compile(r"^(?!index).*(?<![^_])(n|num|decoder|encoder)_(\w+_)?heads?$")
_KEY_HEADS = re.compile(r"key_value_heads$|kv_(n_)?heads$|query_groups$")
_WIDTHS = re.compile(r"(^|_)(hidden_(size|dim)|n_embd|d_model|emb(ed|edding)?_(proj_)?(dim|size)|d_ssm|lru_width)$")
# The first pattern that matches a setting gives its upper limit.
_LIMITS = {
    r"vocab_size": VOCABULARY,
    r"token_(id|index)$": VOCABULARY - 1,
    r"intermediate|ffn_(hidden_)?(size|dim)|d_ff$|dff$|n_inner$|lora_rank$": 64,
    r"index_topk|indexer_budget|window(_size)?$|chunk_(size|length)$|floor_scale$|compress_rate": WINDOW,
    r"index_n_heads$": 16,  # with fewer, sparse attention would have ties to break
    r"original_max_position_embeddings$": SWITCH,
    r"experts_per_tok|top_?k(_experts)?$|moe_k$": 2,
    r"experts$|expert_num$": 4,
    r"(^|_)(n_groups?|ngroups|expert_groups?|topk_group)$": 1,
    r"softcap": 2.0,
}


def cut_down(config: PreTrainedConfig) -> PreTrainedConfig:
    """Cuts the language model's part. Widths and numbers of heads shrink alike, so that they still fit each other."""
    small = copy.deepcopy(config)
    text = small.get_text_config()
    if text is not small:
        vars(small).update({name: _limited(name, value) for name, value in vars(small).items() if "token" in name})
    cut_in_place(text)
    return small


def cut_in_place(config: PreTrainedConfig) -> None:
    settings = vars(config)
    counts = [value for name, value in _numbers(settings) if _HEADS.search(name) and not _KEY_HEADS.search(name)]
    width = getattr(config, "hidden_size", None) or 64
    common = math.gcd(*counts) or max(width // 32, 1)
    # Leave the fewest heads above one, unless there is no other way to shrink.
    kept = next((count for count in range(2, 8) if common % count == 0), 1)
    divisor = common // kept
    heads = min(counts, default=divisor) // divisor

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            vars(value).update(cut(name, vars(value)))
        elif isinstance(value, dict):
            return {key: cut(name if _is_index(key) else key, each) for key, each in value.items()}
        elif isinstance(value, list | tuple):
            return type(value)(cut(name, each) for each in value)
        elif type(value) is int and value > 0 and (limited := _limited(name, value)) == value:
            if _KEY_HEADS.search(name):
                return value // divisor if value % divisor == 0 else math.gcd(heads, max(value // divisor, 1))
            if _HEADS.search(name):
                return max(value // divisor, 1)
            if _WIDTHS.search(name):
                # A width that the heads do not divide is tied to nothing. Experts' kernels want a multiple of 8.
                return value // divisor if value % (divisor * 4) == 0 else 8 * math.ceil(value / divisor / 8)
            return limited
        return _limited(name, value)

    settings.update(cut("", settings))


def _is_index(key: Any) -> bool:
    return not isinstance(key, str) or key.endswith("attention")


def _numbers(settings: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in settings.items():
        yield from ((name, each) for each in (value if isinstance(value, list) else [value]) if type(each) is int)


def _limited(name: str, value: Any) -> Any:
    limit = next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, name)), None)
    return type(value)(min(value, limit)) if limit and type(value) in (int, float) else value


def random_model(kind: type[PreTrainedModel], config: PreTrainedConfig, *, towers: bool = False) -> PreTrainedModel:
    """In float32. A multimodal model's other parts get memory only with `towers`.

    A model's own first weights are so small that its attention is almost even, which would hide a wrong position.
    """
    with init_empty_weights(include_buffers=False), no_init_weights():
        built: PreTrainedModel = kind._from_config(config, dtype=torch.float32, attn_implementation="eager")
    built.tie_weights()
    left_out = set() if towers else source.towers(built)
    drawn = [each for each in built.parameters() if each not in left_out]
    if (count := sum(each.numel() for each in drawn)) > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    for parameter in drawn:
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.ones(parameter.shape)))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        built.initialize_weights()
        for parameter in drawn:
            noise = torch.randn(parameter.shape)
            if parameter.dim() > 1:
                parameter.copy_(noise * max(parameter.shape[-2:]) ** -0.5)
            else:  # scales and decay rates stay near their usual values
                parameter.add_(noise / 10 * (parameter.abs().mean() or 1))
    # A model may take its device from its first parameter, which is often a tower's.
    for parameter in left_out:
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.empty(0)))
    built.eval()
    return built
