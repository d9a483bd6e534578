"""What to expect of the peak, where a compiler may take any of several plans for each product."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tilegrad_sim.costs.kernel import Kernel


def expected_peak(steps: Iterable[tuple[int, Kernel]]) -> int:
    """Of the products among kernels, each given with what its step needs on average.

    One hungry plan is enough, so this exceeds the largest average. Equal products get one plan.
    """
    needs: dict[tuple[int, ...], int] = {}
    for need, kernel in steps:
        if kernel.surpluses:
            needs[kernel.surpluses] = max(need, needs.get(kernel.surpluses, 0))
    if not needs:
        return 0
    cases = [np.add(surpluses, need) for surpluses, need in needs.items()]
    peaks = np.unique(cases)
    at_most = np.prod([row.searchsorted(peaks, "right") / len(row) for row in cases], axis=0)
    return round(float(peaks @ np.diff(at_most, prepend=0)))
