"""The coordinator's side of a reply, against replicas that follow a script."""

import asyncio

import pytest

from kuberl.chat.template import Chat
from kuberl.mesh.client import PeerError
from kuberl.runner.generation import Decoding, Generator
from kuberl.runner.router import Route, Router
from kuberl.samples import SampleBuilder
from kuberl.spec.model import Model
from kuberl.v1.rollout_pb2 import Chunk
from kuberl.v1.rollout_pb2_grpc import add_RolloutServicer_to_server
from tests.support.services import Mesh


class Scripted:
    Load = Update = None

    def __init__(self, node, streams):
        self.node, self.streams, self.requests = node, list(streams), []

    async def Generate(self, request, context):
        self.requests.append(request)
        for step in self.streams.pop(0):
            if isinstance(step, Exception):
                raise step
            if step == "die":
                await asyncio.sleep(0.2)
                await asyncio.shield(self.node.server.stop(None))
            yield step


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(Model(name=str(tiny_model)))


@pytest.fixture
async def pool(tmp_path):
    mesh, replicas = Mesh(tmp_path), []
    router = Router(mesh.node("coordinator"), "rollout", capacity=2)

    async def add(*streams, version=0):
        node = mesh.node("rollout", len(replicas))
        replicas.append(Scripted(node, streams))
        add_RolloutServicer_to_server(replicas[-1], node.server)
        await node.serve()
        node.member.weights.version = version
        router.heard_from(node.member)
        return replicas[-1]

    yield router, add
    await router.keep_only([])
    await asyncio.gather(*(replica.node.close() for replica in replicas))


def chunk(token_ids, version=0, finish=Chunk.UNFINISHED):
    return Chunk(token_ids=token_ids, logprobs=[-token for token in token_ids], version=version, finish=finish)


async def reply(router, chat, stop=()):
    tokens = SampleBuilder()
    tokens.add_given([5, 6])
    ending = await Generator(router, chat).reply(tokens, {}, Decoding(1, 1, 10, stop), Route(0), "seed")
    return tokens.build(), ending


async def test_a_reply_goes_on_across_a_swap_and_a_crash(pool, chat):
    router, add = pool
    a, b = chat.encode("e") + chat.encode("r")
    assert len(chat.encode("er")) == 1
    first = await add([chunk([a], 0, Chunk.INTERRUPTED)], [chunk([b], 1), "die"])
    second = await add([chunk([2], 2, Chunk.STOP)])
    tokens, ending = await reply(router, chat)
    assert (tokens.token_ids.tolist(), ending) == ([5, 6, a, b, 2], "stop")
    assert tokens.loss_mask.tolist() == [False, False, True, True, True]
    assert (tokens.columns["versions"][2:].tolist(), tokens.columns["logprobs"][2:].tolist()) == (
        [0, 1, 2],
        [-a, -b, -2],
    )
    requests = first.requests + second.requests
    assert [(len(request.token_ids), request.max_new_tokens) for request in requests] == [(2, 10), (3, 9), (4, 8)]
    assert len({request.seed for request in requests}) == 3


async def test_a_stop_string_may_span_chunks(pool, chat):
    router, add = pool
    letters = [chat.encode(letter)[0] for letter in "x</z>yy"]
    await add([chunk(letters[:3]), chunk(letters[3:], finish=Chunk.LENGTH)])
    tokens, ending = await reply(router, chat, stop=["never", "</z>"])
    assert (chat.text(tokens.token_ids[2:].tolist()), ending) == ("x</z>", "stop")


async def test_a_request_that_every_replica_refuses_fails(pool, chat):
    router, add = pool
    for _ in range(3):
        await add([ValueError("no room")])
    with pytest.raises(PeerError, match="no room"):
        await reply(router, chat)


async def test_routing_is_sticky_then_least_loaded_and_waits_for_new_weights(pool):
    router, add = pool
    first, second, release = await add(), await add(), asyncio.Event()

    async def hold(route, links):
        async with router.lease(route) as link:
            links.append(link)
            await release.wait()

    group, links, newer = Route(0), [], []
    tasks = [asyncio.create_task(hold(route, links)) for route in (group, group, Route(0))]
    tasks.append(asyncio.create_task(hold(Route(1), newer)))
    await asyncio.sleep(0)
    assert links[0] is links[1] is not links[2] and not newer
    assert group.last_replica == first.node.member.id
    second.node.member.weights.version = 1
    router.heard_from(second.node.member)
    release.set()
    await asyncio.gather(*tasks)
    assert newer == [links[2]]


async def test_a_replica_is_given_as_many_requests_as_it_says_that_its_engine_runs(pool):
    router, add = pool
    member, leased = (await add()).node.member, []

    async def hold():
        async with router.lease(Route(0)) as link:
            leased.append(link)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(hold()) for _ in range(9)]
    await asyncio.sleep(0)
    assert len(leased) == 2
    member.capacity = 7
    router.heard_from(member)
    await asyncio.sleep(0)
    assert len(leased) == 7
    for task in tasks:
        task.cancel()
