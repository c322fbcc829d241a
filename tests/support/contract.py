"""What every engine must do, tested on a real rollout process over gRPC.

A suite subclasses EngineContract, and provides `replica` from `serve_replica`.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import re
import urllib.request
import uuid

import grpc
import psutil
import pytest
import torch
import xxhash

from kuberl.mesh.client import PeerError, calling
from kuberl.models import source
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.rollout_pb2 import Chunk, GenerateRequest, LoadHeader, LoadPart, Seat, UpdateProgress
from kuberl.v1.rollout_pb2_grpc import RolloutStub
from kuberl.v1.weights_pb2 import Part
from kuberl.weights import blocks
from kuberl.weights.collective import TIMEOUT, Collective, host_rendezvous
from kuberl.weights.frames import frames
from kuberl.weights.layout import Layout
from tests.support import tiny
from tests.support.jobs import Project
from tests.support.services import Mesh

# Longer than a block of vLLM's prefix cache.
PROMPT = list(range(10, 80))
# Of the contract's sequences. A replica on a GPU is planned for exactly this.
LONGEST = len(PROMPT) + 1900


@contextlib.contextmanager
def serve_replica(folder, env=None, *, patch="", kind="llama", sizes=(), **sections):
    sizes = dict(sizes, max_position_embeddings=4096)
    project = Project(folder, tiny.save(folder / "first", kind, **sizes))
    models = [tiny.plain(project.model), tiny.plain(tiny.save(folder / "second", kind, seed=1, **sizes))]
    with serve_model(project, env, patch, **sections) as (mesh, address):
        yield Replica(mesh, address, models)


@contextlib.contextmanager
def serve_model(project, env, patch="", images=False, **sections):
    folder = project.folder
    project.manifest(**{"model": {"name": str(project.model), "dtype": "float32"}} | sections)
    mesh = Mesh(folder / "mesh")
    with mesh.telling_lengths(LONGEST, images), mesh.process("rollout", project.path, env, patch) as address:
        yield mesh, address


@dataclasses.dataclass
class Reply:
    token_ids: list
    logprobs: list
    versions: set
    finish: int
    of_token: list = dataclasses.field(default_factory=list)


class Replica:
    def __init__(self, mesh, address, models):
        self._mesh, self._address, self.models, self._versions = mesh, address, models, itertools.count(1)

    @contextlib.asynccontextmanager
    async def stub(self, caller):
        link = self._mesh.link(caller, "rollout", self._address)
        async with link.channel:
            with calling():
                yield RolloutStub(link.channel)

    def log(self):
        return (self._mesh.folder / "rollout.log").read_text()

    def processes(self):
        [own] = (each for each in psutil.Process().children() if str(self._mesh.folder) in " ".join(each.cmdline()))
        return [own, *own.children(recursive=True)]

    def metric(self, name, label=""):
        [port] = (word.partition("=")[2] for word in self.processes()[0].cmdline() if word.startswith("--http-port"))
        page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        return sum(map(float, re.findall(rf"^kuberl_rollout_{name}{{.*{label}.*}} (\S+)", page, re.M)))

    def weights(self, model, leave_out=None):
        tensors = [(name, p.detach()) for name, p in model.named_parameters() if name != leave_out]
        buffers = source.stored_buffers(model).items()
        data = torch.cat([tensor.flatten() for _, tensor in (*buffers, *tensors)]).view(torch.uint8)
        pieces = (blocks.Bytes(start, block.numpy().data) for start, block in blocks.cut(0, data))
        weights = WeightsId(version=next(self._versions), checksum=blocks.total(map(blocks.checksum, pieces)))
        manifest = Layout.of(tensors, "float32", buffers).manifest()
        return LoadHeader(weights=weights, manifest=manifest, part=Part(count=1)), data

    async def send(self, header, sent):
        async with self.stub("broadcast") as stub:
            await (call := stub.Update()).write(LoadPart(header=header))
            async for progress in call:
                if progress.stage == UpdateProgress.RECEIVING and not header.HasField("seat"):
                    for frame in sent:
                        await call.write(LoadPart(frame=frame))
                    await call.done_writing()
        return header.weights.version

    async def load(self, model):
        header, data = self.weights(model)
        return await self.send(header, frames(data))

    async def load_by_collective(self, model, backend, sender_stays=True):
        store, address = host_rendezvous("127.0.0.1", TIMEOUT)
        seat = {"group": uuid.uuid4().hex, "backend": backend, "rendezvous": address, "size": 2}
        header, data = self.weights(model)
        header.seat.CopyFrom(Seat(**seat, rank=1))
        loading = asyncio.create_task(self.send(header, []))
        with contextlib.closing(Collective(Seat(**seat), "127.0.0.1", store)) as collective:
            if sender_stays:
                await asyncio.gather(loading, collective.send(data))
        await loading

    async def generate(self, prompt=PROMPT, on_chunk=None, **settings):
        request = GenerateRequest(token_ids=prompt, **{"max_new_tokens": 12, "temperature": 0.7, "top_p": 1} | settings)
        reply = Reply([], [], set(), Chunk.UNFINISHED)
        async with self.stub("coordinator") as stub:
            async for chunk in stub.Generate(request):
                reply.token_ids += chunk.token_ids
                reply.logprobs += chunk.logprobs
                reply.versions.add(chunk.version)
                reply.of_token += [chunk.version] * len(chunk.token_ids)
                reply.finish = chunk.finish
                if on_chunk:
                    on_chunk()
        return reply


@torch.no_grad()
def assert_sampled_from(model, reply, prompt=PROMPT, temperature=0.7):
    expected = tiny.logprobs(model, prompt + reply.token_ids, temperature)[len(prompt) :]
    assert reply.token_ids
    torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4, rtol=0)


# Buckets so small that a tiny model takes several, and that tensors lie across them.
SMALL_BUCKETS = "from kuberl.weights import collective; collective.BUCKET_BYTES = 1 << 20"


async def check_buckets(replica):
    """For a replica with `staging: buckets`, whose model takes more than two."""
    for model in replica.models:
        await replica.load(model)
        assert_sampled_from(model, await replica.generate())
    for fault, model in zip(("every byte", "checksum"), replica.models, strict=True):
        header, data = replica.weights(model)
        assert len(data) > 2 << 20
        data[1000] ^= fault == "checksum"
        with pytest.raises(PeerError, match=fault):
            await replica.send(header, frames(data[: 2 << 20] if fault == "every byte" else data))
        reply = await replica.generate()
        assert (reply.token_ids, reply.finish) == ([], Chunk.INTERRUPTED)
        await replica.load(model)
        assert_sampled_from(model, await replica.generate())


class EngineContract:
    async def test_log_probabilities_match_before_and_after_updates(self, replica):
        # The same prompt each time, so a cache that outlived its weights would show.
        for model in (*replica.models, replica.models[0]):
            version = await replica.load(model)
            for temperature in (0.7, 1.3):
                reply = await replica.generate(temperature=temperature, seed=version)
                assert (len(reply.token_ids), reply.finish, reply.versions) == (12, Chunk.LENGTH, {version})
                assert_sampled_from(model, reply, temperature=temperature)

    async def test_requests_that_join_and_leave_do_not_disturb_one_another(self, replica):
        await replica.load(replica.models[0])

        async def one(n):
            await asyncio.sleep(n * 0.004)
            prompt, temperature = PROMPT[: 1 + n * 7 % 60], (0.5, 0.7, 1.2)[n % 3]
            reply = await replica.generate(prompt, max_new_tokens=1 + n * 11 % 70, temperature=temperature, seed=n)
            assert len(reply.token_ids) == 1 + n * 11 % 70
            return reply, prompt, temperature

        for result in await asyncio.gather(*map(one, range(40))):
            assert_sampled_from(replica.models[0], *result)

    async def test_a_seed_decides_the_reply(self, replica):
        await replica.load(replica.models[0])
        together = await asyncio.gather(*(replica.generate(seed=seed) for seed in range(8)))
        assert len({tuple(reply.token_ids) for reply in together}) == 8
        assert (await replica.generate(seed=5)).token_ids == together[5].token_ids

    async def test_tokens_are_drawn_as_often_as_their_probability_says(self, replica):
        await replica.load(replica.models[0])
        drawn = []
        for start in range(0, 400, 50):
            seeds = range(start, start + 50)
            replies = await asyncio.gather(*(replica.generate(max_new_tokens=1, seed=seed) for seed in seeds))
            drawn += [reply.token_ids[0] for reply in replies]
        with torch.no_grad():
            probabilities, order = (replica.models[0](torch.tensor([PROMPT])).logits[0, -1] / 0.7).softmax(-1).sort()
        rare = order[probabilities.cumsum(0) < 0.5]
        assert abs(torch.isin(torch.tensor(drawn), rare).float().mean() - probabilities[: len(rare)].sum()) < 0.09

    async def test_greedy_and_a_narrow_top_p_take_the_likeliest_token(self, replica):
        await replica.load(replica.models[1])
        reply = await replica.generate(temperature=0)
        with torch.no_grad():
            likeliest = replica.models[1](torch.tensor([PROMPT + reply.token_ids])).logits[0].argmax(-1)
        assert reply.token_ids == likeliest[len(PROMPT) - 1 : -1].tolist()
        assert (await replica.generate(temperature=1, top_p=1e-4)).token_ids == reply.token_ids

    async def test_a_stop_token_ends_the_reply_and_is_part_of_it(self, replica):
        await replica.load(replica.models[0])
        whole = (await replica.generate(seed=3)).token_ids
        reply = await replica.generate(seed=3, stop_token_ids=[whole[4]])
        assert (reply.token_ids, reply.finish) == (whole[: whole.index(whole[4]) + 1], Chunk.STOP)

    async def test_a_reply_goes_on_through_a_swap_and_each_token_has_its_version(self, replica):
        old, begun = await replica.load(replica.models[0]), asyncio.Event()
        generating = asyncio.create_task(replica.generate(max_new_tokens=1900, on_chunk=begun.set))
        await begun.wait()
        new = await replica.load(replica.models[1])
        reply = await generating
        cut = reply.of_token.index(new)
        assert reply.finish == Chunk.LENGTH and reply.of_token == [old] * cut + [new] * (1900 - cut)
        for model, start, end in ((replica.models[0], 0, cut), (replica.models[1], cut, 1900)):
            part = Reply(reply.token_ids[start:end], reply.logprobs[start:end], set(), 0)
            assert_sampled_from(model, part, PROMPT + reply.token_ids[:start])

    async def test_weights_older_than_a_request_allows_do_not_serve_it(self, replica):
        reply = await replica.generate(min_version=await replica.load(replica.models[0]) + 1)
        assert (reply.token_ids, reply.finish) == ([], Chunk.INTERRUPTED)

    @pytest.mark.parametrize("fault", ["missing tensor", "missing frame", "flipped bit"])
    async def test_damaged_weights_are_refused_and_the_old_ones_served(self, replica, fault):
        version = await replica.load(replica.models[0])
        part_of_fused = "model.layers.1.self_attn.k_proj.weight"
        header, data = replica.weights(replica.models[1], part_of_fused if fault == "missing tensor" else None)
        data[1000] ^= fault == "flipped bit"
        cause = {"missing tensor": part_of_fused, "missing frame": "every byte", "flipped bit": "checksum"}[fault]
        with pytest.raises(PeerError, match=cause):
            await replica.send(header, frames(data[:-8] if fault == "missing frame" else data))
        reply = await replica.generate()
        assert reply.versions == {version}
        assert_sampled_from(replica.models[0], reply)

    async def test_a_sender_of_the_first_release_is_understood(self, replica):
        header, data = replica.weights(replica.models[1])
        header.ClearField("part")
        header.weights.checksum = xxhash.xxh3_64_intdigest(data.numpy())
        async with replica.stub("broadcast") as stub:
            await stub.Load([LoadPart(header=header), *(LoadPart(frame=frame) for frame in frames(data))])
        assert_sampled_from(replica.models[1], await replica.generate())

    async def test_weights_arrive_over_a_collective_and_a_lost_sender_does_no_harm(self, replica):
        await replica.load(replica.models[0])
        with pytest.raises(PeerError):
            await replica.load_by_collective(replica.models[1], "gloo", sender_stays=False)
        assert_sampled_from(replica.models[0], await replica.generate())
        await replica.load_by_collective(replica.models[1], "gloo")
        assert_sampled_from(replica.models[1], await replica.generate())

    @pytest.mark.parametrize("prompt", [[], [tiny.VOCABULARY], [-1]])
    async def test_a_bad_request_is_refused(self, replica, prompt):
        with pytest.raises(PeerError) as caught:
            await replica.generate(prompt)
        assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
