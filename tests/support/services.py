"""Single services, in this process or in one of their own."""

import contextlib
import datetime
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc

from kuberl.mesh import identity
from kuberl.mesh.client import connect
from kuberl.mesh.node import Node, Placement
from kuberl.spec.flags import ServeFlags
from kuberl.spec.roles import ROLES
from kuberl.v1.coordinator_pb2 import SequenceLengths
from tests.support.jobs import until


class Mesh:
    def __init__(self, folder):
        now = datetime.datetime.now(datetime.UTC)
        self.folder, self.authority, self._held = folder, identity.new_authority(now), []
        for role in (*ROLES, identity.OBSERVER):
            identity.issue(self.authority, role, now, datetime.timedelta(days=1)).write(folder / role)
        self.coordinator_port = self.port()

    def port(self):
        """Kept bound, as the launcher does, so that nothing else is given it."""
        self._held.append(held := socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return held.getsockname()[1]

    def node(self, role, index=0):
        port = self.coordinator_port if role == "coordinator" else 0
        coordinator = f"127.0.0.1:{self.coordinator_port}"
        return Node(Placement(role, f"{role}-{index}", "127.0.0.1", port, self.port(), coordinator, self.folder / role))

    def link(self, caller, role, address, incarnation=0):
        return connect(identity.Identity.read(self.folder / caller), role, address, incarnation)

    @contextlib.contextmanager
    def telling_lengths(self, longest, images=False):
        """As much of a coordinator as a role on a GPU, or vLLM with a vision tower, needs in order to start."""
        keys, server = identity.Identity.read(self.folder / "coordinator"), grpc.server(ThreadPoolExecutor(1))
        lengths = SequenceLengths(expected=longest, longest=longest, images=images).SerializeToString()
        methods = {"GetLengths": grpc.unary_unary_rpc_method_handler(lambda *_: lengths)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("kuberl.v1.Coordinator", methods)])
        credentials = grpc.ssl_server_credentials([(keys.key, keys.certificate)])
        server.add_secure_port(f"127.0.0.1:{self.coordinator_port}", credentials)
        server.start()
        try:
            yield
        finally:
            server.stop(None).wait()

    @contextlib.contextmanager
    def process(self, role, job, env=None, patch=""):
        """`kuberl serve`, with no coordinator to talk to. `patch` is code that runs first. Yields its address."""
        port, http_port, log = self.port(), self.port(), self.folder / f"{role}.log"
        flags = ServeFlags(role, job=job, identity=self.folder / role, port=port, http_port=http_port)
        flags = flags.but(coordinator=f"127.0.0.1:{self.coordinator_port}", exit_with_stdin=True)
        command = [sys.executable, "-c", f"{patch}\nfrom kuberl.cli.main import main\nmain()", *flags.arguments()]

        def ready():
            assert child.poll() is None, log.read_text()
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{http_port}/readyz", timeout=5)

        with (
            log.open("w") as output,
            subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as child,
        ):
            until(ready, 500)  # vLLM with two workers takes minutes on a slow machine
            yield f"127.0.0.1:{port}"
