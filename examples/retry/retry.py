"""Sums, and an environment that lets the model try again."""

import random
import re
from collections.abc import Iterator


def rows(held_out: bool) -> Iterator[dict[str, object]]:
    """A fifth of the pairs are held out, in both orders."""
    pairs = [(a, b) for a in range(20) for b in range(a, 20)]
    random.Random(0).shuffle(pairs)
    for a, b in pairs[:42] if held_out else pairs[42:]:
        yield from ({"prompt": f"What is {x} + {y}?", "answer": x + y} for x, y in sorted({(a, b), (b, a)}))


class Retry:
    def __init__(self, discount: float) -> None:
        self.discount, self.tries = discount, 0

    def reset(self, row: dict[str, object]) -> None:
        self.row = row

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, float]]:
        """A reply is right if it ends with the sum."""
        right = re.search(rf"(?<!\d){self.row['answer']}\.?$", reply.strip()) is not None
        reward, self.tries = self.discount**self.tries * right, self.tries + 1
        return f"No. {self.row['prompt']}", reward, right, {"solved": right, "tries": self.tries}
