"""A run folder in format 1, which must open for good. Never write it again: add a later one beside it."""

import shutil
from pathlib import Path

from kuberl.runs import checkpoints, journal
from kuberl.runs.folder import RunFolder
from tests.support import audit
from tests.support.jobs import Project

STORED = Path(__file__).parents[1] / "data/format-1"


def test_a_run_of_format_1_is_read_and_goes_on(tmp_path):
    """It stopped with three steps journalled and the second saved, in a folder that is not this one."""
    project = Project(tmp_path, tmp_path / "model")
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run, before = RunFolder(project.run), project.journal()
    assert (run.state().format, [saved.step for saved in checkpoints.whole(run)], list(before)) == (1, [2], [1, 2, 3])
    assert [episode.reward for episode in journal.read(run, 3).episodes] == [row["reward"] for row in before[3]]

    project.train("training.epochs=1")
    assert "replayed step 3" in project.log("trainer-0") and before.items() <= project.journal().items()
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 3, 6]
    audit.assert_each_row_once(project, rows=12, epochs=1, group_size=4)
    audit.assert_trained_as_journalled(project)
