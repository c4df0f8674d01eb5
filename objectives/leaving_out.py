"""What a penalised linear fit would predict for a row, had it not seen that row's person."""

import numpy as np

from .arrays import Floats, Index


def changes_if_left_out(
    design: Floats, hessian: Floats, *, slopes: Floats, curvatures: Floats, people: Index
) -> Floats:
    """Estimate by one Newton step how each row's output would change without its person.

    That is exact for a squared error, if a person has one row or equal ones. `slopes` and
    `curvatures` are those of the rows' log-likelihoods, and `people` are numbered from 0.
    """
    solved = design @ np.linalg.inv(hessian)
    if people.max() + 1 == len(people):
        reach = np.einsum("ij,ij->i", solved, design)
        alone: Floats = -slopes * reach / (1 - reach * curvatures).clip(1e-9)
        return alone
    pulls = np.zeros((people.max() + 1, design.shape[1]))
    np.add.at(pulls, people, design * slopes[:, None])
    steps = np.einsum("ij,ij->i", solved, pulls[people])
    along_pull = np.bincount(people, slopes * steps).clip(1e-300)
    leverages = np.bincount(people, curvatures * steps**2) / along_pull
    changes: Floats = -steps / (1 - leverages[people]).clip(1e-9)
    return changes
