"""From a user's folder to a pod's."""

import os
import random

import pytest

from kuberl.cluster.layout import ARCHIVE
from kuberl.errors import InputError
from kuberl.launch import bundle, pod
from kuberl.spec import manifest


def collect(project, *overrides):
    spec = manifest.read(project.path, ["model.name=org/model", *overrides]).spec
    return bundle.collect(spec, project.folder)


def test_a_pod_gets_what_the_manifest_names_and_what_that_imports(project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "a.jsonl").write_text("{}")
    project.write("rewards.py", "import json, first\n")
    for name, text in {
        "first.py": "from lib.x import y",
        "lib/x.py": "",
        "unused.py": "",
        "notes/a.txt": "",
        "notes/.env": "",
    }.items():
        project.write(name, text)
    collected = collect(project, f"tasks.0.data.path={outside}/*.jsonl", "code.include=[notes]")
    assert set(collected.files) == {"rewards.py", "first.py", "lib/x.py", "notes/a.txt", f"_up/{outside.name}/a.jsonl"}

    packed = bundle.pack(collected.files)
    os.utime(project.folder / "first.py", (1, 1))
    assert bundle.pack(collected.files) == packed
    config_map, home = tmp_path_factory.mktemp("config-map"), tmp_path_factory.mktemp("home")
    (config_map / ARCHIVE).write_bytes(packed)
    pod.unpack(config_map, home)
    assert [path.read_text() for path in home.glob(collected.spec.tasks[0].data.path)] == ["{}"]
    assert (home / "lib/x.py").is_file() and collected.spec.code.include == []


def test_paths_on_a_mount_or_in_the_image_are_left_alone(project):
    mount = f"mounts=[{{claimName: data, path: {project.folder}}}]"
    collected = collect(project, mount, f"tasks.0.data.path={project.folder}/train.jsonl", "model.name=/models/m")
    assert (list(collected.files), collected.remote) == (["rewards.py"], ["/models/m"])
    assert collected.spec.tasks[0].data.path == f"{project.folder}/train.jsonl"


def test_what_cannot_be_sent_is_named(project):
    with pytest.raises(InputError, match=r"absent\.jsonl: no such file"):
        collect(project, "tasks.0.data.path=absent.jsonl")
    with pytest.raises(InputError, match=r"spec\.code\.include\.0: no file matches"):
        collect(project, "code.include=['*.csv']")
    (project.folder / "train.jsonl").write_bytes(random.Random(0).randbytes(1_100_000))
    with pytest.raises(InputError, match=r"train\.jsonl: at 1,100,000 bytes .* spec\.mounts"):
        bundle.pack(collect(project).files)


def test_an_archive_cannot_write_outside_the_pods_folder(project):
    (project.folder / ARCHIVE).write_bytes(bundle.pack({"../escaped": project.path}))
    with pytest.raises(InputError, match="may hold only files"):
        pod.unpack(project.folder, project.folder / "home")
    assert not (project.folder / "escaped").exists()
