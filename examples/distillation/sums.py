"""Sums to learn from, and the accuracy that the evaluation measures."""

import random
import re
from collections.abc import Iterator


def rows(held_out: bool) -> Iterator[dict[str, object]]:
    """Two numbers from 0 to 19. A fifth of the pairs are held out, in both orders."""
    pairs = [(a, b) for a in range(20) for b in range(a, 20)]
    random.Random(0).shuffle(pairs)
    chosen = pairs[:42] if held_out else pairs[42:]
    return ({"prompt": f"What is {x} + {y}?", "answer": x + y} for a, b in chosen for x, y in sorted({(a, b), (b, a)}))


def correct(completion: str, answer: int) -> float:
    """1 if the reply's last number is the sum."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(answer)])
