"""Runs that live in a real S3-compatible store."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from upath import UPath

from kuberl.runs import files, lines
from kuberl.runs.folder import RunFolder
from tests.support import audit
from tests.support.store import KEY, Proxy, Store


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("shared") / "store") as store:
        yield store


def through(proxy, store, name):
    options = {"key": store.env["AWS_ACCESS_KEY_ID"], "secret": store.env["AWS_SECRET_ACCESS_KEY"]}
    return UPath(f"s3://runs/team/{name}", endpoint_url=proxy.url, use_listings_cache=False, **options)


def test_a_long_log_is_written_in_linear_time_and_can_be_read_meanwhile(shared, monkeypatch, tmp_path):
    def count(request, forward):
        sent.append(len(request.body))
        return forward()

    sent = []
    monkeypatch.setattr(lines, "PIECE_BYTES", 500)
    with Proxy(shared.env["AWS_ENDPOINT_URL"], count) as proxy:
        path = through(proxy, shared, "log") / "metrics.jsonl"
        writer, reader, found = lines.LineWriter(path, lambda: None), lines.LineReader(path), []
        every = [{"step": step, "text": "x" * 100} for step in range(50)]
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(lambda: list(map(writer.append, every)))
            while not writing.done():
                found += reader.read_new()
            writing.result()
        assert found + reader.read_new() == every == lines.read(path)
        assert sum(sent) < 8 * len(lines.encode(every)) and files.read(path) != lines.encode(every)
        shared.client.get("runs/team/log/", f"{tmp_path}/", recursive=True)
        assert lines.read(tmp_path / "metrics.jsonl") == every

        newer = lines.LineWriter(path, lambda: None)
        for each, step in ((newer, 50), (writer, -100), (newer, 51)):
            each.append({"step": step})
        assert [line["step"] for line in lines.read(path)] == list(range(52))
        lines.fold(path)
        assert files.read(path) == lines.encode([*every, {"step": 50}, {"step": 51}])


@pytest.mark.parametrize(("status", "lands"), [(500, True), (409, False)])
def test_a_conditional_write_whose_answer_is_an_error_is_still_ours(shared, status, lands):
    def spoil_each_first(request, forward):
        if "If-None-Match" not in request.headers or request.path in spoilt:
            return forward()
        spoilt.add(request.path)
        assert not lands or forward()[0] == 200
        return status

    spoilt = set()
    with Proxy(shared.env["AWS_ENDPOINT_URL"], spoil_each_first) as proxy:
        run = RunFolder(through(proxy, shared, status))
        assert [run.claim("trainer") for _ in range(2)] == [1, 2]
        files.create(run.path / "step", b"ours")
        with pytest.raises(FileExistsError):
            files.create(run.path / "step", b"theirs")
        assert files.read(run.path / "step") == b"ours" and len(spoilt) == 3


@pytest.mark.parametrize("outage", [15, pytest.param(120, marks=pytest.mark.exhaustive)])
def test_a_run_in_a_store_survives_deaths_and_an_outage_and_is_exported_replayed_and_branched(
    project, monkeypatch, outage
):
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
        project.hold_at(None)
        store.restart(after=outage)
        project.finish()
        assert len(client.glob("runs/team/first/incarnations/*")) == 4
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
        project.kuberl("replay", project.uri, "--dir=s3://runs/team/again")
        assert (project.folder / "out/model.safetensors").read_bytes() == final
        assert client.cat("runs/team/again/model/model.safetensors") == final

        project.uri = "s3://runs/team/second"
        project.train("model.from={run: first, step: 16, restore: all}", "trainer.processes=1")
        client.get("runs/team/second/", f"{project.folder}/second/", recursive=True)
        project.run = project.folder / "second"
        audit.assert_each_row_once(project, rows=12, epochs=3, group_size=4)
        audit.assert_trained_as_journalled(project)

        project.uri = "s3://runs/another-team/run"
        assert "AWS_ACCESS_KEY_ID" in project.train(status=2).stderr
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        project.uri = "s3://absent/run"
        assert "no such bucket" in project.train(status=2).stderr
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "AWS_SECRET_ACCESS_KEY" in project.train(status=2).stderr
    assert "cannot reach the store" in project.train(status=1).stderr
