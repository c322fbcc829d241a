"""The shell's `[ ... ]` and `[[ ... ]]`, for tests that only compare words. None stands for an outcome not known."""

import fnmatch
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Word(NamedTuple):
    text: str | None  # None if only running the script could tell
    is_operator: bool = False
    is_pattern: bool = False

    def matches(self, text: str | None) -> bool | None:
        if text is None or self.text is None:
            return None
        return fnmatch.fnmatchcase(text, self.text) if self.is_pattern else text == self.text


def negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def any_of(outcomes: Iterable[bool | None]) -> bool | None:
    found = set(outcomes)
    return True if True in found else None if None in found else False


def all_of(outcomes: Iterable[bool | None]) -> bool | None:
    return negated(any_of(map(negated, outcomes)))


def outcome_of(words: Sequence[Word]) -> bool | None:
    operators = [word.text if word.is_operator else None for word in words]
    if "(" in operators or not words:
        return None
    for names, joined in ((("||", "-o"), any_of), (("&&", "-a"), all_of)):
        if at := next((index for index, each in enumerate(operators) if each in names), 0):
            return joined(map(outcome_of, (words[:at], words[at + 1 :])))
    if operators[0] == "!":
        return negated(outcome_of(words[1:]))
    if any(word.text is None for word in words):
        return None
    match operators, [word.text or "" for word in words]:
        case (([None] | ["-n", None]), [*_, text]):
            return bool(text)
        case ["-z", None], [_, text]:
            return not text
        case [None, "=" | "==" | "!=" as sign, None], [left, _, _]:
            return words[2].matches(left) == (sign != "!=")
        case [None, str(sign), None], [left, _, right] if sign in _NUMBERS and left.isdecimal() and right.isdecimal():
            return bool(_NUMBERS[sign](int(left), int(right)))
    return None
