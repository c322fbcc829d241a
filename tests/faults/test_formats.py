"""A run folder in format 1, which must open for good. Never write it again: add a later one beside it."""

import shutil
from pathlib import Path

import pytest
import torch

from kuberl.runs import checkpoints, journal
from kuberl.runs.folder import RunFolder
from tests.support import audit, tiny
from tests.support.jobs import Project

STORED = Path(__file__).parents[1] / "data/format-1"


@pytest.fixture
def project(tmp_path):
    """It stopped with three steps journalled and the second saved, in a folder that is not this one."""
    made = Project(tmp_path, tmp_path / "model")
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return made


@pytest.mark.parametrize("trainer", ["{}", "{processes: 4, parallelism: {replicate: 2, context: 2}}"])
def test_a_run_of_format_1_is_read_and_goes_on(project, trainer):
    run, before = RunFolder(project.run), project.journal()
    assert (run.state().format, [saved.step for saved in checkpoints.whole(run)], list(before)) == (1, [2], [1, 2, 3])
    assert [episode.reward for episode in journal.read(run, 3).episodes] == [row["reward"] for row in before[3]]

    project.train("training.epochs=1", f"trainer={trainer}")
    assert "replayed step 3" in project.log("trainer-0") and before.items() <= project.journal().items()
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 3, 6]
    audit.assert_each_row_once(project, rows=12, epochs=1, group_size=4)
    audit.assert_trained_as_journalled(project)


def test_a_run_of_format_1_is_exported_replayed_and_started_from(project):
    # These commands go by the recorded paths, so they are put where the folder now is.
    for recorded in (project.run / "job.yaml", project.run / "run.json"):
        recorded.write_text(recorded.read_text().replace("/home/user/project", str(project.folder)))
    project.kuberl("export", "run", "--to=exported")
    project.kuberl("replay", "run", "--dir=replayed")
    for replayed, line in zip(project.lines("../replayed/metrics.jsonl"), project.lines(), strict=True):
        assert (replayed["loss"], replayed["grad_norm"]) == pytest.approx((line["loss"], line["grad_norm"]), 1e-3, 1e-6)
    project.kuberl("export", "replayed", "--step=2", "--to=again")
    first, stored, again = (
        torch.nn.utils.parameters_to_vector(tiny.plain(project.folder / name).parameters())
        for name in ("model", "exported", "again")
    )
    assert (stored - again).norm() < 2e-3 * (stored - first).norm()

    project.kuberl("run", "job.yaml", "--dir=next", "--set=model.from.run=./run", "--set=training.steps=1")
    base = torch.nn.utils.parameters_to_vector(tiny.plain(project.folder / "next/base").parameters())
    assert torch.equal(base, stored)
