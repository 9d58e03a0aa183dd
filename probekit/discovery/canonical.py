"""A form of a sample that is independent of order, units, signs and category names."""

import dataclasses

import numpy as np

from probekit.data.tables import Bools, Floats
from probekit.discovery.sample import (
    LEVEL_SCORE_COUNT,
    Sample,
    compute_normal_scores,
    encode_one_hot,
    standardize_observed,
)

_TOLERANCE = 1e-7


def canonicalize(sample: Sample) -> Sample:
    """Return `sample` as z-scores whose signs, order and nominal codes follow from its content.

    The rows get a pseudorandom order, so that any leading rows are a random subset.
    """
    values, level_scores = sample.values.copy(), _score_nominal_levels(sample)
    for index, scores in level_scores.items():
        values[:, index] = scores[:, 0]
    z_scores = standardize_observed(values)
    z_scores *= _choose_signs(np.nan_to_num(z_scores), sample.intervened)
    # A missing cell gets an arbitrary fixed value, so that it differs from a cell at the mean.
    keys, flags = np.nan_to_num(z_scores, nan=0.37), sample.intervened
    correlations = keys.T @ keys / len(keys)
    column_keys = np.tanh(keys + 1).mean(0) + np.square(correlations).mean(0) + flags.mean(0)
    columns = np.argsort(column_keys + (np.sin(keys.sum(1) + 1) @ keys) / len(keys))
    weights = np.random.default_rng(0).random((2, len(columns)))
    rows = np.argsort(keys[:, columns] @ weights[0] + flags[:, columns] @ weights[1])
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    by_level = {}
    for index, scores in level_scores.items():
        scores[:, 0] = z_scores[:, index]
        first_rows = np.unique(scores[:, 0], return_index=True)[1]
        by_level[int(sample.variables[index])] = scores[first_rows]
    sample = dataclasses.replace(sample, values=z_scores, level_scores=by_level)
    return sample.select_columns(columns).select_rows(rows)


def _score_nominal_levels(sample: Sample) -> dict[int, Floats]:
    """Return, by nominal column, the uncorrelated scores [rows, 3] that best predict the others."""
    if not sample.is_nominal.any():
        return {}
    scores = compute_normal_scores(sample.values[:, ~sample.is_nominal])
    squares = standardize_observed(np.square(scores).round(9))  # constant for a balanced factor
    blocks, owners = [scores, squares / 2], [-1] * (2 * scores.shape[1])
    one_hots = {i: encode_one_hot(sample.values[:, i]) for i in np.flatnonzero(sample.is_nominal)}
    for index, indicators in one_hots.items():
        blocks.append(standardize_observed(indicators) / np.sqrt(indicators.shape[1]))
        owners += [int(index)] * indicators.shape[1]
    features, level_scores = np.nan_to_num(np.column_stack(blocks)), {}
    for index, indicators in one_hots.items():
        counts = np.nansum(indicators, 0)
        sums = (np.nan_to_num(indicators).T @ features)[:, np.array(owners) != index]
        sums = (sums - np.outer(counts, sums.sum(0)) / counts.sum()) / np.sqrt(counts)[:, None]
        # Each column is weighted by its norm, so that unrelated variables add little noise.
        vectors, weights, _ = np.linalg.svd(sums * np.linalg.norm(sums, axis=0), False)
        rank = min(LEVEL_SCORE_COUNT, np.count_nonzero(weights > 1e-6 * weights.max(initial=1)))
        by_level = np.zeros((len(counts), LEVEL_SCORE_COUNT))
        by_level[:, :rank] = vectors[:, :rank] * np.sqrt(counts.sum() / counts)[:, None]
        # Levels that no other variable distinguishes share a score.
        level_scores[int(index)] = indicators @ by_level.round(9)
    return level_scores


def _choose_signs(z_scores: Floats, flags: Bools) -> Floats:
    """Return the signs [variables] that skew each column to the right.

    A symmetric column, such as a balanced factor, takes its sign from the other columns.
    """
    row_count = len(z_scores)
    skews = (z_scores * np.square(z_scores)).mean(0)
    signs = np.sign(skews) * (np.abs(skews) > _TOLERANCE)
    if signs.all():
        return np.asarray(signs)
    correlations = z_scores.T @ z_scores / row_count
    leverages = ((z_scores @ correlations) * z_scores).mean(1) + flags.mean(1)
    while not signs.all():
        moments = np.tanh(z_scores @ signs / len(signs) + leverages / 2) @ z_scores / row_count
        is_decided = (signs == 0) & (np.abs(moments) > _TOLERANCE)
        if is_decided.any():
            signs[is_decided] = np.sign(moments[is_decided])
        else:  # the table is symmetric under negation of the remaining columns
            signs[np.argmax((signs == 0) * np.square(correlations).sum(0) + (signs == 0))] = 1
    return np.asarray(signs)
