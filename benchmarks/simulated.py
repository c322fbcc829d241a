"""A job whose coordinator is a real process, and whose models are timers.

Replicas, broadcast and the trainer's loop are the real services, all in this process, on real gRPC. The
weights are two bytes.
"""

import asyncio
import contextlib
import math
import random
import subprocess
import sys
import time
import types
from dataclasses import dataclass

import psutil
import torch
import torch.distributed as dist

from kuberl.broadcast import main as broadcast
from kuberl.chat.template import Chat
from kuberl.memory.needs import TrainerSettings
from kuberl.rollout.engine import NewTokens
from kuberl.rollout.replica import RolloutService
from kuberl.runs.folder import RunFolder
from kuberl.spec.flags import ServeFlags
from kuberl.trainer.gang import Gang, Rank
from kuberl.trainer.main import Trainer
from kuberl.v1.reward_pb2 import Verdict
from kuberl.v1.reward_pb2_grpc import add_RewardServicer_to_server
from kuberl.v1.rollout_pb2_grpc import add_RolloutServicer_to_server
from kuberl.weights.layout import Layout
from tests.support.jobs import Project
from tests.support.services import Mesh

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152  # for its tokenizer
LAYOUT = Layout("bfloat16", (("weight", (1,)),))
TEXT = random.Random(0).choices(range(100, 20_000), k=8192)


@dataclass(frozen=True)
class Timing:
    """Reply lengths are log-normal. A replica decodes `slots` replies at once, and queues the rest."""

    replicas: int
    slots: int
    decoded: float  # tokens a second, in each slot. A prompt, and all of a reply after a swap, goes 50 times as fast.
    trained: float  # tokens a second
    median: int = 700
    sigma: float = 0.9
    longest: int = 7000
    tick: float = 0.02


class Engine:
    def __init__(self, timing: Timing, prompt: int, stop: int) -> None:
        self.staging = torch.zeros(LAYOUT.size, dtype=torch.uint8)
        self._timing, self._prompt, self._stop, self._slots = timing, prompt, stop, asyncio.Semaphore(timing.slots)
        self.tokens = self.open = 0
        self.reading = 0.0  # seconds of its slots

    async def generate(self, request):
        timing, done = self._timing, len(request.token_ids) - self._prompt
        drawn = random.Random(request.seed).lognormvariate(math.log(timing.median), timing.sigma)
        # A reply's first token says how long it is, so that any replica can go on with it.
        length = request.token_ids[self._prompt] if done else min(max(round(drawn), 2), timing.longest)
        reply = [length, *TEXT[1 : length - 1], self._stop]
        self.open += 1
        try:
            async with self._slots:
                begun = time.monotonic() + (len(request.token_ids) / 50 - done) / timing.decoded
                self.reading += len(request.token_ids) / 50 / timing.decoded
                while done < length:
                    await asyncio.sleep(min(timing.tick, begun + length / timing.decoded - time.monotonic()))
                    if new := reply[done : max(int((time.monotonic() - begun) * timing.decoded), 0)]:
                        done, self.tokens = done + len(new), self.tokens + len(new)
                        yield NewTokens(new, [-1.0] * len(new))
        finally:
            self.open -= 1

    async def load(self) -> None:
        pass


class Learner:
    layout, shard_bytes = LAYOUT, LAYOUT.size
    path = types.SimpleNamespace(packs=True)
    planned = TrainerSettings(4096, gradient_checkpointing=False, offload=False, keeps_gathered=True)
    dims = types.SimpleNamespace(data=types.SimpleNamespace(size=1), data_indices=lambda: [0], counts_tokens=True)

    def __init__(self, timing: Timing) -> None:
        self._timing = timing

    def step(self, share, *_) -> dict[str, float]:
        time.sleep(share.episode_tokens.sum() / self._timing.trained)
        return {"fresh_logprob_gap": 0.0}

    def shards(self):
        return [(0, torch.zeros(LAYOUT.size, dtype=torch.uint8))]


class Reward:
    async def Score(self, request, context) -> Verdict:
        reward = len(request.episode_json) % 2
        return Verdict(status=Verdict.OK, reward=reward, scores={"exact": reward}, details_json="{}")


class Job:
    def __init__(self, folder, timing: Timing, algorithm: dict, rows: int = 10_000, workers: int = 0) -> None:
        self.project, self.mesh, self.timing = Project(folder, MODEL), Mesh(folder / "mesh"), timing
        question = "A shop has {:07d} apples, and sells some of them on every day of the week. " * 3
        self.project.rows("train.jsonl", [{"prompt": question.format(n, n, n), "answer": 1} for n in range(rows)])
        self.project.manifest(
            tasks=[self.project.task(rewards=[{"builtin": "exact"}])],
            algorithm=algorithm,
            sampling={"maxNewTokens": timing.longest},
            training={"steps": 100_000},
            checkpoint={"everyMinutes": 10_000},
            broadcast={"transport": "stream"},
            coordinator={"workers": workers},
            rollout={"replicas": timing.replicas},
        )
        self.spec, self.learner, self._nodes = self.project.job().spec, Learner(timing), []
        chat = Chat(self.spec.model)
        prompt = len(chat.prompt_ids([{"role": "user", "content": question.format(0, 0, 0)}], None, ()))
        self.engines = [Engine(timing, prompt, chat.stop_token_ids[0]) for _ in range(timing.replicas)]

    @contextlib.asynccontextmanager
    async def running(self):
        flags = ServeFlags("coordinator", job=self.project.path, dir=str(self.project.run), exit_with_stdin=True)
        flags = flags.but(port=self.mesh.coordinator_port, identity=self.mesh.folder / "coordinator")
        command = [sys.executable, "-m", "kuberl", *flags.arguments()]
        with (
            (self.project.folder / "coordinator.log").open("w") as log,
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, start_new_session=True) as child,
        ):
            self.coordinator = psutil.Process(child.pid)
            while not (self.project.run / "incarnations").exists():
                assert child.poll() is None, (self.project.folder / "coordinator.log").read_text()
                await asyncio.sleep(0.05)
            self.cpu_to_start = self.cpu()
            loops = [self._trainer(), broadcast.main(self._node("broadcast"), "stream")]
            loops += [self._replica(engine) for engine in self.engines]
            loops += [self._serve(self._node("reward"), add_RewardServicer_to_server, Reward()) for _ in range(4)]
            self._tasks = list(map(asyncio.create_task, loops))
            yield self
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*(node.close() for node in self._nodes))
        dist.destroy_process_group()

    async def reach(self, step: int, watch=lambda: None) -> None:
        while not (self.project.run / f"journal/step-{step:06d}.parquet").exists():
            for task in filter(asyncio.Task.done, self._tasks):
                task.result()
            watch()
            await asyncio.sleep(0.02)

    def cpu(self) -> float:
        return sum(self.coordinator.cpu_times()[:2])

    def workers_cpu(self) -> float:
        return sum(sum(child.cpu_times()[:2]) for child in self.coordinator.children(recursive=True))

    def _node(self, role: str):
        self._nodes.append(self.mesh.node(role, len(self._nodes)))
        return self._nodes[-1]

    async def _serve(self, node, add, service) -> None:
        add(service, node.server)
        await node.serve()
        await node.heartbeats()

    async def _replica(self, engine: Engine) -> None:
        node = self._node("rollout")
        await self._serve(node, add_RolloutServicer_to_server, RolloutService(node, engine, LAYOUT, VOCABULARY))

    async def _trainer(self) -> None:
        node, run, gang = self._node("trainer"), RunFolder(self.project.run), Gang(Rank("0", 0, 1, torch.device("cpu")))
        await node.serve()
        await gang.form(node, run)
        await asyncio.gather(Trainer(node, self.spec, run, gang, self.learner, None).run(), node.heartbeats())
