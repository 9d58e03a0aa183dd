import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from probekit import Prior
from probekit.data.graphs import acyclic_graph
from probekit.data.tables import Table
from probekit.data.targets import compute_target
from probekit.metrics.bootstrap import bootstrap_sum
from probekit.metrics.scores import best_threshold, off_diagonal, ranking_scores, score_table
from probekit.metrics.summary import estimate, summarize

CHAIN = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0]], dtype=bool)
PROBABILITIES = np.array([[1.0, 0.9, 0.1], [0.2, 1.0, 0.3], [0.0, 0.8, 1.0]])  # reverses 1 → 2


def score_example(truth):
    return score_table(
        Table(np.zeros((2, 3)), np.zeros((2, 3), dtype=bool), truth), PROBABILITIES, 0.5
    )


def test_scores_of_a_worked_example():
    actual = score_example(CHAIN)
    assert actual["auroc"] == pytest.approx(7 / 8)
    assert actual["ap"] == pytest.approx((1 + 2 / 3) / 2)
    assert (actual["f1"], actual["shd"]) == (0.5, 1)


def test_empty_graphs_are_excluded_and_counted():
    empty = score_example(np.zeros((3, 3), dtype=bool))
    assert math.isnan(empty["auroc"])
    overall = summarize([score_example(CHAIN), empty]).overall
    assert (overall.tables, overall.without_edges) == (2, 1)
    assert (overall.auroc.mean, overall.shd.mean) == (7 / 8, 1.5)


def test_threshold_maximizes_f1():
    assert 0.2 < best_threshold([PROBABILITIES], [CHAIN]) <= 0.3


def test_intervals_match_the_normal_approximation():
    values = np.random.default_rng(0).normal(size=400)
    actual = estimate(values)
    assert actual.high - actual.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.08)


def test_interval_includes_the_variance_between_seeds():
    scores = np.random.default_rng(0).normal(size=(400, 1)).repeat(2, 1)  # equal on all tables
    interval = bootstrap_sum([scores])
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * scores.std() / 20, rel=0.08)


@given(st.integers(0, 10**6))
def test_ranking_scores_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, probabilities = (
        rng.random((7, 7)) < 0.4,
        rng.random((7, 7)).round(1 + seed % 3),
    )  # with ties
    pair = off_diagonal(truth), off_diagonal(probabilities)
    expected = {"auroc": roc_auc_score(*pair), "ap": average_precision_score(*pair)}
    assert ranking_scores(probabilities, truth) == pytest.approx(expected)


def test_reversed_edge_affects_orientation_and_sid_only():
    actual = score_example(CHAIN)
    assert (actual["skeleton_ap"], actual["orientation"]) == (1, 0.5)
    assert actual["sid"] == 3
    assert math.isnan(score_example(CHAIN | CHAIN.T)["sid"])


@given(st.integers(0, 10**6))
def test_acyclic_graph_drops_only_cycle_edges(seed):
    probabilities = np.random.default_rng(seed).random((6, 6))
    graph = nx.DiGraph(acyclic_graph(probabilities, 0.5))
    assert nx.is_directed_acyclic_graph(graph)
    for cause, effect in np.argwhere(probabilities >= 0.5).tolist():
        assert graph.has_edge(cause, effect) != nx.has_path(graph, effect, cause)


@given(st.integers(0, 1000))
def test_targets_agree_with_networkx(index):
    table = Prior(test_variables=[7], test_rows=4).table("test", index)
    graph = nx.DiGraph(table.adjacency)
    expected = {
        "skeleton": graph.to_undirected(),
        "ancestors": nx.transitive_closure_dag(graph),
        "blanket": nx.moral_graph(graph),
    }
    for target, other in expected.items():
        assert np.array_equal(compute_target(table, target), nx.to_numpy_array(other, range(7)) > 0)
    assert nx.is_isomorphic(nx.DiGraph(compute_target(table, "shuffled")), graph)
