"""The flags of `kuberl serve`. Whoever starts a service builds them here, and the service parses them here."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kuberl.spec.roles import ROLES, Mode


def _flag(default: Any, meaning: str = argparse.SUPPRESS, **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning, **options})


def _switch(meaning: str = argparse.SUPPRESS) -> Any:
    return _flag(False, meaning, action="store_true")


@dataclass(frozen=True)
class ServeFlags:
    role: str
    job: Path | None = _flag(None, "the manifest, for every role but the sandbox", type=Path)
    identity: Path = _flag(None, "a folder with this role's ca.crt, tls.crt and tls.key", type=Path, required=True)
    coordinator: str = _flag("", "the coordinator's address; the sandbox needs none", metavar="HOST:PORT")
    environment: str = _flag("", "for the coordinator: any environment replica", metavar="HOST:PORT")
    sandbox: Sequence[str] | None = _flag(
        None, "for the coordinator: sandbox replicas", metavar="HOST:PORT", action="append"
    )
    agent_port: int = _flag(0, "for the coordinator: the agents' port; worker i adds i (default: any)", type=int)
    unconfined: bool = _switch("for the sandbox: run code without Landlock and seccomp")
    dir: str | None = _flag(
        None, "the run folder or its URI, for the coordinator, the trainer and the storage transport"
    )
    name: str | None = _flag(None, "its name in the job (default: ROLE-0)")
    host: str = _flag("127.0.0.1", "the address to listen on (default: %(default)s)")
    port: int = _flag(0, "the gRPC port (default: any)", type=int)
    http_port: int = _flag(0, "the port of /healthz, /readyz and /metrics (default: any)", type=int)
    rank: int = _flag(0, "the trainer's rank", type=int)
    gang: str = _flag("0", "the same for trainer ranks that start together, and new at each start")
    exit_file: Path | None = _flag(
        None, "where to write the error that ends it, or the coordinator's last status", type=Path
    )
    turns: Path | None = _flag(None, "with rollout.colocate: a folder that the ranks and replicas share", type=Path)
    job_name: str = _flag("", "for logs and metrics", metavar="NAME")
    json_logs: bool = _switch("log JSON lines")
    # Between a launcher or the operator and the processes that they start.
    pod: bool = _switch()
    check: bool = _switch()
    siblings: int = _flag(0, type=int)  # further processes of its pod, on the HTTP ports after its own
    ready_file: Path | None = _flag(None, type=Path)  # it makes this file once it is ready
    neighbours: Path | None = _flag(None, type=Path)
    fitted: Path | None = _flag(None, type=Path)
    manifest_folder: Path | None = _flag(None, type=Path)
    files: Path | None = _flag(None, type=Path)  # this node's copy of what the job needs from that folder
    spread: bool = _switch()  # the other roles may be on other nodes
    mode: Mode = _flag("train")
    shared_gpu: bool = _switch()
    exit_with_stdin: bool = _switch()

    @classmethod
    def add_to(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("role", choices=ROLES, metavar="ROLE", help=", ".join(ROLES))
        for field in dataclasses.fields(cls)[1:]:
            parser.add_argument(_spelling(field.name), default=field.default, **field.metadata)

    @classmethod
    def parsed(cls, args: argparse.Namespace) -> "ServeFlags":
        return cls(**{field.name: getattr(args, field.name) for field in dataclasses.fields(cls)})

    def but(self, **changes: Any) -> "ServeFlags":
        return dataclasses.replace(self, **changes)

    def arguments(self) -> list[str]:
        """What follows `kuberl`. Defaults are left out, so that an older image is given no flag that it lacks."""
        words = ["serve", self.role]
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if value is True:
                words.append(_spelling(field.name))
            elif value != field.default:
                words += [f"{_spelling(field.name)}={each}" for each in (value if field.name == "sandbox" else [value])]
        return words


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")
