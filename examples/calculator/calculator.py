"""Products that a small model cannot work out, and a tool that can."""

import json
import random
import re
from collections.abc import Iterator
from typing import Any

_CALL = {
    "id": "example00",
    "type": "function",
    "function": {"name": "multiply", "arguments": json.dumps({"a": 12, "b": 34})},
}
# Without one worked example, the model never tries a call.
EXAMPLE = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "example00", "content": "408"},
    {"role": "assistant", "content": "It is 408."},
]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def rows(count: int, held_out: bool) -> Iterator[dict[str, Any]]:
    """Held-out rows have an even first factor, and the others an odd one."""
    draw = random.Random(0)
    for _ in range(count):
        a, b = draw.randrange(101 - held_out, 1000, 2), draw.randrange(11, 100)
        yield {"prompt": [*EXAMPLE, {"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}


def right(completion: str, answer: int) -> float:
    """Whether the last reply's last number is the product."""
    return float(re.findall(r"\d+", completion.replace(",", ""))[-1:] == [str(answer)])
