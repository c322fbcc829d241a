"""The agents' endpoint: OpenAI's chat completions over HTTP, with a key for each episode."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, cast

from aiohttp import web

from kuberl import content, limits
from kuberl.chat import reasoning
from kuberl.chat.calls import Call
from kuberl.chat.template import TemplateError
from kuberl.content import Part
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.images import ImageError
from kuberl.mesh.node import join_address
from kuberl.runner.agents import AgentEpisode, Completion, LimitError
from kuberl.runner.state import EpisodeError
from kuberl.text import encodable, excerpt

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Endpoint:
    def __init__(self, model: str) -> None:
        self._model = model
        self._episodes: dict[str, AgentEpisode] = {}
        self.url = ""
        app = web.Application(client_max_size=limits.REQUEST_BYTES)
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._complete)])
        # A call that its client has given up is cancelled, and its reply is not trained.
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)

    async def start(self, host: str, port: int) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=4096).start()
        self.url = f"http://{join_address(host, self._runner.addresses[0][1])}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextlib.contextmanager
    def key_for(self, episode: AgentEpisode) -> Iterator[str]:
        self._episodes[key := f"kuberl-{secrets.token_urlsafe(24)}"] = episode
        try:
            yield key
        finally:
            del self._episodes[key]

    def _episode(self, request: web.Request) -> AgentEpisode:
        if episode := self._episodes.get(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return episode
        raise _refusal(web.HTTPUnauthorized, "invalid_api_key", "that is not the key of an open episode")

    async def _models(self, request: web.Request) -> web.Response:
        self._episode(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "kuberl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        episode = self._episode(request)
        try:
            body = json.loads(encodable(json.dumps(await request.json(), ensure_ascii=False)))
            messages, tools, stop = await _understood(body, episode)
        except web.HTTPRequestEntityTooLarge:
            problem = f"the request is over the limit of {limits.REQUEST_BYTES >> 20} MiB"
            raise _refusal(web.HTTPBadRequest, "request_too_large", problem) from None
        except (ValueError, RecursionError) as error:
            raise _refusal(web.HTTPBadRequest, "invalid_request", str(error)) from None
        try:
            done = await self._episode(request).complete(messages, tools, stop, parse=body.get("tool_choice") != "none")
        except LimitError as error:
            raise _refusal(web.HTTPBadRequest, "context_length_exceeded", str(error)) from None
        except (TemplateError, InputError) as error:
            raise _refusal(web.HTTPBadRequest, "invalid_request", f"the chat template refuses this: {error}") from None
        except EpisodeError as error:
            raise _refusal(web.HTTPFailedDependency, "generation_failed", str(error)) from None
        head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.get("model") or self._model,
        }
        if not body.get("stream"):
            choice = {"index": 0, "message": done.message, "finish_reason": done.finish_reason, "logprobs": None}
            return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": _usage(done)})
        options = body.get("stream_options")
        chunks = _chunks(done, with_usage=isinstance(options, dict) and bool(options.get("include_usage")))
        events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
        return web.Response(
            text="".join(f"data: {each}\n\n" for each in (*events, "[DONE]")), content_type="text/event-stream"
        )


def _refusal(kind: Any, code: str, message: str) -> web.HTTPException:
    error = {"message": message, "type": "invalid_request_error", "code": code, "param": None}
    refusal: web.HTTPException = kind(text=json.dumps({"error": error}), content_type="application/json")
    return refusal


def _usage(done: Completion) -> dict[str, int]:
    counts = {"prompt_tokens": done.prompt_tokens, "completion_tokens": done.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def _chunks(done: Completion, *, with_usage: bool) -> Iterator[dict[str, Any]]:
    """A reply is streamed once it is whole: only then is it known what in it is a tool call."""
    deltas = [{key: value for key, value in done.message.items() if key != "tool_calls"}]
    deltas += [
        {"tool_calls": [{"index": index, **call}]} for index, call in enumerate(done.message.get("tool_calls", ()))
    ]
    yield from ({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas)
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": done.finish_reason}]}
    if with_usage:
        yield {"choices": [], "usage": _usage(done)}


async def _understood(body: Any, episode: AgentEpisode) -> tuple[list[Message], list[dict[str, Any]], list[str]]:
    """Its messages, tools and stop strings. Raises ValueError."""
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or not body["messages"]:
        raise ValueError("messages: should be a list of at least one message")
    if body.get("n") not in (None, 1):
        raise ValueError("n: must be 1; make a call for each reply")
    tools = body.get("tools") or []
    stop = body.get("stop") or []
    if not isinstance(tools, list) or not all(
        isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in tools
    ):
        raise ValueError("tools: should be a list of function tools")
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
        raise ValueError("stop: should be text, or a list of texts")
    messages = []
    for index, message in enumerate(body["messages"]):
        try:
            messages.append(await _message(message, episode))
        except ImageError as error:
            raise ValueError(f"messages.{index}: the image {error}") from None
        except (LookupError, TypeError, AttributeError, ValueError):
            raise ValueError(
                f"messages.{index}: needs a known role, text, and JSON in its calls: {excerpt(message, 200)}"
            ) from None
    return messages, tools, stop


async def _part(given: dict[str, Any], role: str, episode: AgentEpisode) -> Part:
    kind = given.get("type")
    if untrained := content.untrained_kind(str(kind)):
        raise ImageError(f"is {untrained}, and only text and images are trained")
    if kind not in content.IMAGE_PARTS:
        return cast(str, given["text"])
    if role == "assistant":
        raise ImageError("is in the assistant's turn, and a model writes only text")
    return await episode.take_image(content.url_of(given))


async def _message(given: dict[str, Any], episode: AgentEpisode) -> Message:
    role = _ROLES[given["role"]]
    said = given.get("content") or ""
    parts = [said] if isinstance(said, str) else [await _part(part, role, episode) for part in said]
    message: Message = {"role": role, **content.joined(parts)}
    message |= {
        key: given[key] for key in ("name", "tool_call_id", *reasoning.FIELDS) if isinstance(given.get(key), str)
    }
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [
            Call(
                str(call["function"]["name"]),
                json.dumps(json.loads(call["function"]["arguments"] or "{}")),
                id=str(call.get("id", "")),
            ).in_openai_form()
            for call in calls
        ]
    return message
