"""A run in an emulator of Google Cloud Storage. That ignores preconditions, so a proxy holds writes to them."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from urllib.parse import quote

import pytest

from tests.support import audit
from tests.support.jobs import until
from tests.support.store import Proxy


@pytest.fixture
def emulator(monkeypatch):
    """Its address. The client is kept from looking for credentials, which would ask a metadata server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=runs", "--quiet"]
    with subprocess.Popen([sys.executable, "-m", "gcp_storage_emulator", "start", *flags]) as server:
        try:
            with socket.socket() as probe:
                until(lambda: not probe.connect_ex(("127.0.0.1", port)))
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", url := f"http://127.0.0.1:{port}")
            monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
            monkeypatch.setenv("NO_GCE_CHECK", "True")
            yield url
        finally:
            server.kill()


def test_a_run_in_a_bucket(project, emulator, monkeypatch):
    def with_preconditions(request, forward):
        if "ifGenerationMatch=0" not in request.path:
            return forward()
        name = json.loads(re.search(rb"^\{.*\}", request.body, re.MULTILINE)[0])["name"]
        with one_at_a_time:
            return 412 if forward(f"/storage/v1/b/runs/o/{quote(name, safe='')}")[0] == 200 else forward()

    one_at_a_time = threading.Lock()
    # fsspec reads its variables as it is imported, which the process that jobs are forked from has done already.
    project.patch = "import fsspec.config\nfsspec.config.set_conf_env(fsspec.config.conf)"
    project.manifest(training={"epochs": 1, "learningRate": 1e-3}, checkpoint={"everySteps": 2, "keep": 1})
    with Proxy(emulator, with_preconditions) as proxy:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
        project.uri, fetched = "gs://runs/first", project.run
        project.run = project.folder / "runs/gs-runs-first"
        project.hold_at(3)
        project.start()
        project.wait_for(lambda: (project.run / "processes.json").exists() and "saved" in project.log("trainer-0"))
        os.kill(project.pids()["trainer-0"], signal.SIGKILL)
        project.hold_at(None)
        project.finish()
        assert "going on from gs://" in project.log("trainer-0")
        fetch = f"import fsspec; fsspec.filesystem('gs').get('runs/first/', '{fetched}/', recursive=True)"
        subprocess.run(
            [sys.executable, "-c", fetch], check=True, env=os.environ | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        )
    project.run = fetched
    audit.assert_each_row_once(project, rows=12, epochs=1, group_size=4)
    audit.assert_trained_as_journalled(project)
