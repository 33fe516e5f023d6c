"""The 95% intervals of means over the test questions, in percent."""

import math
from collections.abc import Collection

from evaluate import percent


def margin(values: Collection[float]) -> float:
    """Return 1.96 standard errors of the mean, in percent: half the width of a 95% interval."""
    mean = sum(values) / len(values)
    return 100 * 1.96 * math.sqrt(sum((value - mean) ** 2 for value in values)) / len(values)


def half_width(values: Collection[float]) -> float:
    """Two 0s and two 1s are added first, so that 100% of a few questions is not certain."""
    return margin([*values, 0, 0, 1, 1])


def bounds(values: Collection[float]) -> list[float]:
    """Return the ends of a 95% interval (Agresti and Coull, 1998)."""
    centre = percent([*values, 0, 0, 1, 1])
    half = half_width(values)
    return [max(centre - half, 0.0), min(centre + half, 100.0)]


def difference(gaps: Collection[float]) -> dict[str, float]:
    """Return the mean of paired differences and its 95% interval in percent, wins and losses.

    One win and one loss are added for the interval (Bonett and Price, 2012), so that a few
    disagreements do not come out as certain.
    """
    padded = [*gaps, 1, -1]
    centre = percent(padded)
    half = margin(padded)
    return {
        "difference": percent(gaps),
        "low": max(centre - half, -100),
        "high": min(centre + half, 100),
        "wins": sum(gap > 1e-9 for gap in gaps),
        "losses": sum(gap < -1e-9 for gap in gaps),
    }
