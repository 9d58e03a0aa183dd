import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import probekit
from probekit import CausalDiscovery, Prior, ProbekitError, discover
from probekit.discovery.model import BUNDLED_MODEL
from probekit.metrics.scores import ranking_scores

NAMES = ["dose", "weight", "größe", "pulse", "score", "age"]
CSV_COLUMNS = [
    "cause",
    "effect",
    "probability",
    "status",
    "effect_size",
    "effect_low",
    "effect_high",
    "confounding",
]


@pytest.fixture(scope="module")
def table():
    prior = Prior(test_variables=[6], test_rows=200, graphs=["erdos_renyi"], noises=["laplace"])
    return prior.table("val", 1)


@pytest.fixture
def frame(table):
    targets = ["|".join(np.array(NAMES)[flags]) or None for flags in table.intervened]
    return pd.DataFrame(table.values, columns=NAMES).assign(intervention=targets)


@pytest.fixture(scope="module")
def clean(table):
    return discover(pd.DataFrame(table.values, columns=NAMES), table.intervened).probabilities


def assert_same(result, clean, tolerance=1e-3):
    np.testing.assert_allclose(result.probabilities.loc[NAMES, NAMES], clean, atol=tolerance)


def test_bundled_model_recovers_prior_graphs():
    tables = [Prior().table("val", index) for index in range(20)]
    result = [discover(t.values, t.intervened).probabilities.to_numpy() for t in tables]
    scores = [ranking_scores(p, t.adjacency)["ap"] for p, t in zip(result, tables, strict=True)]
    assert np.nanmean(scores) > 0.92
    assert sum(path.stat().st_size for path in BUNDLED_MODEL.iterdir()) < 5e6


def test_collider_is_oriented_without_interventions():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 500))
    graph = discover(pd.DataFrame({"a": a, "b": b, "c": a + b + noise})).graph()
    assert set(graph.edges) == {("a", "c"), ("b", "c")}


def test_interventions_come_from_a_column_or_a_mask(frame, table, clean):
    mask = pd.DataFrame(table.intervened, columns=NAMES)
    assert_same(discover(frame), clean)
    target_lists = frame["intervention"].str.split("|")
    assert_same(discover(frame[NAMES].assign(x=target_lists), intervention_column="x"), clean)
    assert_same(discover(frame[NAMES], mask.loc[:, mask.any()].iloc[:, ::-1]), clean)
    observational = discover(frame[NAMES]).probabilities
    assert (observational - clean).abs().max(axis=None) > 0.05
    assert_same(discover(frame.assign(intervention=np.nan)), observational)
    with pytest.raises(ProbekitError, match="another order"):
        discover(frame[NAMES][::-1], mask)


@pytest.mark.parametrize("uses_custom_run", [False, True])
def test_probabilities_are_invariant_to_order_and_units(table, tiny_cache, uses_custom_run):
    job = probekit.make_job("standard", 2, steps=3, tokens=2)
    run = probekit.train_probes(tiny_cache, [job])[0] if uses_custom_run else None
    rng = np.random.default_rng(0)
    rows, order = rng.permutation(200), rng.permutation(6)
    expected = discover(table.values, table.intervened, run=run).probabilities.to_numpy()
    values = (table.values + 273.15) * 10.0 ** rng.integers(-9, 9, 6)
    transformed = discover(values[rows][:, order], table.intervened[rows][:, order], run=run)
    np.testing.assert_allclose(transformed.probabilities, expected[np.ix_(order, order)], atol=1e-3)


def test_long_table_uses_all_of_its_rows():
    a, b, c = np.random.default_rng(0).normal(size=(3, 30_000))
    for dependent_rows in slice(None, 10_000), slice(-10_000, None):
        effect = b.copy()
        effect[dependent_rows] += a[dependent_rows]
        result = discover(np.column_stack([a, effect, c]))
        links = result.probabilities + result.probabilities.T.to_numpy()
        assert result.rows == 30_000 and links.loc[0, 1] > 0.8 > 0.2 > links.loc[0, 2]


WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "index.csv": lambda frame, path: frame.to_csv(path),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "german.csv": lambda f, path: f.to_csv(path, sep=";", decimal=",", encoding="cp1252"),
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.xlsx": lambda frame, path: frame.to_excel(path, startrow=2, startcol=1),
}


@pytest.mark.filterwarnings("ignore:Left out 'Unnamed")
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_clean_result(frame, clean, name):
    WRITERS[name](frame, name)
    result = discover(name)
    assert list(result.probabilities) == NAMES
    assert_same(result, clean)


@pytest.mark.parametrize(
    ("make_column", "reason"),
    [
        (lambda frame: 7, "constant"),
        (lambda frame: np.nan, "empty"),
        (lambda frame: frame["age"].where(frame.index < 30), "85% of its cells"),
        (lambda frame: frame["age"] * 1.8 + 32, "linear function of 'age'"),
        (
            lambda frame: frame["age"] / frame["age"].std() + frame["dose"] / frame["dose"].std(),
            "exact",
        ),
        (lambda frame: np.random.default_rng(0).permutation(200) + 1001, "numbers the rows"),
        (lambda frame: np.delete(np.arange(0, 2100, 10), range(5, 105, 10)), "numbers the rows"),
        (lambda frame: [f"P{row}" for row in frame.index], "text with 200"),
        (lambda frame: pd.date_range("2020", periods=200), "date or time"),
    ],
)
def test_uninformative_column_is_excluded_with_reason(frame, clean, make_column, reason):
    with pytest.warns(UserWarning, match="Left out 'extra'"):
        result = discover(frame.assign(extra=make_column(frame)))
    assert reason in result.left_out["extra"] and list(result.probabilities) == NAMES
    assert_same(result, clean)


@pytest.mark.filterwarnings("ignore:Left out")
def test_exact_total_is_excluded_and_near_copy_is_kept():
    a, b, c = np.random.default_rng(0).normal(size=(3, 100))
    frame = pd.DataFrame({"total": a + b, "a": a, "b": b, "close": a + 1e-6 * c})
    assert (
        list(discover(frame).left_out) == list(discover(frame.iloc[:, ::-1]).left_out) == ["total"]
    )


def test_words_are_read_as_levels(frame):
    numbers = frame.assign(age=(frame["age"] > frame["age"].median()) * 1)
    expected = discover(numbers).probabilities
    assert_same(discover(numbers.assign(age=numbers["age"].map({0: "no", 1: "Yes"}))), expected)
    with pytest.warns(UserWarning, match="categories old, recent"):
        words = discover(numbers.assign(age=numbers["age"].map({0: "old", 1: "recent"})))
    assert_same(words, expected)


@pytest.mark.filterwarnings("ignore:Left out")
def test_totals_row_is_excluded(frame, clean):
    frame.insert(0, "sample", [f"s{row}" for row in frame.index])
    frame.loc[200] = ["Total", *frame[NAMES].sum(), None]
    assert_same(result := discover(frame), clean)
    assert "Left out row 200: it summarizes other rows." in result.notes


def test_rows_with_missing_cells_are_kept_and_reported(frame, clean):
    frame.loc[[5, 9], "pulse"] = np.nan
    with pytest.warns(UserWarning, match=r"missing cells in 'pulse' \(2, first in row 5\)"):
        result = discover(frame)
    assert (result.rows, result.imputed) == (200, {})
    assert (result.probabilities - clean).abs().mean(axis=None) < 0.02


@pytest.mark.filterwarnings("ignore:Kept the rows")
def test_relational_run_imputes_and_reports_no_confounding(cli, frame, tiny_cache):
    job = probekit.make_job("relational", 0, steps=2, depth=1)
    (run,) = probekit.train_probes(tiny_cache, [job])
    frame.loc[[5, 9], "pulse"] = np.nan
    with pytest.warns(UserWarning, match="Imputed"):
        result = discover(frame, run=run)
    assert (result.rows, result.imputed, result.confounding) == (200, {"pulse": 2}, None)
    frame.to_csv("t.csv", index=False)
    edges = cli.json(f"discover t.csv --run {run}")["edges"]
    assert edges[0]["probability"] == pytest.approx(result.probabilities.max(axis=None), abs=1e-4)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda f: f.assign(age=f["age"].mask(f.index == 3, np.inf)),
            "row 3, column 'age', has 'inf'",
        ),
        (lambda f: f.assign(age=f["age"].astype(object).mask(f.index == 3, "<0.1")), "row 3"),
        (lambda f: f.rename(columns={"intervention": "drug"}), "`intervention_column`"),
        (lambda f: f.rename(columns={"age": "dose"})[["dose"]], "two columns named 'dose'"),
        (lambda f: f[NAMES].T.set_axis(range(200), axis=1), "6 rows"),
        (lambda f: f[["age"]], "under two usable columns"),
        (lambda f: np.random.default_rng(0).random((30, 40)), "30 rows for 40 columns"),
        (lambda f: np.random.default_rng(0).random((102, 1001)), "1,000 variables"),
        (lambda f: np.zeros((500_001, 2)), "500,000 rows"),
        (lambda f: np.zeros((30, 3, 3)), "must be a DataFrame"),
    ],
)
def test_unusable_tables_are_refused_with_the_cause(frame, corrupt, message):
    with pytest.raises(ProbekitError, match=message):
        discover(corrupt(frame))


def test_graph_is_acyclic_and_stability_is_a_fraction(frame):
    result = discover(frame, resamples=4)
    assert nx.is_directed_acyclic_graph(result.graph(1e-9))
    assert result.graph(1e-9).size() == 15 > result.graph(0.99).size() > 0
    assert set(result.stability.to_numpy().ravel()) <= {0, 0.25, 0.5, 0.75, 1}
    assert result.edges["stability"].iloc[0] == 1 and result.edges["stability"].iloc[-1] == 0


def test_estimator_matches_discover(frame, table, clean):
    fitted = clone(CausalDiscovery(threshold=0.7)).fit(frame[NAMES], intervened=table.intervened)
    is_link = (clean + clean.T.to_numpy()) >= 0.7
    assert np.array_equal(fitted.adjacency_matrix_ | fitted.adjacency_matrix_.T, is_link)
    assert np.array_equal(fitted.probabilities_, clean)
    assert (fitted.n_features_in_, list(fitted.feature_names_in_)) == (6, NAMES)


def test_command_writes_every_format_and_escapes_names(cli, table):
    names = ["=SUM(A1)", 'say "hi"\\', "<b>&amp;", "$x^$", "a -> b", "[red]"]
    pd.DataFrame(table.values, columns=names).to_csv("t.csv", index=False)
    pd.DataFrame(table.intervened * 1, columns=names).to_csv("mask.csv", index=False)
    outputs = " ".join(f"--out g.{kind}" for kind in ("csv", "graphml", "dot", "png"))
    result = cli.json(f"discover t.csv --mask mask.csv {outputs}")
    edges = pd.read_csv("g.csv")
    assert (list(edges), len(edges)) == (CSV_COLUMNS, 30)
    assert set(edges["cause"]) == {"'=SUM(A1)", *names[1:]}
    graph = nx.read_graphml("g.graphml")
    assert list(graph) == names
    assert set(graph.edges) == {(e["cause"], e["effect"]) for e in result["edges"] if e["in_graph"]}
    assert r'"say \"hi\"\\";' in Path("g.dot").read_text() and Path("g.png").stat().st_size > 5000
    assert "--overwrite" in cli.expect_error("discover t.csv --out g.csv")
    assert "is an input" in cli.expect_error("discover t.csv --out t.csv --overwrite")


def test_bundled_model_imports_no_encoder():
    script = "import sys, numpy, probekit\n"
    script += "probekit.discover(numpy.random.default_rng(0).random((60, 2)))\n"
    script += "print([m for m in sys.modules if m.startswith(('tabpfn', 'probekit.models'))])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_bad_table_is_refused_before_torch_is_imported():
    Path("t.csv").write_text("a,b\n1,2\n")
    script = "import sys, probekit\ntry: probekit.discover('t.csv')\n"
    script += "except probekit.ProbekitError: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
