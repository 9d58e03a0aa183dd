"""Files that a reader could misread give the clean result, or an error that names the cause."""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from probekit import ProbekitError, read_tables
from probekit.activations.user_dataset import drop_copies
from probekit.discovery.preparation import load_table, prepare_table
from probekit.io.parsing import parse_numbers
from probekit.io.readers import read_file

FRAME = pd.DataFrame(np.random.default_rng(0).normal(50, 5, (40, 3)).round(2), columns=list("abc"))
BODY = FRAME.to_csv(index=False, header=False)


def write_csv(text, encoding="utf-8"):
    Path("t.csv").write_text(text, encoding=encoding)
    return Path("t.csv")


def read_values(text, **options):
    return read_tables(write_csv(text), **options)[0].values


@pytest.mark.parametrize(
    ("header", "encoding"),
    [
        ("доза,вес,рост", "cp1251"),
        ("温度,湿度,収量", "shift_jis"),
        ("größe,âge,µg", "cp1252"),
        ("T (°C),dose µg,µg/m³", "cp1252"),
        ("créé,ação,väärä", "cp1252"),
        ("véaéév,b,c", "cp1252"),
        ("pHводы,b,c", "cp1251"),
        ("créé,b,c", "utf-8"),
        ("テスト,b,c", "shift_jis"),
        ("°C,b,c", "utf-8"),
        ("größe,温度,c", "utf-16"),
    ],
)
def test_header_is_decoded(header, encoding):
    assert list(read_file(write_csv(f"{header}\n{BODY}", encoding)).frame) == header.split(",")


@pytest.mark.parametrize("delimiter", ";\t,")
def test_ambiguous_thousands_separator_needs_decimal(delimiter):
    text = "x,y\n1.250,3\n850,4\n2.125,5\n".replace(",", delimiter)
    with pytest.raises(ProbekitError, match=r"line 2.*1\.25 .*decimal=point.*1250 .*decimal=comma"):
        read_values(text)
    assert read_values(text, decimal="comma")[:, 0].tolist() == [1250, 850, 2125]
    assert read_values(text, decimal="point")[:, 0].tolist() == [1.25, 850, 2.125]


@pytest.mark.parametrize("text", ["x;y\n1,250;3.25\n850;4\n", "x;y\n1.250;3,25\n850;4\n"])
def test_other_columns_determine_the_decimal_mark(text):
    assert read_values(text).tolist() == [[1250, 3.25], [850, 4]]


@pytest.mark.parametrize("quoted_rows", [[5], [5, 6], [5, 20]])
def test_stray_quote_is_rejected_with_its_line(quoted_rows):
    notes = ['"' if index in quoted_rows else "ok" for index in range(40)]
    rows = map(",".join, zip(BODY.split(), notes, strict=True))
    with pytest.raises(ProbekitError, match=r"line 7.*quote"):
        read_file(write_csv("a,b,c,note\n" + "\n".join(rows)))


def test_multiline_comment_is_one_cell():
    text = FRAME.assign(note=["late, wet, cold, dark\nand windy", *"x" * 39]).to_csv(index=False)
    assert len(read_file(write_csv(text)).frame) == 40


@pytest.mark.parametrize("header", ["450,520,610\n", "48.5,49.5,50.5\n", "a,b,c\nmg,kg,s\n"])
def test_ambiguous_header_needs_header_row(header):
    with pytest.raises(ProbekitError, match="header_row=1"):
        read_values(header + BODY)
    assert np.array_equal(read_values(header + BODY, header_row=1), FRAME)


@pytest.mark.parametrize(
    "text", [BODY, f"a,b,c\n(mg),(kg),(s)\n{BODY}", f"a,b,c\n{BODY}a,b,c\nSource: lab\n"]
)
def test_only_data_rows_are_read(text):
    assert np.array_equal(read_values(text), FRAME)


def test_headerless_text_columns_keep_the_first_row():
    frame = FRAME[["a"]].assign(sex=["f", "m"] * 20, smoker=["no"] * 30 + ["yes"] * 10)
    assert len(read_file(write_csv(frame.to_csv(index=False, header=False))).frame) == 40


@pytest.mark.parametrize("labels", [["Total", "Mean", "SD"], ["", "", ""], [""], ["Summe"]])
def test_summary_rows_are_removed(labels):
    summaries = FRAME.agg(["sum", "mean", "std"][: len(labels)]).round(2).set_axis(labels)
    frame = pd.concat([FRAME.rename(index="s{}".format), summaries])
    assert np.array_equal(read_values(frame.to_csv(index_label="sample")), FRAME)


def test_subtotals_are_removed_and_categories_are_kept():
    frame = FRAME.assign(rating=["poor", "good", "good"] * 13 + ["average"])
    subtotal = pd.DataFrame([[*FRAME[:20].sum(), "Subtotal"]], columns=frame.columns)
    table = load_table(pd.concat([frame[:20], subtotal, frame[20:]]))
    assert np.array_equal(prepare_table(table).samples[0].values[:, :3], FRAME)


def test_hidden_sheet_is_read_only_on_request():
    with pd.ExcelWriter("t.xlsx") as writer:
        FRAME[:25].to_excel(writer, sheet_name="clean", index=False)
        FRAME.to_excel(writer, sheet_name="raw", index=False)
        writer.sheets["raw"].sheet_state = "hidden"
    assert read_tables("t.xlsx")[0].shape == (25, 3)
    assert read_tables("t.xlsx", sheet="raw")[0].shape == (40, 3)


def test_oversized_file_is_rejected_before_parsing():
    path = write_csv("a,b\n" + "1.5,2\n" * 600_000)
    tracemalloc.start()
    with pytest.raises(ProbekitError, match="over 10,000 rows"):
        read_tables(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 4


def test_predictions_are_rejected_as_truth():
    Path("edges.csv").write_text("cause,effect,probability\na,b,0.9\nb,a,0.1\n")
    with pytest.raises(ProbekitError, match="predictions"):
        read_values("a,b,c\n" + BODY)


def test_table_in_two_formats_counts_as_a_copy():
    for name, frame in {"t": FRAME, "u": FRAME**2}.items():
        frame.to_csv(f"{name}.csv", index=False)
        frame[::-1].astype("float32").to_parquet(f"{name}.parquet", index=False)
    assert [table.origin for table in drop_copies(read_tables("."))] == ["t.csv", "u.csv"]


def test_distinct_binary_tables_are_not_copies():
    values = [np.arange(300)[:, None] < [150, count] for count in range(100, 140)]
    np.savez("t.npz", values=values, adjacency=[np.eye(2, k=1)] * 40)
    assert len(drop_copies(read_tables("t.npz"))) == 40


def test_data_row_that_equals_a_numeric_header_is_kept():
    assert len(read_values("0,1,2\n" + "0,1,2\n2,1,1\n1,0,2\n" * 5, header_row=1)) == 15


@pytest.mark.parametrize("first_row", ["none,none,3\n", "1,,2\n"])
def test_header_row_zero_keeps_the_first_row(first_row):
    assert len(read_file(write_csv("Title\n" + first_row + BODY), header_row=0).frame) == 41


@pytest.mark.parametrize("header_row", [-1, "1", 10**30])
def test_invalid_header_row_is_rejected(header_row):
    with pytest.raises(ProbekitError, match="`header_row`"):
        read_values(BODY, header_row=header_row)


def test_decimal_comma_leaves_typed_numbers_unchanged():
    frame = pd.DataFrame({"a": [1.5, 2.125, "3,5"], "b": ["1.250", "850", "2.125"]})
    frame.to_excel("t.xlsx", index=False)
    expected = [[1.5, 1250], [2.125, 850], [3.5, 2125]]
    assert read_tables("t.xlsx", decimal="comma")[0].values.tolist() == expected
    assert parse_numbers(load_table(frame, decimal="comma"))["a"].numbers[1] == 2.125


def test_names_match_across_unicode_normal_forms():
    Path("edges.csv").write_text("cause,effect\nge\u0301ne,b\n", encoding="utf-8")
    assert read_tables(write_csv("géne,b,c\n" + BODY))[0].adjacency[0, 1]


def test_excel_lock_file_is_not_a_table():
    FRAME.to_excel("t.xlsx", index=False)
    Path("~$t.xlsx").write_bytes(b"owner")
    assert len(read_tables(".")) == 1


def test_non_ascii_digit_is_rejected_with_its_cell():
    with pytest.raises(ProbekitError, match="line 3, column 'a'"):
        read_values("a,b\n1,1\n２,2\n3,3\n")


@pytest.mark.parametrize("suffix", [".npz", ".parquet", ".xlsx"])
def test_corrupted_binary_file_raises_only_probekit_error(suffix):
    path, rng, error_count = Path(f"t{suffix}"), np.random.default_rng(0), 0
    writers = {".parquet": FRAME[:5].to_parquet, ".xlsx": FRAME[:5].to_excel}
    writers.get(suffix, partial(np.savez, values=FRAME[:5]))(path)
    intact = path.read_bytes()
    for index in rng.integers(len(intact), size=60):
        path.write_bytes(intact[:index] + b"\xfd" + intact[index + 1 :])
        try:
            read_tables(path)
        except ProbekitError:
            error_count += 1
    assert error_count > 10
