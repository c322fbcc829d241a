"""Rewrites a saved model as publishers quantise them."""

import json

import torch
from safetensors.torch import load_file, save_file


def _rewrite(folder, convert, settings):
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= convert(name, tensor) or {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    mark(folder, settings)


def mark(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def to_fp8(folder, block=(16, 32)):
    """Every block gets another scale."""

    def convert(name, tensor):
        if name.endswith("proj.weight"):
            grid = [-(-size // each) for size, each in zip(tensor.shape, block, strict=True)]
            scales = (1 + torch.rand(grid, generator=draw)) / 100
            spread = torch.kron(scales, torch.ones(block))[: len(tensor), : tensor.shape[1]]
            return {name: (tensor / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        return None

    draw = torch.Generator().manual_seed(0)
    _rewrite(folder, convert, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block})


def to_mxfp4(folder):
    """The experts become random ones."""

    def convert(name, tensor):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=draw, dtype=torch.uint8)
            return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint(120, 124, shape, generator=draw).byte()}
        return None

    draw = torch.Generator().manual_seed(0)
    _rewrite(folder, convert, {"quant_method": "mxfp4"})
