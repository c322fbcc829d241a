import json
import logging

import pytest

from kuberl.coordinator.phases import PhaseTimer
from kuberl.inspection import charts
from kuberl.runner.state import PhaseCounts
from kuberl.runs.folder import RunFolder
from kuberl.telemetry import instruments, logs
from tests.support.journals import MARKUP, write_run


@pytest.fixture
def episodes(project):
    write_run(project, RunFolder(project.run))
    return lambda *flags, **options: project.kuberl("episodes", "run", *flags, **options)


def test_episodes_are_chosen(episodes):
    def chosen(*flags):
        return [json.loads(line)["episode_id"][10:] for line in episodes("--json", *flags).stdout.splitlines()]

    assert chosen("--task=letters") == ["2/0", "2/1", "1/0", "1/1"]
    assert chosen("--step=1", "--min-reward=1") == ["1/1"]
    assert chosen("--max-reward=0", "--limit=1") == ["2/0"]
    assert chosen("--ending=stop") == ["2/1", "1/1"]
    assert chosen("--outcome=failed") == []
    assert "did you mean 'letters'" in episodes("--task=leters", status=2).stderr
    assert "has steps 1 to 2" in episodes("--step=3", status=2).stderr


def test_trained_tokens_are_marked_and_a_reply_cannot_drive_the_terminal(episodes):
    text = episodes("--step=1").stdout
    assert "│ <|im_start|>assistant\n│ ⟦step 1⟧" in text
    assert "\x1b" not in text and "\\x1b[2J \\u27e7 é⟧" in text
    spans = json.loads(episodes("--json", "--ending=stop", "--limit=1").stdout)["sequences"][0]
    assert [span["text"] for span in spans if span["trained"]] == [MARKUP]


def test_damage_is_named_and_the_report_does_without(episodes, project):
    with (project.run / "journal/step-000002.parquet").open("r+b") as file:
        file.seek(40)
        file.write(bytes(200))
    assert "step-000002.parquet: damaged" in episodes(status=2).stderr
    (project.run / "journal/step-000002.parquet").write_bytes(b"PAR1")
    assert "step-000002.parquet: damaged" in episodes(status=2).stderr
    assert "step 1" in project.kuberl("report", "run", "--to=-").stdout
    assert "is a folder" in project.kuberl("report", "run", "--to=.", status=2).stderr
    assert "Groups      2 trained" in project.kuberl("status", "run").stdout
    (project.run / "metrics.jsonl").write_text("oops\n")
    assert "metrics.jsonl: damaged; remove the line 'oops'" in project.kuberl("status", "run", status=2).stderr


def test_a_wait_is_shared_out_by_where_the_episodes_stand():
    now = [0.0]
    timer, one, other = PhaseTimer(lambda: now[0]), [], []
    counts = PhaseCounts(timer.set_episodes)
    with counts.during(one, "environment"), counts.during(other, "reward"):
        now[0] += 2
        with counts.during(one, "generation"):
            now[0] += 4
            timer.trainer_begins("training")
            now[0] += 10
            timer.trainer_begins(None)
    timer.set_wait(None, syncing=True)
    now[0] += 5
    assert timer.totals() == {"environment": 1, "reward": 3, "generation": 2, "training": 10, "sync": 5}


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-3, -3), (0.113, 0.65), (-1e-9, 2e-9), (1, 1e12), (5, 5 + 1e-13)])
def test_an_axis_spans_its_values(low, high):
    ticks = charts.ticks(low, high)
    assert 2 <= len(ticks) <= 9 and ticks[0] <= low and high <= ticks[-1] * (1 + 1e-9)


def test_labels_from_users_code_are_bounded(monkeypatch):
    monkeypatch.setattr(instruments.Metric, "ALL", [])
    metric = instruments.Metric("counter", "kuberl_test_total", "For a test.", "score")
    for number in range(1000):
        metric(f'"\n{number}').inc()
    series = [
        line for line in instruments.exposition({"rljob": "a"}).decode().splitlines() if line.startswith(metric.name)
    ]
    assert len(series) == 201 and series[-1] == 'kuberl_test_total{rljob="a",score="other"} 800.0'


def test_a_json_log_line_is_one_line_with_its_context(monkeypatch):
    monkeypatch.setattr(logs, "FIELDS", {"job": "a", "role": "reward", "step": 3})
    token = logs.EPISODE.set("t/0/1/2")
    line = logs._Json().format(logging.LogRecord("kuberl.x", logging.INFO, "", 0, "two\n%s", ("lines",), None))
    logs.EPISODE.reset(token)
    assert json.loads(line).items() >= (logs.FIELDS | {"episode": "t/0/1/2", "message": "two\nlines"}).items()
    assert "\n" not in line and logs.readable(line).endswith("INFO kuberl.x: episode t/0/1/2: two\nlines")


def test_time_outs_show_and_the_reports_header_agrees_with_its_bar(episodes, project):
    line = project.lines()[0] | {"episodes": 4, "reward_timeouts": 4, "phase_seconds": {"reward": 1}}
    steps = [line | {"step": 1, "phase_seconds": {"training": 9}}, line | {"step": 2}]
    project.rows("run/metrics.jsonl", steps)
    said = project.kuberl("status", "run").stdout
    assert "8 gradings passed their timeoutSeconds" in said and "reward. Gradings run into" in said
    page = project.kuberl("report", "run", "--to=-").stdout
    assert "training. Raise" in page and "training 90%" in page and "training 90.0%" in page
    assert "Calls and trouble" in page
