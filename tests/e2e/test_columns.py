"""A new per-token column touches the code that makes it and the code that reads it, and nothing between them."""

import json

ENGINE_REPORTS_A_COLUMN = """
import numpy as np
from kuberl.rollout.embedded import EmbeddedEngine

generate = EmbeddedEngine.generate

async def with_column(self, request):
    async for new in generate(self, request):
        yield new._replace(columns={"pair": np.array([new.token_ids, new.logprobs], np.float32).T})

EmbeddedEngine.generate = with_column
"""
LOSS_READS_IT = """
import json, pathlib

def loss(logprobs, sampler_logprobs, advantages, **others):
    if "pair" in others:
        assert others["pair"][:, 1].equal(sampler_logprobs)
        with pathlib.Path(__file__).with_name("seen.jsonl").open("a") as seen:
            print(json.dumps(others["pair"].tolist()), file=seen)
    return -advantages * logprobs
"""


def test_a_new_column_goes_from_the_engine_through_the_journal_to_the_loss(project):
    project.write("loss.py", LOSS_READS_IT)
    project.patch = ENGINE_REPORTS_A_COLUMN
    project.train("algorithm.loss={python: 'loss.py:loss'}", "training.steps=2")
    sampled = [
        [token, logprob]
        for rows in project.journal().values()
        for row in rows
        for token, logprob, trained in zip(row["token_ids"], row["logprobs"], row["loss_mask"], strict=True)
        if trained
    ]
    seen = [pair for line in (project.folder / "seen.jsonl").read_text().splitlines() for pair in json.loads(line)]
    assert len(sampled) >= 16 and sorted(seen) == sorted(sampled)
