"""What a pod does for itself where a local run has a launcher: the job's files, its packages, and a trainer's ranks."""

import contextlib
import http.client
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import threading
import time
import venv
from pathlib import Path

from kuberl import restarts
from kuberl.cluster.layout import ARCHIVE, CODE_FOLDER
from kuberl.errors import InputError, OutageError
from kuberl.host import default_environment
from kuberl.restarts import Exit
from kuberl.spec import manifest, roles
from kuberl.spec.flags import ServeFlags

_PIP_SECONDS = 3600


def start(flags: ServeFlags) -> tuple[int, str]:
    """`flags.rank` is the pod's index. This process becomes the service, or the parent of the pod's ranks.

    As their parent, it returns the pod's exit status and message.
    """
    assert flags.job and flags.manifest_folder
    spec = manifest.read(flags.job).spec
    unpack(Path(CODE_FOLDER), flags.manifest_folder)
    os.chdir(flags.manifest_folder)
    python = install(spec.code.requirements, Path.home() / "venv") if spec.code.requirements else sys.executable
    count = spec.trainer.ranks_per_replica if flags.role == "trainer" else 1
    env = {**default_environment(flags.role, count, roles.gpus(spec, flags.role)), **os.environ}
    command = [python, "-P", "-m", "kuberl"]
    flags = flags.but(pod=False)
    if count == 1:
        os.execve(python, [*command, *flags.arguments()], env)
    exit_files = Path(tempfile.mkdtemp(dir=Path.home()))
    ranks = {}
    for n in range(count):
        # The first takes the pod's ports.
        own = flags.but(
            rank=flags.rank * count + n,
            http_port=flags.http_port + n,
            port=0 if n else flags.port,
            exit_file=exit_files / str(n),
        )
        rank = ranks[exit_files / str(n)] = subprocess.Popen([*command, *own.arguments()], env=env)
        if n:
            threading.Thread(target=_end_if_frozen, args=(rank, own.host, own.http_port), daemon=True).start()
    return _blamed_exit(ranks)


def unpack(config_map: Path, folder: Path) -> None:
    """A copy, since the kubelet would change the ConfigMap's own files under a running job."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in config_map.glob("*"):
        if path.name == ARCHIVE:
            with tarfile.open(path) as archive:
                for member in archive:
                    target = (folder / member.name).resolve()
                    if not target.is_relative_to(folder.resolve()) or not member.isfile():
                        raise InputError(f"spec.code.configMap: {ARCHIVE} may hold only files, not {member.name!r}")
                    archive.extract(member, folder, set_attrs=False)
        elif path.is_file():
            shutil.copyfile(path, folder / path.name)


def install(requirements: list[str], folder: Path) -> str:
    """A Python with these packages over the image's. pip sees the image's, so it does not fetch torch again."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "image.pth").write_text(
        "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
    )
    python = str(folder / "bin/python")
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-cache-dir", "--", *requirements]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace", timeout=_PIP_SECONDS)
    print(result.stderr, end="", file=sys.stderr)
    if result.returncode:
        # An index that is out of reach may be back for the next pod.
        kind = OutageError if "Retrying" in result.stderr else InputError
        raise kind(f"spec.code.requirements: pip failed:\n{result.stderr.strip()[-2000:]}")
    return python


def _end_if_frozen(rank: subprocess.Popen[bytes], host: str, port: int) -> None:
    """The kubelet probes only the first rank of a pod."""
    answered = None
    limit = restarts.FROZEN_SECONDS
    while answered is None or not restarts.is_frozen(time.monotonic() - answered):
        time.sleep(limit / 30)
        probe = http.client.HTTPConnection(host, port, timeout=limit / 6)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(probe):
            probe.request("GET", "/readyz")
            answered = time.monotonic() if probe.getresponse().status == 200 else answered
    print(f"a rank has not answered for {limit} s", file=sys.stderr)
    rank.kill()


def _blamed_exit(ranks: dict[Path, subprocess.Popen[bytes]]) -> tuple[int, str]:
    """`ranks` are keyed by their exit files. The other ranks end with the pod."""

    def pass_on(*_: object) -> None:
        for rank in ranks.values():
            rank.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    ended: dict[Path, float] = {}
    while True:
        time.sleep(0.05)
        now = time.monotonic()
        ended = {path: ended.get(path, now) for path, rank in ranks.items() if rank.poll() is not None}
        exits = [
            Exit(
                path.name, ranks[path].returncode, path.read_text(errors="replace") if path.exists() else "", now - when
            )
            for path, when in ended.items()
        ]
        if verdict := restarts.judge(exits, len(ranks) - len(exits), 0, 0):
            status = verdict.blamed.status or 0
            return status if status >= 0 else 128 - status, verdict.blamed.message
