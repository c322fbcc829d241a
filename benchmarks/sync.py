"""What moving the weights costs, in real synchronous jobs on SmolLM2-135M at a rate of 1e-6: `make bench-sync`."""

import asyncio
import contextlib
import datetime
import itertools
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import grpc
import psutil
import torch
import torch.distributed as dist

from kuberl.mesh import identity
from kuberl.mesh.client import CHANNEL_OPTIONS, connect
from tests.support import ranks
from tests.support.jobs import Project, own_memory

MODEL, PARAMETERS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008, 5
# As between two machines.
NO_SHARED_MEMORY = """
from kuberl.weights import shared
real = shared.allocate
shared.allocate = lambda size: (real(size)[0], None)
"""


def bare_gloo(_: torch.device) -> float:
    """Seconds to broadcast the model in float32, as one tensor, between memory that is already in use."""
    data, seconds = torch.ones(PARAMETERS), []
    for _ in range(STEPS):
        dist.barrier()
        started = time.monotonic()
        dist.broadcast(data, 0)
        dist.barrier()
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds)


def bare_grpc(_: torch.device) -> float:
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
                await send(itertools.repeat(bytes(1 << 20), 4 * PARAMETERS >> 20))
            await asyncio.to_thread(dist.barrier)
            seconds.append(time.monotonic() - started)
        await server.stop(None)
        return statistics.median(seconds)

    return asyncio.run(both_ends())


def measure(folder: Path, dtype: str, replicas: int, patch: str = "") -> dict[str, float]:
    """Medians over the versions after the first."""
    with contextlib.closing(Project(folder, MODEL)) as project:
        project.write(
            "noise.py", "import zlib\ndef score(completion):\n    return zlib.crc32(completion.encode()) % 99"
        )
        project.manifest(
            model={"name": MODEL, "dtype": dtype},
            tasks=[project.task(rewards=[{"python": "noise.py:score"}])],
            algorithm={"groupSize": 4, "groupsPerStep": 1, "maxStaleness": 0},
            sampling={"maxNewTokens": 4, "temperature": 1.5},
            training={"steps": STEPS + 100, "learningRate": 1e-6},
            rollout={"replicas": replicas},
        )
        project.patch, peaks = patch, defaultdict(int)
        project.start()
        project.wait_for(lambda: (project.run / "processes.json").exists())
        processes = {name: psutil.Process(project.pids()[f"{name}-0"]) for name in ("broadcast", "rollout")}
        idle = own_memory(processes["broadcast"])

        def sample() -> bool:
            for name, process in processes.items():
                peaks[name] = max(peaks[name], own_memory(process) - idle)
            return len(project.lines()) >= STEPS

        project.wait_for(sample)

        def logged(name: str, pattern: str) -> float:
            return statistics.median(map(float, re.findall(pattern, project.log(name))[1:]))

        lines, whole = project.lines(), PARAMETERS * getattr(torch, dtype).itemsize
        assert all(line["grad_norm"] > 0 for line in lines)
        return {
            "times fewer bytes, at worst": whole / max(line["sync_bytes"] for line in lines),
            "times fewer bytes": whole / statistics.median(line["sync_bytes"] for line in lines),
            "stall": logged("trainer-0", r"staged version \d+ in (\S+)"),
            "to broadcast": logged("broadcast-0", r"assembled version \d+ in (\S+)"),
            "to replicas": logged("broadcast-0", r"sent \d+ bytes in (\S+)"),
            "pause": logged("rollout-0", r"a pause of (\S+)"),
            "sync": statistics.median(line["sync_seconds"] for line in lines),
        } | {f"copies in {name}": peak / whole for name, peak in peaks.items()}


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}:", "; ".join(f"{name} {value:.2f}" for name, value in figures.items()), flush=True)


if __name__ == "__main__":
    for count in (1, 2, 4):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            show(f"bfloat16 to {count}", measure(Path(scratch, "deltas"), "bfloat16", count))
            bare = ranks.run(Path(scratch, "bare"), count + 1, bare_gloo)[0]
            full = measure(Path(scratch, "full"), "float32", count)
            rates = {"bare gloo": bare, "of its rate to replicas": bare / full["to replicas"]}
            if count == 1:
                apart = measure(Path(scratch, "apart"), "float32", count, NO_SHARED_MEMORY)["to broadcast"]
                rates |= {"of its rate to broadcast": bare / full["to broadcast"], "the same by gRPC": bare / apart}
                rates["a bare gRPC stream"] = bare / ranks.run(Path(scratch, "grpc"), 2, bare_grpc)[0]
            show(f"float32 to {count}", full | rates)
