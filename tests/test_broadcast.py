"""The real broadcast and rollout services over gRPC and gloo. Only the engine is a fake, to inject faults."""

import asyncio
import functools
import itertools
import threading
from pathlib import Path

import grpc
import pytest
import torch
import xxhash

from kuberl.broadcast import delivery
from kuberl.broadcast import main as broadcast
from kuberl.mesh.client import PeerError, calling
from kuberl.rollout.replica import RolloutService
from kuberl.trainer import staging
from kuberl.trainer.publisher import Publisher
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader
from kuberl.v1.broadcast_pb2_grpc import BroadcastStub
from kuberl.v1.coordinator_pb2 import Peers
from kuberl.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server
from kuberl.v1.rollout_pb2_grpc import add_RolloutServicer_to_server
from kuberl.weights import blocks, collective, shared
from kuberl.weights.collective import Collective
from kuberl.weights.frames import frames
from kuberl.weights.layout import Layout
from tests.support.services import Mesh

# One tensor is larger than a bucket, and the last bucket is short.
LAYOUT = Layout("bfloat16", (("a", (3, 5)), ("b", (3000, 777)), ("c", (9,))))


class Engine:
    def __init__(self, staging="whole"):
        self.staging = torch.zeros(LAYOUT.size, dtype=torch.uint8) if staging == "whole" else None
        self.weights = torch.zeros(LAYOUT.size, dtype=torch.uint8)

    async def load(self):
        self.weights = self.staging.clone()

    async def load_bucket(self, offset, data):
        assert len(data) <= collective.BUCKET_BYTES
        self.weights[offset : offset + len(data)] = data


class Job:
    def __init__(self, mesh):
        self.mesh, self.nodes, self.replicas, self.folder = mesh, [], [], None
        self.data = torch.randint(256, (LAYOUT.size,), dtype=torch.uint8)
        self.heard = set()

    async def Heartbeat(self, request, context):
        self.heard.add(request.role)
        return Peers(members=[node.member for node, _, _ in self.replicas])

    NextOrder = Status = GetModel = GetLengths = None

    def node(self, role):
        self.nodes.append(self.mesh.node(role, len(self.nodes)))
        return self.nodes[-1]

    async def start(self, transport, parts=1):
        add_CoordinatorServicer_to_server(self, self.node("coordinator").server)
        await self.nodes[0].serve()
        self.transport, self.folder = transport, self.mesh.folder / "weights" if transport == "storage" else None
        self.broadcasts, self.serving = [None] * parts, [None] * parts
        for index in range(parts):
            await self.start_broadcast(index)
        self.broadcast = self.broadcasts[0]
        sizes = (LAYOUT.size - 4990, 4990)
        self.ranks = [Publisher(self.node("trainer"), LAYOUT, rank, 2, sizes[rank]) for rank in range(2)]

    async def start_broadcast(self, index):
        node = self.broadcasts[index] = self.node("broadcast")
        self.serving[index] = asyncio.create_task(broadcast.main(node, self.transport, self.folder))
        await until(lambda: node.ready)

    async def add_replica(self, staging="whole"):
        node, engine = self.node("rollout"), Engine(staging)
        add_RolloutServicer_to_server(service := RolloutService(node, engine, LAYOUT, 1, self.folder), node.server)
        await node.serve()
        self.replicas.append((node, engine, service))

    async def send(self, version, changed=1.0):
        data = self.data = self.data + (torch.rand(LAYOUT.size) < changed)
        for rank, shards in zip(
            self.ranks, ([(0, data[:10]), (5000, data[5000:])], [(10, data[10:5000])]), strict=True
        ):
            rank.stage(members := [each.member for each in self.broadcasts], shards)
            rank.start(members, version, f"{version}/{changed}")
        await asyncio.gather(*(rank.wait() for rank in self.ranks))
        return data

    async def publish(self, version, changed=1.0):
        data = await self.send(version, changed)
        await until(lambda: all(version in [sync.version for sync in each.member.syncs] for each in self.broadcasts))
        return data, self.broadcast.member.syncs[-1].transport

    def all_hold(self, data):
        return all(torch.equal(engine.weights, data) for _, engine, _ in self.replicas)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
async def job(tmp_path, monkeypatch):
    monkeypatch.setattr(collective, "BUCKET_BYTES", blocks.BLOCK_BYTES)
    made = Job(Mesh(tmp_path))
    yield made
    for each in made.broadcasts:
        each.stop()
    await asyncio.gather(*made.serving)
    await asyncio.gather(*(node.close() for node in made.nodes))


@pytest.mark.parametrize("transport", ["gloo", "stream"])
async def test_replicas_get_every_version_and_a_late_one_catches_up(job, transport, caplog):
    caplog.set_level("INFO")
    await job.start(transport)
    for _ in range(3):
        await job.add_replica()
    for version in (0, 1):
        data, used = await job.publish(version)
        assert used == transport and job.all_hold(data)
    await job.add_replica()
    await until(lambda: job.all_hold(data) and "caught up to version 1" in caplog.text)
    data, used = await job.publish(2)
    assert used == transport and job.all_hold(data)
    assert caplog.text.count("built a gloo collective") == (2 if transport == "gloo" else 0)


async def test_a_replica_lost_in_mid_transfer_does_not_hold_up_the_rest(job):
    await job.start("gloo")
    for _ in range(3):
        await job.add_replica()
    await job.publish(0)
    victim = job.replicas[1]
    seat = victim[2].updater._receiver._collectives[0]
    whole = seat.receive

    async def die_on_the_second_bucket(_, spare):
        yield await anext(whole(collective.BUCKET_BYTES, spare))
        job.replicas.remove(victim)
        raise RuntimeError("out of memory")

    seat.receive = die_on_the_second_bucket
    data, used = await job.publish(1)
    assert used == "stream"
    await until(lambda: job.all_hold(data))
    data, used = await job.publish(2)
    assert used == "gloo" and job.all_hold(data)


@pytest.mark.parametrize("fault", ["every byte", "checksum"])
async def test_shards_that_are_not_whole_never_become_a_version(job, fault):
    await job.start("gloo")
    data = torch.ones(LAYOUT.size - (fault == "every byte"), dtype=torch.uint8)
    checksum = xxhash.xxh3_64_intdigest(data.numpy()) ^ (fault == "checksum")  # as the first release sends it
    header = ShardHeader(manifest=LAYOUT.manifest(), ranks=1, checksum=checksum)
    async with job.mesh.link("trainer", "broadcast", job.broadcast.member.address).channel as channel:
        with pytest.raises(PeerError, match=fault), calling():
            await BroadcastStub(channel).Publish(
                [PublishPart(header=header), *(PublishPart(frame=f) for f in frames(data))]
            )
    await job.publish(7)
    assert [sync.version for sync in job.broadcast.member.syncs] == [7]


@pytest.mark.parametrize("transport", ["gloo", "stream", "storage"])
async def test_only_changes_travel_until_a_replica_lacks_their_base(job, transport):
    async def share_sent(version, changed):
        data, used = await job.publish(version, changed)
        await until(lambda: job.all_hold(data))
        return job.broadcast.member.syncs[-1].bytes / LAYOUT.size, used

    await job.start(transport)
    for _ in range(2):
        await job.add_replica()
    assert await share_sent(0, 0.01) == (1, transport)
    for version, changed, most in ((1, 0.01, 0.03), (2, 0, 0.001), (3, 0.05, 0.15)):
        share, used = await share_sent(version, changed)
        assert share < most and used == transport
    # One replica's copy is damaged, so the changes give it wrong weights, which it must not serve.
    job.replicas[0][1].staging[77] ^= 1
    await share_sent(4, 0.01)
    await until(lambda: job.replicas[0][0].member.weights.version == 4)
    assert (await share_sent(5, 1))[0] == 1


@pytest.mark.parametrize("transport", ["gloo", "stream", "storage"])
async def test_a_divided_model_reaches_replicas_that_stage_it_and_that_take_buckets(job, transport):
    await job.start(transport, parts=3)
    await job.add_replica()
    for version in (0, 1):
        data, used = await job.publish(version, 0.01)
        assert used == transport and job.all_hold(data)
    assert [0 < each.member.syncs[-1].bytes < LAYOUT.size / 50 for each in job.broadcasts] == [True] * 3
    await job.add_replica("buckets")
    await until(lambda: job.replicas[1][0].member.weights.version == 1)
    assert job.all_hold(data)
    for version, changed in ((2, 0.01), (3, 0)):
        data, used = await job.publish(version, changed)
        await until(lambda version=version: {node.member.weights.version for node, _, _ in job.replicas} == {version})
        assert job.all_hold(data)
    sizes = [each.member.syncs[-1].bytes for each in job.broadcasts]
    assert used == transport and sum(sizes) == LAYOUT.size and max(sizes) <= LAYOUT.size / 3 + blocks.BLOCK_BYTES


@pytest.mark.parametrize("transport", ["gloo", "stream"])
async def test_a_replica_whose_buckets_broke_off_serves_nothing_until_the_lost_part_is_back(job, transport):
    await job.start(transport, parts=2)
    links, connect = [], job.broadcasts[1].connect
    job.broadcasts[1].connect = lambda *args: links.append(link := connect(*args)) or link
    await job.add_replica("buckets")
    await job.publish(0)
    node, engine, _ = job.replicas[0]

    async def lose_the_second_part(offset, data):
        del engine.load_bucket
        job.serving[1].cancel()
        await asyncio.gather(*(link.close() for link in links))
        await engine.load_bucket(offset, data)

    engine.load_bucket = lose_the_second_part
    await job.send(1)
    await until(lambda: not node.member.HasField("weights"))
    await job.start_broadcast(1)
    data = await job.send(1, changed=0)
    await until(lambda: node.member.weights.version == 1)
    assert job.all_hold(data)


async def test_a_part_whose_sender_missed_the_answer_does_not_wait_for_the_others(job, monkeypatch, caplog):
    async def lose_one_answer(self, call, reading):
        await follow(self, call, reading)
        if not lost:
            lost.append(call)
            raise PeerError(grpc.StatusCode.UNAVAILABLE, "the connection dropped")

    caplog.set_level("INFO")
    follow, lost = delivery.Replica._follow, []
    monkeypatch.setattr(delivery.Replica, "_follow", lose_one_answer)
    await job.start("gloo", parts=2)
    await job.add_replica()
    data, _ = await job.publish(0)
    await until(lambda: "caught up to version 0" in caplog.text)
    assert lost and job.all_hold(data)


async def test_a_replica_of_the_first_release_gets_its_weights(job):
    await job.start("gloo")
    await job.add_replica()
    job.replicas[0][0].member.ClearField("staging")
    job.replicas[0][2].updater.deliver = functools.partial(without_a_part, job.replicas[0][2].updater.deliver)
    for version in (0, 1):
        data, used = await job.publish(version, 0.01)
        assert used == "gloo" and job.all_hold(data)


def without_a_part(deliver, header, rest):
    header.ClearField("part")
    return deliver(header, rest)


async def test_a_rank_whose_memory_is_out_of_reach_sends_frames_instead(job, monkeypatch):
    await job.start("gloo")
    await job.add_replica()
    monkeypatch.setattr(shared, "path_of", lambda memory: Path(f"/proc/{memory.pid}/fd/0"))
    await job.send(0, 0.5)
    assert not any(rank.sent_to(0) for rank in job.ranks)
    for version in (0, 1):
        data, _ = await job.publish(version, 0.01)
        assert job.all_hold(data)


async def test_a_version_is_written_over_the_last_unless_a_replica_still_reads_that(job, monkeypatch):
    held, holders, hold = [], [], broadcast.Broadcaster.hold

    def noting(self, version):
        held.append(version)
        holders.append(self)
        hold(self, version)

    monkeypatch.setattr(broadcast.Broadcaster, "hold", noting)
    await job.start("stream")
    await job.add_replica()
    for version in (0, 1):
        data, _ = await job.publish(version, 0.01)
        await until(lambda: holders[0]._pushed is held[-1])
        await until(lambda: not any(each.catching_up for each in holders[0]._replicas.values()))
    assert held[1].data is held[0].data
    loading, go_on = asyncio.Event(), asyncio.Event()

    async def slow_load():
        loading.set()
        await go_on.wait()
        await Engine.load(late)

    await job.add_replica()
    (late := job.replicas[1][1]).load = slow_load
    await loading.wait()
    newer, _ = await job.publish(2, 0.01)
    assert torch.equal(held[1].data, data) and torch.equal(held[2].data, newer)
    go_on.set()
    await until(lambda: job.all_hold(newer))


@pytest.mark.parametrize("rank", [0, 1], ids=["broadcast", "replica"])
async def test_heartbeats_go_on_while_a_copy_to_or_from_the_device_blocks(job, monkeypatch, rank):
    """On a GPU the copy of a bucket waits for the broadcast before it, and so for a peer that may have frozen."""
    copies, blocked, released = itertools.count(1), threading.Event(), threading.Event()

    class OnTheDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.copy_ and next(copies) == 2:
                blocked.set()
                assert released.wait(30), "the event loop was held up"
            return super().__torch_function__(func, types, args, kwargs)

    def on_device(self):
        bucket = torch.empty(collective.BUCKET_BYTES, dtype=torch.uint8)
        return bucket.as_subclass(OnTheDevice) if self.seat.rank == rank else None

    monkeypatch.setattr(Collective, "_on_device", on_device)
    await job.start("gloo")
    await job.add_replica()
    beating = asyncio.create_task(job.replicas[0][0].heartbeats())
    publishing = asyncio.create_task(job.publish(0))
    await until(blocked.is_set)
    job.heard.clear()
    await until(lambda: job.heard >= {"broadcast", "rollout"})
    released.set()
    data, used = await publishing
    beating.cancel()
    assert used == "gloo" and job.all_hold(data) and next(copies) == 6


async def test_with_snapshots_training_goes_on_before_the_shards_are_compared(job, monkeypatch):
    await job.start("gloo")
    await job.add_replica()
    publisher = Publisher(job.node("trainer"), LAYOUT, 0, 1, LAYOUT.size, snapshots=True)
    go_on, delta = threading.Event(), staging.delta
    monkeypatch.setattr(staging, "delta", lambda *args: delta(*args) if go_on.wait(30) else pytest.fail("it waited"))
    for version in (0, 1):
        live = job.data + (torch.rand(LAYOUT.size) < 0.01)
        expected = live.clone()
        publisher.stage([job.broadcast.member], [(0, live)])
        publisher.start([job.broadcast.member], version, str(version))
        live.zero_()  # the next step
        if version:
            go_on.set()
        await publisher.wait()
        await until(lambda version=version: len(job.broadcast.member.syncs) > version)
        assert job.all_hold(expected)
    assert job.broadcast.member.syncs[-1].bytes < LAYOUT.size / 10
