"""What a replica needs of an inference engine."""

from collections.abc import AsyncGenerator
from typing import Protocol

from torch import Tensor

from kuberl.v1.rollout_pb2 import GenerateRequest


class Engine(Protocol):
    # Host memory in which the next version is put together, laid out as the model's Layout says.
    staging: Tensor
    # How many requests it runs at once.
    capacity: int

    def generate(self, request: GenerateRequest) -> AsyncGenerator[tuple[list[int], list[float]], None]:
        """Yields new token ids and their log-probabilities, up to a stop token or the limit. Closing it aborts."""

    async def load(self) -> None:
        """Takes its weights from `staging`, and forgets all that it has cached. No request is open meanwhile."""

    async def run(self) -> None:
        """Runs for as long as the engine is sound, and raises when it is not."""

    def close(self) -> None: ...
