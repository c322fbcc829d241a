"""The Kubernetes client on a kubeconfig that names its server apart from the address. tests/cluster has the rest."""

import datetime
import json
import ssl

import pytest
from aiohttp import web

from kuberl.cluster import api
from kuberl.mesh import identity

POD = {"kind": "Pod", "metadata": {"namespace": "ns", "name": "p"}}
LONG_LINE = "é" * 3_000_000


async def execute(request):
    socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
    await socket.prepare(request)
    output = json.dumps(request.query.getall("command"), ensure_ascii=False).encode()
    outcome = {"reason": "NonZeroExitCode", "details": {"causes": [{"reason": "ExitCode", "message": "2"}]}}
    for message in [*(bytes([1, byte]) for byte in output), b"\x02oops", b"\x03" + json.dumps(outcome).encode()]:
        await socket.send_bytes(message)
    await socket.close()
    return socket


async def log(request):
    return web.Response(text=f"{LONG_LINE}\nfollow={request.query['follow']}\n")


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    now = datetime.datetime.now(datetime.UTC)
    keys = tmp_path / "keys"
    identity.issue(identity.new_authority(now), "api", now, datetime.timedelta(days=1)).write(keys)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys / "tls.crt", keys / "tls.key")
    app = web.Application()
    app.add_routes(
        [web.get("/api/v1/namespaces/ns/pods/p/exec", execute), web.get("/api/v1/namespaces/ns/pods/p/log", log)]
    )
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server = {
        "server": f"https://127.0.0.1:{runner.addresses[0][1]}",
        "certificate-authority": str(keys / "ca.crt"),
        "tls-server-name": identity.server_name("api"),
    }
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": server}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setattr("kubernetes.aio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "config"))
    async with api.connect("test") as connected:
        yield connected
    await runner.cleanup()


async def test_a_command_keeps_its_words_streams_and_status(cluster):
    words = ["kuberl", "a b&c=é"]
    status, output, errors = await cluster.execute(POD, "main", words)
    assert (status, json.loads(output), errors) == (2, words, "oops")


async def test_a_log_line_may_be_long(cluster):
    assert [line async for line in cluster.log_lines(POD, "main", None, follow=True)] == [LONG_LINE, "follow=true"]
    assert await cluster.get("Pod", "ns", "absent") is None
