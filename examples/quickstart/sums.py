"""The quickstart's data and reward."""

import random
import re
from collections.abc import Iterator


def rows(held_out: bool) -> Iterator[dict[str, object]]:
    """Sums of two numbers from 0 to 19. A fifth of the pairs are held out, in both orders."""
    pairs = [(a, b) for a in range(20) for b in range(a, 20)]
    random.Random(0).shuffle(pairs)
    for a, b in pairs[:42] if held_out else pairs[42:]:
        for x, y in sorted({(a, b), (b, a)}):
            yield {"prompt": f"What is {x} + {y}?", "answer": x + y}


def correct(completion: str, answer: int, ending: str) -> float:
    """1 if the reply's last number is the sum, and the model then stopped by itself."""
    numbers = re.findall(r"\d+", completion)
    return float(ending == "stop" and numbers[-1:] == [str(answer)])
