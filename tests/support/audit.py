"""Holding a finished run to plain transformers."""

from collections import Counter

import torch

from kuberl.runs import checkpoints, origin
from kuberl.runs.export import export
from kuberl.runs.folder import RunFolder
from tests.support import tiny


def versions(project):
    """The model at step 0 and at each checkpoint."""
    run = RunFolder(project.run)
    model, models = origin.first_weights(run.job().spec.model, run), {0: tiny.plain(project.model)}
    for saved in checkpoints.whole(run):
        export(model, saved, project.folder / f"exported-{saved.step}", "float32")
        models[saved.step] = tiny.plain(project.folder / f"exported-{saved.step}")
    return models


@torch.no_grad()
def assert_sampler_is_exact(project, tolerance=1e-4):
    """Every sampled token has the log-probability that its own version gives it. Needs a checkpoint at every step."""
    models, seen = versions(project), set()
    temperature = project.job().spec.sampling.temperature
    for rows in project.journal().values():
        for row in rows:
            mask, of_token = torch.tensor(row["loss_mask"]), torch.tensor(row["versions"])
            for version in of_token[mask].unique().tolist():
                here = mask & (of_token == version)
                expected = tiny.logprobs(models[version], row["token_ids"], temperature)[here]
                torch.testing.assert_close(torch.tensor(row["logprobs"])[here], expected, atol=tolerance, rtol=0)
                seen.add(version)
    assert len(seen) > 1


def assert_trained_as_journalled(project):
    """The final model is what plain AdamW makes of the journal, and the metrics say so."""
    spec, model = project.job().spec, tiny.plain(project.model)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=spec.training.weight_decay)
    for rows, line in zip(project.journal().values(), project.lines(), strict=True):
        loss = tiny.reference_loss(model, [r for r in rows if r["outcome"] == "trained"], spec.sampling.temperature)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), spec.training.max_grad_norm)
        assert abs(loss.item() - line["loss"]) < 1e-4
        assert abs(norm.item() - line["grad_norm"]) <= 1e-3 * norm.item()
        optimiser.param_groups[0]["lr"] = line["learning_rate"]
        optimiser.step()
        optimiser.zero_grad()
    first, expected, found = (
        torch.nn.utils.parameters_to_vector(each.parameters())
        for each in (tiny.plain(project.model), model, tiny.plain(project.run / "model"))
    )
    # By norm, since Adam magnifies rounding in the few gradients that are almost 0.
    assert (found - expected).norm() < 2e-3 * (expected - first).norm()


def assert_replay_gives_the_same_bits(project):
    project.kuberl("replay", project.run, "--dir=replayed")
    first, second = (folder / "model/model.safetensors" for folder in (project.run, project.folder / "replayed"))
    assert first.read_bytes() == second.read_bytes()
    assert [line["grad_norm"] for line in project.lines("../replayed/metrics.jsonl")] == [
        line["grad_norm"] for line in project.lines()
    ]


def assert_each_row_once(project, rows, epochs, group_size):
    journal = project.journal()
    assert [line["step"] for line in project.lines()] == list(journal) == list(range(1, len(journal) + 1))
    counts = Counter((row["epoch"], row["row"]) for step in journal.values() for row in step)
    assert counts == {(epoch, row): group_size for epoch in range(epochs) for row in range(rows)}
