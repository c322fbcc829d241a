from collections.abc import Iterator

import datasets


def rows(source: str = "google-research-datasets/mbpp") -> Iterator[dict[str, object]]:
    """The task's text does not name the function, so the prompt shows the first test. The others stay hidden."""
    for row in datasets.load_dataset(source, split="train"):
        yield {**row, "prompt": f"{row['text']}\nFor example: {row['test_list'][0]}"}
