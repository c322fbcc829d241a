"""/healthz, /readyz and /metrics, over plain HTTP, since a kubelet has no certificate."""

import asyncio
import time
from collections.abc import Callable, Sequence

import aiohttp
from aiohttp import web

from kuberl.telemetry.instruments import exposition

_SIBLING_SECONDS = 3


async def open_probes(
    host: str,
    port: int,
    labels: dict[str, str],
    ready: Callable[[], bool],
    alive: Callable[[], bool] = lambda: True,
    siblings: Sequence[str] = (),
) -> web.AppRunner:
    """The event loop answers, so a frozen loop fails the probes. Every metric gets `labels`.

    A pod is scraped at one port, so /metrics also gives the metrics of the `siblings`, the pod's other processes.
    """
    opened = time.monotonic()

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(status=200 if alive() else 503)

    async def readyz(request: web.Request) -> web.Response:
        """With `?after=N`, a process that is still loading after N seconds counts as ready."""
        after = request.query.get("after", "")
        has_waited = after.isdecimal() and time.monotonic() - opened > float(after)
        return web.Response(status=200 if ready() or has_waited else 503)

    async def metrics(_: web.Request) -> web.Response:
        theirs = await asyncio.gather(*map(_metrics_of, siblings))
        return web.Response(body=exposition(labels, theirs), content_type="text/plain", charset="utf-8")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port, reuse_address=True).start()
    return runner


async def _metrics_of(address: str) -> str:
    """Nothing, for a process that is starting or frozen."""
    timeout = aiohttp.ClientTimeout(_SIBLING_SECONDS)
    try:
        async with aiohttp.request(
            "GET", f"http://{address}/metrics", timeout=timeout, raise_for_status=True
        ) as answer:
            return await answer.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""
