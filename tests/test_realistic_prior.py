"""The realistic prior: its interface, its labels, and the absence of artefacts."""

import zlib

import numpy as np
import pytest
from scipy import stats

from probekit import (
    ProbekitError,
    RealisticPrior,
    Result,
    Stream,
    TableBatch,
    build_cache,
    make_job,
    open_cache,
    train_probes,
)
from probekit.data.graphs import project_hidden_nodes, reachability
from probekit.data.preprocessing import standardize
from probekit.priors.realistic import measurement
from probekit.priors.realistic.prior import SOURCE_PROBABILITIES, sample_realistic_table
from probekit.priors.realistic.rows import SeriesRows
from probekit.priors.registry import resolve_prior
from probekit.priors.wide.prior import sample_wide_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def tables():
    prior = RealisticPrior(max_variables=12, min_rows=200, max_rows=300, block=1)
    return [prior.table("train", index) for index in range(500)]


def test_table_is_a_pure_function_of_its_index():
    prior = resolve_prior("realistic", seed=3)
    first, other, repeated = (prior.table("val", index) for index in (0, 1, 0))
    assert np.array_equal(first.values, repeated.values, equal_nan=True)
    assert not np.array_equal(first.values, other.values, equal_nan=True)


def test_shapes_follow_the_settings():
    prior = RealisticPrior(max_variables=30, max_cells=6000, pair_share=0.4, block=4)
    shapes = np.array([prior.shape("train", index) for index in range(1200)]).reshape(-1, 4, 2)
    assert (shapes == shapes[:, :1]).all() and prior.table("train", 5).shape == tuple(shapes[1, 1])
    assert shapes[..., 1].max() <= 30 and shapes.prod(-1).max() <= 6000
    assert (shapes[..., 1] == 2).mean() == pytest.approx(0.4, abs=0.08)
    with pytest.raises(ProbekitError, match="`min_rows` is 60, which exceeds `max_rows` of 50"):
        RealisticPrior(max_rows=50)


def test_labels_and_types_are_consistent(tables):
    for table in tables:
        assert not np.isinf(table.values).any() and not np.isnan(table.values).all(0).any()
        assert not (table.adjacency & table.adjacency.T).any()
        assert (table.confounded == table.confounded.T).all() and not table.confounded.trace()
        closure = reachability(table.adjacency)
        assert table.mechanism == "feedback" or (closure & closure.T).sum() == table.shape[1]
        for column, column_type in zip(table.values.T, table.column_types, strict=True):
            observed = column[~np.isnan(column)]
            assert column_type == "continuous" or (not (observed % 1).any() and observed.min() >= 0)
    types = {column_type for table in tables for column_type in table.column_types}
    assert types == {"continuous", "count", "ordinal", "nominal"}
    assert 0.7 < np.mean([not table.intervened.any() for table in tables]) < 0.85


@pytest.mark.parametrize("source", SOURCE_PROBABILITIES)
@pytest.mark.parametrize(("rows", "variables"), [(16, 2), (16, 3), (30, 200)])
def test_extreme_shapes_give_finite_values(source, rows, variables):
    rng = np.random.default_rng(0)
    for _ in range(1 if variables > 3 else 20):
        table = sample_realistic_table(rng, source, variables=variables, rows=rows)
        assert table.shape == (rows, variables) and np.isfinite(table.values).all()


def test_projection_keeps_mediated_edges_and_marks_common_causes():
    # 0 → 1 → 2 → {3, 4}, 3 → 5 and {4, 5} → 6, where 1, 2 and 6 are hidden.
    graph = np.zeros((7, 7), dtype=bool)
    graph[[0, 1, 2, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6, 6]] = True
    adjacency, confounded = project_hidden_nodes(graph, np.isin(np.arange(7), [1, 2, 6]))
    assert np.argwhere(adjacency).tolist() == [[0, 1], [0, 2], [1, 3]]
    assert np.argwhere(confounded).tolist() == [[1, 2], [2, 1]]


def test_batch_gives_missing_cells_a_z_score_of_zero(tables):
    table = next(table for table in tables if np.isnan(table.values).any())
    z_scores = TableBatch.from_tables([table]).values[0].numpy()
    assert np.isfinite(z_scores).all() and np.abs(z_scores[np.isnan(table.values)]).max() < 1e-6


def test_missing_cells_leave_a_constant_column_constant():
    values = np.array([[0.1, np.nan]] * 7 + [[np.nan, np.nan]])
    assert not standardize(values).any()


def compute_rank_correlations(values):
    """Return the absolute Spearman correlations, with 0 for a constant column."""
    ranks = stats.rankdata(values, axis=0, nan_policy="omit")
    z_scores = TableBatch.from_arrays(ranks[None], np.zeros((1, *ranks.shape), bool)).values[0]
    return (z_scores.T @ z_scores).abs().numpy() / len(ranks)


def collect_pair_correlations(tables):
    """Return the correlations of adjacent, only confounded, and marginally independent pairs."""
    adjacent, confounded, independent = [], [], []
    for table in tables:
        correlations, closure = (
            compute_rank_correlations(table.values),
            reachability(table.adjacency),
        )
        has_common_ancestor = closure.T @ closure
        adjacent += correlations[table.adjacency].tolist()
        confounded += correlations[table.confounded & ~has_common_ancestor].tolist()
        is_connected = has_common_ancestor | (closure.T @ table.confounded @ closure)
        independent += correlations[~is_connected].tolist()
    return adjacent, confounded, independent


@pytest.mark.parametrize("source", SOURCE_PROBABILITIES)
def test_dependence_follows_the_labels(source):
    rng = np.random.default_rng(0)
    tables = [sample_realistic_table(rng, source, variables=8, rows=400) for _ in range(80)]
    adjacent, confounded, independent = collect_pair_correlations(tables)
    # The median of independent columns is 0.674 / sqrt(400) = 0.034.
    assert np.median(independent) < 0.05 and np.median(adjacent) > 0.2
    assert not confounded if source == "paper" else np.median(confounded) > 0.08


@pytest.mark.parametrize(
    "compute_statistic",
    [
        lambda table: np.arange(table.shape[1]),
        lambda table: np.nanstd(table.values, 0),
        lambda table: np.abs(np.nanmean(table.values, 0)),
        lambda table: np.isnan(table.values).sum(0),
        lambda table: np.array(table.column_types) == "continuous",
        lambda table: np.array(table.column_types) == "nominal",
    ],
    ids=["position", "std", "mean", "missing", "continuous", "nominal"],
)
def test_column_statistic_does_not_reveal_the_direction(tables, compute_statistic):
    accuracies = []
    for table in tables:
        if table.adjacency.any():
            cause, effect = compute_statistic(table).astype(float)[np.argwhere(table.adjacency).T]
            accuracies.append((np.sign(effect - cause).mean() + 1) / 2)
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.05)


def test_wide_tables_keep_their_confounders():
    rng = np.random.default_rng(0)
    tables = [sample_wide_table(rng, variables=6, rows=300) for _ in range(200)]
    _, confounded, independent = collect_pair_correlations(
        table for table in tables if table.confounded is not None
    )
    assert len(confounded) > 20 and np.median(confounded) > 3 * np.median(independent)


def test_feedback_tables_have_cycles():
    rng = np.random.default_rng(0)
    tables = [sample_realistic_table(rng, "feedback", variables=10, rows=50) for _ in range(20)]
    closures = [reachability(table.adjacency) for table in tables]
    assert np.mean([(closure & closure.T).sum() > 10 for closure in closures]) > 0.7


def test_series_keep_their_marginal_and_are_autocorrelated():
    rng, autocorrelations = np.random.default_rng(0), []
    for _ in range(20):
        values = rng.exponential(size=500)
        series = SeriesRows(rng, 500).correlate(rng, values)
        assert np.array_equal(np.sort(series), np.sort(values))
        autocorrelations.append(np.corrcoef(series[1:], series[:-1])[0, 1])
    assert np.median(autocorrelations) > 0.4


def test_missingness_depends_on_the_value_in_some_columns():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(60):
        values = rng.normal(size=(400, 8))
        for column, is_missing in zip(
            values.T, measurement.sample_missing_mask(rng, values).T, strict=True
        ):
            if is_missing.sum() >= 10:
                p_values.append(stats.ttest_ind(column[is_missing], column[~is_missing]).pvalue)
    assert 0.05 < np.mean(np.array(p_values) < 1e-4) < 0.5


def test_golden_tables():
    """A change that fails this must increment the prior's SAMPLER_VERSION."""
    prior = RealisticPrior(max_variables=15, max_rows=200, block=1)
    tables = [prior.table(split, i) for split in ("train", "val", "test") for i in range(40)]
    assert {table.mechanism for table in tables} >= set(SOURCE_PROBABILITIES) - {"paper", "wide"}
    structure = b"".join(
        array.tobytes()
        for t in tables
        for array in (t.adjacency, t.confounded, t.intervened, np.array(t.column_types))
    )
    value_sum = sum(np.nanmean(np.arcsinh(table.values)) for table in tables)
    default_shapes = [RealisticPrior().shape("val", index) for index in range(3)]
    assert (prior.sampler_version, zlib.crc32(structure)) == (1, 1562681303)
    assert value_sum == pytest.approx(351.858412, abs=1e-3)
    assert default_shapes == [(76, 6), (412, 17), (4772, 10)]


def test_cache_and_probe_accept_missing_cells(tiny):
    prior = RealisticPrior(max_variables=5, max_rows=60, missing_share=1, block=2)
    cache = build_cache(tiny, out="cache", prior=prior, layers=[1], train=8, val=6, test=6)
    assert cache.provenance.describe_tables() == "the realistic prior with seed 0"
    assert any(np.isnan(cache.load("train", index, [1]).table.values).any() for index in range(8))
    stored, expected = cache.load("val", 0, [1]).table, prior.table("val", 0)
    assert stored.column_types == expected.column_types
    assert np.array_equal(stored.confounded, expected.confounded)
    job = make_job("linear", 1, steps=6, batch_size=2, validations=1)
    (run,) = train_probes(Stream.after(open_cache("cache")), [job])
    assert 0 <= Result.read(run).val_ap <= 1
