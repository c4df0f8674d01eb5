"""The table of data sources."""

from collections.abc import Callable

from fedpareto.core.settings import Experiment

from . import celeba, digits, mnist, river_flow
from .base import Access, Source
from .datasets import OwnDatasets
from .heart_disease import HeartDisease
from .leaf import Leaf
from .pooled import pooled
from .synthetic import FonsecaFleming, PointEstimation
from .table import OwnTables

__all__ = ["SOURCES", "Access", "Source"]

SOURCES: dict[str, Callable[[Experiment, Access], Source]] = {
    "multi-digits": pooled(digits.multi_digits),
    "digit-grid": pooled(digits.digit_grid),
    "mnist": pooled(mnist.mnist),
    "multi-mnist": pooled(mnist.multi_mnist),
    "fashion-mnist": pooled(mnist.fashion_mnist),
    "river-flow": pooled(river_flow.river_flow),
    "celeba": pooled(celeba.celeba),
    "heart-disease": HeartDisease,
    "leaf": Leaf,
    "table": OwnTables,
    "python": OwnDatasets,
    "fonseca-fleming": FonsecaFleming,
    "point-estimation": PointEstimation,
}
