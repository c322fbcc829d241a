"""Calling another service."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import grpc

from kuberl.errors import SupersededError
from kuberl.mesh.identity import Identity, server_name
from kuberl.telemetry import logs

INCARNATION_HEADER = "kuberl-incarnation"
EPISODE_HEADER = "kuberl-episode"
MAX_MESSAGE_BYTES = 64 << 20

# Both ends ping, so that a frozen or cut-off peer is noticed even in the middle of a long call.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class PeerError(Exception):
    """A call failed. Trying again, perhaps elsewhere, may help."""

    def __init__(self, code: grpc.StatusCode, detail: str) -> None:
        super().__init__(f"{code.name}: {detail}")
        self.code = code
        # The member that failed, once a router knows it.
        self.role = ""
        self.replica = ""

    @property
    def lost(self) -> bool:
        """Whether the peer went away, as opposed to answering with an error."""
        return self.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)

    @property
    def cut_off(self) -> bool:
        """Whether the peer went away after it had the call, so that the call may be the cause."""
        return self.lost and "failed to connect" not in str(self)


@dataclass(frozen=True)
class Link:
    """A channel to one process. DNS is not polled, so there is no balancing behind a name."""

    channel: grpc.aio.Channel
    identity: Identity  # a renewed certificate needs a new channel
    incarnation: int
    address: str

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (INCARNATION_HEADER, str(self.incarnation)), (EPISODE_HEADER, quote(logs.EPISODE.get())[:1000])

    async def close(self) -> None:
        await self.channel.close(None)


def connect(identity: Identity, role: str, address: str, incarnation: int = 0) -> Link:
    options = (
        *CHANNEL_OPTIONS,
        ("grpc.ssl_target_name_override", server_name(role)),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        ("grpc.service_config_disable_resolution", 1),
    )
    credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
    return Link(grpc.aio.secure_channel(address, credentials, options), identity, incarnation, address)


@contextmanager
def calling() -> Iterator[None]:
    """Turns every way in which a gRPC call can fail into PeerError or SupersededError."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.ABORTED:
            raise SupersededError(error.details()) from None
        raise PeerError(error.code(), error.details() or "") from None
    except grpc.aio.UsageError as error:
        raise PeerError(grpc.StatusCode.CANCELLED, str(error)) from None
    except asyncio.CancelledError:
        # gRPC also raises this when the channel was closed under the call.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise PeerError(grpc.StatusCode.CANCELLED, "the channel was closed") from None
