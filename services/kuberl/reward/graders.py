"""The built-in rewards. They have the shape of a user's."""

import re
from decimal import Decimal
from typing import Any

from kuberl.chat import reasoning
from kuberl.reward import math_answers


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
    if isinstance(answer, list):
        return any(_same(text, each) for each in answer)
    # A table with one fraction in it turns every 4 into 4.0.
    whole = isinstance(answer, float) and answer.is_integer()
    return text.strip() == label_text(answer) or (whole and text.strip() == str(int(answer)))


def math(completion: str, answer: Any, in_reasoning: bool = False) -> float:
    reply = _after_reasoning(completion, in_reasoning)
    return float(any(math_answers.is_right(reply, each) for each in math_answers.accepted(label_text(answer))))


def model_answers(builtin: str, answer: Any) -> list[str]:
    """Replies that the grader must accept if the label is sound. A plain number needs no such trial."""
    accepted = math_answers.accepted(label_text(answer)) if builtin == "math" else ()
    return [math_answers.boxed(each) for each in accepted if not math_answers.is_plain_number(each)]
