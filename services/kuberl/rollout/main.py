"""A rollout replica."""

import asyncio
import dataclasses
import logging
import os
import signal
import tempfile
from pathlib import Path

import torch
from transformers import PreTrainedModel

from kuberl import host
from kuberl.colocation.turn import Turn
from kuberl.memory.hardware import Hardware
from kuberl.memory.plan import EMBEDDED_CACHE_TOKENS, ReplicaPlan
from kuberl.memory.process import plan_here
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.models import loading, source
from kuberl.rollout.embedded import EmbeddedEngine
from kuberl.rollout.engine import Engine
from kuberl.rollout.engine_selection import PAGED, check_engine_args, choose_engine
from kuberl.rollout.replica import RolloutService
from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.v1.coordinator_pb2 import LengthsRequest, ModelRequest
from kuberl.v1.rollout_pb2_grpc import add_RolloutServicer_to_server
from kuberl.weights.layout import Layout

log = logging.getLogger(__name__)


def build_engine(
    spec: JobSpec, layout: Layout, address: str, planned: ReplicaPlan | None, *, pretrained: bool, images: bool = False
) -> Engine:
    """Unless `pretrained`, the engine has no weights until it is sent some, like any replica that joins later."""
    name = choose_engine(spec)
    buckets = planned.buckets if planned else spec.rollout.staging == "buckets"
    log.info("engine %s, %s%s", name, layout.dtype, ", loading bucket by bucket" * buckets)
    arguments = planned.engine_args if planned else {}
    if name == "sglang":
        # Left to itself, SGLang finds its address by the route to a public host.
        os.environ.update(SGLANG_HOST_IP="127.0.0.1", SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN="1")
        from kuberl.rollout.sglang_engine import SglangEngine

        return SglangEngine(spec, layout, arguments, pretrained=pretrained, images=images, buckets=buckets)
    if name == "vllm":
        # Left to itself, vLLM reaches for outside addresses. And a process that has used gRPC must not fork.
        os.environ.update(
            VLLM_HOST_IP=address, VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_WORKER_MULTIPROC_METHOD="spawn"
        )
        from kuberl.rollout.vllm_engine import VllmEngine

        return VllmEngine(spec, layout, arguments, pretrained=pretrained, images=images, buckets=buckets)
    model = (loading.pretrained if pretrained else loading.uninitialised)(spec.model, layout.torch_dtype)
    torch.nn.Module.to(model, "cuda" if spec.rollout.gpus else "cpu")
    cache_tokens = planned.cache_tokens if planned else EMBEDDED_CACHE_TOKENS
    routes = spec.algorithm.router_replay and not pretrained
    eager = bool(spec.rollout.engine_arg("enforce_eager"))
    return EmbeddedEngine(model, layout, cache_tokens, spec.model, buckets=buckets, routes=routes, eager=eager)


async def _model_files(node: Node) -> Path:
    """A replica need not see the run folder, so it asks what `model.from` stands for."""
    found = await node.ask_coordinator(lambda stub: stub.GetModel(ModelRequest(), timeout=30))
    folder = Path(tempfile.mkdtemp(prefix="kuberl-model-"))
    for name, content in found.files.items():
        await asyncio.to_thread((folder / Path(name).name).write_bytes, content)
    return folder


async def _may_get_images(node: Node, skeleton: PreTrainedModel) -> bool:
    """Only then does vLLM or SGLang load the vision tower."""
    if not source.takes_images(skeleton.config):
        return False
    told = await node.ask_coordinator(lambda stub: stub.GetLengths(LengthsRequest(), timeout=30))
    return bool(told.images)


async def _plan(
    node: Node, spec: JobSpec, skeleton: PreTrainedModel, mode: roles.Mode, around: Hardware
) -> ReplicaPlan | None:
    if not spec.rollout.gpus:
        return None
    card = await asyncio.to_thread(lambda: min(map(host.gpu_memory, range(spec.rollout.gpus))))
    trainer_card = card if around.shared or roles.colocates(spec, mode) else None
    hardware = dataclasses.replace(around, trainer_card=trainer_card, rollout_card=card, host=host.memory())
    made = await plan_here(node, spec, skeleton, hardware, paged=choose_engine(spec) in PAGED, mode=mode)
    return made.replica


async def start_engine(
    node: Node,
    spec: JobSpec,
    skeleton: PreTrainedModel,
    layout: Layout,
    mode: roles.Mode,
    around: Hardware,
    turn: Turn | None,
) -> Engine:
    planned = await _plan(node, spec, skeleton, mode, around)
    images = choose_engine(spec) in PAGED and await _may_get_images(node, skeleton)
    if turn:
        await turn.take()
    address = node.placement.host
    alone = mode == "evaluate"
    if spec.rollout.engine == "sglang":
        # Its children send this as they fail, which would end the replica with no word of why.
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    return await asyncio.to_thread(build_engine, spec, layout, address, planned, pretrained=alone, images=images)


async def main(
    node: Node, spec: JobSpec, run: RunFolder | None, mode: roles.Mode, around: Hardware, turn: Turn | None
) -> None:
    """`run` is for the storage transport, and for evaluating another run's weights.

    `around` says what it shares with other roles.
    """
    check_engine_args(spec, mode)
    alone = mode == "evaluate"  # with no trainer to send it weights
    if spec.model.origin:
        folder = await _model_files(node)
        if run and alone:
            folder = await asyncio.to_thread(files.on_this_machine, run.base, weights=True)
        spec = spec.with_model(spec.model.at(str(folder)))
    skeleton = await asyncio.to_thread(loading.checked_skeleton, spec.model)
    layout = loading.layout_of(skeleton, roles.serving_dtype(spec))
    engine = await start_engine(node, spec, skeleton, layout, mode, around, turn)
    try:
        node.member.capacity = engine.capacity
        if alone:
            node.member.weights.SetInParent()  # the model as published is version 0
        vocabulary = skeleton.config.get_text_config().vocab_size
        service = RolloutService(node, engine, layout, vocabulary, run.weights if run else None)
        add_RolloutServicer_to_server(service, node.server)
        await node.serve("kuberl.v1.Rollout")
        turns = [service.updater.take_turns(turn)] if turn else []
        await first_of(engine.run(), service.updater.watch(), node.heartbeats(), *turns)
        await service.interrupt()
    finally:
        engine.close()
