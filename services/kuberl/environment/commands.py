"""An agent that is a program. Each episode has a process of it."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kuberl import usercode
from kuberl.environment import reaper
from kuberl.environment.observations import clean
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.text import excerpt
from kuberl.v1.environment_pb2 import Outcome

# How much of the end of each output is kept.
_TAIL_BYTES = 64 << 10
_SCRIPT = re.compile(r"[\w./][\w./-]{0,200}\.(py|js|mjs|ts|sh)")


class CommandAgent:
    def __init__(self, argv: Sequence[str], folder: Path, place: str) -> None:
        """It runs in `folder`, the manifest's."""
        self._argv = argv
        self._folder = folder
        program = argv[0]
        if not shutil.which(folder / program if "/" in program else program):
            hint = "" if not (folder / program).is_file() else "; name its interpreter, or make it executable as ./NAME"
            raise InputError(f"{place}.command: there is no program {excerpt(program)}{hint}")
        for script in filter(_SCRIPT.fullmatch, argv[1:2]):
            if not (folder / script).exists():
                raise InputError(f"{place}.command: {script}: no such file; it runs in the manifest's folder")

    async def run(self, row: Mapping[str, Any], messages: Sequence[Message], base_url: str, api_key: str) -> Outcome:
        with tempfile.NamedTemporaryFile("w", prefix="kuberl-messages-", suffix=".json") as file:
            json.dump(messages, file)
            file.flush()
            env = _variables(base_url, api_key) | {"KUBERL_MESSAGES_FILE": file.name}
            status, output, errors = await self._execute(json.dumps(row).encode() + b"\n", env)
        if status:
            said = (errors or output).decode(errors="replace").strip()[-4000:]
            return Outcome(error=clean(f"the agent's command ended with status {status}:\n{said}"))
        return _outcome(output)

    async def _execute(self, given: bytes, env: Mapping[str, str]) -> tuple[int, bytes, bytes]:
        lifeline, held = os.pipe()
        pipe = asyncio.subprocess.PIPE
        with os.fdopen(held, "wb"):
            with os.fdopen(lifeline, "rb"):
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", reaper.__file__, str(lifeline), *self._argv),
                    stdin=pipe,
                    stdout=pipe,
                    stderr=pipe,
                    cwd=self._folder,
                    env=env,
                    pass_fds=[lifeline],
                )
            assert process.stdin and process.stdout and process.stderr
            with contextlib.closing(process.stdin):
                process.stdin.write(given)
            return await asyncio.gather(process.wait(), _tail(process.stdout), _tail(process.stderr))


def _variables(base_url: str, api_key: str) -> dict[str, str]:
    # Some clients would send this token in place of the key.
    env = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
    return env | {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_KEY": api_key,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": api_key,
    }


async def _tail(stream: asyncio.StreamReader) -> bytes:
    kept = b""
    while data := await stream.read(_TAIL_BYTES):
        kept = (kept + data)[-_TAIL_BYTES:]
    return kept


def _outcome(output: bytes) -> Outcome:
    """The last line is the reward if it is a number, or a JSON object with `reward`. Its other numbers are metrics."""
    line = output.rstrip().rpartition(b"\n")[2].decode(errors="replace")
    try:
        said = json.loads(line) if line.lstrip().startswith("{") else {"reward": float(line)}
    except (ValueError, RecursionError):
        return Outcome()
    if "reward" not in said:
        return Outcome()
    if (reward := said.pop("reward")) is not None and usercode.number(reward) is None:
        return Outcome(error=clean(f"the agent's reward is {excerpt(reward)}; print a finite number"))
    return Outcome(reward=usercode.number(reward), metrics={clean(k): v for k, v in usercode.numbers_in(said).items()})
