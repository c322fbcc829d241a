"""An environment on an OpenEnv server. A WebSocket is a session there, with an instance of its own."""

import asyncio
import contextlib
import json
import random
from collections.abc import Mapping
from typing import Any

import aiohttp

from kuberl import images, usercode
from kuberl.environment.observations import clean, observation
from kuberl.errors import InputError
from kuberl.spec.tasks import Environment
from kuberl.v1.environment_pb2 import Outcome


async def action_fields(settings: Environment, place: str) -> dict[str, Any]:
    """The schema of an action's own fields."""
    url = f"{str(settings.openenv).rstrip('/')}/schema"
    try:
        async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(60), raise_for_status=True) as response:
            action = (await response.json())["action"]
        fields = {name: each for name, each in action["properties"].items() if name != "metadata"}
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{place}.openenv: no OpenEnv server answers at {url}: {error!r}") from None
    return {"properties": fields, "required": action.get("required", [])}


def action_for(reply: str, fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """The reply itself where an action is one piece of text, or else the last JSON object in it."""
    names = fields["required"] or list(fields["properties"])
    if len(names) == 1 and fields["properties"][names[0]].get("type") == "string":
        return {names[0]: reply}
    found = None
    start = reply.find("{")
    while start >= 0:
        try:
            found, end = json.JSONDecoder().raw_decode(reply, start)
        except (ValueError, RecursionError):
            end = start + 1
        start = reply.find("{", end)
    return found


class OpenEnvSession:
    def __init__(self, settings: Environment, fields: Mapping[str, Any], takes_images: bool) -> None:
        self._settings = settings
        self._takes_images = takes_images
        self._fields = fields
        self._http = aiohttp.ClientSession()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._next: asyncio.Task[aiohttp.WSMessage] | None = None

    async def reset(self, offered: Mapping[str, Any], seed: int) -> Outcome:
        # One seed for the group, so that its episodes face the same problem.
        arguments = {"seed": offered["row"].get("seed", seed), **self._settings.args}
        while True:
            self._socket = await self._http.ws_connect(
                f"{str(self._settings.openenv).rstrip('/')}/ws", max_msg_size=32 << 20
            )
            self._next = asyncio.create_task(self._socket.receive())
            answer = await self._ask("reset", arguments)
            if answer["type"] != "error" or answer["data"].get("code") != "CAPACITY_REACHED":
                break
            await self._socket.close()
            await asyncio.sleep(random.uniform(0.1, 1))
        return await self._outcome(answer)

    async def step(self, offered: Mapping[str, Any]) -> Outcome:
        wrong = "no JSON object was found"
        if (action := action_for(offered["reply"], self._fields)) is not None:
            answer = await self._ask("step", action)
            if answer["type"] != "error" or answer["data"].get("code") != "VALIDATION_ERROR":
                return await self._outcome(answer)
            wrong = "; ".join(
                f"{error.get('loc')}: {error.get('msg')}" for error in answer["data"].get("errors", [])[:5]
            )
        return Outcome(
            observation=clean(f"Error: {wrong}. Reply with a JSON object of this schema: {json.dumps(self._fields)}"),
            reward=0,
        )

    async def close(self, offered: Mapping[str, Any]) -> None:
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            if self._socket:
                await self._socket.send_json({"type": "close"})
                await self._socket.close()
        await self._http.close()

    async def _ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        assert self._socket and self._next
        # A full server says so and hangs up, whether or not this has reached it.
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._next
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"{self._settings.openenv} closed the session")
        # The server's pings are answered only during a receive, and the model may take minutes.
        self._next = asyncio.create_task(self._socket.receive())
        return dict(message.json())

    async def _outcome(self, answer: Mapping[str, Any]) -> Outcome:
        data = answer["data"]
        if answer["type"] == "error":
            return Outcome(error=clean(f"{self._settings.openenv}: {data.get('code')}: {data.get('message')}"))
        fields = {key: value for key, value in data["observation"].items() if key != "metadata"}
        encoded = [key for key, value in fields.items() if isinstance(value, str) and images.is_encoded(value)]
        files = [images.from_encoded(fields.pop(key)) for key in encoded if self._takes_images]
        only = next(iter(fields.values())) if len(fields) == 1 else None
        text = only if isinstance(only, str) else json.dumps(fields, ensure_ascii=False) if fields else ""
        metrics = usercode.numbers_in(data.get("metadata", {}))
        outcome = await observation([*files, text])
        outcome.MergeFrom(Outcome(reward=data.get("reward") or 0, done=bool(data.get("done")), metrics=metrics))
        return outcome
