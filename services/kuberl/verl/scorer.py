"""verl's built-in rewards for mathematics, which it chooses by a row's `data_source`.

Each takes the answer from the same place in a reply as verl's does, and has the same scale. Whether two pieces of
LaTeX are equal is left to the `math` reward, which accepts more spellings than verl's comparisons of text.
"""

import re
from collections.abc import Callable
from typing import Any

from kuberl.reward import graders

Score = float | dict[str, Any]

# verl looks for a final answer in so many characters at a reply's end.
_TAIL = 300
_BOXED_SOURCES = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")


def compute_score(data_source: str, solution_str: str, ground_truth: Any) -> Score:
    if not (scorer := scorer_for(data_source)):
        raise ValueError(f"there is no built-in scorer for the data_source {data_source!r}; give a reward of your own")
    return scorer(solution_str, graders.label_text(ground_truth))


def scorer_for(source: str) -> Callable[[str, str], Score] | None:
    if source in ("math", "math_dapo", "math_dapo_reasoning") or source.startswith("aime"):
        return _answer_line
    if source.startswith("numina_"):
        return graders.math
    return {"openai/gsm8k": _hashes, "hiyouga/geometry3k": _geometry, **dict.fromkeys(_BOXED_SOURCES, _boxed)}.get(
        source
    )


def _hashes(reply: str, label: str) -> float:
    numbers = re.findall(r"#{4} (-?[\d.,]+)", reply[-_TAIL:], re.ASCII)
    return float(bool(numbers) and numbers[-1].replace(",", "") == label)


def _boxed(reply: str, label: str) -> float:
    return float(_is_right(_last_box(reply), label))


def _geometry(reply: str, label: str) -> float:
    thought, closed, rest = reply.partition("</think>")
    has_form = thought.startswith("<think>") and bool(closed) and "}" in rest.partition("\\boxed{")[2]
    return 0.9 * _boxed(reply, label) + 0.1 * has_form


def _answer_line(reply: str, label: str) -> dict[str, Any]:
    lines = re.findall(r"answer\s*:\s*(.+)", reply[-_TAIL:], re.IGNORECASE)
    # With no such line, a box at the very end will do.
    answer = _answer_in(lines[-1]) if lines else _last_box(reply[-100:])
    right = _is_right(answer, label)
    return {"score": 1.0 if right else -1.0, "acc": float(right), "pred": answer}


def _answer_in(line: str) -> str:
    """A box, or else the first mathematics after any equals sign. A unit that follows a number is left out."""
    stated = line.rpartition("=")[2]
    inline = re.search(r"\$+([^$]+)\$", stated)
    answer = _last_box(line) or (inline[1] if inline else stated.replace("$", ""))
    return re.sub(r"(?<=\d)(\s+square)?\s+[a-z]{2,}\s*$", "", answer)


def _is_right(answer: str | None, label: str) -> bool:
    return bool(answer and (answer.strip() == label or graders.math(f"\\boxed{{{answer}}}", label)))


def _last_box(text: str) -> str | None:
    """What is in it, if it is closed."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return None
