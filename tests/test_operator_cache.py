"""The operator's cache, its resync and its queue of jobs."""

import asyncio

from kuberl_operator.cache import Cache
from kuberl_operator.watching import Watcher
from kuberl_operator.work import WorkQueue


def test_the_cache_keeps_the_newest_whatever_the_order():
    def service(version, job="j"):
        names = {"namespace": "ns", "name": "s", "resourceVersion": str(version), "labels": {"kuberl.dev/job": job}}
        return {"kind": "Service", "metadata": names}

    cache = Cache()
    assert cache.put(service(10)) and not cache.put(service(9)) and not cache.put(service(10))
    assert cache.delete(service(11)) and not cache.put(service(10)) and cache.get("Service", "ns", "s") is None
    assert cache.put(service(12)) and not cache.delete(service(11)) and cache.put(service(13, "k"))
    assert (cache.labelled("Service", "ns", "j"), cache.labelled("Service", "ns", "k")) == ({}, {"s": service(13, "k")})


async def test_a_resync_finds_what_was_deleted_while_a_watch_was_broken():
    class Cluster:
        async def list(self, kind, namespace, **_):
            for name in present if kind == "Service" else ():
                yield {"kind": kind, "metadata": {"namespace": "ns", "name": name, "resourceVersion": "1"}}

    present, changed, cache = ["a", "b"], [], Cache()
    watcher = Watcher(Cluster(), cache, [], lambda thing: changed.append(thing["metadata"]["name"]))
    await watcher.fill()
    for everything in (True, False):
        present.pop()
        await watcher.resync(everything=everything)
        assert [place[2] for place in cache.all("Service")] == present
    assert changed == ["a", "b", "b", "a"]


async def test_the_queue_gives_a_key_to_one_worker_at_a_time_and_urgent_ones_first():
    queue = WorkQueue()
    for key in "abac":
        queue.add(("ns", key), urgent=key == "c")
    assert [(await queue.take())[1] for _ in range(3)] == ["c", "a", "b"]
    queue.add(("ns", "a"))
    waiting = asyncio.create_task(queue.take())
    await asyncio.sleep(0)
    assert not waiting.done()
    queue.done(("ns", "a"), None)
    assert await waiting == ("ns", "a")
