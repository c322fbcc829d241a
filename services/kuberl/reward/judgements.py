"""Reading the score in a judge's reply. Where that is in doubt there is none. No I/O here."""

import contextlib
import json
import math
import re
from collections.abc import Sequence

from kuberl.chat import reasoning

_NUMBER = r"[-\u2212]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_VALUE = (
    rf"(?P<number>{_NUMBER})(?:[ *]*(?P<percent>%)|[ *]*(?:/|out of) *(?P<whole>{_NUMBER}))?"
    r"(?P<span> *(?:[-\u2013]|to|or) *\d+\b(?! *[a-z]))?"
)
_MARKS = r"[\s\"'*`\[]*"
_LABEL = r"score(?: *\([^()\n]{0,30}\))?[ \"'*`]*[:=]"
# The first of these that is found counts.
_FORMS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"(?:^[ *#>-]*{_LABEL}|(?:final|overall|total)[ _](?:{_LABEL}|score is)|<score>){_MARKS}{_VALUE}",
        rf"{_LABEL}{_MARKS}{_VALUE}",
        # "A score of 1 needs a proof" gives none, since the sentence goes on.
        rf"\bscore(?:\s+(?:is|of))?{_MARKS}(?>{_VALUE})[ *\]]*(?:[.,;!]|$|because\b)",
        rf"\A{_MARKS}{_VALUE}[\s*\].]*\Z",
    )
]


class NoScoreError(Exception):
    """The message says how to get one."""


def score_in(reply: str, prompt: str = "", bounds: Sequence[float] | None = None) -> float:
    """`prompt` is the manifest's, and `bounds` are its `range`."""
    reply = reasoning.split(reply).answer
    text = next(iter(_json_scores(reply)[-1:]), reply)
    found = next((matches for form in _FORMS if (matches := list(form.finditer(text)))), None)
    if not found:
        raise NoScoreError("ask it to end with 'Score: NUMBER'")
    score = _on_scale(found[-1], prompt, bounds)
    if bounds and not bounds[0] <= score <= bounds[1]:
        raise NoScoreError(f"{score:g} is outside judge.range")
    return score


def _json_scores(reply: str) -> list[str]:
    """The `score` of each outermost JSON object, as a labelled line."""
    scores = []
    end = 0
    for opening in re.finditer(r'\{\s*"', reply):
        if opening.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                fields, end = json.JSONDecoder().raw_decode(reply, opening.start())
                scores += [f"Score: {value}" for key, value in fields.items() if key.casefold() == "score"]
    return scores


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
    elif whole == 1 or re.search(rf"(?:to|and|of|[-\u2013/]) *{whole:g}(?!\.?\d)", prompt):
        return number
    raise NoScoreError("its scale is unclear; ask for a plain number, or set judge.range from 0")


def _number(text: str) -> float:
    if re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", text):
        raise NoScoreError("its comma may mark thousands or decimals; ask for a plain number")
    if not math.isfinite(number := float(text.replace(",", ".").replace("\u2212", "-"))):
        raise NoScoreError("it is not finite")
    return number
