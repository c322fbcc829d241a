"""Users' and models' text: quoting it, shortening it, and making it safe to show or to send."""

import ast
import contextlib
import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

# numpy writes an array with no commas. Python would join two strings in it, and refuse two dicts.
_ITEM = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\})(\s+(?=['"{]))?""")


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A hint for an unknown name: the nearest known one, or else all of them."""
    folded = {_fold(name): name for name in known}
    if near := difflib.get_close_matches(_fold(wrong), folded, n=1, cutoff=0.7):
        return f"did you mean {folded[near[0]]!r}?"
    names = list(folded.values())
    return f"choose from {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}" if names else "there are none"


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def excerpt(value: object, limit: int = 80) -> str:
    """A user's value, quoted and cut short, for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Text that may quote a row or a model, with nothing left in it that a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """Replaces lone surrogates, which Python and JSON allow but tokenizers and protobuf refuse."""
    return text.encode(errors="replace").decode()


def without_middle(text: str, most: int) -> str:
    if (cut := len(text) - most) <= 0:
        return text
    return f"{text[: most // 2]}\n[... {cut:,} characters were cut ...]\n{text[most // 2 + cut :]}"


def literal(text: str) -> Any:
    """JSON, or what pandas makes of a list or a dict in a CSV file. Raises ValueError."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(_ITEM.sub(_with_comma, text.strip()))))
        raise ValueError(error) from None


def _with_comma(item: re.Match[str]) -> str:
    return item[1] + ("," if item[2] else "")
