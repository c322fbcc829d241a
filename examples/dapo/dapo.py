"""The DAPO paper's data and reward. Its prompts ask for a last line of `Answer: N`, and every label is an integer."""

import re

import datasets


def distinct(source: str):
    """The published files repeat every row: a hundred times for training, and 32 times for evaluation."""
    seen = set()
    for row in datasets.load_dataset(source, split="train"):
        if (prompt := str(row["prompt"])) not in seen:
            seen.add(prompt)
            yield row


def correct(completion: str, answer: str) -> dict[str, float]:
    found = re.findall(r"(?i)answer\s*:[\s$*]*(?:\\boxed\{)?(-?\d[\d,]*)(?!\.?\d|[/^])", completion[-300:])
    right = bool(found) and found[-1].replace(",", "") == str(answer)
    return {"score": 1.0 if right else -1.0, "right": float(right)}
