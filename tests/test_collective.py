"""A collective that is stuck must not hold up its own abort."""

import asyncio
import threading
import uuid

import pytest

from kuberl.v1.rollout_pb2 import Seat
from kuberl.weights import collective
from kuberl.weights.collective import TIMEOUT, Collective, host_rendezvous

BUCKET = 1000


@pytest.fixture
async def pair(monkeypatch):
    monkeypatch.setattr(collective, "BUCKET_BYTES", BUCKET)
    store, address = host_rendezvous("127.0.0.1", TIMEOUT)
    seat = {"group": uuid.uuid4().hex, "backend": "gloo", "rendezvous": address, "size": 2}
    members = [Collective(Seat(**seat), "127.0.0.1", store), Collective(Seat(**seat, rank=1), "127.0.0.1")]
    await asyncio.gather(*(asyncio.wrap_future(member._joined) for member in members))
    yield members
    for member in members:
        member.close()


class Hanging:
    """Stands for a group whose peer has frozen: as with NCCL, only an abort ends the call."""

    def __init__(self):
        self.entered, self.aborted = threading.Event(), threading.Event()

    def broadcast(self, *_):
        self.entered.set()
        assert self.aborted.wait(60)
        raise RuntimeError("aborted")

    def abort(self):
        self.aborted.set()


async def test_an_abort_does_not_queue_behind_the_call_that_it_ends(pair):
    pair[1]._group = hanging = Hanging()
    receiving = asyncio.ensure_future(anext(pair[1].receive(3 * BUCKET, spare := [])))
    await asyncio.to_thread(hanging.entered.wait)
    pair[1].close()
    with pytest.raises(RuntimeError, match="aborted"):
        await receiving
    assert not spare
