"""The built-in rewards. They have the shape of a user's."""

import re
from decimal import Decimal
from typing import Any

from kuberl.chat import reasoning

_NUMBER = re.compile(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?")


def label_text(answer: Any) -> str:
    """A label as text. A float is written out in full, since `1e-07` is not a number in LaTeX."""
    return format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer).strip()


def exact(completion: str, answer: Any, in_reasoning: bool = False) -> float:
    return float(_same(_after_reasoning(completion, in_reasoning), answer))


def regex(completion: str, answer: Any, pattern: str, in_reasoning: bool = False) -> float:
    # A pattern that spells the tags grades the reply's form, so it must see them.
    text = completion if "think>" in pattern else _after_reasoning(completion, in_reasoning)
    matches = list(re.finditer(pattern, text))
    if not matches or not matches[-1].re.groups:
        return float(bool(matches))
    return float(_same(matches[-1]["answer"] or "", answer))


def _after_reasoning(completion: str, in_reasoning: bool) -> str:
    parts = reasoning.split(completion, in_reasoning)
    return parts.answer.lstrip() if parts.finished else parts.answer


def _same(text: str, answer: Any) -> bool:
    # A table with one fraction in it turns every 4 into 4.0.
    whole = isinstance(answer, float) and answer.is_integer()
    return text.strip() == label_text(answer) or (whole and text.strip() == str(int(answer)))


def math(completion: str, answer: Any, in_reasoning: bool = False) -> float:
    from math_verify import parse, verify  # slow to import, and many jobs do not need it

    completion = _after_reasoning(completion, in_reasoning)
    label = _final_answer(answer)
    # Its own time-outs are off: the pool kills a worker that takes too long.
    gold = parse(_boxed(label), parsing_timeout=None)
    marked = re.findall(r"^\s*####\s*(-?\$?[\d.,/]*\d)\.?\s*$", completion, re.MULTILINE)
    given = parse(marked[-1] if marked else completion, parsing_timeout=None)
    # It rounds to six places unless told otherwise, which would make 0.0000001 equal to 0.
    places = max([6, *map(len, re.findall(r"\.(0{3,}\d+)", label))])
    return float(verify(gold, given, float_rounding=places, timeout_seconds=None))


def _final_answer(answer: Any) -> str:
    label = label_text(answer).rpartition("####")[2].strip()
    if re.fullmatch(r"-?[\d.]*\d[eE][-+]?\d{1,3}", label) and label.count(".") < 2:
        return format(Decimal(label), "f")
    return label.replace(",", "") if _NUMBER.fullmatch(label) else label


def model_answer(builtin: str, answer: Any) -> str | None:
    """A reply that the grader must accept if the label is sound, or None if there is nothing to try."""
    if builtin != "math" or _NUMBER.fullmatch(label := _final_answer(answer)):
        return None
    return _boxed(label)


def _boxed(label: str) -> str:
    return label if "\\boxed" in label or label.count("$") > 1 else f"\\boxed{{{label}}}"
