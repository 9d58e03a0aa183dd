"""Find columns that repeat the information of other columns."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import combinations

import numpy as np
import pandas as pd

from probekit.data.preprocessing import find_redundancy, standardize
from probekit.data.tables import Floats
from probekit.discovery.column_types import MAX_LEVELS, Column

_MIN_COPY_LEVELS = 5
_MIN_EXPECTED_OVERLAP = 5  # rows; rarer indicators can be mutually exclusive by chance


def find_one_hot_sets(columns: Mapping[Hashable, Column]) -> dict[str, list[Hashable]]:
    """Return the 0/1 columns that encode one categorical variable, by that variable's name.

    They are mutually exclusive, and either cover every row or share a prefix, as in `site_A`.
    """
    indicators = {
        name: column.values
        for name, column in columns.items()
        if np.array_equal(np.unique(column.values[~np.isnan(column.values)]), [0, 1])
    }
    by_prefix = defaultdict(list)
    for name in indicators:
        for separator in re.finditer(r"[_=:.\[ ]", str(name)):
            by_prefix[str(name)[: separator.start()]].append(name)
    sets = []
    for prefix in sorted(by_prefix, key=len):
        names = [name for name in by_prefix[prefix] if name in indicators]
        if 2 <= len(names) <= MAX_LEVELS:
            flags = np.nan_to_num([indicators[name] for name in names])
            overlap = sum(a * b for a, b in combinations(flags.sum(1), 2)) / flags.shape[1]
            if flags.sum(0).max() == 1 and overlap >= _MIN_EXPECTED_OVERLAP:
                sets.append(names)
                indicators = {name: indicators[name] for name in indicators if name not in names}
    for _, names in _iterate_linear_relations(indicators):
        totals = np.sum([indicators[name] for name in names], 0)
        is_unused = not any(name in other for other in sets for name in names)
        if len(names) > 2 and is_unused and (totals[~np.isnan(totals)] == 1).all():
            sets.append([name for name in indicators if name in names])
    named_sets: dict[str, list[Hashable]] = {}
    for names in sets:
        labels = list(map(str, names))
        prefix = re.sub(r"[_=:.\[][^_=:.\[]*$|^[^_=:.\[]*$", "", os.path.commonprefix(labels))  # noqa: RUF071
        is_available = prefix and prefix not in columns and prefix not in named_sets
        named_sets[prefix if is_available else "/".join(labels)] = names
    return named_sets


def _iterate_linear_relations(
    columns: Mapping[Hashable, Floats],
) -> Iterator[tuple[Hashable, list[Hashable]]]:
    """Yield each column that is an exact linear function, and all columns of its relation."""
    names = list(columns)
    if len(names) < 2:
        return
    values = np.column_stack(list(columns.values()))
    values = values[~np.isnan(values).any(1)]
    while len(values) > len(names) + 1 > 2 and (redundancy := find_redundancy(values)):
        index, sources = redundancy
        if sources:  # otherwise it is constant in the complete rows only
            yield names[index], [*(names[source] for source in sources), names[index]]
        del names[index]
        values = np.delete(values, index, 1)


def find_redundant_columns(columns: Mapping[Hashable, Column]) -> dict[Hashable, str]:
    """Return the reason why each redundant column is redundant."""
    reasons: dict[Hashable, str] = {}
    nominal = [name for name, column in columns.items() if column.type == "nominal"]
    partitions: dict[bytes, Hashable] = {}
    for name, column in columns.items() if nominal else ():
        original = partitions.setdefault(pd.factorize(column.values)[0].tobytes(), name)
        if original != name and (name in nominal or original in nominal):
            reasons[name] = f"it is {original!r} with other labels"
    level_counts = {name: pd.Series(column.values).nunique() for name, column in columns.items()}
    numeric = {
        name: column.values
        for name, column in columns.items()
        if name not in reasons and (name not in nominal or level_counts[name] == 2)
    }
    for name, relation in _iterate_linear_relations(numeric):
        # A logical OR of indicators that never coincide equals their sum, but is a variable.
        if len(relation) == 2 or any(level_counts[other] > 2 for other in relation):
            sources = " and ".join(map(repr, relation[:-1]))
            reasons[name] = f"it is an exact linear function of {sources}"
    names = [n for n in numeric if n not in reasons and level_counts[n] >= _MIN_COPY_LEVELS]
    sample = pd.DataFrame({index: numeric[name][:5000] for index, name in enumerate(names)})
    correlations = sample.rank().corr().abs().to_numpy()
    for first, second in np.argwhere(np.triu(correlations > 0.9, 1)):
        pair = names[first], names[second]
        if not reasons.keys() & pair:
            copy_index = _find_rounded_copy(np.column_stack([numeric[name] for name in pair]))
            if copy_index is not None:
                reasons[pair[copy_index]] = f"it is a rounded copy of {pair[1 - copy_index]!r}"
    return reasons


def _find_rounded_copy(pair: Floats) -> int | None:
    """If rounding explains all of the pair's deviation from a line, return the copy's index.

    The copy is the much coarser column, or else the second one.
    """
    pair = pair[~np.isnan(pair).any(1)]
    z_scores = standardize(pair)
    if not z_scores.any(0).all():
        return None
    scales = np.ptp(z_scores, axis=0) / np.ptp(pair, axis=0)
    steps = np.column_stack([_estimate_resolution(column) for column in pair.T]) * scales
    step_sizes = np.sqrt(np.square(steps).mean(0))
    if not step_sizes.any():
        return None
    fine, coarse = z_scores.T[np.argsort(step_sizes)]
    residuals = coarse - fine * (fine * coarse).mean()
    is_bounded = np.abs(residuals).max() <= 0.75 * steps.sum(1).max()
    # The error of rounding to a step q is uniform, with variance q² / 12.
    if is_bounded and residuals.var() <= 1.5 * np.square(step_sizes).sum() / 12:
        return 0 if step_sizes[0] > 3 * step_sizes[1] else 1
    return None


def _estimate_resolution(values: Floats) -> Floats:
    """Return the step to which each value was rounded, or 0 if there is no sign of rounding."""
    gaps = np.sort(np.diff(np.unique(values)))[:30]
    ratios = gaps / gaps[0] * np.arange(1, 101)[:, None]
    fits = np.flatnonzero(np.abs(ratios - ratios.round()).max(1) < 1e-3)
    steps = np.full(len(values), gaps[0] / (fits[0] + 1) if len(fits) else 0.0)
    exponents = np.floor(np.log10(np.abs(values), out=np.zeros(len(values)), where=values != 0))
    for digit_count in range(3, 8):  # a fixed number of significant digits
        digit_steps = 10.0 ** (exponents - digit_count + 1)
        if np.abs(values / digit_steps - (values / digit_steps).round()).max() < 1e-6:
            return np.maximum(steps, digit_steps * (values != 0))
    return steps
