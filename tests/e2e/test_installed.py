"""KubeRL installed away from its checkout. Only its dependencies are borrowed from this environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def sh(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_installed_copy_trains(project, tmp_path_factory, origin):
    folder = tmp_path_factory.mktemp("install")
    source, environment = folder / "source", folder / "venv"
    for name in sh("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    if origin == "wheel":
        sh(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", source)
        requirement = f"{next(folder.glob('dist/*.whl'))}[train]"
    else:
        for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            sh("git", *command.split(), cwd=source)
        requirement = f"kuberl[train] @ git+file://{source}"

    venv.create(environment, symlinks=True)
    python, packages = environment / "bin/python", next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    sh(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--no-deps",
        "--ignore-installed",
        requirement,
    )
    shutil.rmtree(source)
    assert sh(python, "-c", "import kuberl; print(kuberl.__file__)", cwd=project.folder).startswith(str(packages))

    project.command = [str(environment / "bin/kuberl")]
    project.train()
    assert [line["grad_norm"] > 0 for line in project.lines()] == [True] * 3
    assert (project.run / "model/model.safetensors").exists()
