"""Whether two means differ by more than chance would make them, by Welch's t-test at 95%."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Student's t for 1 to 10 degrees of freedom. Beyond those it falls slowly to 1.96.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


class Sample(NamedTuple):
    mean: float
    deviation: float
    size: int

    @staticmethod
    def of(values: Sequence[float]) -> "Sample":
        """Describe two or more values."""
        mean = statistics.fmean(values)
        variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
        return Sample(mean, math.sqrt(variance), len(values))


def is_within_noise(old: Sequence[Sample], new: Sequence[Sample]) -> bool:
    """Whether the sums of two lists of means differ by no more than their samples vary.

    A sample of one shows no spread, so it adds no noise.
    """
    repeated = [sample for sample in (*old, *new) if sample.size > 1]
    variances = [sample.deviation**2 / sample.size for sample in repeated]
    variance = math.fsum(variances)
    if not variance:
        return False
    shares = [part / variance for part in variances]
    freedom = 1 / sum(
        share**2 / (sample.size - 1) for share, sample in zip(shares, repeated, strict=True)
    )
    difference = math.fsum(one.mean for one in new) - math.fsum(one.mean for one in old)
    return abs(difference) <= _critical_t(freedom) * math.sqrt(variance)


def _critical_t(freedom: float) -> float:
    if freedom <= len(_T):
        return _T[max(1, round(freedom)) - 1]
    return 1.96 + 2.6 / freedom
