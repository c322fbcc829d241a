import os
import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def _in_a_closed_network():
    if not os.environ.get("KUBERL_TEST_NODES"):
        pytest.skip("needs the nodes of tests/launchers/network.sh; run `make test-slurm` or `make test-ray`")
    os.environ.pop("GLOO_SOCKET_IFNAME")  # the other suites keep to loopback by it


@pytest.fixture
def project(project):
    project.command = [sys.executable, "-P", "-m", "kuberl"]
    return project
