"""At which step a change began, once the test has found it."""

import math
from collections.abc import Sequence

Point = Sequence[float]
"""A first step, the mean of the values from there on, and how many they are."""

_CLEAR_ERRORS = 4  # standard errors. The best of many breaks in pure noise stays under that


def onset(points: Sequence[Point], before: float, after: float) -> int:
    """The first step of a change.

    A slow change is found long after it began, and the place where it crossed some bound would be late too.
    """
    # As parts of the change. Nothing counts for more than one such change beyond either level.
    parts = [(min(max((mean - before) / (after - before), -1), 2), count) for _, mean, count in points]
    at, _ = _break(parts)
    # A reward rises before it falls. That rise is a change too, seen backwards, and no part of the level between them.
    kept, clear = _break(parts[:at][::-1])
    if clear:
        start = at - kept
        at = start + _break(parts[start:])[0]
    return int(points[at][0])


def _break(parts: Sequence[tuple[float, float]]) -> tuple[int, bool]:
    """Fit a level that ends either in a jump up or in a steady rise, by least squares, to values with their weights.

    Returns the index of the first value after the level, and whether the fit is clearly better than no change.
    """
    if len(parts) < 2:
        return 0, False
    count = sum(weight for _, weight in parts)
    centre = sum(part * weight for part, weight in parts) / count
    best, found = 0.0, len(parts) - 1
    # Sums over the values after the break, where x counts them from the break on.
    n = y = x = xx = xy = 0.0
    for at in range(len(parts) - 1, 0, -1):
        part, weight = parts[at]
        middle, residual = (weight + 1) / 2, weight * (part - centre)
        xx += 2 * weight * x + weight**2 * n + weight * middle**2
        x += weight * n + weight * middle
        xy += weight * y + middle * residual
        n, y = n + weight, y + residual
        # The root of the sum of squares that each model explains. Rounding must not decide a tie.
        fit = round(max(y / math.sqrt(n - n * n / count), xy / math.sqrt(xx - x * x / count)), 9)
        if fit > best:
            best, found = fit, at
    unexplained = sum(weight * (part - centre) ** 2 for part, weight in parts) - best**2
    return found, best**2 * (len(parts) - 2) > _CLEAR_ERRORS**2 * max(unexplained, 0)
