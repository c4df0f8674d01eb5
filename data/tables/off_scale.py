"""Finding a site's columns that lie far from the scale that the sites agreed on.

A private server sees no single site's numbers, so only the site can notice that.
"""

from collections.abc import Iterator

import numpy as np

from fedpareto.core.schema import Schema
from fedpareto.core.settings.sections import Shared
from fedpareto.objectives.arrays import Floats

from .labels import label_columns
from .table import Table

LEAST_DISTINCT = 8
"""A column with fewer values holds codes or flags, which have no unit."""
FAR_SPREADS, FAR_FACTOR = 4, 2.5
_SPREADS_PER_DEVIATION = 1.48
"""For normal values, the standard deviation over the median distance from the median."""


def off_scale(table: Table, job: Shared, schema: Schema) -> Iterator[str]:
    """Yield a warning for each number that seems to have another unit here."""
    agreed = {
        feature.name: feature.offset + feature.scale * np.array(feature.quantiles)
        for feature in schema.features or ()
    }
    for name, column in label_columns(job).items():
        spec = schema.specs[name]
        agreed[column] = spec.mean + spec.scale * np.array(spec.quantiles)
    for column, everywhere in agreed.items():
        is_measured = len(everywhere) >= LEAST_DISTINCT and not job.data.declares(column)
        if not is_measured or column not in table.numbers:
            continue
        here = table.numbers[column][table.known(column)]
        if len(np.unique(here)) >= LEAST_DISTINCT and _is_far(here, everywhere):
            yield (
                f"column {column} is about {np.median(here):.3g} here, and about "
                f"{np.median(everywhere):.3g} at all sites together. Check its unit, and any code "
                "for missing values."
            )


def _is_far(here: Floats, everywhere: Floats) -> bool:
    """Go by medians, since this site's own values have stretched the agreed mean and spread."""
    agreed = float(np.median(everywhere))
    low, own, high = np.quantile(here, [0.05, 0.5, 0.95]).tolist()
    if low <= agreed <= high or not agreed:
        return False
    spread = _SPREADS_PER_DEVIATION * float(np.median(abs(everywhere - agreed)))
    in_proportion = 1 / FAR_FACTOR < own / agreed < FAR_FACTOR
    return abs(own - agreed) > FAR_SPREADS * spread or (low > 0 and not in_proportion)
