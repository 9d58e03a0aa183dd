"""The wide prior's interventions: their targets, and their effects on a node."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from probekit.data.tables import Bools, Floats
from probekit.priors.mechanisms import sample_signed_uniform
from probekit.priors.wide.mechanisms import pick, sample_log_uniform

_KINDS = ("wide", "redrawn", "redrawn", "fixed", "shifted", "shifted", "weakened", "activity")


@dataclass(frozen=True)
class InterventionDesign:
    """Each row belongs to one regime, and each regime has its targets. Regime 0 has none."""

    regime: NDArray[np.int64]  # [rows]
    intervened: Bools  # [rows, variables]
    kinds: tuple[str, ...]
    drift: float  # the standard deviation of a regime's offset in every variable, in z-scores

    @classmethod
    def sample(cls, rng: Generator, rows: int, variables: int) -> InterventionDesign:
        count = min(variables, int(rng.integers(1, variables * 4 // 3 + 2)))
        count = 0 if rng.random() < 0.35 else min(count, rows // 3)
        targets = np.zeros((count + 1, variables), dtype=bool)
        targets[np.arange(1, count + 1), rng.permutation(variables)[:count]] = True
        if rng.random() < 0.2:
            targets[1:] |= rng.random((count, variables)) < rng.uniform(0.3, 1.5) / variables
        fraction = min(1.0, rng.uniform(0.05, 1.1)) if count > 1 else rng.uniform(0.1, 0.7) * count
        sizes = (
            rng.dirichlet(np.full(count, sample_log_uniform(rng, 1, 100))) if count else np.empty(0)
        )
        regime = rng.choice(count + 1, rows, p=[1 - fraction, *fraction * sizes])
        return cls(
            regime,
            targets[regime],
            kinds=_KINDS if rng.random() < 0.2 else (pick(rng, _KINDS),),
            drift=rng.uniform(0, 0.4) if count and rng.random() < 0.15 else 0,
        )

    def apply(
        self, rng: Generator, node: int, column: Floats, *, is_discrete: bool
    ) -> tuple[Floats, Floats]:
        """Return the node's observed values, and the values that are passed to its children."""
        if self.drift and not is_discrete:
            offsets = rng.normal(0, self.drift * column.std(), self.regime.max() + 1)
            column = column + offsets[self.regime]
        is_intervened = self.intervened[:, node]
        if not (count := int(is_intervened.sum())):
            return column, column
        kind, mean_value, std = pick(rng, self.kinds), column.mean(), column.std()
        shift, original = sample_signed_uniform(rng, 0.5, 3, 1) * std, column[is_intervened]
        observed = column.copy()
        if is_discrete:
            observed[is_intervened] = rng.choice(
                np.unique(column), 1 if rng.random() < 0.6 else count
            )
        elif kind == "wide":
            observed[is_intervened] = sample_signed_uniform(rng, 1, 5, count)
        elif kind == "redrawn":
            mean = mean_value + shift * pick(rng, (0, 1, 1))
            observed[is_intervened] = rng.normal(mean, std * sample_log_uniform(rng, 0.1, 2), count)
        elif kind == "fixed":
            observed[is_intervened] = mean_value + shift * rng.random()
        elif kind == "shifted":
            observed[is_intervened] = (
                original + shift + rng.normal(0, std * pick(rng, (0, 0, 1)), count)
            )
        elif kind == "weakened":
            attenuated = (
                mean_value + (original - mean_value) * rng.uniform(0.1, 0.7) + shift * rng.random()
            )
            observed[is_intervened] = attenuated + rng.normal(0, std * rng.uniform(0.1, 1), count)
        else:  # an activity intervention changes the effect on children, and adds observation noise
            effective = column.copy()
            effective[is_intervened] = mean_value + (original - mean_value) * rng.random() + shift
            observed[is_intervened] += rng.normal(0, std)
            return observed, effective
        return observed, observed
