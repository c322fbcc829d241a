"""Prometheus metrics that appear once they are used, so that a process shows only those of its own role."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

# Some label values, such as the names of scores, come from users' code.
MOST_SERIES = 200


class Metric:
    ALL: ClassVar[list["Metric"]] = []

    def __init__(
        self,
        kind: Literal["counter", "gauge", "histogram"],
        name: str,
        meaning: str,
        *labels: str,
        buckets: Sequence[float] = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
    ) -> None:
        self.kind = kind
        self.name = name
        self.meaning = meaning
        self.labels = labels
        self._buckets = buckets
        self._family: Any = None
        self._series: dict[tuple[str, ...], Any] = {}
        self.ALL.append(self)

    def __call__(self, *values: str) -> Any:
        """The series with these label values. Past the limit, new ones share one whose labels are all `other`."""
        if values not in self._series and len(self._series) >= MOST_SERIES:
            values = ("other",) * len(values)
        if values not in self._series:
            if self._family is None:
                options = {"buckets": self._buckets} if self.kind == "histogram" else {}
                kind = getattr(prometheus_client, self.kind.title())
                self._family = kind(self.name, self.meaning, self.labels, **options)
            self._series[values] = self._family.labels(*values) if values else self._family
        return self._series[values]

    def begin(self, *choices: Iterable[str]) -> None:
        """Every combination, at 0. A counter that first appears above 0 would lose that rise."""
        for values in itertools.product(*choices):
            self(*values)


class _Joined:
    def __init__(self, labels: Mapping[str, str], others: Sequence[str]) -> None:
        self._labels = labels
        self._others = others

    def collect(self) -> Iterator[prometheus_client.Metric]:
        families = {}
        for family in map(copy.copy, prometheus_client.REGISTRY.collect()):
            kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
            family.samples = [sample._replace(labels={**self._labels, **sample.labels}) for sample in kept]
            families[family.name] = family
        # The format allows each metric's name to be declared only once.
        for family in itertools.chain.from_iterable(map(text_string_to_metric_families, self._others)):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        yield from families.values()


def exposition(labels: Mapping[str, str], others: Sequence[str] = ()) -> bytes:
    """All of this process's metrics, each with these labels too, so dashboards need no relabelling rules.

    `others` are the expositions of other processes, to be given with them.
    """
    return prometheus_client.generate_latest(_Joined(labels, others))
