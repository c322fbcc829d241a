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
# Two boxes with this between them are an answer and its correction. Otherwise they are a list, or a hedge.
_BREAK = re.compile(r"[.!?][\s$*]|\n\s*\n|\b(no|wait|actually|rather|correction|sorry|oops)\b", re.IGNORECASE)
# math-verify compares decimals to six places, which leaves smaller numbers than this under three digits.
_SMALL = 1e-3


def accepted(label: str) -> list[str]:
    """A list of quoted strings gives several answers. Any other list, such as [3, 7], is one."""
    if re.match(r"""\[\s*["']""", label):
        with contextlib.suppress(ValueError):
            if all(isinstance(each, str) for each in literal(label)):
                return list(map(_final_answer, literal(label)))
    return [_final_answer(label)]


def is_plain_number(answer: str) -> bool:
    return bool(_NUMBER.fullmatch(answer))


def boxed(answer: str) -> str:
    return answer if "\\boxed" in answer or answer.count("$") > 1 else f"\\boxed{{{answer}}}"


def is_right(reply: str, answer: str) -> bool:
    from math_verify import parse  # slow to import, and many jobs do not need it
    from sympy import FiniteSet, Tuple

    # Its own time-outs are off: the pool kills a worker that takes too long.
    gold = parse(boxed(answer), parsing_timeout=None)
    readings = [_conclusion(reply)]
    if gold and isinstance(gold[0], FiniteSet | Tuple):
        readings.append(reply)  # each part of the answer may have a sentence and a box of its own
    places = max([6, *map(len, re.findall(r"\.(0{3,}\d+)", answer))])
    return any(_equal(gold, parse(each, parsing_timeout=None), places) for each in dict.fromkeys(readings))


def _final_answer(label: str) -> str:
    label = label.rpartition("####")[2].strip()
    if re.fullmatch(r"-?[\d.]*\d[eE][-+]?\d{1,3}", label) and label.count(".") < 2:
        return format(Decimal(label), "f")
    return label.replace(",", "") if is_plain_number(label) else label


def _conclusion(reply: str) -> str:
    """The reply without the answers that it has taken back."""
    starts = [box.start() for box in _BOX.finditer(reply)]
    if (lines := list(_HASH_LINE.finditer(reply))) and lines[-1].start() >= max(starts, default=0):
        return lines[-1][1]
    corrections = (later for first, later in itertools.pairwise(starts) if _BREAK.search(reply, first, later))
    return reply[max(corrections, default=0) :]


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
    if exact or len(values) < 2:
        return True
    return all(
        any(abs(other / number - 1) < 0.005 for other in others)
        for numbers, others in itertools.permutations(map(_magnitudes, values))
        for number in numbers
        if number < _SMALL
    )


def _magnitudes(value: Any) -> set[Any]:
    """Of the numbers in it, once they are worked out. Zeros are left out."""
    from sympy import Expr, Float, MatrixBase

    if isinstance(value, MatrixBase) or not isinstance(value, Expr):
        return set().union(*map(_magnitudes, value if isinstance(value, MatrixBase) else value.args))
    return {abs(number) for number in value.doit().evalf().atoms(Float) if number}
