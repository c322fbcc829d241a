"""An engine's routes as columns of a sample."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberl.rollout.engine import NewTokens
from kuberl.samples import ROUTED_EXPERTS

# vLLM and SGLang give routes only at a request's end.
# So a reply is made of requests this long, and a swap loses at most one.
ROUTED_TOKENS = 256


def with_routes(new: NewTokens, routes: NDArray[Any], given: int) -> NewTokens:
    """`routes` end with the token before the last new one. They reach back over the `given` tokens, or to the start."""
    wanted = given + len(new.token_ids)
    if wanted - len(routes) > 1:
        raise RuntimeError(f"the engine gave the routes of {len(routes)} tokens, where {wanted} are needed")
    entries = np.concatenate([np.zeros_like(routes[:1]), routes[-wanted:]])[-wanted:]
    return new._replace(columns={ROUTED_EXPERTS: entries[given:]}, given={ROUTED_EXPERTS: entries[:given]})
