"""All that a release offered is still offered. Never edit a release's file: add a later one beside it."""

from pathlib import Path

import pytest

from tests.support.surface import surface

RELEASES = sorted((Path(__file__).parent / "data/releases").glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_setting_command_flag_proto_chart_value_and_metric_is_still_there(release):
    offered = set(release.read_text().splitlines())
    assert {line.split()[0] for line in offered} == {"setting", "command", "proto", "chart", "metric"}
    assert sorted(offered - surface()) == []
