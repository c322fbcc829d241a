"""What a replica needs of an inference engine."""

from collections.abc import AsyncGenerator
from types import MappingProxyType
from typing import NamedTuple, Protocol

from torch import Tensor

from kuberl.samples import Columns
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.v1.teacher_pb2 import ScoreTokensRequest


class NewTokens(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    columns: Columns = MappingProxyType({})  # anything else about each token, which becomes columns of the sample
    given: Columns = MappingProxyType({})  # with the first tokens: the same about the request's given tokens


class Engine(Protocol):
    # Host memory in which the next version is put together, laid out as the model's Layout says.
    # None if the engine takes buckets instead.
    staging: Tensor | None
    # How many requests it runs at once.
    capacity: int

    def generate(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        """Yields tokens up to a stop token or the limit. Closing it aborts."""

    async def score(self, request: ScoreTokensRequest) -> list[float]:
        """The log-probability of each scored token, at temperature 1."""

    async def load(self) -> None:
        """Takes its weights from `staging`, and forgets all that it has cached. No request is open meanwhile."""

    async def load_bucket(self, offset: int, data: Tensor) -> None:
        """Takes these bytes of a version, which come in order. A bucket at 0 begins anew, even after a broken update.

        By the last bucket it has forgotten all that it had cached. No request is open from the first on.
        """

    async def sleep(self) -> None:
        """Frees its cache and its weights until the next `load`. No request is open."""

    async def run(self) -> None:
        """Runs for as long as the engine is sound, and raises when it is not."""

    def close(self) -> None: ...
