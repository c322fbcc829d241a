import subprocess
from pathlib import Path

import yaml

ROOT, TESTS = Path(__file__).parents[2], Path(__file__).with_name("alert-tests.yaml")


def test_every_alert_fires_and_clears():
    rules = yaml.safe_load((ROOT / "charts/kuberl/files/alerts.yaml").read_text())["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules] == [test["name"] for test in yaml.safe_load(TESTS.read_text())["tests"]]
    command = [ROOT / ".cache/promtool/usr/bin/promtool", "test", "rules", TESTS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
