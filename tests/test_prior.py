import dataclasses
import zlib

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from probekit import Prior, WidePrior, read_tables
from probekit.priors.graphs import GRAPHS, sample_graph
from probekit.priors.label_tasks import sample_tasks
from probekit.priors.scm import sample_table
from probekit.priors.wide.corruptions import corrupt_table
from probekit.priors.wide.interventions import InterventionDesign
from probekit.priors.wide.mechanisms import MIXED, SIGNALS, UNSCALED
from probekit.priors.wide.prior import sample_wide_table


@given(st.integers(0, 2**31), st.sampled_from(list(GRAPHS)), st.integers(2, 30))
def test_paper_table_is_finite_and_acyclic(seed, family, variables):
    table = Prior(seed=seed, graphs=[family], test_variables=[variables]).table("test", 0)
    assert table.shape == (600, variables)
    assert np.isfinite(table.values).all()
    assert nx.is_directed_acyclic_graph(nx.DiGraph(table.adjacency))


@given(st.integers(0, 2**31), st.integers(2, 50), st.integers(50, 200))
def test_wide_table_is_finite_acyclic_and_deterministic(seed, variables, rows):
    table, repeated = (
        sample_wide_table(np.random.default_rng(seed), variables=variables, rows=rows)
        for _ in range(2)
    )
    assert table.shape == table.intervened.shape == (rows, variables)
    assert np.isfinite(table.values).all() and np.array_equal(table.values, repeated.values)
    assert nx.is_directed_acyclic_graph(nx.DiGraph(table.adjacency))


def test_table_depends_only_on_seed_split_and_index():
    first = Prior().table("train", 7).values
    Prior().table("train", 3)
    assert np.array_equal(first, Prior().table("train", 7).values)
    others = Prior(seed=1).table("train", 7), Prior().table("val", 7), Prior().table("train", 6)
    assert not any(np.isin(first, other.values).any() for other in others)


def test_interventions_cover_half_of_rows_and_variables():
    table = Prior(test_variables=[7]).table("test", 0)
    assert table.intervened.sum(1).tolist() == [0] * 300 + [1] * 300
    assert sorted(table.intervened.sum(0)) == [0, 0, 0, 75, 75, 75, 75]
    intervened_values = table.values[table.intervened]
    assert intervened_values.min() < -4 and intervened_values.max() > 4
    assert ((np.abs(intervened_values) >= 1) & (np.abs(intervened_values) <= 5)).all()


def test_observational_fraction():
    prior = Prior(train_variables=[4], train_rows=10)
    fraction = np.mean([not prior.table("train", i).intervened.any() for i in range(600)])
    assert fraction == pytest.approx(0.25, abs=0.05)


def test_adjacency_orientation():
    families = {"graphs": ["scale_free_in"], "mechanisms": ["linear"], "noises": ["gaussian"]}
    rng = np.random.default_rng(0)
    table = sample_table(rng, variables=4, rows=10_000, **families)
    for effect in np.flatnonzero(table.adjacency.any(0)):
        parents = np.column_stack([table.values[:, table.adjacency[:, effect]], np.ones(10_000)])
        weights = np.linalg.lstsq(parents, table.values[:, effect], rcond=None)[0]
        assert (np.abs(weights[:-1]) > 0.2).all()
        assert (table.values[:, effect] - parents @ weights).std() < 2.05


def compute_graph_statistics(adjacency):
    degrees = adjacency.sum(0), adjacency.sum(1)
    return [adjacency.sum(), *(d.max() for d in degrees), *((d == 0).sum() for d in degrees)]


def compute_min_p_value(tables, family):
    """Return the least p-value among edge counts, largest degrees, roots and leaves."""
    rng = np.random.default_rng(0)
    samples = {
        size: np.array(
            [compute_graph_statistics(sample_graph(rng, family, size)) for _ in range(300)]
        )
        for size in {table.shape[1] for table in tables}
    }
    scores = [
        (compute_graph_statistics(table.adjacency) - sample.mean(0))
        / np.maximum(sample.std(0), 0.1)
        for table in tables
        for sample in [samples[table.shape[1]]]
    ]
    return 2 * stats.norm.sf(np.abs(np.mean(scores, 0)).max() * len(scores) ** 0.5)


@pytest.mark.parametrize("family", GRAPHS)
def test_graph_statistics_match_avici(external_data_directory, family):
    tables = [t for t in read_tables(external_data_directory / "avici-eval") if t.graph == family]
    assert len(tables) > 30
    other_family = "scale_free_out" if family == "scale_free_in" else "scale_free_in"
    assert compute_min_p_value(tables, other_family) < 1e-6
    assert (
        compute_min_p_value(tables, family) > 0.05 / 30
    )  # five statistics in each of six families


def test_pretraining_tasks_are_reproducible():
    tasks, repeated = sample_tasks(0, 5, 4), sample_tasks(0, 5, 4)
    assert np.array_equal(tasks.features, repeated.features)
    assert all(len(set(labels[: tasks.train_rows])) > 1 for labels in tasks.labels)


@pytest.mark.parametrize(
    ("prior", "structure_crc", "value_sum"),
    [(Prior(), 2564074719, 0.4657075807761135), (WidePrior(), 3407023588, 13.437686750036319)],
)
def test_golden_tables(prior, structure_crc, value_sum):
    """A change that fails this must increment the prior's SAMPLER_VERSION."""
    tables = [prior.table(split, i) for split in ("train", "val", "test") for i in range(12)]
    structure = b"".join(t.adjacency.tobytes() + t.intervened.tobytes() for t in tables)
    assert (prior.sampler_version, zlib.crc32(structure)) == (1, structure_crc)
    # The float32 cosine rounds differently between CPUs.
    assert sum(np.arcsinh(t.values).mean() for t in tables) == pytest.approx(value_sum, abs=1e-4)


@pytest.fixture(scope="module")
def wide_tables():
    rng = np.random.default_rng(0)
    return [sample_wide_table(rng, variables=5, rows=200) for _ in range(400)]


def test_wide_prior_covers_its_families(wide_tables):
    assert {t.graph for t in wide_tables} == set(GRAPHS)
    assert {t.mechanism for t in wide_tables} == {*SIGNALS, MIXED, UNSCALED, "rff", "discrete"}
    for table in wide_tables:
        if table.mechanism == "discrete":
            assert np.array_equal(table.values, table.values.round())
    # 22% come from the paper's prior, with 25% observational, and the others have 35%.
    observational_fraction = np.mean([not t.intervened.any() for t in wide_tables])
    assert observational_fraction == pytest.approx(0.22 * 0.25 + 0.78 * 0.35, abs=0.07)


def test_wide_shapes_are_constant_within_a_block():
    shapes = np.array([WidePrior().shape("train", index) for index in range(800)]).reshape(-1, 8, 2)
    assert (shapes == shapes[:, :1]).all() and len(np.unique(shapes[:, 0], axis=0)) > 90
    assert (shapes >= (50, 2)).all() and (shapes <= (2000, 50)).all()
    assert WidePrior().table("train", 9).shape == tuple(shapes[1, 1])


def test_wide_dependence_follows_the_graph(wide_tables):
    adjacent, disconnected = [], []
    for table in wide_tables:
        if not table.intervened.any() and table.values.std(0).all():
            correlations = np.abs(stats.spearmanr(table.values).statistic)
            distances = nx.floyd_warshall_numpy(nx.Graph(table.adjacency))
            adjacent += correlations[distances == 1].tolist()
            disconnected += correlations[np.isinf(distances)].tolist()
    # The median of independent columns is 0.674 / sqrt(200). Latent confounders are rare.
    assert np.median(disconnected) < 0.065 and np.median(adjacent) > 0.25


def test_recorded_terms_reconstruct_linear_equations(wide_tables):
    errors = []
    for table in [*wide_tables, *(Prior().table("train", index) for index in range(8))]:
        residuals, coefficients = (table.ground_truth[n] for n in ("residuals", "coefficients"))
        assert np.isnan(residuals[table.intervened]).all()
        assert not np.nan_to_num(coefficients)[~table.adjacency].any()
        if not table.intervened.any():
            remainders = table.values - table.values @ coefficients - residuals
            is_scored = table.adjacency.any(0) & np.isfinite(remainders).all(0)
            errors += (remainders.std(0) / table.values.std(0))[is_scored].tolist()
    # The exceptions have a latent confounder, or noise as a further input.
    assert len(errors) > 50 and np.mean(np.array(errors) < 1e-9) > 0.8


@given(st.integers(0, 2**31))
def test_wide_intervention_changes_only_its_cells(seed):
    rng = np.random.default_rng(seed)
    design, column = InterventionDesign.sample(rng, 100, 3), rng.normal(size=100)
    design = dataclasses.replace(design, drift=0)
    assert not design.intervened[design.regime == 0].any()
    for values in design.apply(rng, 0, column, is_discrete=False):
        assert np.array_equal(values != column, design.intervened[:, 0])


@given(st.integers(0, 2**31))
def test_corruption_reports_every_changed_column(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(100, 6))
    corrupted, is_corrupted = corrupt_table(rng, values)
    assert np.isfinite(corrupted).all()
    assert np.array_equal(corrupted[:, ~is_corrupted], values[:, ~is_corrupted])
