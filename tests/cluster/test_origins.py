"""One job after another: `sft`, and then RL from its checkpoint, with the weights carried by storage."""

import pytest
import yaml

from tests.cluster import kube
from tests.support import audit
from tests.support.store import Store


def sft_and_then_rl(space, project, **storage):
    spec = yaml.safe_load(project.path.read_text())["spec"]
    space.mount({"model": project.model, **{name: project.folder / name for name in ("train.jsonl", "rewards.py")}})
    task = {"name": "t", "data": {"path": "/data/train.jsonl"}}
    sft = {"name": "sft", "groupsPerStep": 4}
    space.apply(name="first", tasks=[task], algorithm=sft, training=spec["training"], **storage)
    space.kubectl("wait", "rljob/first", "--for=condition=Complete", "--timeout=300s")
    assert {pod["metadata"]["labels"]["kuberl.dev/role"] for pod in space.get("pods")["items"]} == {
        "coordinator",
        "trainer",
    }
    space.apply(
        model={"from": {"run": "first"}},
        tasks=[task | {"rewards": [{"python": "/data/rewards.py:letters"}]}],
        broadcast={"transport": "storage"},
        **{key: spec[key] for key in ("algorithm", "sampling", "training")} | storage,
    )
    status = space.wait(phase="Complete")
    assert (status["restarts"], status["transport"]) == (0, "storage")


def assert_it_began_where_the_first_ended(project, fetch):
    fetch("test", project.run)
    fetch("first", project.folder / "first")
    project.model = project.folder / "first/model"
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_on_claims_that_the_operator_makes(space, project):
    for name in ("first", "test"):
        space.disk.put(f"{space.name}/{name}", {})
        space.volume("ReadWriteMany" if name == "test" else "ReadWriteOnce", claim=f"{name}-runs", folder=name)
    sft_and_then_rl(space, project, storage={"className": space.name})
    assert_it_began_where_the_first_ended(
        project, lambda name, to: space.disk.fetch(f"{space.name}/{name}/{space.name}/{name}", to)
    )


@pytest.mark.exhaustive
@kube.needs_own_cluster
def test_in_an_object_store(space, project):
    with Store(project.folder / "store", kube.HOST) as store:
        env = [{"name": name, "value": value} for name, value in store.env.items()]
        sft_and_then_rl(space, project, storage={"uri": "s3://runs/team"}, env=env)
        assert_it_began_where_the_first_ended(
            project, lambda name, to: store.client.get(f"runs/team/{space.name}/{name}/", f"{to}/", recursive=True)
        )
    assert space.kubectl("get", "pvc", "-o=name").split() == ["persistentvolumeclaim/data"]
