"""What an evaluation's episodes say, and how sure that is. A row is the unit, since its episodes are alike."""

import math
import statistics
from collections.abc import Collection, Sequence

# The least reward with which an episode passes.
PASSING = 1.0


def standard_error(values: Collection[float]) -> float | None:
    """Of their mean."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def pass_at_k(rows: Collection[Sequence[float]], samples: int) -> dict[str, float]:
    """The unbiased estimate (Chen et al., 2021), from each row's rewards. A row with fewer than k is left out."""
    counts = [(len(rewards), sum(reward < PASSING for reward in rewards)) for rewards in rows]
    found = {}
    for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
        if chances := [1 - math.comb(missed, k) / math.comb(scored, k) for scored, missed in counts if scored >= k]:
            found[str(k)] = statistics.fmean(chances)
    return found


def interval(values: Collection[float]) -> tuple[float, float] | None:
    """Student's 95% interval for their mean. None if they have no spread to go by."""
    if not (error := standard_error(values)):
        return None
    mean = statistics.fmean(values)
    reach = _student(len(values) - 1) * error
    return mean - reach, mean + reach


def _student(freedom: int) -> float:
    """The 97.5th percentile of Student's t, by Fisher's expansion, which is too far off below three degrees."""
    if freedom < 3:
        return (12.7062, 4.3027)[freedom - 1]
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))
