"""Column types, invariances and dependent rows in `discover`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit import ProbekitError, discover
from probekit.discovery import inference, neighborhoods
from probekit.discovery.preparation import load_table, prepare_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROW_COUNT = 240


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_fork(rng, cause, signal):
    """Return a table in which x, with the numeric value `signal`, causes y and z."""
    noise = rng.normal(size=(2, len(signal))) * np.std(signal) * 0.7
    return pd.DataFrame({"x": cause, "y": signal + noise[0], "z": noise[1] - signal})


def get_links(result):
    return {"".join(sorted(map(str, edge))) for edge in result.graph().edges}


def prepare(frame, **options):
    return prepare_table(load_table(frame), **options)


def simulate_autoregression(rng, shape, coefficient):
    values = rng.normal(size=shape)
    for index in range(1, len(values)):
        values[index] += coefficient * values[index - 1]
    return values


def simulate_states(rng, levels):
    """Return 300 days of the independent states a to d, each redrawn on a tenth of the days."""
    runs = np.cumsum(rng.random((300, 4)) < 0.1, 0)
    states = np.take_along_axis(rng.choice(levels, (301, 4)), runs, 0)
    return pd.DataFrame(states, pd.date_range("2020", periods=300), list("abcd"))


def make_panel(values_TGV):
    year_count, firm_count, _ = values_TGV.shape
    years, firms = np.divmod(np.arange(year_count * firm_count), firm_count)
    frame = pd.DataFrame(values_TGV.reshape(len(years), -1)).rename(columns="abcde".__getitem__)
    return frame.assign(year=2000 + years, country=np.array(list("klmnopqrstuvwxy"))[firms])


@pytest.mark.parametrize(
    "levels",
    [
        ["-", "+"],
        ["never", "rarely", "sometimes", "often", "always"],
        ["Low", "Medium", "High"],
        ["0", "1", "2", "3+"],
        ["<18", "18-34", "35-64", "65 or older"],
        ["none", "10", "20", "30"],
        ["5 mg", "10 mg", "15 mg"],
        [f"({start}, {start + 1}]" for start in range(-6, 6)],
    ],
)
def test_ordered_levels_keep_their_order(rng, levels):
    codes = rng.integers(len(levels), size=ROW_COUNT)
    values = prepare(make_fork(rng, np.array(levels)[codes], codes)).samples[0].values
    assert np.corrcoef(values[:, 0], codes)[0, 1] == pytest.approx(1)


def test_spellings_of_a_label_are_one_level(rng):
    labels = rng.choice(["café", "cafe\u0301", "Café.", " ｃａｆé", "tea", "TEA"], ROW_COUNT)
    values = prepare(make_fork(rng, labels, rng.normal(size=ROW_COUNT))).samples[0].values
    assert np.array_equal(values[:, 0], np.isin(labels, ["tea", "TEA"]))


def test_declared_levels_and_types_override_inference(rng):
    codes = rng.integers(3, size=ROW_COUNT)
    frame = make_fork(rng, np.array(["egg", "larva", "adult"])[codes], codes)
    assert prepare(frame).samples[0].is_nominal[0]
    sample = prepare(frame, column_types={"x": ["egg", "larva", "adult"]}).samples[0]
    assert np.array_equal(sample.values[:, 0], codes) and not sample.is_nominal[0]
    assert prepare(frame.assign(x=codes), column_types={"x": "nominal"}).samples[0].is_nominal[0]
    with pytest.raises(ProbekitError, match="expected one of the levels"):
        prepare(frame, column_types={"x": ["egg", "larva"]})


@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], list("abcdefgh"), list("abcdefghijklmnop")])
def test_nominal_cause_is_found(rng, levels):
    codes = rng.integers(len(levels), size=600)
    y, z = rng.normal(size=(2, len(levels)))[:, codes] * 1.5 + rng.normal(size=(2, 600))
    graph = discover(pd.DataFrame({"x": np.array(levels)[codes], "y": y, "z": z})).graph()
    assert set(graph.edges(data="oriented")) == {("x", "y", True), ("x", "z", True)}


def test_dose_grid_is_a_cause_and_a_counter_of_sorted_rows_is_not(rng):
    doses = rng.permutation(60) * 5
    frame = make_fork(rng, doses, doses)
    edges = discover(frame).graph().edges(data="oriented")
    assert set(edges) == {("x", "y", True), ("x", "z", True)}
    assert list(prepare(frame.sort_values("y").assign(x=range(60))).report.left_out) == ["x"]


def test_skip_logic_keeps_the_flag(rng):
    flags = rng.random(ROW_COUNT) < 0.6
    frame = make_fork(rng, np.where(flags, "yes", "no"), flags * 1.0)
    result = discover(frame.assign(age=np.where(flags, rng.normal(18, 2, ROW_COUNT), np.nan)))
    assert result.rows == ROW_COUNT and get_links(result) == {"xy", "xz"}


def test_logical_or_and_treatment_named_intervention_are_variables(rng):
    first, second, treatment = rng.integers(6, size=ROW_COUNT) == [[0], [1], [2]]
    frame = pd.DataFrame({"a": first, "b": second, "either": first | second})
    frame["intervention"] = np.where(np.arange(ROW_COUNT) == 3, np.nan, rng.permutation(treatment))
    assert prepare(frame).names == list(frame)


@pytest.mark.parametrize("code", [-999, 9999, -99])
def test_sentinel_equals_a_missing_cell(rng, code):
    frame = pd.DataFrame(rng.normal(10, 2, (ROW_COUNT, 3))).mask(rng.random((ROW_COUNT, 3)) < 0.1)
    actual, expected = (prepare(table).samples[0].values for table in (frame.fillna(code), frame))
    assert np.array_equal(actual, expected, equal_nan=True)


def test_none_among_counts_is_ambiguous(rng):
    counts = rng.integers(30, size=ROW_COUNT)
    frame = make_fork(rng, np.where(counts, counts.astype(str), "none"), counts)
    with pytest.raises(ProbekitError, match="0 or a missing value"):
        prepare(frame)
    sample = prepare(frame, column_types={"x": "continuous"}).samples[0]
    assert np.array_equal(sample.values[:, 0], counts)


@pytest.mark.parametrize("decimals", [0, 2])
def test_rounded_copy_is_excluded(rng, decimals):
    signal = rng.normal(size=ROW_COUNT) * 3
    frame = make_fork(rng, signal, signal)
    report = prepare(frame.assign(copy=(signal * 1.8 + 32).round(decimals))).report
    assert report.left_out == {"copy": "it is a rounded copy of 'x'"}


@pytest.mark.parametrize("drop_first", [False, True])
def test_indicator_columns_equal_their_categorical_variable(rng, drop_first):
    codes = rng.integers(4, size=ROW_COUNT)
    frame = make_fork(rng, np.array(list("pqrs"))[codes], codes)
    expected = discover(frame).probabilities
    actual = discover(pd.get_dummies(frame, drop_first=drop_first)).probabilities
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, atol=1e-5)


@settings(max_examples=8)
@given(st.integers(0, 2**31), st.booleans())
def test_probabilities_are_invariant_to_signs_labels_and_order(seed, has_missing_cells):
    rng = np.random.default_rng(seed)
    codes, factor = rng.integers(4, size=120), np.arange(120) % 2
    skewed = rng.exponential(size=120) + factor
    effect = skewed + rng.normal(size=4)[codes] + rng.uniform(size=120)
    numeric = pd.DataFrame({"factor": factor, "skewed": skewed, "effect": effect})
    numeric = numeric.mask(has_missing_cells & (rng.random(numeric.shape) < 0.3))
    expected = discover(numeric.assign(site=np.array(list("pqrs"))[codes])).probabilities
    transformed = (numeric + 3) * rng.choice([-7.5, -1, 2], 3)
    transformed["site"] = rng.permutation(list("efgh"))[codes]
    actual = discover(transformed.iloc[rng.permutation(120), rng.permutation(4)]).probabilities
    np.testing.assert_allclose(actual.loc[expected.index, expected.columns], expected, atol=1e-5)


NULL_TABLES = {
    "repeats": lambda rng: pd.DataFrame(rng.normal(size=(30, 6)).repeat(3, 0)),
    "discrete repeats": lambda rng: pd.DataFrame(rng.integers(5, size=(50, 5)).repeat(3, 0)),
    "replicates": lambda rng: pd.DataFrame(
        3 * rng.normal(size=(20, 5)).repeat(6, 0) + rng.normal(size=(120, 5))
    ).assign(subject=np.arange(120) // 6),
    "walks": lambda rng: pd.DataFrame(
        simulate_autoregression(rng, (150, 5), 1), pd.date_range("2020", periods=150)
    ),
    "panel": lambda rng: make_panel(simulate_autoregression(rng, (12, 15, 4), 1)),
    "binary states": lambda rng: simulate_states(rng, ["off", "on"]),
    "nominal states": lambda rng: simulate_states(rng, list("pqrs")),
    "panel with period effects": lambda rng: make_panel(
        rng.normal(size=(12, 15, 4)) + rng.normal(size=(12, 1, 4))
    ),
    "panel with period variables": lambda rng: make_panel(
        rng.normal(size=(30, 8, 5)) * [1, 1, 0, 0, 0]
        + rng.normal(size=(30, 1, 5)) * [0, 0, 1, 1, 1]
    ),
    "sparse counts": lambda rng: pd.DataFrame(
        rng.integers(1, 200, (100, 12)) * (rng.random((100, 12)) < 0.1)
    ),
}


@pytest.mark.parametrize("kind", NULL_TABLES)
def test_independent_columns_give_no_edge(kind):
    frames = [NULL_TABLES[kind](np.random.default_rng(seed)) for seed in range(10)]
    assert sum(bool(get_links(discover(frame))) for frame in frames) <= 1


def test_effects_within_and_between_groups_are_found(rng):
    groups = np.arange(ROW_COUNT) // 4
    treatment, offsets = (groups % 2), rng.normal(size=(2, 60))[:, groups]
    x = offsets[0] + rng.normal(size=ROW_COUNT)
    y = 2 * x + offsets[1] + rng.normal(size=ROW_COUNT)
    z = 3 * treatment + rng.normal(size=ROW_COUNT)
    frame = pd.DataFrame({"g": groups, "w": treatment, "x": x, "y": y, "z": z})
    result = discover(frame, group_column="g")
    assert get_links(result) == {"xy", "wz"}
    assert "Used the variation within the 60 groups of 'g'." in result.notes


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"])
def test_shuffled_time_series_keeps_its_effect(rng, date_format):
    x, noise, z = simulate_autoregression(rng, (ROW_COUNT, 3), 1).T
    dates = pd.date_range("2020", periods=ROW_COUNT).strftime(date_format)
    frame = pd.DataFrame({"when": dates, "x": x, "y": x + noise, "z": z})
    result = discover(frame.sample(frac=1, random_state=0))
    assert get_links(result) == {"xy"} and "that the past does not explain" in result.notes[-1]


@pytest.mark.parametrize("levels", [["off", "on"], list("pqrs")])
def test_persistent_state_keeps_its_effect(rng, levels):
    frame = simulate_states(rng, levels)
    frame["y"] = 4 * frame["a"].map(levels.index) + rng.normal(size=len(frame))
    assert get_links(discover(frame)) == {"ay"}


def test_sparse_counts_in_a_panel_are_not_persistent(rng):
    counts = rng.integers(1, 9, (15, 12, 2)) * (rng.random((15, 12, 2)) < 0.15)
    assert "found no serial dependence" in prepare(make_panel(counts)).report.messages[-1]


def test_panel_keeps_effects_within_and_between_periods(rng):
    a, b, c = rng.normal(size=(3, 40, 10)) + rng.normal(size=(3, 40, 1))
    d = rng.normal(size=(40, 1)).repeat(10, 1)
    result = discover(make_panel(np.stack([a, a + b, c + 3 * d, d], -1)))
    assert (
        get_links(result) == {"ab", "cd"} and "Subtracted the means of each 'year'." in result.notes
    )


def test_small_effect_in_a_long_table_is_linked(rng):
    x, y, z = rng.normal(size=(3, 40_000))
    assert get_links(discover(pd.DataFrame({"x": x, "y": y + 0.05 * x, "z": z}))) == {"xy"}


def test_small_direct_effect_beside_a_strong_path_is_linked(rng):
    x, y, z = rng.normal(size=(3, 50_000))
    frame = pd.DataFrame({"x": x, "y": x + y, "z": x + y + z})
    assert get_links(discover(frame)) == {"xy", "yz"}
    assert get_links(discover(frame.assign(z=frame["z"] + 0.15 * x))) == {"xy", "xz", "yz"}


@pytest.mark.parametrize("seed", range(4))
def test_threshold_of_two_causes_is_their_collider(seed):
    a, b, c, d = np.random.default_rng(seed).normal(size=(4, 600))
    c = a + b + 0.5 * c > 0
    graph = discover(pd.DataFrame({"a": a, "b": b, "c": c, "d": d + 2 * c})).graph()
    assert set(graph.edges(data="oriented")) == {(*edge, True) for edge in ("ac", "bc", "cd")}


@pytest.mark.parametrize("seed", range(3))
def test_diamond_has_no_link_between_its_mediators(seed):
    a, b, c, d = np.random.default_rng(seed).normal(size=(4, 600))
    b, c = a + b, c - a
    graph = discover(pd.DataFrame({"a": a, "b": b, "c": c, "d": b - 0.8 * c + d})).graph()
    assert {"".join(sorted(edge)) for edge in graph.edges} == {"ab", "ac", "bd", "cd"}
    oriented = {edge[:2] for edge in graph.edges(data="oriented") if edge[2]}
    assert oriented == {("b", "d"), ("c", "d")}


def test_missing_mediators_add_few_links_to_a_precise_chain():
    extra_count = 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        values = (rng.normal(size=(500, 5)) / 2.0 ** np.arange(5)).cumsum(1)
        frame = pd.DataFrame(values, columns=list("abcde")).mask(rng.random((500, 5)) < 0.25)
        links = get_links(discover(frame))
        assert links >= {"ab", "bc", "cd", "de"}
        extra_count += len(links) - 4
    assert extra_count <= 2


def test_product_of_two_causes_is_linked_to_both(rng):
    a, b, c, d = rng.normal(size=(4, 600))
    frame = pd.DataFrame({"a": a, "b": b, "c": a * b + 0.5 * c, "d": d})
    assert get_links(discover(frame)) == {"ac", "bc"}


@pytest.mark.parametrize("seed", range(3))
def test_one_extreme_row_links_no_columns(seed):
    a, b, c, d = np.random.default_rng(seed).normal(size=(4, 600))
    frame = pd.DataFrame({"a": a, "b": a + b, "c": c, "d": d})
    frame.iloc[0] = [40, 50, 60, 70]
    assert get_links(discover(frame)) == {"ab"}


def test_missing_mediator_does_not_link_its_neighbors(rng):
    frame = pd.DataFrame(rng.normal(size=(1000, 3)).cumsum(1), columns=list("xyz"))
    result = discover(frame.mask(rng.random(frame.shape) < [0, 0.3, 0]))
    assert result.rows == 1000 and get_links(result) == {"xy", "yz"}


@pytest.mark.parametrize("seed", range(3))
def test_incomplete_chain_has_no_shortcut(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(simulate_autoregression(rng, (5, 500), 0.8).T, columns=list("abcde"))
    assert get_links(discover(frame.mask(rng.random(frame.shape) < 0.25))) == {
        "ab",
        "bc",
        "cd",
        "de",
    }


def test_wide_table_is_analyzed_in_subsets_and_is_invariant_to_order(rng, monkeypatch):
    monkeypatch.setattr(inference, "MAX_JOINT_VARIABLES", 10)
    monkeypatch.setattr(neighborhoods, "_SUBSET_SIZE", 8)
    chains = simulate_autoregression(rng, (4, 6, 400), 0.8)
    frame = pd.DataFrame(chains.reshape(24, -1).T)
    result = discover(frame)
    assert set(map(frozenset, result.graph().edges)) == {frozenset((i, i + 6)) for i in range(18)}
    shuffled = discover(frame.iloc[rng.permutation(400), rng.permutation(24)]).probabilities
    np.testing.assert_allclose(shuffled.loc[range(24), range(24)], result.probabilities, atol=1e-5)


def test_non_gaussian_noise_orients_a_linear_effect(rng):
    x = rng.normal(size=1000)
    graph = discover(pd.DataFrame({"y": x + rng.uniform(-1.5, 1.5, 1000), "x": x})).graph()
    assert list(graph.edges(data="oriented")) == [("x", "y", True)]
