"""Ray as a launcher: each keeper is an actor in a placement group. Ray carries none of the job's traffic."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kuberl import host
from kuberl.errors import InputError
from kuberl.launch.keeper import Keeper
from kuberl.launch.launcher import Line, Replica

_PATIENCE_SECONDS = 15


class Ray:
    """The cluster at RAY_ADDRESS, or else the one that this machine is a node of."""

    told_to_stop = False

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._bundles: dict[Replica, tuple[Any, int]] = {}  # a placement group, and the place in it
        address = os.environ.get("RAY_ADDRESS", "auto")
        if address.startswith(("ray://", "http://", "https://")):
            raise InputError(
                f"RAY_ADDRESS: the launcher must run on a node, which it cannot through {address}; "
                "use `ray job submit -- kuberl run JOB --launcher ray`"
            )
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ConnectionError as error:
            raise InputError(f"--launcher ray: no cluster was found; run this on one of its nodes: {error}") from None

    def reserve(self, replicas: Sequence[Replica]) -> None:
        """What a step needs is one group, so that two jobs never hold half each. Further replicas come as they can."""
        needed = [each for each in replicas if each.is_needed]
        for group in filter(None, [needed, *([each] for each in replicas if not each.is_needed)]):
            # Ray would else put a job that needs no GPU on one node.
            strategy = "PACK" if any(each.gpus for each in group) else "SPREAD"
            placed = ray.util.placement_group(list(map(bundle, group)), strategy)
            self._bundles |= {replica: (placed, index) for index, replica in enumerate(group)}

    def release(self, replica: Replica) -> None:
        ray.util.remove_placement_group(self._bundles.pop(replica)[0])

    async def start_keeper(self, replica: Replica) -> Line:
        group, index = self._bundles[replica]
        needs = bundle(replica)
        strategy = PlacementGroupSchedulingStrategy(group, index)
        options = {"num_cpus": needs["CPU"], "num_gpus": replica.gpus, "scheduling_strategy": strategy}
        actor: Any = ray.remote(_RayKeeper).options(**options).remote()
        started = asyncio.wrap_future(actor.__ray_ready__.remote().future())
        if not (await asyncio.wait([started], timeout=_PATIENCE_SECONDS))[0]:
            wanted = ", ".join(f"{count:g} {name}" for name, count in needs.items())
            self._say(f"Waiting for Ray to find room for {replica.name} ({wanted}); `ray status` shows what it lacks")
        await started
        return _Actor(actor)


def bundle(replica: Replica) -> dict[str, float]:
    """Ray's CPUs are only counted, and limit nothing. The small roles ask for little, as their pods do."""
    computes = replica.role in ("trainer", "rollout", "teacher")
    return {"CPU": len(replica.processes) if computes else 0.1} | ({"GPU": replica.gpus} if replica.gpus else {})


class _RayKeeper(Keeper):
    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to the actor's count of CPUs
        here = ray.get_runtime_context().get_node_id()
        count = sum(int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["NodeID"] == here)
        gpus = list(map(str, ray.get_gpu_ids())) if count else None
        super().__init__(ray.util.get_node_ip_address(), gpus, count, host.memory())


class _Actor:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def ask(self, request: str) -> str:
        try:
            return str(await self._actor.answer.remote(request))
        except RayError as error:
            raise ConnectionError(str(error).strip().splitlines()[-1]) from None

    async def close(self) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(5):
                await self._actor.close.remote()
        ray.kill(self._actor)
