"""Reward models that have no chat template. tests/e2e/test_recipes.py has one that does."""

import asyncio

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from kuberl.errors import InputError
from kuberl.reward import classifier
from kuberl.spec.tasks import Reward
from tests.support import tiny


async def test_an_encoder_scores_each_pair_as_it_would_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(classifier, "BATCH_TOKENS", 100)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    config = AutoConfig.for_model("bert", vocab_size=tiny.VOCABULARY, id2label={0: "bad", 1: "good"}, **sizes)
    torch.manual_seed(0)
    model, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny.tokenizer(None)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"here\.args\.label: name the class to score"):
        classifier.Classifier(Reward(model=str(tmp_path)), "here")
    (grader := classifier.Classifier(Reward(model=str(tmp_path), args={"label": "good"}), "here")).load(gpu=False)
    pairs = [(f"question {n}", "ab " * (n * 7 % 11) + str(n)) for n in range(20)]
    found = await asyncio.gather(*(grader.grade({"prompt": prompt, "response": reply}) for prompt, reply in pairs))
    expected = [model(**tokenizer(*pair, return_tensors="pt")).logits.softmax(-1)[0, 1].item() for pair in pairs]
    assert [each["score"] for each in found] == pytest.approx(expected, abs=1e-4) and len(set(expected)) == 20
