"""Compares the triggers of one scan with each other.

How odd a trigger looks depends as much on the network and its data as on a backdoor. The triggers of the same family
that aim at other classes are its controls. A planted trigger also shows in pieces, in several searches for its target.
"""

import numpy as np

# Features with these in their names are comparisons already.
COMPARED = ("_ahead", "_standing", "pairs.")


def _mean_among(chosen: np.ndarray, values: np.ndarray, blanks: int = 0) -> np.ndarray:
    """For each row of a mask, the mean of its measured values and of so many zeros. NaN if none was measured."""
    known = np.isfinite(values)
    count = chosen @ known
    return chosen @ np.where(known, values, 0) / np.where(count, count + blanks, np.nan)


def controlled(triggers: dict[str, np.ndarray], families: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Each feature with a direction less its controls' mean, and that pooled over the triggers for the same target."""
    allies = (targets[:, None] == targets).astype(np.float32)
    controls = (families[:, None] == families) * (1 - allies)
    columns = {}
    for name, values in triggers.items():
        if name[-1] in "+-" and not any(part in name for part in COMPARED):
            columns[f"{name[:-1]}_over_controls{name[-1]}"] = beyond = values - _mean_among(controls, values)
            # With a blank, a lone trigger counts for less than several that agree.
            columns[f"{name[:-1]}_with_allies{name[-1]}"] = _mean_among(allies, beyond, blanks=1)
    return columns
