"""Runs that live in a real S3-compatible store."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from kuberl.runs import files, lines
from tests.support import audit
from tests.support.store import Store


def test_a_log_can_be_read_while_it_is_replaced(tmp_path, monkeypatch):
    with Store(tmp_path / "store") as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        path = files.locate("s3://runs/busy") / "metrics.jsonl"
        writer, reader, found = lines.LineWriter(path, lambda: None), lines.LineReader(path), []
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(lambda: [writer.append({"step": step}) for step in range(60)])
            while not writing.done():
                found += reader.read_new()
            writing.result()
        assert [line["step"] for line in found + reader.read_new()] == list(range(60))


def test_a_run_in_a_store_survives_deaths_and_an_outage_and_is_exported_replayed_and_branched(project, monkeypatch):
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1},
        training={"epochs": 3, "learningRate": 1e-3},
        evaluation={"tasks": [project.task()]},
        checkpoint={"everySteps": 4, "keep": 2},
        trainer={"processes": 2},
        broadcast={"transport": "storage"},
    )
    with Store(project.folder / "store") as store:
        client = store.client
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        project.uri, local = "s3://runs/team/first", project.folder / "runs/s3-runs-team-first"
        project.run, fetched = local, project.run
        project.hold_at(5)
        project.start()
        for victim, step in (("trainer-1", 4), ("coordinator-0", 8)):
            project.wait_for(
                lambda step=step: client.exists(f"runs/team/first/checkpoints/step-{step:06d}/checkpoint.json")
            )
            os.kill(project.pids()[victim], signal.SIGKILL)
            project.hold_at(step + 6)
        store.restart()
        project.hold_at(None)
        project.finish()
        assert "by storage" in project.log("broadcast-0") and "going on from s3://" in project.log("trainer-0")
        assert {path.name for path in local.iterdir()} == {".lock", ".live.json", "logs", "processes.json"}
        assert "is complete" in project.train().stderr

        client.get("runs/team/first/", f"{fetched}/", recursive=True)
        project.run = fetched
        assert sorted(path.name for path in fetched.glob("checkpoints/*")) == ["step-000016", "step-000018"]
        assert 0 < len(list(fetched.glob("weights/*"))) <= 2
        audit.assert_each_row_once(project, rows=12, epochs=3, group_size=4)
        audit.assert_trained_as_journalled(project)

        final = (fetched / "model/model.safetensors").read_bytes()
        project.kuberl("export", project.uri, "--to=out")
        project.kuberl("replay", project.uri, "--dir=s3://runs/again")
        assert (project.folder / "out/model.safetensors").read_bytes() == final
        assert client.cat("runs/again/model/model.safetensors") == final

        project.uri = "s3://runs/team/second"
        project.train("model.from={run: first, step: 16, restore: all}", "trainer.processes=1")
        client.get("runs/team/second/", f"{project.folder}/second/", recursive=True)
        project.run = project.folder / "second"
        audit.assert_each_row_once(project, rows=12, epochs=3, group_size=4)
        audit.assert_trained_as_journalled(project)

        project.uri = "s3://absent/run"
        assert "no such bucket" in project.train(status=2).stderr
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "AWS_SECRET_ACCESS_KEY" in project.train(status=2).stderr
    assert "cannot reach the store" in project.train(status=1).stderr
