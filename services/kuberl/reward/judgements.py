"""Reading the score in a judge's reply. Where that is in doubt there is none. No I/O here."""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from kuberl.chat import reasoning
from kuberl.text import literal

_NUMBER = r"[-\u2212]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_VALUE = (
    rf"(?P<number>{_NUMBER})(?:[ *]*(?P<percent>\\?%|percent)|[ *(]*(?:/|(?:out )?of) *(?P<whole>{_NUMBER}))?"
    r"(?P<span> *(?:[-\u2013]|to|or) *\d+\b(?! *[a-z]))?"
)
# On a later line only a number that stands alone counts, since "1." may begin a list.
_MARKS = r"[ \"'*`\[]*(?:\s*\n(?=[^a-z\n]*$)[ \"'*`\[]*)?"
_LABEL = r"score(?: *\([^()\n]{0,30}\))?[ \"'*`]*[:=]"
_FLAGS = re.IGNORECASE | re.MULTILINE
# The last of these is the verdict.
_VERDICT = re.compile(
    rf"(?:(?:^|[.!] )[ *#>-]*{_LABEL}|(?:final|overall|total)[ _](?:{_LABEL}|score is)|<score>){_MARKS}{_VALUE}", _FLAGS
)
# Without one, these count if they all agree.
_MENTIONS = [
    re.compile(rf"{_LABEL}{_MARKS}{_VALUE}", _FLAGS),
    # "A score of 1 needs a proof" gives none, since the sentence goes on.
    re.compile(rf"\bscore(?:\s+(?:is|of))?{_MARKS}(?>{_VALUE})[ *\])]*(?:[.,;!]|$|because\b)", _FLAGS),
    re.compile(rf"\A[\s*\[]*{_VALUE}[\s*\]).]*\Z", _FLAGS),
]


class NoScoreError(Exception):
    """The message says how to get one."""


def score_in(reply: str, prompt: str = "", bounds: Sequence[float] | None = None) -> float:
    """`prompt` is the manifest's, and `bounds` are its `range`."""
    text = _without_objects(reasoning.split(reply).answer)
    found = list(_VERDICT.finditer(text))[-1:] or [each for form in _MENTIONS for each in form.finditer(text)]
    if len(scores := {_on_scale(each, prompt, bounds) for each in found}) != 1:
        raise NoScoreError("ask it to end with 'Score: NUMBER'")
    score = scores.pop()
    if bounds and not bounds[0] <= score <= bounds[1]:
        raise NoScoreError(f"{score:g} is outside judge.range")
    return score


def _without_objects(reply: str) -> str:
    """Each JSON object gives way to its score, so that the words in its other fields are not read as one."""
    with contextlib.suppress(ValueError):
        reply = json.dumps(literal(reply)) if reply.lstrip().startswith("{'") else reply
    parts = []
    end = 0
    for opening in re.finditer(r'\{\s*"', reply):
        if opening.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                fields, after = json.JSONDecoder().raw_decode(reply, opening.start())
                parts += [reply[end : opening.start()], *(f"(score: {each})" for each in _scores(fields))]
                end = after
    return "".join([*parts, reply[end:]])


def _scores(fields: dict[str, Any]) -> list[Any]:
    """The object's own, or else those of the objects in it."""
    for name in ("((final|overall|total)_?)?score", ".*score"):
        if found := [value for key, value in fields.items() if re.fullmatch(name, key, re.IGNORECASE)]:
            return found
    return [score for inner in fields.values() if isinstance(inner, dict) for score in _scores(inner)]


def _on_scale(found: re.Match[str], prompt: str, bounds: Sequence[float] | None) -> float:
    """8/10 is 8 on a scale that ends at 10, and 0.8 on one that ends at 1."""
    if found["span"]:
        raise NoScoreError("ask for one number")
    number = _number(found["number"])
    if not (found["percent"] or found["whole"]):
        return number
    whole = 100 if found["percent"] else _number(found["whole"])
    if bounds:
        if whole == bounds[1]:
            return number
        if bounds[0] == 0 and whole > 0:
            return number / whole * bounds[1]
    elif whole == 1 or re.search(rf"(?:\b[01] *(?:to|and|[-\u2013])|out of|/) *{whole:g}(?!\.?\d)", prompt):
        return number
    raise NoScoreError("its scale is unclear; ask for a plain number, or set judge.range from 0")


def _number(text: str) -> float:
    if re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", text):
        raise NoScoreError("its comma may mark thousands or decimals; ask for a plain number")
    if not math.isfinite(number := float(text.replace(",", ".").replace("\u2212", "-"))):
        raise NoScoreError("it is not finite")
    return number
