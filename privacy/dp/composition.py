"""The ε of several runs together, from their privacy loss distributions (PLDs).

A row trains in one run and is tested in another, so each run counts with the worse of its two
sides at every ε. "Connect the dots" (Doroshenko et al., 2022) turns that curve into a PLD.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from .accounting import Release

Run = tuple[Release, ...]

GRAIN = 1e-3
"""The spacing of the privacy losses, as a share of the largest ε of one run."""
LARGEST_EPSILON = 20
"""For a run with more, e^ε would overflow in the tail of its curve."""
NEGLIGIBLE = 1e-6
"""The share of δ that may go into a run's infinite loss, where its curve is cut off."""


def composed_epsilon(runs: Sequence[Run], largest: float, delta: float) -> float:
    """Return an upper bound on the ε of all these runs, of which none has more than `largest`."""
    parts = [
        _dominating(run, largest * GRAIN, delta).self_compose(count)
        for run, count in Counter(runs).items()
    ]
    whole = functools.reduce(lambda first, second: first.compose(second), parts)
    return float(whole.get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=64)
def _dominating(run: Run, grain: float, delta: float) -> Any:
    from dp_accounting.pld import pld_pmf
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

    sides = [_of_side(run, rows, grain) for rows in {release.rows for release in run}]
    negligible = max(delta * NEGLIGIBLE, 1e-14)
    reach = max(side.get_epsilon_for_delta(negligible) for side in sides)
    last = math.ceil(min(reach, 25 * LARGEST_EPSILON) / grain)
    first = -min(last, math.ceil(40 / grain))  # below that, e^ε is lost in rounding
    epsilons = np.arange(first, last + 1) * grain
    deltas = np.max([side.get_delta_for_epsilon(epsilons) for side in sides], axis=0)
    pmf = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(grain, first, last, deltas)
    return PrivacyLossDistribution(pmf)


def _of_side(run: Run, rows: str, grain: float) -> Any:
    releases = [release for release in run if release.rows == rows]
    steps = sum(release.count for release in releases)
    finer = grain * min(1, 10 / math.sqrt(steps))  # rounding adds up over the steps
    parts = [_of_release(release, finer) for release in releases]
    return functools.reduce(lambda first, second: first.compose(second), parts)


def _of_release(release: Release, grain: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    if release.rate == 1:
        noise = release.noise_multiplier / math.sqrt(release.count)
        return from_gaussian_mechanism(noise, value_discretization_interval=grain)
    step = from_gaussian_mechanism(
        release.noise_multiplier, sampling_prob=release.rate, value_discretization_interval=grain
    )
    return step.self_compose(release.count)
