"""What moving the weights costs, in real synchronous jobs: `make bench-sync`.

Deltas are measured on SmolLM2-135M at a rate of 1e-6. Whole versions are measured on a random model of 2.2 GB in
float32, with adapters on every matrix, so that all of it changes at each step.
"""

import asyncio
import contextlib
import datetime
import itertools
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
import torch
import torch.distributed as dist

from kuberl.mesh import identity
from kuberl.mesh.client import CHANNEL_OPTIONS, connect
from kuberl.weights.collective import BUCKET_BYTES
from tests.support import ranks, tiny
from tests.support.jobs import Project, own_memory

MODEL, PARAMETERS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008, 4
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 8, "head_dim": 64, "initializer_range": 0.02}
# Billions of parameters, broadcast replicas and trainer pods.
PROJECTED = [(32, 4, 4), (235, 16, 32), (1000, 64, 128)]
# As between two machines.
NO_SHARED_MEMORY = """
from kuberl.weights import shared
real = shared.allocate
shared.allocate = lambda size: (real(size)[0], None)
"""


def bare_gloo(_: torch.device, size: int) -> float:
    """Seconds to broadcast so many bytes, as one tensor, between memory that is already in use."""
    data, seconds = torch.ones(size // 4), []
    for _ in range(STEPS):
        dist.barrier()
        started = time.monotonic()
        dist.broadcast(data, 0)
        dist.barrier()
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds)


def bare_grpc(_: torch.device, size: int) -> float:
    """Seconds for as many bytes in a stream of 1 MiB messages over TLS, with no protobuf, copy or checksum of ours."""

    async def swallow(messages, _) -> bytes:
        async for _ in messages:
            pass
        return b""

    async def both_ends() -> float:
        now, server = datetime.datetime.now(datetime.UTC), grpc.aio.server(options=CHANNEL_OPTIONS)
        keys = identity.issue(identity.new_authority(now), "broadcast", now, datetime.timedelta(days=1))
        methods = {"Send": grpc.stream_unary_rpc_method_handler(swallow)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(keys.key, keys.certificate)]))
        await server.start()
        dist.broadcast_object_list(receiver := [keys, port], 1)
        send = connect(receiver[0], "broadcast", f"127.0.0.1:{receiver[1]}").channel.stream_unary("/Bare/Send")
        seconds = []
        for _ in range(STEPS):
            started = time.monotonic()
            if dist.get_rank() == 0:
                await send(itertools.repeat(bytes(1 << 20), size >> 20))
            await asyncio.to_thread(dist.barrier)
            seconds.append(time.monotonic() - started)
        await server.stop(None)
        return statistics.median(seconds)

    return asyncio.run(both_ends())


def peak_memory(process: psutil.Process) -> int:
    """The kernel's high-water mark, less the mapped files that the process has now."""
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
    return peak - process.memory_info().shared


def measure(folder: Path, model: dict, rate: float, patch: str = "", **roles: dict) -> tuple[dict, dict]:
    """Medians over the versions after the first; and each process's peak memory over that of an idle one."""
    with contextlib.closing(Project(folder, model["name"])) as project:
        project.write(
            "noise.py", "import zlib\ndef score(completion):\n    return zlib.crc32(completion.encode()) % 9973"
        )
        project.manifest(
            model=model,
            tasks=[project.task(rewards=[{"python": "noise.py:score"}])],
            algorithm={"groupSize": 2, "groupsPerStep": 1, "maxStaleness": 0},
            sampling={"maxNewTokens": 2, "temperature": 1.5},
            training={"steps": STEPS + 100, "learningRate": rate},
            **roles,
        )
        project.patch = patch
        project.start()
        project.wait_for(lambda: (project.run / "processes.json").exists() and project.is_ready("broadcast-0"))
        processes = {name: psutil.Process(pid) for name, pid in project.pids().items()}
        idle = own_memory(processes["broadcast-0"])
        project.wait_for(lambda: len(project.lines()) >= STEPS)
        peaks = {name: peak_memory(process) - idle for name, process in processes.items()}
        lines = project.lines()
        assert all(line["grad_norm"] > 0 for line in lines)

        def logged(role: str, pattern: str, join=max) -> float:
            found = [re.findall(pattern, project.log(name))[1:] for name in processes if name.startswith(role)]
            return statistics.median(join(map(float, version)) for version in zip(*found, strict=False))

        return {
            "MB": statistics.median(line["sync_bytes"] for line in lines) / 1e6,
            "MB at worst": max(line["sync_bytes"] for line in lines) / 1e6,
            "stall": logged("trainer", r"staged version \d+ in (\S+)"),
            "to broadcast": logged("broadcast", r"assembled version \d+ in (\S+)"),
            "to replicas": logged("broadcast", r"sent \d+ bytes in (\S+)", sum),  # the parts go one after another
            "pause": logged("rollout", r"a pause of (\S+)"),
            "sync": statistics.median(line["sync_seconds"] for line in lines),
        }, peaks


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}:", "; ".join(f"{name} {value:.2f}" for name, value in figures.items()), flush=True)


def deltas(scratch: Path) -> None:
    for count in (1, 4):
        model = {"name": MODEL, "dtype": "bfloat16"}
        found, _ = measure(scratch / f"deltas-{count}", model, 1e-6, rollout={"replicas": count})
        show(f"Deltas to {count}", found | {"times fewer bytes": 2e-6 * PARAMETERS / found["MB"]})


def whole(scratch: Path) -> None:
    model = {"name": str(folder := tiny.save(scratch / "large", **LARGE)), "lora": {"rank": 1}}
    size = (folder / "model.safetensors").stat().st_size
    bare = {each.__name__: ranks.run(scratch / each.__name__, 2, each, size)[0] for each in (bare_gloo, bare_grpc)}
    show(f"{size / 1e9:.2f} GB", bare)
    for parts, staging, patch in ((1, "whole", ""), (1, "whole", NO_SHARED_MEMORY), (4, "buckets", NO_SHARED_MEMORY)):
        roles = {"broadcast": {"replicas": parts}, "rollout": {"staging": staging}}
        found, peaks = measure(scratch / f"{parts}-{bool(patch)}", model, 1e-3, patch, **roles)
        hops = [found["to broadcast"], found["to replicas"]]
        found |= {"of gloo, to broadcast": bare["bare_gloo"] / hops[0], "to replicas,": bare["bare_gloo"] / hops[1]}
        found["sync over its slowest hop"] = found["sync"] / max(hops)
        show(f"{parts} parts, {staging}, {'as between pods' if patch else 'on one machine'}", found)
        show("  peak MiB", {name: peak / 2**20 for name, peak in peaks.items()})
        beyond = {"broadcast": max(peaks[f"broadcast-{n}"] for n in range(parts)) - size / parts}
        beyond["rollout"] = peaks["rollout-0"] - size
        show("  buckets beyond its part or engine", {name: each / BUCKET_BYTES for name, each in beyond.items()})
    for billions, parts, pods in PROJECTED:
        times = 2e9 * billions / size
        seconds = {"to broadcast": times * hops[0] / min(parts, pods), "to replicas": times * hops[1]}
        memory = {"GB in each part": (times * size / parts + beyond["broadcast"]) / 1e9}
        show(f"Projection for {billions}B in bfloat16, in {parts} parts", seconds | memory)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("deltas", "whole"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            {"deltas": deltas, "whole": whole}[name](Path(scratch))
