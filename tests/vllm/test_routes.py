"""Routes from vLLM. Only its GPU runner gives them, so here a stand-in answers in the form that it documents."""

from types import SimpleNamespace

import numpy as np
import pytest

from kuberl.rollout import vllm_engine
from kuberl.v1.rollout_pb2 import GenerateRequest


class Llm:
    """Token n is at position n, and goes to experts n and 0 in the last of two layers."""

    model_config = SimpleNamespace(max_model_len=20)

    async def generate(self, prompt, parameters, _):
        start = len(prompt["prompt_token_ids"])
        end = min(start + parameters.max_tokens, 20, *(token + 1 for token in parameters.stop_token_ids))
        computed = range(parameters.routed_experts_prompt_start, end - 1)
        new = SimpleNamespace(
            token_ids=range(start, end),
            logprobs=[{token: SimpleNamespace(logprob=-1.0)} for token in range(start, end)],
            routed_experts=np.array([[[0, 0], [position, 0]] for position in computed], np.uint8),
        )
        yield SimpleNamespace(outputs=[new], num_cached_tokens=0)


@pytest.mark.parametrize(("most", "stops", "end"), [(10, [], 15), (10, [8], 9), (10, [10], 11), (50, [], 20)])
@pytest.mark.parametrize("given", [0, 2, 5])
async def test_a_reply_in_stretches_has_each_tokens_routes_once(monkeypatch, given, most, stops, end):
    monkeypatch.setattr(vllm_engine, "ROUTED_TOKENS", 4)
    engine = object.__new__(vllm_engine.VllmEngine)
    engine._llm, engine._routed_layers, engine._images = Llm(), [1], None
    settings = {"max_new_tokens": most, "stop_token_ids": stops, "given_tokens": given, "temperature": 1, "top_p": 1}
    pieces = [piece async for piece in engine.generate(GenerateRequest(token_ids=range(5), **settings))]
    assert [token for piece in pieces for token in piece.token_ids] == list(range(5, end))
    routes = np.concatenate([part["routed_experts"] for piece in pieces for part in (piece.given, piece.columns)])
    assert routes.tolist() == [[max(token - 1, 0), 0] for token in range(5 - given, end)]
