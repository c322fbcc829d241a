import asyncio
import datetime
import re
import shutil

import aiohttp
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kuberl.errors import SupersededError
from kuberl.mesh import guard, identity
from kuberl.mesh.client import PeerError, calling, connect
from kuberl.mesh.members import EXPIRY_SECONDS, Members
from kuberl.v1 import broadcast_pb2, coordinator_pb2, environment_pb2, reward_pb2, rollout_pb2, sandbox_pb2, teacher_pb2
from kuberl.v1.coordinator_pb2 import Member
from kuberl.v1.reward_pb2 import ScoreRequest, Verdict
from kuberl.v1.reward_pb2_grpc import RewardStub, add_RewardServicer_to_server
from tests.support.services import Mesh


class Measure:
    async def Score(self, request, context):
        if request.task == "wait":
            await asyncio.Event().wait()
        return Verdict(reward=len(request.episode_json) / (request.task != "raise"))


@pytest.fixture
def mesh(tmp_path):
    return Mesh(tmp_path / "mesh")


@pytest.fixture
async def node(mesh):
    node = mesh.node("reward")
    add_RewardServicer_to_server(Measure(), node.server)
    await node.open_probes()
    await node.serve("kuberl.v1.Reward")
    yield node
    await node.close()


async def score(link, **request):
    async with link.channel:
        with calling():
            return await RewardStub(link.channel).Score(ScoreRequest(**request), metadata=link.metadata, timeout=30)


async def test_only_the_listed_role_may_call(mesh, node):
    large = "x" * (8 << 20)
    assert (await score(mesh.link("coordinator", "reward", node.member.address), episode_json=large)).reward == 8 << 20
    with pytest.raises(PeerError, match="PERMISSION_DENIED: rollout may not call"):
        await score(mesh.link("rollout", "reward", node.member.address))


async def test_a_server_must_prove_the_role_that_the_caller_wants(mesh, node):
    with pytest.raises(PeerError, match="UNAVAILABLE"):
        await score(mesh.link("coordinator", "broadcast", node.member.address))


async def test_another_jobs_certificate_or_none_is_refused(mesh, node, tmp_path):
    theirs = identity.Identity.read(Mesh(tmp_path / "other").folder / "coordinator")
    for certificate, key in ((theirs.certificate, theirs.key), (None, None)):
        with pytest.raises(PeerError, match="UNAVAILABLE"):
            await score(
                connect(identity.Identity(mesh.authority.certificate, certificate, key), "reward", node.member.address)
            )


async def test_a_renewed_certificate_is_served_without_a_restart(mesh, node):
    def renew(now):
        shutil.rmtree(mesh.folder / "reward")
        identity.issue(mesh.authority, "reward", now, datetime.timedelta(days=1)).write(mesh.folder / "reward")

    renew(datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    with pytest.raises(PeerError, match="UNAVAILABLE"):
        await score(mesh.link("coordinator", "reward", node.member.address))
    renew(datetime.datetime.now(datetime.UTC))
    assert (await score(mesh.link("coordinator", "reward", node.member.address), episode_json="x")).reward == 1


async def test_an_older_incarnation_is_fenced_off(mesh, node):
    for incarnation in (1, 2):
        await score(mesh.link("coordinator", "reward", node.member.address, incarnation))
    with pytest.raises(SupersededError, match="coordinator 1 was replaced by coordinator 2"):
        await score(mesh.link("coordinator", "reward", node.member.address, 1))


async def test_an_error_is_told_apart_from_a_lost_peer(mesh, node):
    with pytest.raises(PeerError, match="ZeroDivisionError") as failed:
        await score(mesh.link("coordinator", "reward", node.member.address), task="raise")
    link = mesh.link("coordinator", "reward", node.member.address)
    waiting = asyncio.create_task(score(link, task="wait"))
    await link.channel.channel_ready()
    await link.close()
    with pytest.raises(PeerError) as closed:
        await waiting
    assert (failed.value.lost, closed.value.lost) == (False, True)


async def test_health_reflection_probes_and_metrics(mesh, node):
    await score(mesh.link("coordinator", "reward", node.member.address))
    async with mesh.link("observer", "reward", node.member.address).channel as channel:
        health = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="kuberl.v1.Reward")
        )
        asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
        (listed,) = [
            reply async for reply in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(asked)
        ]
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert "kuberl.v1.Reward" in [service.name for service in listed.list_services_response.service]
    async with aiohttp.ClientSession(f"http://127.0.0.1:{node.placement.http_port}") as session:
        shown = await (await session.get("/metrics")).text()
        assert re.search(r'kuberl_rpc_requests_total{code="OK",.*method="Reward/Score",.*role="reward"', shown)
        node.ready = False
        assert [(await session.get(path)).status for path in ("/healthz", "/readyz")] == [200, 503]
        assert [(await session.get(f"/readyz?after={seconds}")).status for seconds in (0, 900)] == [200, 503]


def test_every_method_has_its_callers():
    files = [
        module.DESCRIPTOR
        for module in (
            broadcast_pb2,
            coordinator_pb2,
            environment_pb2,
            reward_pb2,
            rollout_pb2,
            sandbox_pb2,
            teacher_pb2,
        )
    ]
    services = [service for file in files for service in file.services_by_name.values()]
    assert {f"/{service.full_name}/{method.name}" for service in services for method in service.methods} == set(
        guard.CALLERS
    )


def test_a_silent_replica_is_dropped_sooner_if_another_can_take_its_work():
    members = Members()
    quiet, trainer = Member(id="a", role="rollout", name="a"), Member(id="t", role="trainer", name="t")
    for member in (quiet, trainer):
        members.renew(member, 0)
    assert members.expire(5) == []
    for role in ("rollout", "trainer"):
        members.renew(Member(id=role, role=role, name=role), 5)
    assert members.expire(5) == [quiet]


def test_members_expire_come_back_and_are_replaced():
    members, old, new = Members(), Member(id="1", role="rollout", name="a"), Member(id="2", role="rollout", name="a")
    assert members.renew(old, 0)
    assert members.expire(EXPIRY_SECONDS) == []
    assert members.expire(EXPIRY_SECONDS + 1) == [old]
    assert members.renew(old, 30) and members.renew(new, 31)
    assert not members.renew(old, 32)
    assert members.of("rollout") == [new]


@pytest.mark.parametrize(("replicas", "cycle"), [(2, 1), (40, 1), (40, 6), (256, 4)])
def test_only_the_replica_that_is_later_than_its_fellows_is_dropped(replicas, cycle):
    """`cycle` is how long the coordinator takes to hear from them all."""
    members = Members()
    for index in range(replicas):
        age = 1 + 2.6 * cycle if index == 0 else cycle * index / replicas
        members.renew(Member(id=str(index), name=str(index), role="rollout"), 100 - age)
    assert [member.name for member in members.expire(100)] == ["0"]


def test_a_large_pool_is_asked_for_fewer_heartbeats_and_given_longer():
    members, pool = Members(), [Member(id=str(n), name=str(n), role="rollout") for n in range(256)]
    for member in pool * 2:
        members.renew(member, 0)
    assert members.pace("0") == 4
    for now, silent in ((13, []), (15, pool[:1])):
        for member in pool[1:]:
            members.renew(member, now)
        assert members.expire(now) == silent
