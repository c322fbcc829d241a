"""The configurations of published models, which are all that a plan or a benchmark of speed needs."""

from transformers import AutoConfig

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_TIED, _EXPERTS = {"tie_word_embeddings": True}, {"num_experts": 128, "num_experts_per_tok": 8}
SHAPES = {
    "SmolLM2-135M": ("llama", 49152, (576, 1536, 30, 9, 3), _TIED),
    "Qwen3-0.6B": ("qwen3", 151936, (1024, 3072, 28, 16, 8), _TIED | {"head_dim": 128}),
    "Qwen2.5-1.5B": ("qwen2", 151936, (1536, 8960, 28, 12, 2), _TIED),
    "Qwen2.5-7B": ("qwen2", 152064, (3584, 18944, 28, 28, 4), {}),
    "Qwen2.5-32B": ("qwen2", 152064, (5120, 27648, 64, 40, 8), {}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        151936,
        (2048, 6144, 48, 32, 4),
        _EXPERTS | {"head_dim": 128, "moe_intermediate_size": 768},
    ),
}


def config(name, **changes):
    kind, vocabulary, sizes, rest = SHAPES[name]
    settings = dict(zip(_SIZES, sizes, strict=True), vocab_size=vocabulary, max_position_embeddings=32768)
    return AutoConfig.for_model(kind, **{"tie_word_embeddings": False} | settings | rest | changes)
