"""The agents' endpoint: each API's routes, with a key for each episode."""

import asyncio
import contextlib
import json
import logging
import secrets
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path

from aiohttp import web

from kuberl import limits
from kuberl.apis import chat_completions, messages, responses
from kuberl.apis.common import ApiError, Begun, Delta, Exchange, Json, openai_error
from kuberl.mesh import tunnel
from kuberl.mesh.node import join_address
from kuberl.runner.agents import AgentEpisode
from kuberl.text import encodable, excerpt

log = logging.getLogger(__name__)

ROUTES = (
    "POST /v1/chat/completions",
    "POST /v1/responses",
    "POST /v1/responses/input_tokens",
    "POST /v1/messages",
    "POST /v1/messages/count_tokens",
    "GET /v1/models",
)
_COUNTS = {"/v1/responses/input_tokens": responses.count, "/v1/messages/count_tokens": messages.count}
# Either marks a call as not trained.
UNTRAINED_MODEL = "kuberl-untrained"
TRAIN_HEADER = "X-KubeRL-Train"
# A stream that waits for a replica sends a comment this often, so that the client's time-out does not end it.
_PING_SECONDS = 15
_MOST_WARNINGS = 100


class Endpoint:
    def __init__(self, model: str) -> None:
        self._model = model
        self._episodes: dict[str, AgentEpisode] = {}
        self._warned: set[str] = set()
        self.url = ""
        app = web.Application(client_max_size=limits.REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A call that its client has given up is cancelled, and its reply is not trained.
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, handler_cancellation=True)

    async def start(self, host: str, port: int, identity: Path) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=4096, ssl_context=tunnel.server_context(identity)).start()
        self.url = f"https://{join_address(host, self._runner.addresses[0][1])}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextlib.contextmanager
    def key_for(self, episode: AgentEpisode) -> Iterator[str]:
        self._episodes[key := f"kuberl-{secrets.token_urlsafe(24)}"] = episode
        try:
            yield key
        finally:
            del self._episodes[key]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Anthropic's client adds /v1 to a base URL, even to one that ends with it.
        path = request.path.replace("/v1/v1/", "/v1/", 1)
        is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        try:
            if (route := f"{request.method} {path}") not in ROUTES:
                raise ApiError(f"there is no route {excerpt(route)}; there are {', '.join(ROUTES)}", "unknown_url", 404)
            self._episode(request)
            if path == "/v1/models":
                return web.json_response((messages if is_anthropic else chat_completions).models(self._model))
            return await self._call(request, path, await _body(request))
        except ApiError as error:
            shaped = messages.anthropic_error(error) if is_anthropic else openai_error(error)
            return web.json_response(shaped, status=error.status)

    async def _call(self, request: web.Request, path: str, body: Json) -> web.StreamResponse:
        episode = self._episode(request)
        model = str(body.get("model") or self._model)
        trained = _is_trained(request, model)
        exchange: Exchange
        if path.startswith("/v1/messages"):
            exchange = messages.AnthropicMessage(body, model, episode.threads, only_counts=path in _COUNTS)
        elif path.startswith("/v1/responses"):
            exchange = responses.Response(body, model, episode.responses)
        else:
            exchange = chat_completions.ChatCompletion(body, model)
        if path in _COUNTS:
            return web.json_response(_COUNTS[path](await episode.count(exchange.request, trained=trained)))
        self._note_ignored(episode, exchange.request.ignored)
        if not body.get("stream"):
            return web.json_response(exchange.whole(await episode.complete(exchange.request, trained=trained)))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        with contextlib.suppress(ConnectionError):
            async with contextlib.aclosing(_events(episode, exchange, trained=trained)) as events:
                async for text in events:
                    # Only now, so that a call which is refused still gets an error's status.
                    await response.prepare(request)
                    await response.write(text.encode())
        return response

    def _episode(self, request: web.Request) -> AgentEpisode:
        for key in (request.headers.get("Authorization", "").removeprefix("Bearer "), request.headers.get("x-api-key")):
            if key in self._episodes:
                return self._episodes[key]
        raise ApiError("that is not the key of an open episode", "invalid_api_key", 401)

    def _note_ignored(self, episode: AgentEpisode, names: list[str]) -> None:
        episode.state.counted["ignored_parameters"] += len(names)
        for name in names:
            if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(name)
                log.warning(
                    "an agent sets %s, which is ignored: only the manifest decides how to sample", excerpt(name)
                )


def _is_trained(request: web.Request, model: str) -> bool:
    if (said := request.headers.get(TRAIN_HEADER, "true").lower()) not in ("true", "false"):
        raise ApiError(f"the header {TRAIN_HEADER} should be true or false, not {excerpt(said)}")
    return said == "true" and model != UNTRAINED_MODEL


async def _body(request: web.Request) -> Json:
    try:
        body = json.loads(encodable(json.dumps(await request.json(), ensure_ascii=False)))
    except web.HTTPRequestEntityTooLarge:
        problem = f"the request is over the limit of {limits.REQUEST_BYTES >> 20} MiB"
        raise ApiError(problem, "request_too_large") from None
    except (ValueError, LookupError, RecursionError) as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("the body should be a JSON object")
    return body


async def _events(episode: AgentEpisode, exchange: Exchange, *, trained: bool) -> AsyncGenerator[str, None]:
    """Raises ApiError if the call is refused before sampling begins. A slow reader does not hold the sampling up."""
    news: asyncio.Queue[Begun | Delta | None] = asyncio.Queue()
    call = asyncio.create_task(episode.complete(exchange.request, news.put_nowait, trained=trained))
    call.add_done_callback(lambda _: news.put_nowait(None))
    begun = False
    try:
        while True:
            try:
                async with asyncio.timeout(_PING_SECONDS if begun else None):
                    item = await news.get()
            except TimeoutError:
                yield ": ping\n\n"
                continue
            if item is None:
                break
            begun = True
            yield "".join(exchange.begin(item.prompt_tokens) if isinstance(item, Begun) else exchange.delta(item))
        yield "".join(exchange.end(call.result()))
    except ApiError as error:
        if not begun:
            raise
        yield "".join(exchange.fail(error))
    finally:
        call.cancel()
