import dataclasses
import json

import pyarrow.parquet as pq
import pytest

from kuberl.episodes import Episode, GroupId
from kuberl.errors import InputError, SupersededError
from kuberl.runs import checkpoints, journal, lines
from kuberl.runs.folder import RunFolder
from kuberl.samples import SampleBuilder


def batch(step):
    tokens = SampleBuilder()
    tokens.add_given([1, 2])
    tokens.add_sampled([3, 4], [-0.5, -0.25], step - 1)
    group, sequence = GroupId("t", 0, step), tokens.build()
    trained = Episode(
        group, 0, [sequence, sequence], [{"role": "user", "content": "é"}], "stop", 1.0, {"a": 1.0}, advantage=0.5
    )
    return journal.Batch(
        step, [trained, Episode(group, 1, [sequence], [], "error", None, error="lost")], {"learning_rate": 0.1}
    )


def plain(value):
    return json.dumps(dataclasses.asdict(value), default=lambda array: [str(array.dtype), array.tolist()])


def test_a_journalled_step_reads_back_and_cannot_be_written_twice(tmp_path):
    run = RunFolder(tmp_path)
    journal.write(run, batch(1))
    with pytest.raises(FileExistsError):
        journal.write(run, dataclasses.replace(batch(2), step=1))
    assert plain(journal.read(run, 1)) == plain(batch(1))
    assert [path.name for path in run.journal.iterdir()] == ["step-000001.parquet"]


def test_pruning_remembers_what_was_settled(tmp_path):
    run = RunFolder(tmp_path)
    for step in range(1, 5):
        journal.write(run, batch(step))
    for through in (1, 3):
        journal.prune(run, through)
    assert run.journalled_steps() == [4]
    assert journal.settled(run) == {GroupId("t", 0, row) for row in range(1, 5)}
    assert pq.read_table(run.journal)["outcome"].to_pylist() == ["trained", "trained", "failed"]


def test_a_line_cut_short_is_written_over(tmp_path):
    (tmp_path / "log").write_text('{"step": 1}\n{"step": 2, "rew')
    assert lines.read(tmp_path / "log") == [{"step": 1}]
    lines.LineWriter(tmp_path / "log", lambda: None).append({"step": 2})
    assert (tmp_path / "log").read_text() == '{"step": 1}\n{"step": 2}\n'


def test_a_writer_that_wakes_up_after_its_fence_cannot_add_a_line(tmp_path):
    def frozen_while_another_takes_over():
        lines.LineWriter(tmp_path / "log", lambda: None).append({"step": 1, "by": "new"})

    lines.LineWriter(tmp_path / "log", frozen_while_another_takes_over).append({"step": 1, "by": "old"})
    assert lines.read(tmp_path / "log") == [{"step": 1, "by": "new"}]


def test_only_whole_checkpoints_count_and_the_log_says_why(tmp_path, caplog):
    run = RunFolder(tmp_path)
    for step in (5, 10, 20, 30):
        (staged := checkpoints.staging(run, step, 1)).mkdir(parents=True)
        (staged / "shard").write_bytes(b"12345")
        if step < 30:
            checkpoints.commit(run, staged, step, step, "float32", checkpoints.checksums(staged.iterdir()))
    (run.checkpoints / "step-000020/shard").write_bytes(b"12")
    assert [saved.step for saved in checkpoints.whole(run)] == [5, 10]
    checkpoints.tidy(run)
    checkpoints.prune(run, 1)
    assert "shard has 2 of its 5 bytes" in caplog.text and "never finished" in caplog.text
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["damaged-step-000020", "step-000010"]


def test_each_start_claims_a_higher_incarnation(tmp_path):
    run = RunFolder(tmp_path)
    assert [run.claim(role) for role in ("trainer", "coordinator", "trainer")] == [1, 1, 2]
    run.check_newest("trainer", 2)
    with pytest.raises(SupersededError):
        run.check_newest("trainer", 1)


def test_a_run_binds_its_settings_and_rows_from_its_first_step(project):
    run = RunFolder(project.run)
    run.open(project.job("algorithm.groupSize=2"), project.folder, {"letters": "a"})
    run.open(project.job(), project.folder, {"letters": "b"})
    for step in (1, 2):
        journal.write(run, batch(step))
    for overrides, digest, message in [
        (["algorithm.groupSize=2"], "b", "spec.algorithm.groupSize: 4 -> 2"),
        (["training.steps=1"], "b", "already reached step 2"),
        ([], "c", "its rows have changed"),
    ]:
        with pytest.raises(InputError, match=message):
            run.open(project.job(*overrides), project.folder, {"letters": digest})
    assert run.job() == project.job()


def test_other_folders_and_newer_formats_are_left_alone(project):
    with pytest.raises(InputError, match="holds something other than a run"):
        RunFolder(project.folder).open(project.job(), project.folder, {})
    project.write("run/run.json", '{"format": 2, "kuberl_version": "9.0"}')
    with pytest.raises(InputError, match=r"written by KubeRL 9\.0"):
        RunFolder(project.run).open(project.job(), project.folder, {})
