"""What this machine has, and how a process should use it."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
TUNING = {
    "OMP_WAIT_POLICY": "PASSIVE",  # roles share cores, so idle threads must not spin
    "GOMP_SPINCOUNT": "20000",  # but for a moment: the next operation comes sooner than a sleeping thread wakes
    "THP_MEM_ALLOC_ENABLE": "1",  # a step allocates the model's size several times, and page faults add up
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def cores() -> int:
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A pod sees all of its node's, so the operator passes on its limit.
    return min(present, int(os.environ.get("KUBERL_CPU_LIMIT") or present))


def memory() -> int:
    """In bytes. The operator passes on a pod's limit here too."""
    present = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(present, int(os.environ.get("KUBERL_MEMORY_LIMIT") or present))


def default_environment(role: str, processes: int, gpus: int) -> dict[str, str]:
    """For one of a role's `processes` on this machine. `gpus` is a replica's."""
    # Generation and training mostly take turns, so each role may use every core.
    # A replica on a GPU only launches kernels, and further threads would compete with vLLM's busy loops.
    computes = role == "trainer" or (role in ("rollout", "teacher") and not gpus)
    threads = max(1, cores() // processes) if computes else 1
    # Micro-batches differ in size, which would fragment fixed segments.
    allocator = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if role == "trainer" and gpus else {}
    return {**TUNING, **allocator, "OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}


def use_one_heap() -> None:
    """Before any thread starts. glibc would give threads heaps of their own, which never keep a large block."""
    _set_allocator({_M_ARENA_MAX: 1})


def keep_freed_memory() -> None:
    """As torch does on a GPU. Each step on a CPU would else fault in several times the model's size anew."""
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """For one of several ranks on a CPU, where the freed buffers of gloo's gathers would undo what sharding saves."""
    _set_allocator({_M_MMAP_THRESHOLD: 2**20})


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def reward_workers() -> int:
    """At least two, so that one endless grading does not hold up the rest."""
    return min(max(cores(), 2), 16)


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    import torch

    count = torch.cuda.device_count()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[:count] if chosen else [str(index) for index in range(count)]


def gpu_memory(index: int) -> int:
    """The whole size of a visible GPU, in bytes."""
    import torch

    return int(torch.cuda.get_device_properties(index).total_memory)
