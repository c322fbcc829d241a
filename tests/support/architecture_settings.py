"""What a model type needs beyond its default configuration, and the families that CI runs."""

EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
HYBRID = {"num_hidden_layers": 3}
INDEXER = {
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "activation_sparsity_pattern": [0.5, 0.5, 0.0, 0.0],
}
# Many defaults leave out a size, or leave out one kind of the family's layers.
SETTINGS = {
    "bamba": HYBRID | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False}
    | {f"{part}_config": {"num_hidden_layers": 1} for part in ("encoder", "decoder", "global")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": EXPERTS,
    "emu3": {"vocabulary_map": {"<|extra_200|>": 250, "<image>": 251}, "vq_config": {"base_channels": 32}},
    "gemma3n_text": SHARED_KEYS,
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": HYBRID | {"layer_types": ["mamba", "attention", "mamba"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
    },
    "lfm2": HYBRID | {"layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": HYBRID | {"layer_types": ["conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 24},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"causal": True},
    "xlstm": {"num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"hidden_size": 128, "num_hidden_layers": 8, "attn_layer_period": 3, "attn_layer_offset": 1},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
}

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 48,
    "long_factor": [4.0] * 48,
    "original_max_position_embeddings": 64,
}
# A name, and then the type, its settings and the path that it must take.
FAMILIES = {
    "Qwen3.5": ("qwen3_5", {}, "packed"),
    "Qwen3.5 with experts": ("qwen3_5_moe", {}, "packed"),
    "Qwen3-Next": ("qwen3_next", {}, "packed"),
    "Gemma 3": ("gemma3", {}, "packed"),
    "gpt-oss": ("gpt_oss", {}, "packed"),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 1}, "packed"),
    "GLM-4.5": ("glm4_moe", {}, "packed"),
    "Qwen2-MoE with a window on some layers": (
        "qwen2_moe",
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2},
        "packed",
    ),
    "Phi-3 with LongRoPE": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, "plain"),
    "Mamba": ("mamba", {}, "plain"),
}
