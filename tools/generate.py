"""Writes every generated file, or with --check says which are out of date."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import crd
import dashboards
import reference
import schema

ROOT = Path(__file__).resolve().parents[1]


def stubs() -> dict[Path, str]:
    plugins = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            "-Iproto",
            f"--python_out={out}",
            f"--grpc_python_out={out}",
        ]
        for plugin in ("mypy", "mypy_grpc"):
            command += [f"--plugin={plugins / f'protoc-gen-{plugin}'}", f"--{plugin}_out=quiet:{out}"]
        protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("proto/**/*.proto"))
        subprocess.run([*command, *protos], cwd=ROOT, check=True)
        return {ROOT / "services" / path.relative_to(out): path.read_text() for path in Path(out).rglob("*.py*")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    wanted = stubs() | {ROOT / "docs/reference.md": reference.page(), ROOT / "charts/kuberl/files/crd.yaml": crd.text()}
    wanted |= {ROOT / "docs/metrics.md": reference.metrics_page(), ROOT / "docs/rljob.schema.json": schema.text()}
    wanted |= {ROOT / f"charts/kuberl/files/dashboards/{name}.json": text for name, text in dashboards.texts().items()}
    orphans = [path for path in ROOT.glob("services/kuberl/v1/*_pb2*") if path not in wanted]
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    for path in stale + orphans:
        if check:
            print(f"{path.relative_to(ROOT)} is out of date; run `make generate`", file=sys.stderr)
        elif path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()
    return int(check and bool(stale or orphans))


if __name__ == "__main__":
    sys.exit(main())
