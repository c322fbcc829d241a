"""Tools of MCP servers. Each episode that calls one has its own connection; for a command, its own process."""

import asyncio
import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from kuberl.environment.tools import schema
from kuberl.errors import InputError
from kuberl.spec.manifest import is_script
from kuberl.spec.tasks import Tool
from kuberl.text import suggest

START_SECONDS = 120


class McpServer:
    def __init__(self, settings: Tool, folder: Path) -> None:
        self.settings = settings
        self._folder = folder

    def client(self) -> Any:
        from mcp import Client, StdioServerParameters  # slow to import, and most jobs do not need it

        where = str(self.settings.mcp)
        if where.startswith(("http://", "https://")):
            return Client(where)
        command, *args = ["python", where] if is_script(where) else shlex.split(where)
        command = sys.executable if command == "python" else command
        return Client(StdioServerParameters(command=command, args=args, env=dict(os.environ), cwd=self._folder))

    async def schemas(self, place: str) -> list[dict[str, Any]]:
        found = []
        cursor = None
        try:
            async with asyncio.timeout(START_SECONDS), self.client() as client:
                while True:
                    page = await client.list_tools(cursor=cursor)
                    found += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise InputError(
                f"{place}.mcp: cannot list the tools of {self.settings.mcp}: {_innermost(error)}"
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

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._closing = asyncio.Event()
        self._client: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        try:
            async with self._server.client() as client:
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            if not self._client.done():
                self._client.set_result(error)

    async def call(self, name: str, arguments_json: str) -> str:
        """Raises ConnectionError if the server cannot be reached, which is not the model's doing."""
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        if isinstance(client := await asyncio.shield(self._client), Exception):
            raise ConnectionError(f"{self._server.settings.mcp}: {_innermost(client)}")
        try:
            result = await client.call_tool(name, self._server.arguments(name, arguments_json))
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                raise ConnectionError(f"{self._server.settings.mcp}: {error}") from None
            return f"Error: {error}"
        except ValueError as error:
            return f"Error: {error}"
        except Exception as error:
            raise ConnectionError(f"{self._server.settings.mcp}: {_innermost(error)}") from None
        text = "\n".join(part.text if part.type == "text" else f"[{part.type} left out]" for part in result.content)
        text = text or (json.dumps(result.structured_content) if result.structured_content is not None else "")
        return f"Error: {text.removeprefix('Error ')}" if result.is_error else text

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


def _innermost(error: BaseException) -> str:
    return (
        _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else f"{type(error).__name__}: {error}"
    )
