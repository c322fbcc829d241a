"""vLLM as the engine. New weights reach its workers through shared memory and its own weight-update life cycle."""

import asyncio
import dataclasses
import logging
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import grpc
from vllm import AsyncEngineArgs, SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from kuberl.errors import InputError
from kuberl.mesh.guard import RefusedError
from kuberl.models import quantisation, source
from kuberl.rollout import vllm_worker
from kuberl.rollout.engine import NewTokens
from kuberl.rollout.vllm_images import ImagePrompts
from kuberl.spec.job import JobSpec
from kuberl.telemetry import metrics
from kuberl.text import suggest
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.weights import shared
from kuberl.weights.layout import Layout

log = logging.getLogger(__name__)


class VllmEngine:
    def __init__(
        self, spec: JobSpec, layout: Layout, planned: Mapping[str, Any], *, pretrained: bool, images: bool = False
    ) -> None:
        arguments = _arguments(spec, layout.dtype, planned, pretrained, images)
        # With no context vLLM runs 128 sequences at once. In this one it chooses for throughput, by the card.
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)
        self._images = None if arguments.skip_tokenizer_init else ImagePrompts(spec.model, self._llm.renderer)
        scheduler = self._llm.vllm_config.scheduler_config
        self.capacity: int = scheduler.max_num_seqs
        log.info("vLLM runs up to %d sequences and %d tokens at once", self.capacity, scheduler.max_num_batched_tokens)
        self.staging, memory = shared.allocate(layout.size)
        assert memory
        self._source: dict[str, Any] | None = {
            "path": str(shared.path_of(memory)),
            "manifest": layout.manifest().SerializeToString().hex(),
            "model": spec.model.model_dump_json(),
        }

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            max_tokens=request.max_new_tokens,
            stop_token_ids=list(request.stop_token_ids),
            ignore_eos=True,  # only the request's stop tokens count
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.token_ids)}
        if request.images and not self._images:
            raise RefusedError(
                grpc.StatusCode.INVALID_ARGUMENT, "vLLM runs with language_model_only, so it takes no image"
            )
        if request.images and self._images:
            prompt = await self._images.of(request)
        first = True
        try:
            async with aclosing(self._llm.generate(prompt, parameters, uuid.uuid4().hex)) as outputs:
                async for output in outputs:
                    if first and request.images and list(output.prompt_token_ids) != list(request.token_ids):
                        raise RuntimeError("vLLM has changed the prompt's tokens")
                    if first:
                        metrics.count_prompt(len(request.token_ids), cached=output.num_cached_tokens or 0)
                    first = False
                    new = output.outputs[0]
                    pairs = zip(new.token_ids, new.logprobs or (), strict=True)
                    yield NewTokens(list(new.token_ids), [found[token].logprob for token, found in pairs])
        except EngineDeadError:
            # A lost replica, not a bad request: the episode goes on elsewhere.
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "vLLM's engine has died") from None

    async def load(self) -> None:
        if self._source is not None:
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(self._source))
            self._source = None
        # An update by itself leaves the prefix cache full of the old weights' keys and values.
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        await self._llm.start_weight_update()
        await self._llm.update_weights(WeightTransferUpdateRequest({}))
        await self._llm.finish_weight_update()
        await self._llm.resume_generation()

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
    if quantisation.settings(config) and not pretrained:
        # The trainer's weights are not quantised, whatever the published ones were.
        unquantised: dict[str, Any] = {"quantization_config": None}
        unquantised |= {"text_config": dict(unquantised)} if "text_config" in config.sub_configs else {}
        chosen["hf_overrides"] = unquantised | chosen.get("hf_overrides", {})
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
