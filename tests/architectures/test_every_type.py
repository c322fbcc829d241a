"""Every type that AutoModelForCausalLM knows: `make test-architectures`."""

import re
import shutil
from pathlib import Path

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import architectures


def table():
    """Each type's outcome, as the manual gives it."""
    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = re.findall(r"^\| (Packed|Plain|Refused|Not run)\b.*\|(.*)\|$", text, re.M)
    return {kind: outcome.lower() for outcome, kinds in rows for kind in re.findall("`(.+?)`", kinds)}


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_does_as_the_manual_says(tmp_path, kind):
    result = architectures.examine(tmp_path, kind)
    shutil.rmtree(tmp_path)
    assert result.outcome == table().get(kind), result


def test_nine_in_ten_of_those_that_transformers_runs_are_trained():
    outcomes = [table()[kind] for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    trained = outcomes.count("packed") + outcomes.count("plain")
    assert trained >= 0.9 * (trained + outcomes.count("refused"))
