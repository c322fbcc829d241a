"""Stands in for SGLang's compiled kernels. Any name imports, and raises if it is called."""

import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path

import torch

QWEN3_5 = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models/qwen3_5.py"


def __getattr__(name):
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return missing


class Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def seeded_bits(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Sampling needs 32 random bits for each seed, position and column. These are not the kernel's own bits."""
    pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(pair) % 2**63) for pair in pairs)
    return torch.stack([torch.randint(2**32, columns.shape, generator=each) for each in generators])


# The processor of Qwen's vision models imports the code of Qwen3.5, which looks these up as it loads.
for name in re.findall(r"torch\.ops\.sgl_kernel\.(\w+)", QWEN3_5.read_text()):
    setattr(torch.ops.sgl_kernel, name, __getattr__(name))

# When it sleeps, SGLang waits for the device that torch was built for, even if there is none.
torch.cuda.synchronize = torch.cpu.synchronize
