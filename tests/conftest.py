import os
import socket
import subprocess
from pathlib import Path

import pytest

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or a client without keys would ask the cloud for some
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    from tests.support.jobs import Project

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    made = Project(tmp_path, tiny_model)
    yield made
    made.close()


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    """A tiny model with a long context for each style of template."""
    from tests.support import templates, tiny

    return {
        style: tiny.save(tmp_path_factory.mktemp(style), chat=chat, max_position_embeddings=4096)
        for style, chat in templates.STYLES.items()
    }


@pytest.fixture(scope="session")
def vision_models(tmp_path_factory):
    from tests.support import vision

    return {kind: vision.save(tmp_path_factory.mktemp(kind), kind) for kind in vision.RECIPES}


def public_data(name):
    path = Path(os.environ.get("KUBERL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs $KUBERL_TEST_DATA/{name}")
    return path


@pytest.fixture(scope="session")
def gsm8k():
    return public_data("gsm8k/test.jsonl").parent


@pytest.fixture(scope="session")
def humaneval():
    return public_data("humaneval/HumanEval.jsonl.gz")


@pytest.fixture
async def stage(project, chat_models):
    from tests.support.stage import Stage

    project.model = chat_models["chatml"]
    made = Stage(project)
    yield made
    await made.close()


@pytest.fixture
def server(stage):
    """Starts a program that listens on the port that it is given."""
    from tests.support.jobs import until

    started = []

    def start(python, script):
        started.append(subprocess.Popen([python, script, str(port := stage.mesh.port())]))

        def listening():
            assert started[-1].poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        until(listening)
        return f"http://127.0.0.1:{port}"

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def openenv_python():
    python = Path(__file__).parents[1] / ".venv-openenv/bin/python"
    if not os.access(python, os.X_OK):
        pytest.skip("needs OpenEnv, which `make test` installs apart since it pins an older MCP SDK")
    return python
