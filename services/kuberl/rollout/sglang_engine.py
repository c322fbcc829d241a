"""SGLang as the engine. It runs without its HTTP server, so its processes talk only over Unix sockets and loopback."""

import asyncio
import base64
import dataclasses
import json
import logging
import os
import tempfile
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any
from unittest import mock

import grpc
import numpy as np
import psutil
import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct
from sglang.srt.server_args import ServerArgs

from kuberl.errors import InputError
from kuberl.mesh.guard import RefusedError
from kuberl.models import quantisation, routing, source
from kuberl.rollout import sglang_worker
from kuberl.rollout.engine import NewTokens
from kuberl.rollout.images import Request
from kuberl.rollout.inbox import Inbox
from kuberl.rollout.routes import ROUTED_TOKENS, with_routes
from kuberl.rollout.sglang_images import ImagePrompts
from kuberl.spec.job import JobSpec
from kuberl.telemetry import metrics
from kuberl.text import suggest
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.v1.teacher_pb2 import ScoreTokensRequest
from kuberl.weights.layout import Layout

log = logging.getLogger(__name__)

# SGLang refuses a prompt that comes within a few tokens of its context length, so that is made longer.
_SPARE_TOKENS = 8
_SEQUENCES = 256


class _Engine(Engine):  # type: ignore[misc]
    run_scheduler_process_func = staticmethod(sglang_worker.run_scheduler)


class SglangEngine:
    def __init__(
        self,
        spec: JobSpec,
        layout: Layout,
        planned: Mapping[str, Any],
        *,
        pretrained: bool,
        images: bool,
        buckets: bool,
    ) -> None:
        arguments = _arguments(spec, layout.dtype, planned, pretrained, images)
        # By default its ranks meet at a port that listens on every address.
        self._meeting = tempfile.TemporaryDirectory(prefix="kuberl-")
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self._meeting.name}/ranks"
        with mock.patch("logging.basicConfig"):  # it would replace this process's format
            self._engine = _Engine(**arguments)
        manager = self._engine.tokenizer_manager
        self._children = [psutil.Process(pid) for pid in self._engine.get_all_child_pids()]
        self._images = ImagePrompts(spec.model, manager) if images else None
        self._routed_layers = None
        if spec.algorithm.router_replay and not pretrained:
            self._routed_layers = routing.routed_layers(skeleton := source.skeleton(spec.model))
            self._route_type = routing.entry_type(skeleton)
        self.capacity: int = arguments["max_running_requests"]
        log.info("SGLang runs up to %d sequences, of up to %d tokens", self.capacity, manager.max_req_len)
        self._inbox = Inbox(spec, layout, buckets=buckets)
        self.staging = self._inbox.staging
        self._size = layout.size
        self._updating = False
        self._asleep = False

    @property
    def _manager(self) -> Any:
        """Its first use in the event loop would also take SIGTERM from the replica."""
        manager = self._engine.tokenizer_manager
        if manager.event_loop is None:
            with mock.patch.object(asyncio.get_running_loop(), "add_signal_handler"):
                manager.auto_create_handle_loop()
        return manager

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        """SGLang also stops at the model's own end tokens, so a reply may take several requests.

        Its random numbers go by seed and position, so that changes no token.
        """
        token_ids = list(request.token_ids)
        start, given = len(token_ids), request.given_tokens
        end = min(start + request.max_new_tokens, self._manager.max_req_input_len)
        layers = self._routed_layers
        while len(token_ids) < max(end, start + 1):  # a prompt that is too long gets SGLang's own error
            parameters = {
                "temperature": request.temperature,
                "top_p": request.top_p,
                "sampling_seed": request.seed % 2**63,
                "max_new_tokens": max(min(end - len(token_ids), ROUTED_TOKENS if layers else end), 1),
                "stop_token_ids": list(request.stop_token_ids),
            }
            routes_from = max(len(token_ids) - given - 1, 0)
            routed = {"return_routed_experts": True, "routed_experts_start_len": routes_from} if layers else {}
            async with aclosing(self._outputs(request, token_ids, parameters, stream=not layers, **routed)) as outputs:
                async for told in outputs:
                    if len(token_ids) == start:
                        metrics.count_prompt(start, cached=told["cached_tokens"])
                    pairs = told["output_token_logprobs"]
                    new = NewTokens([pair[1] for pair in pairs], [pair[0] for pair in pairs])
                    token_ids += new.token_ids
                    yield with_routes(new, self._routes(told, layers), given) if layers else new
            if token_ids[-1] in request.stop_token_ids:
                return
            given = 0

    def _routes(self, told: dict[str, Any], layers: list[int]) -> np.ndarray[Any, Any]:
        config = self._manager.model_config.hf_text_config
        routes = np.frombuffer(base64.b64decode(told["routed_experts"]), np.int32)
        # It has a row for dense layers too.
        routes = routes.reshape(-1, config.num_hidden_layers, config.num_experts_per_tok)[:, layers]
        return routes.reshape(len(routes), -1).astype(self._route_type)

    async def score(self, request: ScoreTokensRequest) -> list[float]:
        start = request.scored[0] - 1  # it gives nothing for the first token that it is asked about
        token_ids = list(request.token_ids)
        outputs = self._outputs(request, token_ids, {"max_new_tokens": 0}, logprob_start_len=start)
        (told,) = [each async for each in outputs]
        return [told["input_token_logprobs"][index - start][0] for index in request.scored]

    async def _outputs(
        self, request: Request, token_ids: list[int], parameters: dict[str, Any], **options: Any
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Closing it aborts. Ids have one length, since SGLang aborts every id that begins with the given one."""
        if request.images and not self._images:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, "this replica was started for a job without images")
        if request.images and self._images:
            options["image_data"] = await self._images.of(request, token_ids)
        asked = io_struct.GenerateReqInput(
            rid=uuid.uuid4().hex, input_ids=list(token_ids), sampling_params=parameters, return_logprob=True, **options
        )
        try:
            async with aclosing(self._manager.generate_request(asked)) as outputs:
                async for output in outputs:
                    if (finish := output["meta_info"]["finish_reason"]) and finish["type"] == "abort":
                        raise ValueError(finish["message"])
                    yield output["meta_info"]
        except ValueError as error:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"SGLang refuses the request: {error}") from error

    async def load(self) -> None:
        await self._update(0, self._size)

    async def load_bucket(self, offset: int, data: torch.Tensor) -> None:
        await self._inbox.put(data)
        await self._update(offset, len(data))

    async def sleep(self) -> None:
        await self._forget()
        await self._manager.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput())
        self._asleep = True

    async def _update(self, offset: int, length: int) -> None:
        """The schedulers take these bytes of a version from the inbox."""
        if offset == 0:
            await self._begin_update()
        address = dataclasses.asdict(self._inbox.address)
        await self._handle(sglang_worker.LOAD, {"address": address, "offset": offset, "length": length})
        if offset + length == self._size:
            await self._handle(sglang_worker.CHECK, {})
            _require(*await self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))
            self._updating = False

    async def _begin_update(self) -> None:
        if self._asleep:
            await self._manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput())
            self._asleep = False
        if self._updating:  # the last one broke off, so that it is incomplete is no news
            await self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput())
        await self._forget()
        _require(*await self._manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
        self._updating = True

    async def _forget(self) -> None:
        """Empties the cache, once the requests that were aborted have left the scheduler."""
        flushed = await self._manager.flush_cache(timeout_s=120)
        _require(flushed.success, flushed.message)

    async def _handle(self, handler: str, payload: dict[str, Any]) -> None:
        asked = io_struct.PluginWeightUpdateReqInput(handler=handler, payload=payload, flush_cache=False)
        answer = await self._manager.plugin_weight_update(asked)
        _require(answer.success, answer.message)

    async def run(self) -> None:
        while all(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in self._children):
            await asyncio.sleep(0.5)
        raise RuntimeError("one of SGLang's processes has died")

    def close(self) -> None:
        self._engine.shutdown()
        self._meeting.cleanup()


def _require(success: bool, message: str) -> None:
    if not success:
        raise RuntimeError(f"SGLang: {message}")


def _arguments(spec: JobSpec, dtype: str, planned: Mapping[str, Any], pretrained: bool, images: bool) -> dict[str, Any]:
    own = {name: value for name, value in spec.rollout.engine_args.items() if value is not None}
    known = ServerArgs.__struct_fields__
    for key in own.keys() - known:
        raise InputError(f"spec.rollout.engineArgs.{key}: SGLang has no such argument; {suggest(key, known)}")
    config = source.load_config(spec.model)
    chosen: dict[str, Any] = {"log_level": "warning", "max_running_requests": _SEQUENCES, **planned, **own}
    if length := chosen.get("context_length") or source.context_of(config):
        chosen["context_length"] = length + _SPARE_TOKENS
    if source.is_multimodal(config):
        chosen["enable_multimodal"] = images
    if spec.algorithm.router_replay and not pretrained:
        chosen["enable_return_routed_experts"] = True
    if spec.rollout.colocate and not pretrained and torch.cuda.is_available():
        chosen["enable_memory_saver"] = True
    if quantisation.settings(config) and not pretrained:
        overrides = quantisation.removed(config) | json.loads(chosen.get("json_model_override_args", "{}"))
        chosen["json_model_override_args"] = json.dumps(overrides)
    return chosen | {
        "model_path": spec.model.location,
        "revision": spec.model.revision,
        "trust_remote_code": spec.model.trust_remote_code,
        "dtype": dtype,
        "tp_size": max(spec.rollout.gpus, 1),
        "load_format": "auto" if pretrained else "dummy",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "incremental_streaming_output": True,
        # The default would apply the model's own top-k and the like.
        "sampling_defaults": "openai",
    }
