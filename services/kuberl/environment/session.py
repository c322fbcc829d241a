"""One episode's share of the environment service."""

import asyncio
import base64
import functools
import json
import logging
from collections.abc import Coroutine
from typing import Any

import aiohttp
import grpc

from kuberl import content, images, usercode
from kuberl.environment import threads
from kuberl.environment.catalogue import Instance, TaskCode
from kuberl.environment.commands import CommandAgent
from kuberl.environment.mcp_tools import McpConnection, McpServer, ServerAwayError
from kuberl.environment.observations import Piece, clean, observation
from kuberl.environment.tool_classes import ToolEnvironment
from kuberl.environment.tools import Signature
from kuberl.episodes import TOOL_ERROR, Message
from kuberl.executions import Sandbox
from kuberl.images import ImageError
from kuberl.mesh.guard import RefusedError
from kuberl.text import excerpt
from kuberl.v1.environment_pb2 import OpenSession, Outcome

log = logging.getLogger(__name__)

CLOSE_SECONDS = 10
_closing: set[asyncio.Task[None]] = set()


class Session:
    def __init__(self, code: TaskCode, request: OpenSession, sandbox: Sandbox | None) -> None:
        self._code = code
        self._sandbox = sandbox
        self._takes_images = request.model_takes_images
        self._files = {image.hash: image.data for image in request.images}
        self._offered = json.loads(request.row_json) | ({"sandbox": sandbox} if sandbox else {})
        self._offered |= self._conversation(self._offered["messages"])
        self._environment = code.new_environment(self._takes_images) if code.new_environment else None
        self._connections: dict[McpServer, McpConnection] = {}
        self._calls: set[asyncio.Task[Outcome]] = set()

    async def reset(self, seed: int) -> Outcome:
        return (
            await self._guarded("the environment", self._environment.reset(self._offered, seed))
            if self._environment
            else Outcome()
        )

    async def step(self, reply: str, messages_json: str) -> Outcome:
        assert self._environment and not isinstance(self._environment, ToolEnvironment)
        offered = self._offered | {"reply": reply} | self._conversation(json.loads(messages_json))
        return await self._guarded("the environment", self._environment.step(offered))

    async def call_tool(self, name: str, arguments_json: str, messages_json: str) -> Outcome:
        async def pieces() -> list[Piece]:
            if isinstance(tool := self._code.tools[name], McpServer):
                self._connections[tool] = self._connections.get(tool) or McpConnection(tool, self._takes_images)
                return await self._connections[tool].call(name, arguments_json)
            if isinstance(tool, Signature):
                assert isinstance(self._environment, ToolEnvironment)
                return await tool.call(arguments_json, functools.partial(self._environment.call, name))
            return await tool.call(arguments_json, self._offered | self._conversation(json.loads(messages_json)))

        async def call() -> Outcome:
            try:
                return await observation(await pieces())
            except ImageError as error:  # the model's arguments may be the cause
                return Outcome(observation=clean(f"{TOOL_ERROR} the image {error}"))

        return await self._guarded(f"the tool {name}", call())

    async def run_agent(self, base_url: str, api_key: str) -> Outcome:
        async def run(agent: usercode.UserFunction | CommandAgent) -> Outcome:
            # In the form in which it can send them on.
            sendable = {name: self._in_openai_form(self._offered[name]) for name in ("prompt", "messages")}
            if isinstance(agent, CommandAgent):
                return await agent.run(self._offered["row"], sendable["messages"], base_url, api_key)
            arguments = agent.arguments(self._offered | sendable | {"base_url": base_url, "api_key": api_key})
            if (result := await threads.call(agent.function, arguments)) is None or usercode.number(result) is not None:
                return Outcome(reward=usercode.number(result))
            return Outcome(error=f"the agent returned {excerpt(result)}; return a finite number, or None")

        assert self._code.agent
        return await self._guarded("the agent", run(self._code.agent))

    async def finish(self, episode_json: str) -> Outcome:
        async def score(environment: ToolEnvironment) -> Outcome:
            files = {name: base64.b64encode(data).decode() for name, data in self._files.items()}
            outcome, graded = await environment.finish(json.loads(episode_json) | {"files": files})
            outcome.graded_json = json.dumps(graded, default=str)
            return outcome

        assert isinstance(self._environment, ToolEnvironment)
        return await self._guarded("the environment", score(self._environment))

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*(connection.close() for connection in self._connections.values()))
        if self._environment:
            # It is not given up, since it may be waiting behind a step that is still running.
            _closing.add(closing := asyncio.create_task(self._close(self._environment)))
            closing.add_done_callback(_closing.discard)
            if not (await asyncio.wait([closing], timeout=CLOSE_SECONDS))[0]:
                log.warning("an environment has not closed within %d s", CLOSE_SECONDS)

    def _conversation(self, messages: list[Message]) -> dict[str, Any]:
        files = [self._files[name] for name in content.hashes_in(messages)]
        return {"messages": messages, "images": usercode.Deferred(lambda: list(map(images.pixels, files)))}

    def _in_openai_form(self, messages: str | list[Message]) -> Any:
        def converted(message: Message) -> Message:
            rest = {key: value for key, value in message.items() if key != "images"}
            return rest | {"content": content.in_openai_form(content.parts_of(message), self._files)}

        return messages if isinstance(messages, str) else [converted(m) if m.get("images") else m for m in messages]

    async def _close(self, environment: Instance | ToolEnvironment) -> None:
        try:
            await environment.close(self._offered)
        except threads.UserError as error:
            log.warning("an environment's close raised:\n%s", usercode.describe(error.__cause__ or error))

    async def _guarded(self, who: str, work: Coroutine[Any, Any, Outcome]) -> Outcome:
        self._calls.add(call := asyncio.create_task(work))
        try:
            outcome = await call
        except threads.UserError as error:
            outcome = Outcome(error=clean(f"{who} raised:\n{usercode.describe(error.__cause__ or error)}"))
        except ImageError as error:
            outcome = Outcome(error=clean(f"{who} gave an image that {error}"))
        except (ConnectionError, aiohttp.ClientError) as error:
            outcome = Outcome(
                error=clean(f"{who} cannot be reached: {error}"), outage=isinstance(error, ServerAwayError)
            )
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RefusedError(grpc.StatusCode.NOT_FOUND, "the lease has ended") from None
        finally:
            self._calls.discard(call)
        if self._sandbox and self._sandbox.lost:
            raise RefusedError(grpc.StatusCode.NOT_FOUND, "the episode's sandbox was lost")
        if outcome.images and not self._takes_images:
            return Outcome(error=f"{who} gave an image, but the model takes only text")
        self._files |= {image.hash: image.data for image in outcome.images}
        return outcome
