"""Mutual TLS between pods for clients that know nothing of it. They speak plain HTTP to a port of their own pod."""

import asyncio
import contextlib
import functools
import logging
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from kuberl.mesh.identity import server_name
from kuberl.mesh.waiting import first_of

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


def server_context(identity: Path) -> ssl.SSLContext:
    """It takes up a renewed certificate at the next handshake."""

    def renew(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = _current(identity, ssl.PROTOCOL_TLS_SERVER)

    context = _current(identity, ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = renew
    return context


class Tunnels:
    def __init__(self, identity: Path, role: str) -> None:
        """The other end must prove that it has this role."""
        self._identity = identity
        self._role = role
        self._servers: dict[str, asyncio.Task[asyncio.Server]] = {}

    async def local_url(self, url: str) -> str:
        """An http URL on loopback that leads to this https one."""
        far = urlsplit(url)
        if far.netloc not in self._servers:
            carry = functools.partial(self._carry, far.hostname, far.port)
            self._servers[far.netloc] = asyncio.create_task(asyncio.start_server(carry, LOOPBACK, 0, backlog=4096))
        server = await asyncio.shield(self._servers[far.netloc])
        return f"http://{LOOPBACK}:{server.sockets[0].getsockname()[1]}{far.path}"

    async def close(self) -> None:
        for server in await asyncio.gather(*self._servers.values()):
            server.close()

    async def _carry(
        self, host: str | None, port: int | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer):
            try:
                context = _current(self._identity, ssl.PROTOCOL_TLS_CLIENT)
                far = await asyncio.open_connection(host, port, ssl=context, server_hostname=server_name(self._role))
            except OSError as error:
                log.info("the %s at %s cannot be reached: %s", self._role, host, error)
                return
            with contextlib.closing(far[1]):
                await first_of(_copy(reader, far[1]), _copy(far[0], writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


def _current(identity: Path, side: ssl._SSLMethod) -> ssl.SSLContext:
    # The kubelet renews all three files by swapping one link.
    certificate = (identity / "tls.crt").resolve()
    return _context(certificate.parent, certificate.read_bytes(), side)


@functools.lru_cache(4)
def _context(folder: Path, certificate: bytes, side: ssl._SSLMethod) -> ssl.SSLContext:
    """`certificate` only keys the cache."""
    context = ssl.SSLContext(side)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(folder / "ca.crt")
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context
