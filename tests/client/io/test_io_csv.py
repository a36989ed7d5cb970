import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly import errors

NUMBERS = np.array([[1.5, -2.0, 1234.25], [0.125, 40.0, 6.0]])
CLEAN = "größe,b,c\n1.5,-2,1234.25\n0.125,40,6\n"
BODY = CLEAN.partition("\n")[2]


def european(text):
    return text.replace(",", ";").replace(".", ",")


AS_PEOPLE_SAVE_IT = {
    "no header": BODY,
    "semicolons and decimal commas": european(CLEAN),
    "semicolons and no header": european(BODY),
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": european(CLEAN).replace(";", "\t"),
    "aligned by spaces": "# " + CLEAN.replace(",", "   "),
    "title": "Results for 2024\n" + CLEAN,
    "title with a comma": "Results, 2024\n\n" + CLEAN,
    "padded title": "Results,,\n,,\nYear,2024,\n" + CLEAN,
    "title and no header": "Results\n" + BODY,
    "comments": "# made by a script\n# " + CLEAN + "# the end\n",
    "declared delimiter": "sep=;\n" + european(CLEAN),
    "empty rows": "\n\n" + CLEAN.replace("\n", "\n,,\n  \n"),
    "rows of one empty cell": CLEAN.replace("\n", '\n""\n'),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "quotes and spaces": ' "größe" , "b","c"\n"1.5" , -2 ," 1234.25"\n0.125,  "40",6 \n',
    "quoted decimal commas": 'größe,b,c\n"1,5",-2,"1234,25"\n"0,125",40,6\n',
    "thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "european thousands": european(CLEAN).replace("1234", "1.234"),
    "spaced thousands": european(CLEAN).replace("1234", "1\N{NO-BREAK SPACE}234"),
    "signs and exponents": CLEAN.replace("-2", "\N{MINUS SIGN}2").replace("40", "+4E+01"),
    "no last line end": CLEAN.rstrip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32")},
}


def saved(directory, content):
    path = directory / "Table.CSV"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_table_as_people_save_it_gives_the_same_numbers(tmp_path, form):
    path = saved(tmp_path, AS_PEOPLE_SAVE_IT[form])
    np.testing.assert_array_equal(eg.io.load(path).numpy(), NUMBERS, strict=True)
    assert eg.io.info(path).columns == (None if "no header" in form else ("größe", "b", "c"))


@pytest.mark.parametrize(
    ("content", "message", "arguments", "expected"),
    [
        ("a;b\n1,234;5\n", "row 2, column 1 .*decimal=", {"decimal": ","}, [[1.234, 5]]),
        ("a;b\n5;1.234\n", "row 2, column 2 .*decimal=", {"decimal": ","}, [[5, 1234]]),
        ('a,b\n"1,234",5\n', "row 2, column 1 .*decimal=", {"decimal": "."}, [[1234, 5]]),
        ("a;b\n1,5;1\n2.5;1\n", "row 2, column 1 .*decimal=", {"decimal": ",", "rows": (0, 1)}, [[1.5, 1]]),
        ("price\n1,5\n2,25\n", "row 2, column 1.*delimiter=", {"delimiter": ";"}, [[1.5], [2.25]]),
        ("1,05\n2,25\n", "row 1, column 1.*delimiter=", {"delimiter": ","}, [[1, 5], [2, 25]]),
        ("id,2019\n1,5\n", "row 1, column 1.*header=", {"header": True}, [[1, 5]]),
        ("2019,2020\n1,5\n", "row 1, column 1.*header=", {"header": True}, [[1, 5]]),
        ("0,1\n0.5,1.5\n", "row 1, column 1.*header=", {"header": False}, [[0, 1], [0.5, 1.5]]),
        ("a,b\n1,5,2,5\n", "row 2, column 3.*2 names.*skip_rows=1", {"skip_rows": 1}, [[1, 5, 2, 5]]),
        ("a,b\nkg,cm\n1,2\n", "rows 1 and 2.*skip_rows=1", {"skip_rows": 1}, [[1, 2]]),
        ("a,b\n1,2\n\n3,oops\n", r"row 4, column 2 \('b'\): 'oops'.*columns=", {"columns": ["a"]}, [[1], [3]]),
        ("a,b\n1,\n3,4\n5,6\n", "row 2, column 2 .*missing=", {"missing": 0}, [[1, 0], [3, 4], [5, 6]]),
        ("a,b\n\nx,y\n\n1,2\n", "rows 1 and 3.*skip_rows=2", {"skip_rows": 2}, [[1, 2]]),
        ("a,b\n\nAl,n/a\nBo,2\n", "row 3, column 1 .*columns=", {"columns": "b", "missing": 0}, [0, 2]),
        ("a,b\nx,1\nTotal,1\n", "row 3, column 1.*skip_footer=", {"skip_footer": 1, "columns": "B"}, [1]),
        ("a,b\nBP,1\nTotal,2\n", "row 3, column 1.*skip_footer=", {"skip_footer": 0, "columns": 1}, [1, 2]),
        ('a\n""\n \n2\n""\n', "row 2, column 1 .*missing=", {"missing": 0}, [[0], [2], [0]]),
        ("a,b\nNA,NA\n3,4\n", "row 2, column 1 .*missing=", {"missing": -1}, [[-1, -1], [3, 4]]),
        ("a,b\n1,2\nSource: us\n", "row 3, column 2.*rows=", {"rows": (0, -1)}, [[1, 2]]),
        ("a,b\n1,2\n3,4\n5,6,7\n", "row 4, column 3.*rows=", {"rows": (0, 2)}, [[1, 2], [3, 4]]),
        ("a,b\n1,2\n3,5%\n", "row 3, column 2 .*'5%' is not a number", {"columns": 0}, [1, 3]),
        ("a,b\n1,1_000\n", "row 2, column 2 .*not a number", {"columns": 0}, [1]),
        ("a,b\n1,1e999\n", "row 2, column 2 .*too large", {"columns": 0}, [1]),
        ('"a\nb,c\n1,2\n', "row 1: a quote is not closed.*skip_rows=", {"skip_rows": 1}, [[1, 2]]),
        ("größe,b\n1,2\n".encode("cp1252"), "not text in utf-8 .*encoding=.*cp1252", {"encoding": "cp1252"}, [[1, 2]]),
        ("1,,3\n4,,6\n", "row 1, column 2.*missing=", {"columns": [0, 2]}, [[1, 3], [4, 6]]),
        (f"a,b\n{2**53 + 3},0.5\n", "row 2, column 1 .*would round", {"columns": "a", "dtype": "int64"}, [2**53 + 3]),
        (f'a,b\n"{2**53 + 3}",NA\n', "row 2, column 1 .*would round", {"columns": 0, "dtype": "float64"}, [2**53 + 4]),
        ("名前,b\n1,2\n".encode("shift_jis") + b"\x81\x40\n", "encoding=", {"encoding": "shift_jis"}, [[1, 2]]),
    ],
)
def test_what_is_unclear_is_an_error_that_names_the_argument_to_settle_it(
    device, tmp_path, content, message, arguments, expected
):
    path = saved(tmp_path, content)
    with pytest.raises(errors.InvalidArgumentError, match=message):
        eg.io.load(path).numpy()
    assert eg.io.load(path, **arguments).numpy().tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "empty"), (" \n\n", "empty"), (b"PK\x03\x04", "spreadsheet"), (b"1,2\n3,4\0", "not text")],
)
def test_what_is_no_table_is_refused(tmp_path, content, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        eg.io.load(saved(tmp_path, content))


def test_rows_outside_a_shard_decide_how_it_is_read(tmp_path):
    path = saved(tmp_path, ("a;note\n" + "1.234;x\n" * 40_000 + "2,5;é\n").encode("cp1252"))
    assert eg.io.load(path, rows=(0, 1), columns="a", encoding="cp1252").numpy().tolist() == [1234]


def test_a_decimal_mark_that_shows_only_late_is_not_guessed(tmp_path):
    path = saved(tmp_path, "a;note\n" + "1.234;x\n" * 400_000 + "2,5;y\n")
    for rows in [(0, 1), (-1, None)]:
        with pytest.raises(errors.InvalidArgumentError, match="decimal="):
            eg.io.load(path, rows=rows, columns="a").numpy()
    assert eg.io.load(path, rows=(-2, None), columns="a", decimal=",").numpy().tolist() == [1234, 2.5]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_and_their_numbers_hold_across_blocks(tmp_path, end):
    rows = "".join(f'"one\ntwo, ""{n}""\n",{n}{end}' for n in range(150_000))
    path = saved(tmp_path, f"Title{end}note,n{end}{rows}x,oops{end}")
    np.testing.assert_array_equal(eg.io.load(path, columns="n", skip_footer=1).numpy(), np.arange(150_000))
    assert eg.io.info(path, skip_footer=100_001).shape == (50_000, 2)
    with pytest.raises(errors.InvalidArgumentError, match="row 450003, column 2"):
        eg.io.load(path, columns="n").numpy()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,0x10\n2,3\n", "'0x10' is not a number"),
        ('a,b\n1,2\n3,"4\n', "row 3: a quote is not closed"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', "row 2: a quote is not closed"),
    ],
)
def test_what_pyarrow_alone_would_misread_is_refused(tmp_path, content, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        eg.io.load(saved(tmp_path, content), dtype="int64").numpy()


def test_a_header_that_is_too_short_does_not_cost_the_first_row(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="3 cells, but the one above it has 2 names"):
        eg.io.load(saved(tmp_path, "a,b\n1,1.5,2\n2,3,4\n"), header=True)


@pytest.mark.parametrize("form", [str, european])
@pytest.mark.parametrize(
    ("last", "expected"),
    [("7,8", [7, 8]), ('"7",8', [7, 8]), ("7,", [7, -1]), ("7,1e39", "row 20004, column 2"), ("7,8,9", "row 20004")],
)
def test_bare_numbers_are_read_alike_whatever_follows_them(tmp_path, form, last, expected):
    numbers = np.arange(40_000, dtype=np.float32).reshape(-1, 2) / 4
    body = "".join(f"{a},{b}\n" for a, b in numbers.tolist()).replace("\n", "\n\n", 1)
    path = saved(tmp_path, form(f"a,b\n{body}\n{last}\n"))
    some = eg.io.load(path, rows=(1, 19_000), columns=["b", "a"]).numpy()
    np.testing.assert_array_equal(some, numbers[1:19_000, ::-1])
    if isinstance(expected, str):
        with pytest.raises(errors.InvalidArgumentError, match=expected):
            eg.io.load(path, dtype=eg.float32).numpy()
    else:
        np.testing.assert_array_equal(eg.io.load(path, dtype=eg.float32, missing=-1).numpy(), [*numbers, expected])


def test_a_header_alone_is_a_table_with_no_rows(tmp_path):
    assert eg.io.load(saved(tmp_path, "a,b\n")).numpy().shape == (0, 2)


def test_text_beside_the_numbers_does_not_mislead(tmp_path):
    path = saved(tmp_path, 'address,note,x\n12 High St 2024,"a;1;22\n333;b",1.5\n7 Low Rd 1999,c|44|d,2.5\n')
    assert eg.io.load(path, columns="x").numpy().tolist() == [1.5, 2.5]


def test_integers_are_read_exactly(tmp_path):
    path = saved(tmp_path, f"id,n,x\n{2**62 + 1},3.0,0.5\n")
    assert eg.io.load(path, columns=["id", "n"], dtype=eg.int64).numpy().tolist() == [[2**62 + 1, 3]]
    with pytest.raises(errors.InvalidArgumentError, match=r"row 2, column 3.*dtype="):
        eg.io.load(path, dtype=eg.int64)


@given(
    rows=st.integers(2, 4).flatmap(
        lambda width: st.lists(st.lists(st.integers(-(10**6), 10**6), min_size=width, max_size=width), min_size=1)
    ),
    decimals=st.integers(0, 4),
    style=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", " ."]),
    header=st.booleans(),
)
def test_any_table_is_read_rightly_or_refused(tmp_path_factory, rows, decimals, style, header):
    numbers, (delimiter, mark) = np.array(rows) / 10**decimals, style
    lines = [["x"] * numbers.shape[1]] * header + [
        [f"{n:.{decimals}f}".replace(".", mark) for n in row] for row in numbers
    ]
    path = saved(tmp_path_factory.mktemp("table"), "\n".join(map(delimiter.join, lines)))
    settled = eg.io.load(path, delimiter=delimiter, decimal=mark, header=header)
    np.testing.assert_array_equal(settled.numpy(), numbers)
    try:
        guessed = eg.io.load(path)
    except errors.InvalidArgumentError as error:
        assert any(f"{argument}=" in str(error) for argument in ("delimiter", "decimal", "header"))
    else:
        np.testing.assert_array_equal(guessed.numpy(), numbers)


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "rows",
    [
        [[1, 4], [0, 0], [3, 6]],
        [[0, 0], [1, 4], [0, 0]],
        [[1, 0, 3], [4, 0, 6]],
        [[0, 2, 0], [0, 5, 0]],
        [[0], [1], [0], [3], [0]],
    ],
    ids=str,
)
def test_with_missing_every_row_and_column_keeps_its_place(device, tmp_path, rows, header, delimiter):
    text = io.StringIO()
    cells = [[number or "" for number in row] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([list("abc")[: len(rows[0])]] * header + cells)
    path = saved(tmp_path, text.getvalue())
    assert eg.io.load(path, missing=0).numpy().tolist() == rows
    assert eg.io.info(path, missing=0).shape == np.shape(rows)
    assert eg.io.load(path, missing=0, rows=(1, 2), columns=-1).numpy().tolist() == [rows[1][-1]]


def test_a_blank_line_within_one_column_is_a_missing_value(tmp_path):
    assert eg.io.load(saved(tmp_path, "a\n1\n\n3\n\n"), missing=0).numpy().tolist() == [[1], [0], [3]]


def test_positions_are_not_counted_from_a_guessed_margin(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match=r"column 1 is empty.*missing="):
        eg.io.load(saved(tmp_path, ",2,3\n,5,6\n"), columns=1)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("name", ["s.csv", "s.tsv"])
def test_saved_text_reads_back_as_it_was(device, tmp_path, name, width):
    texts = ["a\rb", "\r", "", "", "c\r\nd\n", " e ", ' ,"; ', "\t", "# f", "\ufeffg", "h 1", "é"]
    words = np.array([text.encode() for text in texts], object).reshape(-1, width)
    eg.io.save(tmp_path / name, words, columns=["p", "q"][:width])
    assert eg.all(eg.io.load(tmp_path / name, dtype="string") == eg.asarray(words))
    eg.io.save(tmp_path / name, words[:1])
    with pytest.raises(errors.InvalidArgumentError, match="header="):
        eg.io.load(tmp_path / name, dtype="string")
    assert eg.all(eg.io.load(tmp_path / name, dtype="string", header=False) == eg.asarray(words[:1]))


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("text", ["word" * 100_000, "a line\n" * 100_000], ids=["bare", "quoted"])
def test_a_long_cell_is_read_and_the_programs_own_limit_stays(device, tmp_path, text, delimiter):
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows([["note", "x"], [text, 1], ["short", 2]])
    path = saved(tmp_path, content.getvalue())
    assert eg.io.load(path, columns="x").numpy().tolist() == [1, 2]
    assert eg.io.load(path, columns="note", dtype="string").numpy().tolist() == [text, "short"]
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize("order", [1, -1], ids=["text first", "text last"])
@pytest.mark.parametrize(
    "texts",
    [['"Hello" he said', "b"], ['"open', "b", "c"], ['"open', 'a 5" disk', '"a" or "b"', '"'], ["a", '"open']],
    ids=str,
)
def test_between_tabs_a_quote_that_encloses_no_whole_cell_is_text(device, tmp_path, texts, order):
    rows = [["note", "x"], *([text, str(number)] for number, text in enumerate(texts))]
    path = saved(tmp_path, "".join("\t".join(row[::order]) + "\n" for row in rows))
    assert eg.io.load(path, columns="x").numpy().tolist() == list(range(len(texts)))
    assert eg.io.load(path, columns="note", dtype="string").numpy().tolist() == texts
