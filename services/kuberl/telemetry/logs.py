"""Logs: plain lines on a laptop, and JSON lines in a pod."""

import contextlib
import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

EPISODE = ContextVar("episode", default="")
# What holds for the whole process: its job, role and step.
FIELDS: dict[str, Any] = {}


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {record.name}: {_about(EPISODE.get())}{record.message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            **FIELDS,
            **getattr(record, "fields", {}),
            **({"episode": EPISODE.get()} if EPISODE.get() else {}),
            "message": super().format(record),
        }
        return json.dumps(line)


def configure(package: str, *, as_json: bool) -> None:
    """Other packages log only warnings and errors."""
    (handler := logging.StreamHandler()).setFormatter(_Json() if as_json else _Plain())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger(package).setLevel(logging.INFO)


def is_json() -> bool:
    return any(isinstance(handler.formatter, _Json) for handler in logging.root.handlers)


def readable(line: str) -> str:
    """One of our JSON lines in the plain form. Any other, such as a print, stays as it is."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        found = json.loads(line)
        time = found["time"][:23].replace("T", " ")
        return f"{time} {found['level']} {found['logger']}: {_about(found.get('episode'))}{found['message']}"
    return line


def _about(episode: str | None) -> str:
    return f"episode {episode}: " if episode else ""
