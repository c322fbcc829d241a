import json
import os
import shutil
import statistics
import zipfile
from pathlib import Path

import pytest
import yaml
from huggingface_hub import hf_hub_download

from tests.cluster.kube import until
from tests.support import audit, vision

REWARDS = """
import helpers

def score(completion):
    import kuberl_test_extra
    return {"score": helpers.letters(completion), "extra": kuberl_test_extra.VALUE}
"""


@pytest.fixture(autouse=True)
def _context(disk, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", os.environ["KUBERL_TEST_KUBECONFIG"])


def wheel(folder):
    path, info = folder / "kuberl_test_extra-1-py3-none-any.whl", "kuberl_test_extra-1.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("kuberl_test_extra.py", "VALUE = 7")
        archive.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: kuberl_test_extra\nVersion: 1\nRequires-Dist: torch\n"
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path.name


def test_a_submitted_job_brings_its_files_and_packages(space, project):
    """Also: two ranks and two colocated replicas in one pod, on a ReadWriteOnce claim that the operator makes."""
    project.write("code/rewards.py", REWARDS)
    project.write("code/helpers.py", "def letters(text):\n    return sum(map(str.islower, text)) / 10\n")
    extra = wheel(project.folder)
    project.manifest(
        tasks=[project.task(rewards=[{"python": "code/rewards.py:score"}])],
        trainer={"processes": 2},
        rollout={"replicas": 2, "colocate": True},
        code={"include": ["*.whl"], "requirements": [f"./{extra}"]},
        storage={"className": space.name},
    )
    space.disk.put(space.name, {})
    space.volume("ReadWriteOnce")
    (project.folder / "model").symlink_to(project.model)
    submit = ("submit", "job.yaml", "-n", space.name, "--set=model.name=model")
    result = project.kuberl(*submit)
    assert result.stdout == "rljob/test\n" and "task letters: 12 rows" in result.stderr
    project.kuberl(*submit, "--no-check")
    assert space.get("rljob/test")["metadata"]["generation"] == 1

    assert space.wait(phase="Complete")["restarts"] == 0
    assert "rollout" not in [pod["role"] for pod in space.get("rljob/test")["status"]["pods"]]
    space.disk.fetch(f"{space.name}/{space.name}/test", project.run)
    assert [line["scores"]["score/extra"] for line in project.lines()] == [7, 7, 7]
    assert len(list(project.run.glob("checkpoints/step-000003/*.distcp"))) == 2
    assert json.loads((project.run / "run.json").read_text())["state"] == "complete"
    space.kubectl("delete", "rljob/test")
    until(lambda: space.kubectl("get", "configmaps", "-o=name").split() == ["configmap/kube-root-ca.crt"])


@pytest.mark.exhaustive
def test_a_job_with_images_in_its_rows_and_from_a_tool(space, project, vision_models):
    """Also: two broadcast pods, and buckets."""
    project.model = vision_models["qwen2_5_vl"]
    model = {"name": "/data/model", "dtype": "float32"}
    volumes = {"storage": {"claimName": "data"}, "mounts": [{"claimName": "data", "path": "/data"}]}
    sync = {"broadcast": {"replicas": 2}, "rollout": {"staging": "buckets"}}
    project.manifest(model=model, tasks=vision.two_tasks(project), checkpoint={"everySteps": 1}, **volumes, **sync)
    space.mount({"model": project.model})
    project.kuberl("submit", "job.yaml", "-n", space.name)
    assert space.wait(phase="Complete")["restarts"] == 0
    space.disk.fetch(f"{space.name}/{space.name}/test", project.run)
    assert max(len(row["media"]) for step in project.journal().values() for row in step) == 2
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_quickstart_learns_as_pods(space, project):
    """Its model must have been downloaded, as by `make demo`. Pods have no route out, so they get a copy."""
    shutil.copytree(Path(__file__).parents[2] / "examples/quickstart", project.folder, dirs_exist_ok=True)
    spec = yaml.safe_load(project.path.read_text())["spec"]
    model = Path(hf_hub_download(spec["model"]["name"], "config.json", local_files_only=True)).parent
    space.mount({f"model/{file.name}": file.resolve() for file in model.iterdir() if file.is_file()})
    volumes = {"storage": {"claimName": "data"}, "mounts": [{"claimName": "data", "path": "/data"}]}
    project.manifest(**spec | volumes | {"model": {"name": "/data/model"}})
    project.kuberl("submit", "job.yaml", "-n", space.name)
    for step in (10, 20, 30):
        space.wait(step=lambda found, step=step: found >= step)
    assert space.wait(phase="Complete")["restarts"] == 0

    def lines(name):
        return [json.loads(line) for line in space.disk.sh(f"cat /disk/{space.name}/*/test/{name}").splitlines()]

    before, after = (line["reward_mean"] for line in lines("evaluations.jsonl"))
    seconds = statistics.median(line["step_seconds"] for line in lines("metrics.jsonl"))
    print(f"Held-out accuracy {before:.3f} -> {after:.3f}, at a median of {seconds:.1f} s a step")
    assert before < 0.25 and after > 0.5


def test_a_job_that_the_cluster_refuses_leaves_nothing(space, project):
    submit = ("submit", "job.yaml", "--no-check", "--set=model.name=org/model", "--set=suspend=true", "-n")
    project.kuberl(*submit, space.name)
    space.kubectl("scale", "rljob/test", "--replicas=3")
    for settings, replicas in (((), 3), (("--set=rollout.replicas=1",), 1)):
        project.kuberl(*submit, space.name, *settings)
        assert space.get("rljob/test")["spec"]["rollout"]["replicas"] == replicas
    before = space.kubectl("get", "configmaps", "-o=name")
    project.rows("train.jsonl", [{"prompt": "other"}])
    assert "cannot change" in project.kuberl(*submit, space.name, "--set=training.seed=1", status=2).stderr
    assert space.kubectl("get", "configmaps", "-o=name") == before
    assert 'namespaces "nowhere" not found' in project.kuberl(*submit, "nowhere", status=2).stderr
