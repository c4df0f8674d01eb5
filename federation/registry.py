"""The table of statistics: sums over the sites' rows that are taken once, before training."""

from fedpareto.core.registry import register

STATISTICS: dict[str, str] = {}

register("statistic", STATISTICS)
