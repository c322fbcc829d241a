"""Each trainer rank's peak memory while it loads a random model of 1.2 GB in float32: `make bench-loading`."""

import tempfile
import threading
from pathlib import Path

import psutil
import torch

from kuberl.host import return_freed_memory
from kuberl.memory.needs import TrainerSettings
from kuberl.trainer import networks
from kuberl.trainer.parallel.dims import ParallelDims
from tests.support import ranks, tiny
from tests.support.jobs import Project, own_memory

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}


def peak_growth(device: torch.device, spec) -> int:
    return_freed_memory()  # as `kuberl serve` does
    seen, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(own_memory(psutil.Process()))

    threading.Thread(target=watch).start()
    dims = ParallelDims(spec.trainer.parallelism, device)
    networks.Builder(spec, TrainerSettings.unplanned(spec), dims, device, None).policy()
    done.set()
    return max(seen) - seen[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch), tiny.save(Path(scratch, "model"), **SIZES))
        whole = (project.model / "model.safetensors").stat().st_size
        for count in (2, 4):
            most = max(ranks.run(Path(scratch, str(count)), count, peak_growth, project.job().spec))
            print(f"{count} ranks: at most {most / 2**20:.0f} MiB each, {most / whole:.0%} of the model")
