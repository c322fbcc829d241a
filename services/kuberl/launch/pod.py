"""What a pod does for itself where a local run has a launcher: the job's files, its packages, and a trainer's ranks.

Colocated replicas run beside the ranks.
"""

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
from collections.abc import Collection, Iterator
from pathlib import Path

from kuberl import restarts
from kuberl.cluster.layout import ARCHIVE, CODE_FOLDER, COLOCATED_PORT, ROLLOUT_IDENTITY
from kuberl.errors import STOPPED, InputError, OutageError
from kuberl.host import default_environment
from kuberl.restarts import Exit
from kuberl.spec import manifest, roles
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import JobSpec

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
    command = [python, "-P", "-m", "kuberl"]
    services = list(_services(flags.but(pod=False), spec))
    if len(services) == 1:
        os.execve(python, [*command, *services[0][0].arguments()], services[0][1])
    exit_files = Path(tempfile.mkdtemp(dir=Path.home()))
    started = {}
    for n, (service, env) in enumerate(services):
        ready_file = exit_files / f"{n}.ready"
        own = service.but(http_port=flags.http_port + n, exit_file=exit_files / str(n), ready_file=ready_file)
        own = own if n else own.but(siblings=len(services) - 1)
        process = started[exit_files / str(n)] = subprocess.Popen([*command, *own.arguments()], env=env)
        if n:
            watched = (process, own.host, own.http_port, ready_file)
            threading.Thread(target=_end_if_frozen, args=watched, daemon=True).start()
    return _blamed_exit(started, replicas=list(started)[spec.trainer.ranks_per_replica :])


def _services(flags: ServeFlags, spec: JobSpec) -> Iterator[tuple[ServeFlags, dict[str, str]]]:
    """The pod's processes, each with its environment. The first takes the pod's ports."""
    count = spec.trainer.ranks_per_replica if flags.role == "trainer" else 1
    hosts_replicas = flags.role == "trainer" and spec.rollout.colocate
    flags = flags.but(turns=Path.home() / "turns") if hosts_replicas else flags
    env = {**default_environment(flags.role, count, roles.gpus(spec, flags.role)), **os.environ}
    for n in range(count):
        yield flags.but(rank=flags.rank * count + n, port=0 if n else flags.port), env
    rollout = spec.rollout
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(spec.trainer.gpus)))).split(",")
    for n in range(rollout.replicas if hosts_replicas else 0):
        own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[n * rollout.gpus :][: rollout.gpus])} if rollout.gpus else {}
        env = {
            **default_environment("rollout", rollout.replicas, rollout.gpus),
            **os.environ,
            **own,
            **rollout.plain_env,
        }
        yield flags.but(role="rollout", rank=n, port=COLOCATED_PORT + n, identity=Path(ROLLOUT_IDENTITY)), env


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


def _end_if_frozen(rank: subprocess.Popen[bytes], host: str, port: int, ready_file: Path) -> None:
    """The kubelet probes only the first rank of a pod."""
    answered = None
    limit = restarts.FROZEN_SECONDS
    while answered is None or not restarts.is_frozen(time.monotonic() - answered):
        time.sleep(limit / 30)
        if answered is None and ready_file.exists():
            answered = time.monotonic()
        probe = http.client.HTTPConnection(host, port, timeout=limit / 6)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(probe):
            probe.request("GET", "/readyz")
            answered = time.monotonic() if probe.getresponse().status == 200 else answered
    print(f"a rank has not answered for {limit} s", file=sys.stderr)
    rank.kill()


def _blamed_exit(ranks: dict[Path, subprocess.Popen[bytes]], replicas: Collection[Path] = ()) -> tuple[int, str]:
    """`ranks` are keyed by their exit files, and include the colocated `replicas`. The others end with the pod."""
    told = threading.Event()

    def pass_on(*_: object) -> None:
        told.set()
        for rank in ranks.values():
            rank.terminate()

    signal.signal(signal.SIGTERM, pass_on)
    ended: dict[Path, float] = {}
    while True:
        time.sleep(0.05)
        now = time.monotonic()
        # A replica that leaves as it should must not cut short the trainer's checkpoint.
        expected = (0, STOPPED) if told.is_set() else (0,)
        ranks = {path: each for path, each in ranks.items() if path not in replicas or each.poll() not in expected}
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
