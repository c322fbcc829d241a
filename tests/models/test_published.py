"""A published model's real configuration and weights. It downloads 270 MB."""

import torch

from kuberl.models import forward, loading, trial
from kuberl.models.attention import Packed, PrefixGroup
from kuberl.spec.model import Model
from tests.support import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def test_what_the_trial_finds_holds_for_the_real_weights():
    built = loading.pretrained(Model(name=MODEL), torch.float32)
    assert trial.path_of(built).packs
    token_ids = torch.randint(1000, 2000, (30,), generator=torch.Generator().manual_seed(0))
    packed = Packed([PrefixGroup(10, (10, 10))], torch.device("cpu"))
    found = forward.logits(built, forward.hidden_states(built, token_ids, packed.positions, packed))[20:]
    expected = tiny.plain(MODEL)(torch.cat([token_ids[:10], token_ids[20:]])[None]).logits[0, 10:]
    torch.testing.assert_close(found.log_softmax(-1), expected.log_softmax(-1), atol=1e-3, rtol=0)
