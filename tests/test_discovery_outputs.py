"""Unoriented links, background knowledge, effect sizes, the estimator and the benchmark suite."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from benchmarks import discovery_suite
from probekit import CausalDiscovery, ProbekitError, RealisticPrior, discover
from probekit.discovery.knowledge import apply_knowledge, build_knowledge
from probekit.metrics.scores import compute_ranking_metrics, off_diagonal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def chain():
    """a → b → c, linear and Gaussian, so that the data cannot orient it."""
    a, b_noise, c_noise = np.random.default_rng(1).normal(size=(3, 500))
    return pd.DataFrame({"a": a, "b": (b := 2 * a + 2 * b_noise), "c": 2 * c_noise - 0.5 * b})


def test_open_direction_is_marked_in_every_output(cli, chain):
    chain[["a", "b"]].rename(columns={"a": "R&D"}).to_csv("t.csv", index=False)
    command = "discover t.csv --out g.csv --out g.dot --out g.graphml --out g.svg"
    assert "unoriented" in cli.run(command).out
    assert pd.read_csv("g.csv")["status"].tolist() == ["unoriented"] * 2
    assert "dir=none" in (dot := Path("g.dot").read_text()) and '"R&D";' in dot
    assert [edge[2] for edge in nx.read_graphml("g.graphml").edges(data="oriented")] == [False]
    assert [patch.get_linestyle() for patch in discover("t.csv").plot().axes[0].patches] == ["--"]
    assert CausalDiscovery().fit(chain[["a", "b"]]).adjacency_matrix_.tolist() == [[0, 1], [1, 0]]


def simulate_chain(seed, noise="normal"):
    return pd.DataFrame(getattr(np.random.default_rng(seed), noise)(size=(1000, 5)).cumsum(1))


def get_oriented_edges(result):
    return {edge[:2] for edge in result.graph().edges(data="oriented") if edge[2]}


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_reversible_chain_has_no_oriented_edge(seed, is_binary):
    flips = np.random.default_rng(seed).random((1000, 5)) < [0.5, 0.2, 0.2, 0.2, 0.2]
    result = discover(flips.cumsum(1) % 2 if is_binary else simulate_chain(seed))
    assert len(result.graph().edges) == 4 and get_oriented_edges(result) == set()


@pytest.mark.parametrize("evidence", ["noise", "collider", "intervention", "knowledge"])
def test_identifiable_chain_is_oriented(evidence):
    frame, options = simulate_chain(0, "uniform" if evidence == "noise" else "normal"), {}
    rng = np.random.default_rng(1)
    if evidence == "collider":
        frame[5] = rng.normal(size=1000)
        frame[[1, 2, 3, 4]] += frame[[5]].to_numpy()
    elif evidence == "intervention":
        options["intervened"] = np.outer(np.arange(1000) < 400, np.arange(5) == 0)
        frame.iloc[:400] += 2
    elif evidence == "knowledge":
        options["required"] = [(0, 1)]
    assert get_oriented_edges(discover(frame, **options)) >= {(0, 1), (1, 2), (2, 3), (3, 4)}


@pytest.mark.parametrize(
    "knowledge",
    [
        {"tiers": [["a"], ["b"], ["c"]]},
        {"forbidden": [("b", "a"), ("c", "b")]},
        {"required": [("a", "b"), ("b", "c")]},
    ],
)
def test_knowledge_orients_links_and_intervals_cover_the_slopes(chain, knowledge):
    graph = discover(chain, **knowledge).graph()
    assert set(graph.edges(data="oriented")) == {("a", "b", True), ("b", "c", True)}
    for edge, slope in {("a", "b"): 2, ("b", "c"): -0.5}.items():
        low, high = graph.edges[edge]["effect_low"], graph.edges[edge]["effect_high"]
        assert low < slope < high < low + 0.5  # the standard errors are 0.1 or less


def test_knowledge_informs_the_pairs_that_it_does_not_name():
    """A weak effect of b on d is likelier once the other path from b to d is ruled out."""
    b, c, d = np.random.default_rng(0).normal(size=(3, 200))
    frame = pd.DataFrame({"b": b, "c": b + 0.3 * c, "d": b + 0.3 * c + 2 * d})
    plain, informed = (
        discover(frame, forbidden=edges).probabilities for edges in ([], [("c", "d"), ("d", "c")])
    )
    assert informed.b.d + informed.d.b > plain.b.d + plain.d.b + 0.2


def test_confounding_ranks_hidden_common_causes():
    prior = RealisticPrior(pair_share=0, max_variables=12, min_rows=200, max_rows=400)
    tables = [t for t in (prior.table("test", i) for i in range(60)) if t.confounded.any()]
    scores, truths = [], []
    for table in tables:
        result = discover(table.values, table.intervened)
        np.testing.assert_allclose(result.confounding, result.confounding.T, atol=1e-6)
        scores.append(off_diagonal(result.expand_to_columns(result.confounding.to_numpy())))
        truths.append(off_diagonal(table.confounded))
    assert compute_ranking_metrics(np.concatenate(scores), np.concatenate(truths))["auroc"] > 0.75


def test_command_lists_likely_hidden_causes(cli):
    rng = np.random.default_rng(0)
    indicators = rng.normal(size=(600, 1)) + 0.7 * rng.normal(size=(600, 6))
    pd.DataFrame(indicators, columns=list("abcdef")).to_csv("t.csv", index=False)
    assert (
        "A hidden common cause is likely" in cli.run("discover t.csv --out g.csv --out g.svg").out
    )
    assert pd.read_csv("g.csv")["confounding"].mean() > 0.5


def test_known_direction_propagates_along_open_links():
    probabilities = 0.48 * (np.eye(4, k=1) + np.eye(4, k=-1))
    knowledge = build_knowledge(list("abcd"), {}, {}, required=[("a", "b")])
    assert np.array_equal(apply_knowledge(probabilities, knowledge, 0.5) > 0.75, np.eye(4, k=1))


@pytest.mark.parametrize(
    ("knowledge", "message"),
    [
        ({"required": [("a", "b"), ("b", "a")]}, "cycle"),
        ({"required": [("a", "b")], "forbidden": [("a", "b")]}, "also has"),
        ({"required": [("a", "b"), ("b", "c")], "tiers": [["c"], ["a"]]}, "contradicts"),
        ({"tiers": [["a"], ["a", "b"]]}, "two tiers"),
        ({"forbidden": [("a", "q")]}, "names 'q'"),
        ({"forbidden": ("a", "b")}, "list of lists"),
    ],
)
def test_invalid_knowledge_is_rejected(chain, knowledge, message):
    with pytest.raises(ProbekitError, match=message):
        discover(chain, **knowledge)


@pytest.mark.parametrize(
    ("filename", "text"),
    [("k.json", '{"tiers": [["c"], ["b"], ["a"]]}'), ("k.toml", 'tiers = [["c"], ["b"], ["a"]]')],
)
def test_command_reads_a_knowledge_file(cli, chain, filename, text):
    chain.to_csv("t.csv", index=False)
    Path(filename).write_text(text)
    pairs = cli.json(f"discover t.csv --knowledge {filename}")["edges"]
    signs = {p["cause"] + p["effect"]: np.sign(p["effect_size"]) for p in pairs if p["in_graph"]}
    assert signs == {"cb": -1, "ba": 1}


def test_command_names_the_missing_font(cli, chain):
    chain.rename(columns={"a": "\U0010fffd"}).to_csv(
        "t.csv", index=False
    )  # a private-use character
    assert "No installed font" in cli.run("discover t.csv --out g.png").err


def test_estimator_passes_scikit_learn_checks():
    expected_failures = CausalDiscovery.EXPECTED_FAILED_CHECKS
    results = check_estimator(CausalDiscovery(), expected_failed_checks=expected_failures)
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(expected_failures)


def test_estimator_matrices_align_with_feature_names(chain):
    frame = chain.assign(constant=1)[["constant", *chain]]
    estimator = CausalDiscovery(tiers=[["a"], ["b"], ["c"]]).fit(frame)
    edges = estimator.feature_names_in_[np.argwhere(estimator.adjacency_matrix_)]
    assert edges.tolist() == [["a", "b"], ["b", "c"]]
    assert not hasattr(estimator.set_params(tiers=None).fit(chain.to_numpy()), "feature_names_in_")


def test_evaluate_and_suite_score_the_output_of_discover(cli):
    Path("set").mkdir()
    cli.run("simulate --variables 6 --seed 3 --out set/data.csv --truth set/edges.csv")
    pairs = discover("set/data.csv").edges.query("probability >= 0.5")
    predicted = set(pairs["cause"] + pairs["effect"])
    truth = set(pd.read_csv("set/edges.csv").sum(axis=1))
    expected = pytest.approx(2 * len(predicted & truth) / (len(predicted) + len(truth)))
    scores = cli.json("evaluate discover --data set")
    assert (scores["threshold"], scores["overall"]["f1"]["mean"]) == (0.5, expected)
    (row,) = discovery_suite.score_data_sets([Path()], {"": discovery_suite.predict_matrix})
    assert row["f1"] == expected


@pytest.mark.parametrize("method", discovery_suite.PEERS)
def test_peers_orient_a_collider(method):
    pytest.importorskip("causallearn", reason="the `benchmark` extra is not installed")
    a, b, noise = np.random.default_rng(0).uniform(size=(3, 500))
    adjacency = discovery_suite.PEERS[method](np.column_stack([a, b, a + b + noise]))
    assert np.argwhere(adjacency).tolist() == [[0, 2], [1, 2]]
