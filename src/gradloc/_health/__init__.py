"""Early warnings: sums that ranks add up, the metrics that follow from them, and the rules that watch those."""

from gradloc._health.monitor import Health

__all__ = ["Health"]
