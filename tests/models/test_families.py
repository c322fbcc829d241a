"""The families that matter most, through trainer, sync, engine, checkpoint and export."""

import pytest

from tests.support import architectures
from tests.support.architecture_settings import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_rightly_on_its_path(tmp_path, family):
    kind, settings, path = FAMILIES[family]
    result = architectures.examine(tmp_path, kind, **settings)
    assert result.outcome == path, result.detail
