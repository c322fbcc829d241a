"""vLLM as the engine. New weights reach its workers through shared memory and its own weight-update life cycle."""

import asyncio
import copy
import dataclasses
import logging
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import grpc
import torch
import xxhash
from vllm import AsyncEngineArgs, SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from kuberl.errors import InputError
from kuberl.mesh.guard import RefusedError
from kuberl.models import quantisation, routing, source
from kuberl.rollout import vllm_worker
from kuberl.rollout.engine import NewTokens
from kuberl.rollout.images import Request
from kuberl.rollout.inbox import Inbox
from kuberl.rollout.routes import ROUTED_TOKENS, with_routes
from kuberl.rollout.vllm_images import ImagePrompts
from kuberl.spec.job import JobSpec
from kuberl.telemetry import metrics
from kuberl.text import suggest
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.v1.teacher_pb2 import ScoreTokensRequest
from kuberl.weights.layout import Layout

log = logging.getLogger(__name__)


class VllmEngine:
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
        # With no context vLLM runs 128 sequences at once. In this one it chooses for throughput, by the card.
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)
        self._images = None if arguments.skip_tokenizer_init else ImagePrompts(spec.model, self._llm.renderer)
        self._routed_layers = None
        if spec.algorithm.router_replay and not pretrained:
            self._routed_layers = routing.routed_layers(source.skeleton(spec.model))
        scheduler = self._llm.vllm_config.scheduler_config
        self.capacity: int = scheduler.max_num_seqs
        log.info("vLLM runs up to %d sequences and %d tokens at once", self.capacity, scheduler.max_num_batched_tokens)
        self._inbox = Inbox(spec, layout, buckets=buckets)
        self.staging = self._inbox.staging
        self._size = layout.size
        self._updating = False
        self._asleep = False
        self._source: dict[str, Any] | None = dataclasses.asdict(self._inbox.address)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        return self._generate(request) if self._routed_layers is None else self._in_stretches(request)

    async def _in_stretches(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        request = copy.copy(request)
        left = whole = request.max_new_tokens
        while left:
            request.max_new_tokens = min(left, ROUTED_TOKENS)
            (new,) = [each async for each in self._generate(request, is_new=left == whole)]
            yield new
            request.token_ids.extend(new.token_ids)
            is_full = len(request.token_ids) >= self._llm.model_config.max_model_len
            if is_full or len(new.token_ids) < request.max_new_tokens or new.token_ids[-1] in request.stop_token_ids:
                return
            left -= len(new.token_ids)
            request.given_tokens = 0
            request.seed = xxhash.xxh3_64_intdigest(f"{request.seed}/{left}".encode()) >> 1

    async def _generate(self, request: GenerateRequest, *, is_new: bool = True) -> AsyncGenerator[NewTokens, None]:
        layers = self._routed_layers
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            max_tokens=request.max_new_tokens,
            stop_token_ids=list(request.stop_token_ids),
            ignore_eos=True,  # only the request's stop tokens count
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if layers is None else RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=max(len(request.token_ids) - request.given_tokens - 1, 0) if layers else 0,
        )
        first = True
        async with aclosing(self._outputs(request, parameters)) as outputs:
            async for output in outputs:
                if first and is_new:
                    metrics.count_prompt(len(request.token_ids), cached=output.num_cached_tokens or 0)
                first = False
                new = output.outputs[0]
                pairs = zip(new.token_ids, new.logprobs or (), strict=True)
                tokens = NewTokens(list(new.token_ids), [found[token].logprob for token, found in pairs])
                if layers and tokens.token_ids:
                    routes = new.routed_experts[:, layers]  # it has a row for dense layers too
                    tokens = with_routes(tokens, routes.reshape(len(routes), -1), request.given_tokens)
                yield tokens

    async def score(self, request: ScoreTokensRequest) -> list[float]:
        # vLLM always samples a token, so a sequence that fills its context would be refused.
        # The last scored token is therefore left out, and asked for among the choices for that one.
        last = request.scored[-1]
        before = copy.copy(request)
        del before.token_ids[last:]
        shown = sum(start < last for start in request.image_starts)
        del before.images[shown:], before.image_starts[shown:]
        parameters = SamplingParams(
            max_tokens=1,
            prompt_logprobs=0,
            logprob_token_ids=[request.token_ids[last]],
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        (output,) = [each async for each in self._outputs(before, parameters)]
        found = [*output.prompt_logprobs, *output.outputs[0].logprobs]
        return [found[index][request.token_ids[index]].logprob for index in request.scored]

    async def _outputs(self, request: Request, parameters: Any) -> AsyncGenerator[Any, None]:
        prompt = {"type": "token", "prompt_token_ids": list(request.token_ids)}
        if request.images and not self._images:
            raise RefusedError(
                grpc.StatusCode.INVALID_ARGUMENT, "vLLM runs with language_model_only, so it takes no image"
            )
        if request.images and self._images:
            prompt = await self._images.of(request)
        unchecked = bool(request.images)
        try:
            async with aclosing(self._llm.generate(prompt, parameters, uuid.uuid4().hex)) as outputs:
                async for output in outputs:
                    if unchecked and list(output.prompt_token_ids) != list(request.token_ids):
                        raise RuntimeError("vLLM has changed the prompt's tokens")
                    unchecked = False
                    yield output
        except EngineDeadError:
            # A lost replica, not a bad request: the episode goes on elsewhere.
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "vLLM's engine has died") from None

    async def load(self) -> None:
        await self._update(0, self._size)

    async def load_bucket(self, offset: int, data: torch.Tensor) -> None:
        await self._inbox.put(data)
        await self._update(offset, len(data))

    async def sleep(self) -> None:
        await self._llm.sleep(level=2)  # which drops the weights too
        self._asleep = True

    async def _update(self, offset: int, length: int) -> None:
        """The workers take these bytes of a version from the inbox."""
        if offset == 0:
            await self._begin_update()
        await self._llm.update_weights(WeightTransferUpdateRequest({"offset": offset, "length": length}))
        if offset + length == self._size:
            await self._llm.finish_weight_update()
            self._updating = False
            await self._llm.resume_generation()

    async def _begin_update(self) -> None:
        if self._source is not None:
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(self._source))
            self._source = None
        if self._asleep:
            await self._llm.wake_up()
            self._asleep = False
        if self._updating:  # the last one broke off
            await self._llm.finish_weight_update()
        # An update by itself leaves the prefix cache full of the old weights' keys and values.
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        await self._llm.start_weight_update()
        self._updating = True

    async def run(self) -> None:
        while True:
            await self._llm.check_health()
            await asyncio.sleep(1)

    def close(self) -> None:
        self._llm.shutdown(timeout=2)


def _arguments(spec: JobSpec, dtype: str, planned: Mapping[str, Any], pretrained: bool, images: bool) -> Any:
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for key in spec.rollout.engine_args.keys() - known:
        raise InputError(f"spec.rollout.engineArgs.{key}: vLLM has no such argument; {suggest(key, known)}")
    config = source.load_config(spec.model)
    defaults = {"disable_log_stats": True, "enable_prefix_caching": True}
    chosen: dict[str, Any] = {
        **defaults,
        "language_model_only": source.is_multimodal(config) and not images,
        **spec.rollout.engine_args,
    }
    if images := images and not chosen["language_model_only"]:
        chosen["limit_mm_per_prompt"] = {"video": 0, "audio": 0} | chosen.get("limit_mm_per_prompt", {})
        needed = {
            "mm_processor_kwargs": spec.model.processor_args,
            "mm_processor_cache_gb": 0,  # it mirrors what vLLM's own processor has sent, which we go past
            "mm_device_do_normalize": False,  # our pixels are normalised already
        }
        for key in needed.keys() & chosen:
            raise InputError(f"spec.rollout.engineArgs.{key}: KubeRL sets it for images; use model.processorArgs")
        chosen |= needed
    if spec.algorithm.router_replay and not pretrained:
        chosen["enable_return_routed_experts"] = True
    if spec.rollout.colocate and not pretrained and current_platform.is_sleep_mode_available():
        chosen["enable_sleep_mode"] = True
    if quantisation.settings(config) and not pretrained:
        chosen["hf_overrides"] = quantisation.removed(config) | chosen.get("hf_overrides", {})
    return AsyncEngineArgs(
        **{**chosen, **planned},
        model=spec.model.location,
        revision=spec.model.revision,
        trust_remote_code=spec.model.trust_remote_code,
        dtype=dtype,
        tensor_parallel_size=max(spec.rollout.gpus, 1),
        load_format="auto" if pretrained else "dummy",
        skip_tokenizer_init=not images,  # its processor needs one
        # The defaults would report log-probabilities before temperature, and apply the model's own top-k and the like.
        logprobs_mode="processed_logprobs",
        generation_config="vllm",
        weight_transfer_config={"backend": vllm_worker.BACKEND},
        worker_extension_cls=f"{vllm_worker.__name__}.{vllm_worker.Extension.__name__}",
    )
