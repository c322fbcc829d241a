"""Tools of MCP servers. Each episode that calls one has its own connection; for a command, its own process."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import shlex
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from kuberl import images
from kuberl.environment.observations import Piece
from kuberl.environment.tools import schema
from kuberl.episodes import TOOL_ERROR, WRONG_ARGUMENTS
from kuberl.errors import InputError
from kuberl.spec.manifest import is_script
from kuberl.spec.tasks import Tool
from kuberl.text import excerpt, suggest

log = logging.getLogger(__name__)

START_SECONDS = 120


class ServerAwayError(ConnectionError):
    """A server at a URL has failed or refused a call, and may soon take it."""


class McpServer:
    def __init__(self, settings: Tool, folder: Path) -> None:
        self.settings = settings
        self._folder = folder
        self._logged: set[str] = set()  # the tools of which an error has been logged

    @contextlib.asynccontextmanager
    async def client(self, refusals: list[int]) -> AsyncIterator[Any]:
        """The status of each HTTP request that fails is added to `refusals`, since the SDK does not report it."""
        # These are slow to import, and most jobs do not need them.
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.streamable_http import streamable_http_client

        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST" and response.is_error:
                refusals.append(response.status_code)

        where = str(self.settings.mcp)
        if self.settings.is_remote:
            headers = {header: os.environ[name].strip() for header, name in self.settings.headers_env.items()}
            # The episode's own clock limits how long a call may take.
            timeout = httpx2.Timeout(30, read=None)
            async with (
                httpx2.AsyncClient(headers=headers, timeout=timeout, event_hooks={"response": [note]}) as http,
                Client(streamable_http_client(where, http_client=http)) as client,
            ):
                refusals.clear()  # agreeing on a protocol version may take a refusal
                yield client
            return
        command, *args = ["python", where] if is_script(where) else shlex.split(where)
        command = sys.executable if command == "python" else command
        parameters = StdioServerParameters(command=command, args=args, env=dict(os.environ), cwd=self._folder)
        async with Client(parameters) as client:
            yield client

    def failed(self, name: str, text: str) -> str:
        """The observation for an error that the server's tool reports."""
        if name not in self._logged:
            self._logged.add(name)
            log.warning("the tool %s failed, and the model is shown that: %s", name, excerpt(text, 1000))
        return f"{TOOL_ERROR} {text}"

    async def schemas(self, place: str) -> list[dict[str, Any]]:
        for header, variable in self.settings.headers_env.items():
            if not os.environ.get(variable):
                raise InputError(f"{place}.headersEnv.{header}: the variable {variable} is not set")
        refusals: list[int] = []
        found = []
        cursor = None
        try:
            async with asyncio.timeout(START_SECONDS), self.client(refusals) as client:
                while True:
                    page = await client.list_tools(cursor=cursor)
                    found += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise InputError(
                f"{place}.mcp: cannot list the tools of {self.settings.mcp}: {_cause(error, refusals)}"
            ) from None
        names = [tool.name for tool in found]
        fixed = self.settings.args
        if not found or self.settings.name not in (None, *names):
            wanted = self.settings.name or "at all"
            raise InputError(f"{place}: the server has no tool {wanted}; {suggest(wanted, names)}")
        found = [tool for tool in found if self.settings.name in (None, tool.name)]
        known = {name for tool in found for name in tool.input_schema.get("properties", {})}
        for name in fixed.keys() - known:
            raise InputError(f"{place}.args.{name}: no tool has such a parameter; {suggest(name, known)}")
        self._fixed = {
            tool.name: {k: v for k, v in fixed.items() if k in tool.input_schema.get("properties", {})}
            for tool in found
        }
        return [schema(tool.name, tool.description or "", _without(tool.input_schema, fixed)) for tool in found]

    def arguments(self, name: str, arguments_json: str) -> dict[str, Any]:
        return dict(json.loads(arguments_json) | self._fixed[name])


class McpConnection:
    """The SDK's client must be closed by the task that opened it, so one task holds it."""

    def __init__(self, server: McpServer, takes_images: bool) -> None:
        self._server = server
        self._takes_images = takes_images
        self._closing = asyncio.Event()
        self._refusals: list[int] = []
        self._client: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        try:
            async with self._server.client(self._refusals) as client:
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            if not self._client.done():
                self._client.set_result(error)

    async def call(self, name: str, arguments_json: str) -> list[Piece]:
        """Raises ImageError, or ConnectionError if the server cannot be reached, which is not the model's doing."""
        if isinstance(result := await self._call(name, arguments_json), str):
            return [result]
        if self._takes_images and not result.is_error and any(map(_image_in, result.content)):
            runs = itertools.groupby(result.content, lambda part: bool(_image_in(part)))
            return [piece for are_images, parts in runs for piece in _pieces(list(parts), are_images)]
        text = "\n".join(map(_text_of, result.content))
        text = text or (json.dumps(result.structured_content) if result.structured_content is not None else "")
        return [self._server.failed(name, text.removeprefix("Error ")) if result.is_error else text]

    async def _call(self, name: str, arguments_json: str) -> Any:
        """The server's result, or the text of an error."""
        from mcp import MCPError, types

        if isinstance(client := await asyncio.shield(self._client), Exception):
            raise self._unreachable(client, self._refusals)
        earlier = len(self._refusals)
        try:
            return await client.call_tool(name, self._server.arguments(name, arguments_json))
        except MCPError as error:
            refusals = self._refusals[earlier:]
            if 413 in refusals or (error.code == types.INVALID_PARAMS and set(refusals) <= {400, 422}):
                return f"{WRONG_ARGUMENTS} for {name}: {'they are too large' if 413 in refusals else error}"
            in_transport = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.INVALID_REQUEST, types.PARSE_ERROR)
            if refusals or error.code in in_transport:
                raise self._unreachable(error, refusals) from None
            return self._server.failed(name, str(error))
        except ValueError as error:
            return self._server.failed(name, str(error))
        except Exception as error:
            raise self._unreachable(error, self._refusals[earlier:]) from None

    def _unreachable(self, error: Exception, refusals: list[int]) -> ConnectionError:
        settings = self._server.settings
        return (ServerAwayError if settings.is_remote else ConnectionError)(
            f"{settings.mcp}: {_cause(error, refusals)}"
        )

    async def close(self) -> None:
        self._closing.set()
        if not self._client.done() or not (await asyncio.wait([self._holder], timeout=10))[0]:
            self._holder.cancel()
            await asyncio.wait([self._holder], timeout=10)


def _without(parameters: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    properties = {name: each for name, each in parameters.get("properties", {}).items() if name not in fixed}
    return parameters | {
        "properties": properties,
        "required": [n for n in parameters.get("required", []) if n not in fixed],
    }


def _image_in(part: Any) -> str | None:
    """As a data URL."""
    holder = part.resource if part.type == "resource" else part
    data = getattr(holder, "data", None) or getattr(holder, "blob", None)
    return f"data:image/any;base64,{data}" if data and str(holder.mime_type).startswith("image/") else None


def _pieces(parts: list[Any], are_images: bool) -> list[Piece]:
    if are_images:
        return [images.from_encoded(str(_image_in(part))) for part in parts]
    return ["\n".join(map(_text_of, parts))]


def _text_of(part: Any) -> str:
    if part.type == "resource_link":
        return f"[{part.name}]({part.uri})"
    text = getattr(part.resource if part.type == "resource" else part, "text", None)
    return f"[{part.type} left out]" if text is None else str(text)


def _cause(error: BaseException, refusals: list[int]) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if not refusals:
        return f"{type(error).__name__}: {error}"
    return f"HTTP {refusals[-1]}: {error}" + ("; check the tool's headersEnv" if refusals[-1] in (401, 403) else "")
