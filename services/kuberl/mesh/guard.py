"""The interceptor on every gRPC method: authorisation by role, fencing by incarnation, and metrics."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import unquote

import grpc

from kuberl.mesh.client import EPISODE_HEADER, INCARNATION_HEADER
from kuberl.mesh.identity import OBSERVER
from kuberl.spec.roles import ROLES
from kuberl.telemetry import logs, metrics

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# Who may call what. A method that is not listed is closed to all.
CALLERS: dict[str, Collection[str]] = {
    "/kuberl.v1.Coordinator/Heartbeat": set(ROLES) - {"sandbox"},
    "/kuberl.v1.Coordinator/NextOrder": ["trainer"],
    "/kuberl.v1.Coordinator/GetModel": ["rollout"],
    "/kuberl.v1.Coordinator/GetLengths": ["trainer", "rollout", "teacher"],
    "/kuberl.v1.Coordinator/Status": [OBSERVER],
    "/kuberl.v1.Broadcast/Publish": ["trainer"],
    "/kuberl.v1.Rollout/Generate": ["coordinator"],
    "/kuberl.v1.Rollout/Load": ["broadcast"],
    "/kuberl.v1.Rollout/Update": ["broadcast"],
    "/kuberl.v1.Teacher/Score": ["coordinator"],
    "/kuberl.v1.Reward/Score": ["coordinator"],
    **{
        f"/kuberl.v1.Environment/{method}": ["coordinator"]
        for method in ("Describe", "Open", "Renew", "CallTool", "Step", "RunAgent", "Finish", "GetDelay")
    },
    "/kuberl.v1.Sandbox/Open": ["coordinator"],
    "/kuberl.v1.Sandbox/Renew": ["coordinator"],
    "/kuberl.v1.Sandbox/Execute": ["environment", "reward"],
}
# Health and reflection need only a certificate of this job.
_OPEN_TO_MEMBERS = ("/grpc.health.v1.Health/", "/grpc.reflection.")


class RefusedError(Exception):
    """Raised by a method to end its call with this status."""

    def __init__(self, code: grpc.StatusCode, detail: str) -> None:
        super().__init__(detail)
        self.code = code


def caller_role(context: Context) -> str:
    return b"".join(context.auth_context().get("x509_common_name", [])).decode()


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._newest: dict[str, int] = {}

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        method = details.method
        if handler is None or method.startswith(_OPEN_TO_MEMBERS):
            return handler

        async def single(request: Any, context: Context) -> Any:
            async with self._serving(method, context):
                return await (handler.unary_unary or handler.stream_unary)(request, context)

        async def streamed(request: Any, context: Context) -> AsyncIterator[Any]:
            serve = handler.unary_stream or handler.stream_stream
            async with self._serving(method, context), aclosing(serve(request, context)) as replies:
                async for reply in replies:
                    yield reply

        if handler.stream_stream:
            return handler._replace(stream_stream=streamed)
        if handler.unary_stream:
            return handler._replace(unary_stream=streamed)
        return handler._replace(stream_unary=single) if handler.stream_unary else handler._replace(unary_unary=single)

    @asynccontextmanager
    async def _serving(self, method: str, context: Context) -> AsyncIterator[None]:
        started = time.monotonic()
        code = grpc.StatusCode.OK
        try:
            self._admit(method, context)
            yield
        except (asyncio.CancelledError, GeneratorExit):
            code = grpc.StatusCode.CANCELLED
            raise
        except RefusedError as refusal:
            code = refusal.code
            await context.abort(code, str(refusal))
        except Exception as error:
            log.exception("%s failed", method)
            code = grpc.StatusCode.INTERNAL
            await context.abort(code, f"{type(error).__name__}: {error}"[:2000])
        finally:
            name = method.removeprefix("/kuberl.v1.")
            metrics.RPC_REQUESTS.begin([name], ("INTERNAL", "UNAVAILABLE"))
            metrics.RPC_REQUESTS(name, code.name).inc()
            metrics.RPC_SECONDS(name).observe(time.monotonic() - started)

    def _admit(self, method: str, context: Context) -> None:
        role = caller_role(context)
        if role not in CALLERS.get(method, ()):
            raise RefusedError(grpc.StatusCode.PERMISSION_DENIED, f"{role} may not call {method}")
        headers = dict(tuple(context.invocation_metadata() or ()))
        logs.EPISODE.set(unquote(headers.get(EPISODE_HEADER, "")))
        incarnation = int(headers.get(INCARNATION_HEADER, 0))
        newest = self._newest[role] = max(self._newest.get(role, 0), incarnation)
        # 0 is a role that claims none, or a process that has yet to learn its own.
        if 0 < incarnation < newest:
            raise RefusedError(grpc.StatusCode.ABORTED, f"{role} {incarnation} was replaced by {role} {newest}")
