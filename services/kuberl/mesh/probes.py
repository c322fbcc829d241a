"""/healthz, /readyz and /metrics, over plain HTTP, since a kubelet has no certificate."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from kuberl.telemetry.instruments import exposition


async def open_probes(
    host: str, port: int, labels: dict[str, str], ready: Callable[[], bool], alive: Callable[[], bool] = lambda: True
) -> web.AppRunner:
    """The event loop answers, so a frozen loop fails the probes. Every metric gets `labels`."""

    def route(holds: Callable[[], bool], body: Callable[[], bytes] = bytes) -> Handler:
        async def answer(_: web.Request) -> web.Response:
            return web.Response(status=200 if holds() else 503, body=body(), content_type="text/plain", charset="utf-8")

        return answer

    app = web.Application()
    app.router.add_get("/healthz", route(alive))
    app.router.add_get("/readyz", route(ready))
    app.router.add_get("/metrics", route(lambda: True, lambda: exposition(**labels)))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port, reuse_address=True).start()
    return runner
