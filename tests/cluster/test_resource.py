"""What the API server itself knows of an RLJob."""

import json
import re
from pathlib import Path

import pytest

from kuberl.errors import InputError
from kuberl.spec import manifest
from tests.cluster import kube

TASK = {"name": "t", "data": {"path": "x"}, "rewards": [{"builtin": "math"}]}


@pytest.fixture(scope="module")
def space(disk):
    made = kube.Space(disk)
    made.apply(suspend=True)
    yield made
    made.close()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"training": {"steps": 1, "learningRte": 1e-6}}, 'unknown field "spec.training.learningRte"'),
        ({"training": {"steps": 1, "epochs": 1}}, "set exactly one of steps, epochs"),
        ({"training": {"steps": 1, "learningRate": 0}}, "should be greater than 0"),
        ({"tasks": [TASK | {"data": {}}]}, "set exactly one of path, hub"),
        ({"tasks": [TASK | {"data": {"path": "x", "split": "test"}}]}, "no effect without hub"),
        ({"tasks": [TASK | {"rewards": [{"builtin": "maths"}]}]}, "Unsupported value"),
        ({"tasks": [TASK | {"weight": 2}]}, "weight has no effect"),
        ({"tasks": [TASK, TASK]}, "Duplicate value"),
        ({"evaluation": {"tasks": [TASK], "samples": 2}}, "no effect at temperature 0"),
        ({"trainer": {"gpus": 2, "processes": 1}}, "processes must equal gpus"),
        ({"trainer": {"gpus": 2, "replicas": 3, "parallelism": {"context": 4}}}, "multiple of parallelism's"),
        ({"trainer": {"parallelism": {"expert": 2}}}, "replicate * expert"),
        ({"rollout": {"gpus": 2, "engine": "transformers"}}, "uses one GPU"),
        ({"rollout": {"autoscale": {"minReplicas": 3, "maxReplicas": 2}}}, "must be above minReplicas"),
        ({"tasks": [TASK | {"rewards": []}]}, "rewards is required"),
        ({"tasks": [TASK | {"agent": {"python": "a:b"}, "tools": [{"builtin": "shell"}]}]}, "brings its own tools"),
        ({"rollout": {"colocate": True, "staging": "buckets"}}, "colocate goes with neither"),
        ({"rollout": {"colocate": True}, "trainer": {"replicas": 2}}, "is for one machine"),
        ({"rollout": {"colocate": True, "gpus": 2}, "trainer": {"gpus": 1}}, "only the trainer's GPUs"),
        ({"broadcast": {"gpus": 1}}, "no effect without rollout.gpus"),
        ({"broadcast": {"gpus": 1, "transport": "gloo"}, "rollout": {"gpus": 1}}, "no effect with this transport"),
        ({"broadcast": {"transport": "nccl"}}, "nccl needs"),
        ({"storage": {"claimName": "a", "size": "1Gi"}}, "no effect with claimName"),
        ({"env": [{"name": "A", "value": "1", "valueFrom": {}}]}, "no effect with valueFrom"),
        ({"code": {"configMap": "a", "include": ["b"]}}, "`kuberl submit` alone"),
    ],
)
def test_it_refuses_at_apply_what_a_local_run_refuses(space, sections, message):
    assert message in space.apply("--dry-run=server", name="bad", fails=True, **sections)
    spec = {"model": {"name": "m"}, "tasks": [TASK], "training": {"steps": 1}} | sections
    job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "bad"}, "spec": spec}
    with pytest.raises(InputError):
        manifest.validate(job, {(): "job"})


def test_a_long_name_is_refused(space):
    assert "40" in space.apply("--dry-run=server", name="a" * 41, fails=True)


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"revision": "v2"}},
        {"model": {"templateArgs": {"enable_thinking": False}}},
        {"tasks": [TASK]},
        {"algorithm": {"groupSize": 4}},
        {"sampling": {"stop": ["x"]}},
        {"training": {"seed": 1}},
        {"storage": {"claimName": "other"}},
    ],
)
def test_what_shapes_the_run_cannot_change(space, change):
    assert "cannot change once the job exists" in space.patch(fails=True, **change)


def test_all_else_can(space):
    training = {"steps": None, "epochs": 2, "learningRate": 1e-5, "seed": 0}
    assert "patched" in space.patch(training=training, evaluation={"tasks": [TASK]}, trainer={"gpus": 2}, image="other")


def test_explain(space):
    assert "0 is synchronous" in " ".join(space.kubectl("explain", "rljob.spec.algorithm.maxStaleness").split())


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("examples/*/job.yaml")), ids=lambda p: p.parent.name
)
def test_an_example_means_the_same_to_the_api_server(space, path, tmp_path):
    # `kuberl submit` sends the files that code.include names, and takes the setting out.
    (sent := tmp_path / "job.yaml").write_text(re.sub(r"  code: {include: .*}\n", "", path.read_text()))
    stored = space.kubectl("apply", "--dry-run=server", "-o=json", "-f", sent)
    assert (
        manifest.validate(json.loads(stored) | {"metadata": {"name": "a"}}, {(): ""}).spec == manifest.read(sent).spec
    )
