import os
from pathlib import Path

import pytest

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, tiny_model):
    from tests.support.jobs import Project

    made = Project(tmp_path, tiny_model)
    yield made
    made.close()


@pytest.fixture(scope="session")
def gsm8k():
    folder = Path(os.environ.get("KUBERL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")) / "gsm8k"
    if not folder.is_dir():
        pytest.skip("needs GSM8K's train.jsonl and test.jsonl in $KUBERL_TEST_DATA/gsm8k")
    return folder
