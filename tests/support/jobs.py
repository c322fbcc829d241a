"""A user's folder with a small job in it, and the command line run on it."""

import contextlib
import json
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import yaml

from kuberl.spec import manifest
from tests.support import forked

REWARDS = '''
import pathlib, time

def letters(completion):
    """The share of lower-case letters. It waits while the run has as many steps as the file `hold` says."""
    here = pathlib.Path(__file__).parent
    while True:
        try:
            if len((here / "run/metrics.jsonl").read_text().splitlines()) < int((here / "hold").read_text()):
                break
        except FileNotFoundError:
            break
        time.sleep(0.05)
    return {"score": sum("a" <= char <= "z" for char in completion) / max(len(completion), 1), "chars": len(completion)}
'''


def pretend_gpus(count, gibibytes):
    """A patch under which the machine seems to have these. Nothing can compute on them."""
    return f"""
from kuberl import host
host.visible_gpus, host.gpu_memory = lambda: list(map(str, range({count}))), lambda index: {gibibytes} << 30
"""


def until(condition, seconds=240, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family_memory(process):
    """Bytes, with its descendants'. Pages that processes share are divided among them."""
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))


def own_memory(process):
    """Resident bytes, less mapped files: those are shared, and come and go with the page cache."""
    memory = process.memory_info()
    return memory.rss - memory.shared


class Project:
    def __init__(self, folder, model):
        self.folder, self.run, self.path, self.model = folder, folder / "run", folder / "job.yaml", model
        self.command = None  # set it to start each command afresh, as a user would
        self.patch = ""  # code that injects a fault
        self.uri = None  # in place of the folder `run`
        self._started, self._frozen = [], []
        self.write("rewards.py", REWARDS)
        self.rows("train.jsonl", [{"prompt": f"question number {n}" + "?" * (n % 5), "answer": n} for n in range(12)])
        self.manifest()

    def task(self, name="letters", **settings):
        rewards = [{"python": "rewards.py:letters", "timeoutSeconds": 600}]
        return {"name": name, "data": {"path": "train.jsonl"}, "rewards": rewards} | settings

    def manifest(self, **sections):
        spec = {
            "model": {"name": str(self.model)},
            "tasks": [self.task()],
            "algorithm": {"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 0},
            "sampling": {"temperature": 0.7, "maxNewTokens": 8},
            "training": {"steps": 3, "learningRate": 1e-3},
        } | sections
        job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "test"}, "spec": spec}
        return self.write("job.yaml", yaml.safe_dump(job, sort_keys=False))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{name}.new").write_text(text)
        return (self.folder / f"{name}.new").replace(self.folder / name)

    def rows(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def job(self, *overrides):
        return manifest.load(self.path, overrides)

    def hold_at(self, step):
        """Rewards wait once this many steps are done, which holds the run still. None lets it go."""
        self.write("hold", str(10**9 if step is None else step))

    def kuberl(self, *args, status=0):
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            process = self._spawn(args, stdout.name, stderr.name)
            try:
                result = subprocess.CompletedProcess(args, process.wait(), stdout.read(), stderr.read())
            finally:
                process.kill()
        assert result.returncode == status, result.stderr + self.logs()
        return result

    def train(self, *overrides, status=0):
        return self.kuberl(*self._run_args(overrides), status=status)

    def start(self, *overrides, stderr=None):
        return self.launch(*self._run_args(overrides), stderr=stderr)

    def launch(self, *args, stderr=None):
        log = self.write("launcher.log", "")
        self._started.append(self._spawn(args, log, stderr or log))
        return self._started[-1]

    def _spawn(self, args, stdout, stderr):
        if not self.command:
            return forked.Command(list(map(str, args)), self.folder, self.patch, stdout, stderr)
        with Path(stdout).open("a") as out, Path(stderr).open("a") as err:
            return subprocess.Popen([*self.command, *map(str, args)], cwd=self.folder, stdout=out, stderr=err)

    def wait_for(self, condition):
        def check():
            ended = self._started[-1].poll() is not None
            met = condition()
            assert met or not ended, self.logs()
            return met

        return until(check)

    def finish(self, status=0):
        assert self._started[-1].wait(300) == status, self.logs()

    def _run_args(self, overrides):
        return ["run", "job.yaml", "--dir", self.uri or self.run.name, *(f"--set={override}" for override in overrides)]

    def lines(self, name="metrics.jsonl"):
        text = (self.run / name).read_text() if (self.run / name).exists() else ""
        return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]

    def journal(self):
        paths = sorted(self.run.glob("journal/step-*.parquet"))
        return {int(path.stem[5:]): pq.read_table(path).to_pylist() for path in paths}

    def pids(self):
        listed = json.loads((self.run / "processes.json").read_text())
        return {f"{entry['role']}-{entry['index']}": entry["pid"] for entry in listed}

    def get(self, name, path):
        """One of a service's HTTP pages, or None if it does not give it."""
        listed = json.loads((self.run / "processes.json").read_text())
        url = next((each["metrics_url"] for each in listed if f"{each['role']}-{each['index']}" == name), None)
        with contextlib.suppress(OSError):
            return url and urllib.request.urlopen(url.replace("/metrics", path), timeout=1).read().decode()
        return None

    def is_ready(self, name):
        return self.get(name, "/readyz") is not None

    def log(self, name):
        return (self.run / "logs" / f"{name}.log").read_text()

    def logs(self):
        paths = [*self.folder.glob("launcher.log"), *sorted(self.run.glob("logs/*"))]
        return "".join(f"\n--- {path.name}\n{path.read_text()[-3000:]}" for path in paths)

    def freeze(self, pid):
        self._frozen.append(psutil.Process(pid))
        self._frozen[-1].suspend()

    def close(self):
        # A service ends when its launcher does, but only if it is running.
        for frozen in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                frozen.kill()
        for process in self._started:
            process.kill()
            process.wait()
