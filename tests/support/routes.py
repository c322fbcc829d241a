"""A plain Qwen3 mixture of experts: the routes that it takes, and what it computes when it is given others."""

import contextlib

import torch

from tests.support import tiny


@contextlib.contextmanager
def _on_routers(model, hook):
    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            hooks.enter_context(layer.mlp.gate.register_forward_hook(lambda *call, index=index: hook(index, *call)))
        yield


@torch.no_grad()
def own(model, token_ids):
    """By token and layer, for all tokens but the last. A token's experts are in order."""
    chosen = []
    with _on_routers(model, lambda _, router, inputs, outputs: chosen.append(outputs[2])):
        model(torch.tensor([list(token_ids)[:-1]]))
    return torch.stack(chosen, 1).sort().values


def recorded(model, row):
    return (
        torch.tensor(list(map(list, row["routed_experts"][1:])))
        .unflatten(1, (len(model.model.layers), -1))
        .sort()
        .values
    )


def row_logprobs(model, row, temperature):
    routes = recorded(model, row)
    routes = torch.cat([routes, routes[-1:]])  # the last token's output is not read

    def replay(layer, router, inputs, outputs):
        weights = (inputs[0] @ router.weight.T).softmax(-1).gather(1, routes[:, layer])
        return outputs[0], weights / (weights.sum(1, keepdim=True) if router.norm_topk_prob else 1), routes[:, layer]

    with _on_routers(model, replay):
        return tiny.row_logprobs(model, row, temperature)
