"""Holding a finished run to plain transformers."""

from collections import Counter
from pathlib import Path

import torch

from kuberl.runs import checkpoints, origin
from kuberl.runs.export import export
from kuberl.runs.folder import RunFolder
from tests.support import routes, tiny, vision


def _reference(project):
    """How to load one of the run's models, and how to get a journal row's log-probabilities from it."""
    if not (project.run / "media").exists():
        return tiny.plain, tiny.row_logprobs

    def load(folder):
        model = vision.plain(folder)
        model.processor = vision.processor(project.run / "model")  # it has the job's processorArgs
        model.requires_grad_(project.job().spec.model.train_vision)
        for part in (model.model.get_decoder(), model.lm_head):
            part.requires_grad_(True)
        return model

    def of_row(model, row, temperature):
        files = [(project.run / "media" / name).read_bytes() for name in row["media"]]
        found = vision.logprobs(model, row["token_ids"], row["loss_mask"], files, temperature)
        return torch.zeros(len(row["token_ids"])).masked_scatter(torch.tensor(row["loss_mask"]), found)

    return load, of_row


def versions(project):
    """The model at step 0 and at each checkpoint."""
    run, (load, _) = RunFolder(project.run), _reference(project)
    model, models = origin.first_weights(run.job().spec.model, run), {0: load(project.model)}
    for saved in checkpoints.whole(run):
        export(model, saved, project.folder / f"exported-{saved.step}", "float32")
        models[saved.step] = load(project.folder / f"exported-{saved.step}")
    return models


@torch.no_grad()
def assert_sampler_is_exact(project, tolerance=1e-4):
    """Every sampled token has the log-probability that its own version gives it. Needs a checkpoint at every step."""
    models, seen, (_, of_row) = versions(project), set(), _reference(project)
    temperature = project.job().spec.sampling.temperature
    for rows in project.journal().values():
        for row in rows:
            mask, of_token = torch.tensor(row["loss_mask"]), torch.tensor(row["versions"])
            for version in of_token[mask].unique().tolist():
                here = mask & (of_token == version)
                expected = of_row(models[version], row, temperature)[here]
                torch.testing.assert_close(torch.tensor(row["logprobs"])[here], expected, atol=tolerance, rtol=0)
                seen.add(version)
    assert len(seen) > 1


def assert_trained_as_journalled(project):
    """The final model is what plain AdamW makes of the journal, and the metrics say so."""
    load, of_row = _reference(project)
    spec, model = project.job().spec, load(project.model)
    of_row = routes.row_logprobs if spec.algorithm.router_replay else of_row
    taught = spec.algorithm.teacher_coefficient or 1.0
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=spec.training.weight_decay)
    for rows, line in zip(project.journal().values(), project.lines(), strict=True):
        trained = [row for row in rows if row["outcome"] == "trained"]
        loss = tiny.reference_loss(model, trained, spec.sampling.temperature, of_row=of_row, taught=taught)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), spec.training.max_grad_norm)
        assert abs(loss.item() - line["loss"]) < 1e-4
        assert abs(norm.item() - line["grad_norm"]) <= 1e-3 * norm.item()
        optimiser.param_groups[0]["lr"] = line["learning_rate"]
        optimiser.step()
        optimiser.zero_grad()
    first, expected, found = (
        torch.nn.utils.parameters_to_vector(each.parameters())
        for each in (load(project.model), model, load(project.run / "model"))
    )
    # By norm, since Adam magnifies rounding in the few gradients that are almost 0.
    assert (found - expected).norm() < 2e-3 * (expected - first).norm()


@torch.no_grad()
def assert_teachers_are_exact(project):
    """Each sampled token has its task's teacher's log-probability, at temperature 1, and the metrics follow from it."""
    load, of_row = _reference(project)
    teachers = {task.name: task.teacher and load(Path(task.teacher.name)) for task in project.job().spec.tasks}
    for rows, line in zip(project.journal().values(), project.lines(), strict=True):
        gaps = []
        for row in rows:
            if not (teacher := teachers[row["task"]]):
                assert row["teacher_logprobs"] is None
                continue
            mask, found = torch.tensor(row["loss_mask"]), torch.tensor(row["teacher_logprobs"])
            torch.testing.assert_close(found, of_row(teacher, row, 1) * mask, atol=1e-4, rtol=0)
            gaps.append((torch.tensor(row["logprobs"]) - found)[mask])
        assert abs(line["teacher_kl"] - torch.cat(gaps).mean()) < 1e-5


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
