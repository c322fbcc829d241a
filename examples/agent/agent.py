"""An ordinary tool loop. Nothing in it knows that it is being trained."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from openai import AsyncOpenAI

STOCK = {"bolts": 412, "nuts": 97, "washers": 1530, "rivets": 268, "screws": 774, "nails": 59, "hinges": 31}
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS: Any = [
    {"type": "function", "function": {"name": "count", "description": "Stock of an item.", "parameters": PARAMETERS}}
]


def rows() -> Iterator[dict[str, object]]:
    for a, b in itertools.permutations(STOCK, 2):
        yield {"prompt": f"How many {a} and {b} are in stock, together?", "answer": STOCK[a] + STOCK[b]}


async def answer_question(base_url: str, api_key: str, messages: list[Any]) -> None:
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            reply = (
                (await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)).choices[0].message
            )
            if not reply.tool_calls:
                return
            messages.append(reply)
            for call in reply.tool_calls:
                count = STOCK.get(str(json.loads(call.function.arguments).get("item")), "no such item")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})
