import os

import pytest

from tests.cluster import kube


@pytest.fixture(scope="session")
def disk():
    """Installs the chart. Only a cluster that is named for it is ever touched."""
    if "KUBERL_TEST_KUBECONFIG" not in os.environ:
        pytest.skip("needs a cluster: run `make test-cluster`")
    kube.make_namespace(kube.SYSTEM)
    kube.install()
    return kube.Disk()


@pytest.fixture
def space(disk):
    made = kube.Space(disk)
    yield made
    made.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when == "call" and (space := item.funcargs.get("space")):
        report.sections.append(("the cluster", space.describe()))
    return report
