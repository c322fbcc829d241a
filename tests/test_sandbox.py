"""What confined code can and cannot do. Every file, listener and process that it is aimed at is the test's own."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest

from kuberl.executions import Sandbox, SandboxLostError, Waits
from kuberl.mesh.identity import Identity, server_name
from kuberl.v1.lease_pb2 import Lease
from kuberl.v1.sandbox_pb2 import Limits, OpenFolder
from kuberl.v1.sandbox_pb2_grpc import SandboxStub
from tests.support.jobs import alive, until
from tests.support.services import Mesh

LIMITS = {"seconds": 60, "memory_bytes": 512 << 20, "processes": 8, "disk_bytes": 8 << 20, "output_bytes": 10_000}


def blocking_stub(folder, address):
    identity = Identity.read(folder)
    credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
    options = {
        "grpc.ssl_target_name_override": server_name("sandbox"),
        "grpc.enable_http_proxy": 0,
        "grpc.max_reconnect_backoff_ms": 1000,
    }
    return SandboxStub(grpc.secure_channel(address, credentials, list(options.items())))


class Service:
    def __init__(self, mesh, address, scratch):
        self.mesh, self.address, self.scratch = mesh, address, scratch
        self.stub = blocking_stub(mesh.folder / "coordinator", address)

    def open(self, lease_seconds=600, **limits):
        lease = Lease(id=os.urandom(8).hex(), seconds=lease_seconds)
        self.stub.Open(OpenFolder(lease=lease, limits=Limits(**LIMITS | limits)))
        box = Sandbox(self.mesh.folder / "environment", self.address, lease.id, Waits())
        box.lease, box.python = lease, lambda code, **options: box.run(["python", "-c", code], **options)
        return box


def serve(folder):
    (scratch := folder / "scratch").mkdir()
    mesh = Mesh(folder)
    with mesh.process("sandbox", "none", os.environ | {"TMPDIR": str(scratch), "SECRET": "s3cret"}) as address:
        yield Service(mesh, address, scratch)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    yield from serve(tmp_path_factory.mktemp("sandbox"))


@pytest.fixture
def box(service):
    return service.open()


def test_ordinary_programs_work(box):
    code = """
import asyncio, concurrent.futures, shutil, sqlite3, subprocess, sys, tempfile, numpy, helper
shutil.copy2("lib/data", tempfile.mkdtemp())
sqlite3.connect("db").execute("create table t (a)")
asyncio.run(asyncio.sleep(0))
print(concurrent.futures.ThreadPoolExecutor(2).submit(numpy.ones(3).sum).result(), helper.WORD, input())
print(subprocess.check_output(["wc", "-c", "lib/data"], text=True), end="", file=sys.stderr)
sys.exit(3)
"""
    result = box.python(code, stdin="é\n", files={"helper.py": "WORD = 'a'", "lib/data": b"\0\1"})
    assert (result.stdout, result.stderr, result.exit_code, result.limit) == ("3.0 a é\n", "2 lib/data\n", 3, None)
    assert (
        box.run("touch x && cp x y && mv y lib && python -c 'import py_landlock; print(1)' | cat; ls lib").stdout
        == "1\ndata\ny\n"
    )
    assert box.run("ls", scratch=True).stdout == "" and box.run(["no-such-program"]).exit_code == 127
    assert (
        box.run("wc -c", stdin="x" * 3_000_000).stdout == "3000000\n"
        and box.run("true", stdin="x" * 3_000_000).exit_code == 0
    )


def test_it_reaches_no_file_outside_its_folder(service, box, tmp_path):
    secret, other = tmp_path / "secret", service.open()
    secret.write_text("s3cret")
    before = secret.stat()
    neighbour = other.run("echo s3cret > note; pwd").stdout.strip()
    attempts = [
        f"open({str(path)!r}).read()" for path in (secret, f"{neighbour}/note", service.mesh.folder / "sandbox/tls.key")
    ]
    attempts += [
        "open(f'/proc/{os.getppid()}/environ').read()",
        f"os.listdir({str(tmp_path)!r})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        f"os.open({str(secret)!r}, os.O_RDONLY | os.O_TRUNC)",
        f"os.truncate({str(secret)!r}, 0)",
        f"os.remove({str(secret)!r})",
        f"os.link({str(secret)!r}, 'hard')",
        f"os.symlink({str(secret)!r}, 'soft') or open('soft').read()",
    ]
    for attempt in attempts:
        result = box.python(f"import os; print({attempt})")
        assert result.exit_code == 1 and "Errno" in result.stderr and "Errno 2]" not in result.stderr, attempt
    box.python(f"import os; os.chmod({str(secret)!r}, 0); os.utime({str(secret)!r}, (1, 1))")
    assert box.run("true", files={"soft": "overwritten"}).exit_code == 127
    assert (secret.stat().st_mode, secret.stat().st_mtime, secret.read_text()) == (
        before.st_mode,
        before.st_mtime,
        "s3cret",
    )
    assert box.run(["env"]).stdout == ""


def test_it_reaches_no_listener(box):
    with tempfile.TemporaryDirectory() as folder:
        for family, kind, address in (
            (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/stream"),
            (socket.AF_UNIX, socket.SOCK_DGRAM, f"{folder}/datagram"),
        ):
            with socket.socket(family, kind) as listener:
                listener.bind(address)
                listener.listen() if kind == socket.SOCK_STREAM else None
                listener.setblocking(False)
                reach = listener.accept if kind == socket.SOCK_STREAM else lambda listener=listener: listener.recv(9)
                use = f"s.connect({listener.getsockname()!r}); s.send(b'hello')"
                for make in (f"socket({family:d}, {kind:d})", f"socketpair({family:d}, {kind:d})[0]"):
                    assert box.python(f"from socket import *; s = {make}; {use}").exit_code == 1
                with pytest.raises(BlockingIOError):
                    reach()
                # The same code, unconfined, does get through.
                subprocess.run(
                    [sys.executable, "-c", f"from socket import *; s = socket({family:d}, {kind:d}); {use}"], check=True
                )
                assert reach()


def test_it_cannot_signal_another_process(box):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        assert "PermissionError" in box.python(f"import os; os.kill({bystander.pid}, 9)").stderr
        assert bystander.poll() is None
        bystander.kill()


def test_limits(service, box):
    assert service.open(seconds=0.5).python("while True: pass").limit == "seconds"
    assert "MemoryError" in box.python("bytearray(600 << 20)").stderr
    together = "import os, time; os.fork(); os.fork(); a = b'x' * (200 << 20); time.sleep(60)"
    assert box.python(together).limit == "memory"
    flood = box.run("yes")
    assert (flood.limit, len(flood.stdout)) == ("outputBytes", 10_000)
    forks = (
        "import os, time\nfor n in range(99):\n    try: os.fork() or time.sleep(60)\n"
        "    except BlockingIOError: break\nprint(n)"
    )
    assert box.python(forks).stdout == "7\n"
    for filler in (
        "for n in range(99): open(str(n), 'wb').write(bytes(1 << 20))",
        "for n in range(9999): open(str(n), 'w')",
        (
            "import tempfile, time; fs = [tempfile.TemporaryFile() for _ in range(9)]; "
            "[f.write(bytes(1 << 20)) for f in fs]; time.sleep(60)"
        ),
    ):
        assert box.python(filler).limit == "disk" and box.run("ls").stdout == ""


DAEMON = (
    "import os, time\nif os.fork() == 0:\n    os.setsid()\n    os.fork() and os._exit(0)\n"
    "    open('pid.new', 'w').write(str(os.getpid())); os.rename('pid.new', 'pid')\n"
    "    time.sleep(600)\nwhile not os.path.exists('pid'): pass\n"
)


def test_nothing_outlives_its_execution(box):
    assert box.python(DAEMON).exit_code == 0
    assert not alive(int(box.run("cat pid").stdout))


def test_a_time_limit_ends_a_command_and_its_background_child(box):
    # The child holds the output open, so waiting for its end would take ten minutes.
    assert box.run("sleep 600 & echo $! > pid; sleep 600", seconds=2).limit == "seconds"
    assert not alive(int(box.run("cat pid").stdout))


async def start_daemon(box):
    folder = Path(box.run("pwd").stdout.strip())
    running = asyncio.create_task(box.arun(["python", "-c", f"{DAEMON}time.sleep(600)"]))
    await asyncio.to_thread(until, (folder / "pid").exists)
    return folder, int((folder / "pid").read_text()), running


async def test_nothing_outlives_a_lease_that_is_not_renewed(service):
    dropped, kept = service.open(), service.open(lease_seconds=5)
    service.stub.Renew(Lease(id=kept.lease.id, seconds=600))
    folder, pid, running = await start_daemon(dropped)
    service.stub.Renew(Lease(id=dropped.lease.id, seconds=5))
    with pytest.raises(SandboxLostError, match="the lease has ended"):
        await running
    assert not alive(pid)
    until(lambda: not folder.exists())
    assert kept.run("true").exit_code == 0


async def test_nothing_outlives_a_service_that_is_killed(tmp_path):
    for service in serve(tmp_path):
        _, pid, running = await start_daemon(service.open())
        (process,) = [each for each in psutil.Process().children() if str(tmp_path) in " ".join(each.cmdline())]
        os.killpg(process.pid, signal.SIGKILL)
        with pytest.raises(SandboxLostError):
            await running
        until(lambda service=service: not any(service.scratch.iterdir()))
        assert not alive(pid)


def test_its_own_certificate_lets_it_call_nobody(service):
    stub = blocking_stub(service.mesh.folder / "sandbox", service.address)
    with pytest.raises(grpc.RpcError) as caught:
        stub.Renew(Lease(id="a"), timeout=30)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE


def test_without_landlock_it_refuses_unless_told_by_name(project):
    # A filter around the whole command makes the kernel look like one that has no Landlock.
    hide = (
        "import errno, os, sys, pyseccomp as s; f = s.SyscallFilter(s.ALLOW); "
        "f.add_rule(s.ERRNO(errno.ENOSYS), 444); f.load()"
    )
    project.command = [
        sys.executable,
        "-c",
        f"{hide}; os.execv(sys.executable, [sys.executable, '-m', 'kuberl', *sys.argv[1:]])",
    ]
    project.rows("train.jsonl", [{"prompt": "?", "test_list": ["assert f() == 1"]}])
    project.rows("replies.jsonl", [{"row": 0, "completion": "f = lambda: 1"}])
    project.manifest(tasks=[project.task(rewards=[{"builtin": "code"}])])
    assert "set sandbox.unconfined" in project.kuberl("score", "job.yaml", "replies.jsonl", status=2).stderr
    assert (
        '"reward": 1.0' in project.kuberl("score", "job.yaml", "replies.jsonl", "--set=sandbox.unconfined=true").stdout
    )
