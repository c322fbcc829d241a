"""What a pod does for itself where a local run has a launcher: the job's files, its packages, and a trainer's ranks."""

import argparse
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
import threading
import time
import venv
from pathlib import Path
from typing import NoReturn

from kuberl.cluster.layout import ARCHIVE, CODE_FOLDER
from kuberl.errors import CRASHED, InputError, OutageError
from kuberl.host import default_environment
from kuberl.spec import manifest, roles

_PIP_SECONDS = 3600
FROZEN_SECONDS = 60


def start(args: argparse.Namespace) -> NoReturn:
    """`args.rank` is the pod's index. This process becomes the service, or the parent of the pod's ranks."""
    spec = manifest.read(args.job).spec
    unpack(Path(CODE_FOLDER), args.manifest_folder)
    os.chdir(args.manifest_folder)
    python = install(spec.code.requirements, Path.home() / "venv") if spec.code.requirements else sys.executable
    ranks = spec.trainer.ranks_per_replica if args.role == "trainer" else 1
    env = {**default_environment(args.role, ranks, roles.gpus(spec, args.role)), **os.environ}
    command = [python, "-P", "-m", "kuberl", *(word for word in sys.argv[1:] if word != "--pod")]
    if ranks == 1:
        os.execve(python, command, env)
    # The first takes the pod's ports.
    places = (
        [f"--rank={args.rank * ranks + n}", f"--http-port={args.http_port + n}", f"--port={0 if n else args.port}"]
        for n in range(ranks)
    )
    children = [subprocess.Popen([*command, *place], env=env) for place in places]
    for n, child in enumerate(children[1:], 1):
        threading.Thread(target=_end_if_frozen, args=(child, args.host, args.http_port + n), daemon=True).start()
    os._exit(_first_exit(children))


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
    while answered is None or time.monotonic() - answered < FROZEN_SECONDS:
        time.sleep(FROZEN_SECONDS / 30)
        probe = http.client.HTTPConnection(host, port, timeout=FROZEN_SECONDS / 6)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(probe):
            probe.request("GET", "/readyz")
            answered = time.monotonic() if probe.getresponse().status == 200 else answered
    print(f"a rank has not answered for {FROZEN_SECONDS} s", file=sys.stderr)
    rank.kill()


def _first_exit(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The pod's exit status. Its end takes the other ranks with it."""

    def pass_on(*_: object) -> None:
        for rank in ranks:
            rank.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    while not (ended := [status for rank in ranks if (status := rank.poll()) is not None]):
        time.sleep(0.05)
    # A rank that was killed is the cause, and one that then crashed only the effect.
    status = min(ended, key=lambda each: each == CRASHED)
    return status if status >= 0 else 128 - status
