"""Whether a reply's final answer equals a label. math-verify decides, with guards where it is known to err."""

import contextlib
import itertools
import re
from decimal import Decimal
from typing import Any

from kuberl.text import literal

_NUMBER = re.compile(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASH_LINE = re.compile(r"^\s*####\s*(-?\$?[\d.,/]*\d)\.?\s*$", re.MULTILINE)
# What stands between two boxes tells a correction from a list and from a hedge.
_CORRECTION = re.compile(r"\b(no|wait|actually|rather|correct\w*|sorry|oops|mistake|wrong|should be)\b", re.IGNORECASE)
_HEDGE = re.compile(r"\b(or|maybe|perhaps|possibly|alternatively|also)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?][\s$*]|\n\s*\n")
_DENIAL = re.compile(r"(\bnot|n't|rather than|instead of)( be)?[\s$(\\]*$", re.IGNORECASE)
# math-verify compares decimals to six places, which leaves smaller numbers than this under three digits.
_SMALL = 1e-3


def accepted(label: str) -> list[str]:
    """A list of quoted strings gives several answers. Any other list, such as [3, 7], is one."""
    if re.match(r"""\[\s*["']""", label):
        with contextlib.suppress(ValueError):
            if all(isinstance(each, str) for each in literal(label)):
                # LaTeX with single backslashes must not be read as escapes, such as the form feed in \frac.
                single = re.search(r"(?<!\\)\\(?!u[0-9a-f]{4})[a-zA-Z]{2}", label)
                return list(map(_final_answer, literal(label.replace("\\", "\\\\") if single else label)))
    return [_final_answer(label)]


def is_plain_number(answer: str) -> bool:
    return bool(_NUMBER.fullmatch(answer))


def boxed(answer: str) -> str:
    return answer if "\\boxed" in answer or answer.count("$") > 1 else f"\\boxed{{{answer}}}"


def is_right(reply: str, answer: str) -> bool:
    from math_verify import parse  # slow to import, and many jobs do not need it
    from sympy import Set, Tuple

    # Its own time-outs are off: the pool kills a worker that takes too long.
    gold = parse(boxed(answer), parsing_timeout=None)
    reply = _without_void_boxes(reply)
    readings = [_conclusion(reply, by_sentence=True)]
    if gold and isinstance(gold[0], Set | Tuple):  # each of its parts may have a sentence and a box of its own
        readings.append(_conclusion(reply, by_sentence=False))
    places = max([6, *map(len, re.findall(r"\.(0{3,}\d+)", answer))])
    return any(_equal(gold, parse(each, parsing_timeout=None), places) for each in dict.fromkeys(readings))


def _final_answer(label: str) -> str:
    label = label.rpartition("####")[2].strip()
    if re.fullmatch(r"-?[\d.]*\d[eE][-+]?\d{1,3}", label) and label.count(".") < 2:
        return format(Decimal(label), "f")
    return label.replace(",", "") if is_plain_number(label) else label


def _without_void_boxes(reply: str) -> str:
    """A box that is empty, never closed, or denied as in "not 8", gives no answer."""
    for box in reversed(list(_BOX.finditer(reply))):
        depths = itertools.accumulate((char == "{") - (char == "}") for char in reply[box.end() - 1 :])
        end = next((box.end() + index for index, depth in enumerate(depths) if not depth), None)
        denied = _DENIAL.search(reply, max(box.start() - 30, 0), box.start())
        if end is None or denied or not reply[box.end() : end - 1].strip():
            reply = reply[: box.start()] + (reply[end:] if end else "")
    return reply


def _conclusion(reply: str, *, by_sentence: bool) -> str:
    """The reply without the answers that it has taken back. With `by_sentence`, a later sentence's box does that."""
    starts = [box.start() for box in _BOX.finditer(reply)]
    if (lines := list(_HASH_LINE.finditer(reply))) and lines[-1].start() >= max(starts, default=0):
        return lines[-1][1]
    start = 0
    for first, later in itertools.pairwise(starts):
        between = reply[first:later]
        new_sentence = _SENTENCE_END.search(between) and not _HEDGE.search(between)
        if _CORRECTION.search(between) or (by_sentence and new_sentence):
            start = later
    return reply[start:]


def _equal(gold: list[Any], given: list[Any], places: int) -> bool:
    from math_verify import verify
    from sympy import Float

    if not (gold and given):
        return False
    values = [each[0] for each in (gold, given) if not isinstance(each[0], str)]
    exact = not any(value.has(Float) for value in values)
    # It takes a difference below this many digits for none.
    digits = 1000 if exact else 15
    if not verify(gold, given, float_rounding=places, numeric_precision=digits, timeout_seconds=None):
        return False
    if len(values) < 2:
        return True
    if exact:
        first, second = (value.doit() for value in values)
        rational = all(getattr(each, "is_Rational", False) for each in (first, second))
        return not rational or first == second or bool(min(abs(first), abs(second)) >= _SMALL)
    return all(
        any(abs(other / number - 1) < 0.005 for other in others)
        for numbers, others in itertools.permutations(map(_numbers, values))
        for number in numbers
        if abs(number) < _SMALL
    )


def _numbers(value: Any) -> set[Any]:
    """The numbers in it, once they are worked out. Zeros are left out."""
    from sympy import Expr, Float, MatrixBase

    if isinstance(value, MatrixBase) or not isinstance(value, Expr):
        return set().union(*map(_numbers, value if isinstance(value, MatrixBase) else value.args))
    return {number for number in value.doit().evalf().atoms(Float) if number}
