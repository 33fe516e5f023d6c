"""Means in percent, and their 95% intervals over the test questions."""

import math
from collections.abc import Sequence


def percent(values: Sequence[float]) -> float:
    return 100 * sum(values) / len(values)


def margin(values: Sequence[float]) -> float:
    """Return 1.96 standard errors of the mean, in percent: half the width of a 95% interval."""
    mean = sum(values) / len(values)
    return 100 * 1.96 * math.sqrt(sum((value - mean) ** 2 for value in values)) / len(values)


def bounds(values: Sequence[float]) -> list[float]:
    """Return the ends of a 95% interval, in percent (Agresti and Coull, 1998).

    Two 0s and two 1s are added first, so that 100% of a few questions does not come out as certain.
    """
    padded = [*values, 0, 0, 1, 1]
    centre = percent(padded)
    half = margin(padded)
    return [max(centre - half, 0.0), min(centre + half, 100.0)]


def with_bounds(mean: float, ends: list[float]) -> str:
    return f"{mean:.1f} ({ends[0]:.1f}-{ends[1]:.1f})"


def difference(gaps: Sequence[float]) -> dict[str, float]:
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
