"""Products that a small model cannot work out, and a tool that can."""

import json
import random
import re
from collections.abc import Iterator
from typing import Any


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


def worked(a: int, b: int, *, with_tool: bool) -> list[dict[str, Any]]:
    call = {
        "id": "example00",
        "type": "function",
        "function": {"name": "multiply", "arguments": json.dumps({"a": a, "b": b})},
    }
    calling = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(a * b)},
    ]
    answer = {"role": "assistant", "content": f"It is {a * b}."}
    return [{"role": "user", "content": f"What is {a} times {b}?"}, *(calling if with_tool else []), answer]


# Without examples the model all but never tries a call, and so has nothing to learn from. With these it sometimes does.
EXAMPLES = [*worked(712, 34, with_tool=True), *worked(259, 86, with_tool=True), *worked(3, 4, with_tool=False)]


def rows(count: int, held_out: bool) -> Iterator[dict[str, Any]]:
    """Held-out rows have an even first factor, and the others an odd one."""
    draw = random.Random(0)
    for _ in range(count):
        a, b = draw.randrange(101 - held_out, 1000, 2), draw.randrange(11, 100)
        yield {"prompt": [*EXAMPLES, {"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}


def right(completion: str, answer: int) -> float:
    """Whether the last reply's last number is the product."""
    return float(re.findall(r"\d+", completion.replace(",", ""))[-1:] == [str(answer)])
