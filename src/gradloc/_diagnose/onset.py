"""At which step a change began, once the test has found it."""

import math
from collections.abc import Sequence

Point = Sequence[float]
"""A first step, the mean of the values from there on, and how many they are."""


def onset(points: Sequence[Point], before: float, after: float) -> int:
    """Fit a level that ends either in a jump or in a steady slope, by least squares. Return the first step after it.

    A slow change is found long after it began, and the place where it crossed some bound would be late too.
    """
    # As parts of the change. Nothing counts for more than one such change beyond either level.
    parts = [min(max((mean - before) / (after - before), -1), 2) for _, mean, _ in points]
    count = sum(weight for _, _, weight in points)
    centre = sum(part * weight for part, (_, _, weight) in zip(parts, points, strict=True)) / count
    best, found = 0.0, points[-1][0]
    # Sums over the points after the break, where x counts the values from the break on.
    n = y = x = xx = xy = 0.0
    for (step, _, weight), part in zip(points[:0:-1], parts[:0:-1], strict=True):
        middle, residual = (weight + 1) / 2, weight * (part - centre)
        xx += 2 * weight * x + weight**2 * n + weight * middle**2
        x += weight * n + weight * middle
        xy += weight * y + middle * residual
        n, y = n + weight, y + residual
        # Each model's correlation with the values, up to a common factor. Rounding must not decide a tie.
        fit = round(max(y / math.sqrt(n - n * n / count), xy / math.sqrt(xx - x * x / count)), 9)
        if fit > best:
            best, found = fit, step
    return int(found)
