"""The comparison at start-up, on a published model's real weights. It downloads 720 MB."""

import pytest
import torch

from kuberl.models import loading
from kuberl.spec.model import Model
from kuberl.trainer.learner import Learner
from tests.support import ranks
from tests.support.jobs import Project

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@torch.no_grad()
def test_rounding_in_bfloat16_does_not_fail_a_sound_model():
    built = loading.pretrained(Model(name=MODEL), torch.bfloat16)
    draws = torch.randint(built.config.vocab_size, (8, 7), generator=torch.Generator().manual_seed(0))
    draws[4:] %= 20  # control tokens, on which it is the most sensitive
    rounded = [loading.packed_gap(built, token_ids) for token_ids in draws]
    with loading.computing_in_float32(built):
        widened = [loading.packed_gap(built, token_ids) for token_ids in draws]
    assert max(widened) < loading.MOST_PACKED_GAP / 2 and max(rounded) > 100 * loading.MOST_PACKED_GAP
    assert {each.dtype for each in built.parameters()} == {torch.bfloat16}


def starts(device, spec):
    return Learner(spec, device).shard_bytes


@pytest.mark.parametrize("settings", [[], ["model.lora={}"]])
def test_a_sharded_trainer_in_bfloat16_accepts_it(tmp_path, settings):
    spec = Project(tmp_path, MODEL).job("model.dtype=bfloat16", "trainer.processes=2", *settings).spec
    assert sum(ranks.run(tmp_path / "ranks", 2, starts, spec)) == 2 * 361_821_120
