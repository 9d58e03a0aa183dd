import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from probekit import Prior, ProbekitError, read_tables
from probekit.io.datasets import write_table
from probekit.io.readers import SUFFIXES

CLEAN = "a,b,c,intervention\n1.5,2,1,\n-0.25,3000,0,a\n4,5.125,1,a|b\n"
VALUES = [[1.5, 2, 1], [-0.25, 3000, 0], [4, 5.125, 1]]
FLAGS = [[0, 0, 0], [1, 0, 0], [1, 1, 0]]
VARIANTS = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Results of May\n\n" + CLEAN,
    "title with a comma": "Results, May\n" + CLEAN,
    "wide title": "Study 1, site A, May, 2020\n\n" + CLEAN,
    "comments": "# by a, b, c, d, e\n# in mg, g\n" + CLEAN,
    "details": "Exported:,2020\nBy:,the lab\n\n" + CLEAN,
    "padded title": "Results,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "saved index": "".join(f"{i},{r}\n" for i, r in zip(["", 0, 1, 2], CLEAN.split(), strict=True)),
    "typed": CLEAN.replace("-", "−").replace("a|b", "A|B"),
    "thousands": CLEAN.replace("3000", '"3,000"'),
    "thousands and decimal commas": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace("3000", "3.000"),
    "words": CLEAN.replace(",1,", ",Yes,").replace(",0,", ",no,"),
    "R": '"a","b","c","intervention"\n1.5,2,TRUE,NA\n-0.25,3e3,FALSE,"a"\n4,5.125,TRUE,"a, b"',
}


def read_text(text, **options):
    Path("table.csv").write_text(text, encoding="utf-8", newline="")
    (table,) = read_tables("table.csv", **options)
    return table


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_equal_the_clean_file(variant):
    table = read_text(VARIANTS[variant])
    assert table.names == ("a", "b", "c")
    assert (table.values.tolist(), table.intervened.tolist()) == (VALUES, FLAGS)


@pytest.mark.parametrize("header", ["", "0,1\n", "2019,2020\n"])
def test_numeric_first_row_is_header_only_if_sequential(header):
    assert read_text(header + "1.5,2\n3,4\n").values.tolist() == [[1.5, 2], [3, 4]]


def test_first_row_with_boolean_is_data():
    assert read_text("1.5,2,yes\n3,4,no\n").values.tolist() == [[1.5, 2, 1], [3, 4, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3000", ""), "line 3, column 'b', has no value"),
        (CLEAN.replace("3000", "inf"), "line 3, column 'b', has 'inf'"),
        (CLEAN.replace("intervention", "drug"), "`intervention_column`"),
        (CLEAN.replace("a|b", "z"), "line 4, column 'intervention', names 'z'"),
        (CLEAN.replace("a,b", "a,a"), "two columns named 'a'"),
        (CLEAN + "1,2\n", "line 5, has 2 cells"),
        ('a,b\n"1,234",1\n999,2\n', "'1,234'"),
        ("a,b\n", "0 rows"),
        ("", "not a table"),
    ],
)
def test_invalid_file_error_names_cause(text, message):
    with pytest.raises(ProbekitError, match=message):
        read_text(text)


def test_edges_are_matched_by_name():
    Path("truth.csv").write_text("Effect;Cause\nb;c\n")
    assert np.argwhere(read_text(CLEAN, truth="truth.csv").adjacency).tolist() == [[2, 1]]
    Path("truth.csv").write_text("cause,effect\nb,z\n")
    with pytest.raises(ProbekitError, match="line 2, names 'z'"):
        read_text(CLEAN, truth="truth.csv")


def test_one_edges_file_is_not_shared_by_several_tables():
    Path("edges.csv").write_text("cause,effect\na,b\n")
    assert read_text(CLEAN).adjacency.sum() == 1
    Path("other.csv").write_text(CLEAN)
    assert [table.adjacency for table in read_tables(".")] == [None, None]


def test_table_round_trip_escapes_formulas():
    table = Prior(test_variables=[3], test_rows=20, graphs=["scale_free_in"]).table("test", 0)
    table = dataclasses.replace(table, names=("=1+1", "weight, kg", "größe"))
    write_table(table, Path("t.csv"), Path("t.edges.csv"))
    assert Path("t.csv").read_text(encoding="utf-8").startswith("'=1+1,")
    (restored,) = read_tables("t.csv")
    for name in "values", "intervened", "adjacency", "names":
        assert np.array_equal(getattr(restored, name), getattr(table, name))


@given(
    arrays(
        float, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-1e30, 1e30)
    ),
    st.text('ab é"=,;', min_size=1).map(lambda text: f"v{text}v"),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ",")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.booleans(),
)
def test_pandas_csv_round_trip(tmp_path_factory, values, name, marks, encoding, index):
    values[0] = 0.25  # shows which mark is the decimal one
    frame, path = pd.DataFrame(values).add_prefix(name), tmp_path_factory.mktemp("csv") / "t.csv"
    frame.to_csv(path, sep=marks[0], decimal=marks[1], encoding=encoding, index=index)
    (table,) = read_tables(path)
    assert table.names == tuple(frame) and np.array_equal(table.values, values)


@given(st.text('ab1.,;"\t\n -e', max_size=40) | st.binary(max_size=40), st.sampled_from(SUFFIXES))
def test_arbitrary_file_gives_finite_table_or_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.mktemp("any") / f"t{suffix}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        assert np.isfinite(read_tables(path)[0].values).all()
    except ProbekitError as error:
        assert str(path) in str(error)


def test_npz_file_has_optional_batch_axis():
    values, chain = np.arange(24.0).reshape(2, 4, 3), np.eye(3, k=1)
    np.savez("many.npz", values=values, adjacency=[chain, chain.T], noise=["cauchy", "laplace"])
    np.savez("one.npz", values=values[0])
    _, second, third = read_tables(".")
    assert (second.noise, second.graph, third.adjacency) == ("laplace", "unknown", None)
    assert np.array_equal(second.adjacency, chain.T) and np.array_equal(second.values, values[1])


def test_npz_files_are_never_unpickled():
    np.savez("objects.npz", values=np.array([{}], dtype=object))
    with pytest.raises(ProbekitError, match="plain arrays"):
        read_tables("objects.npz")


def test_sachs_data_reads_with_its_edges(external_data_directory):
    (table,) = read_tables(external_data_directory / "sachs")
    assert (table.shape, table.adjacency.sum(), table.intervened.any(0).sum()) == (
        (5846, 11),
        17,
        5,
    )
