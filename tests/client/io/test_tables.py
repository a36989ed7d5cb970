# ruff: noqa: F811  (fixtures are imported, then named as arguments)
"""Tables of many files, against pandas."""

import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import eagerly as eg
from eagerly import errors
from object_stores import gcs_bucket, gcs_server  # noqa: F401
from support import T0, T1, T2


def frame(rows):
    rng = np.random.default_rng(0)
    when = np.datetime64("2024-01-01", "s") + rng.integers(0, 10**7, rows)
    return pd.DataFrame(
        {
            "id": 2**60 + np.arange(rows),
            "price": np.where(np.arange(rows) % 7 == 3, np.nan, rng.normal(size=rows)),
            "city": rng.choice(["Oslo", "Washington, DC", 'the "Hub"', "Zürich"], rows),
            "open": rng.random(rows) < 0.5,
            "when": np.where(np.arange(rows) % 5 == 4, np.datetime64("NaT"), when),
        }
    )


def write(table, path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        table.to_parquet(path, index=False, row_group_size=max(1, len(table) // 5))
    else:
        table.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")


def assert_same(columns, expected):
    assert list(columns) == list(expected)
    for name, column in columns.items():
        found, wanted = np.asarray(column), expected[name].to_numpy()
        assert (column.shape, found.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("kind", ["csv", "tsv", "csv.gz", "parquet"])
def test_a_folder_a_pattern_and_a_list_are_one_table(device, tmp_path, kind):
    table = frame(60)
    paths = [tmp_path / "data" / f"part-{number}.{kind}" for number in (1, 2, 3, 10)]
    for path, part in zip(paths, [table[:0], table[:25], table[25:26], table[26:].iloc[:, ::-1]], strict=True):
        write(part, path)
    write(table, tmp_path / "data" / "_temporary" / f"part-0.{kind}")
    (tmp_path / "data" / "README.md").write_text("Trips")
    for given in (tmp_path / "data", tmp_path / "data" / "part-*", paths):
        columns = eg.io.load_table(given)
        assert {str(column.device) for column in columns.values()} == {device}
        assert_same(columns, table)
    assert_same(eg.io.load_table(paths[1], columns=["when", 0]), table[:25][["when", "id"]])


def test_the_worker_reads_and_the_client_does_not(ctx, tmp_path):
    write(table := frame(20_000)[["id", "price", "when"]], tmp_path / "t.csv")
    columns = eg.io.load_table(tmp_path / "t.csv", device=T1)
    stats = ctx.stats()[ctx.tasks("worker")[1]]
    assert stats["bytes_sent"] + stats["bytes_received"] < 10_000
    assert_same(columns, table)


def test_a_table_that_passes_the_memory_limit_is_refused_and_a_column_of_it_loads(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c,d,e,f,g,h\n" + "1,2,3,4,5,6,7,8\n" * 4_000_000)
    with eg.LocalCluster(1, memory_limit=350 << 20) as cluster, eg.connect(cluster), eg.device(T0):
        with pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
            eg.io.load_table(tmp_path / "t.csv")
        assert eg.sum(eg.io.load_table(tmp_path / "t.csv", columns=["c"])["c"]).item() == 12_000_000


def test_a_folder_in_a_bucket(gcs_bucket):
    table = frame(10)[["id", "price", "when"]]
    for name, part in [("a.csv", table[:4]), ("b.parquet", table[4:])]:
        eg.io.save(f"{gcs_bucket}/trips/{name}", {key: part[key].to_numpy() for key in part})
    assert_same(eg.io.load_table(f"{gcs_bucket}/trips"), table)


NAN, NAT = np.nan, "NaT"


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", " -2"], {}, np.array([1, -2])),
        (["1", "2.5"], {}, np.array([1, 2.5])),
        (["1", ""], {}, np.array([1, NAN])),
        (["NA", "1"], {}, np.array([NAN, 1])),
        (["", "1"], {"missing": -1}, np.array([-1, 1])),
        (["1", "NA"], {"missing": 0.5}, np.array([1, 0.5])),
        (["", ""], {}, np.array([NAN, NAN])),
        (["1", str(2**64 - 1)], {}, np.array([1, 2**64 - 1], np.uint64)),
        (["007", "0x10"], {}, np.array(["007", "0x10"], object)),
        (["", "x"], {}, np.array(["", "x"], object)),
        (["007", "8"], {"dtype": {"a": "string"}}, np.array(["007", "8"], object)),
        (["1", ""], {"dtype": {"a": "float32"}}, np.array([1, NAN], np.float32)),
        (['"1,234.5"', "2"], {}, np.array([1234.5, 2])),
        (["TRUE", "false"], {}, np.array([True, False])),
        (["true", ""], {}, np.array([1, NAN])),
        (["", "2024-02-29"], {}, np.array([NAT, "2024-02-29"], "M8[D]")),
        (["2024-02-29", "2024-03-01 06:30"], {}, np.array(["2024-02-29", "2024-03-01T06:30"], "M8[s]")),
        (["2024-03-01T06:30:00.25+02:00", ""], {}, np.array(["2024-03-01T04:30:00.25", NAT], "M8[ns]")),
        (["2024-02-29", ""], {"dtype": {"a": "datetime64[ms]"}}, np.array(["2024-02-29", NAT], "M8[ms]")),
        (["2024-02-29", "01/02/2024"], {}, np.array(["2024-02-29", "01/02/2024"], object)),
    ],
)
def test_a_columns_dtype_holds_all_its_cells_wherever_they_are(tmp_path, cells, options, expected):
    for name, rows in [("whole", cells), ("part-1", cells[:1]), ("part-2", cells[1:])]:
        (tmp_path / f"{name}.csv").write_text("a,n\n" + "".join(f"{cell},1\n" for cell in rows))
    for given in ("whole.csv", "part-*"):
        np.testing.assert_array_equal(eg.io.load_table(tmp_path / given, **options)["a"].numpy(), expected, strict=True)


def test_parquet_keeps_its_types_and_fills_its_nulls(device, tmp_path):
    columns = {
        "small": (pa.array([1, 2], pa.int8()), np.array([1, 2], np.int8)),
        "gap": (pa.array([1, None]), np.array([1, NAN])),
        "single": (pa.array([None, 0.5], pa.float32()), np.array([NAN, 0.5], np.float32)),
        "label": (pa.array(["x", None]).dictionary_encode(), np.array(["x", ""], object)),
        "day": (pa.array([1, None], pa.date32()), np.array(["1970-01-02", NAT], "M8[D]")),
        "zoned": (pa.array([None, 5], pa.timestamp("ns", "Asia/Tokyo")), np.array([NAT, 5], "M8[ns]")),
        "took": (pa.array([3, None], pa.duration("ms")), np.array([3, NAT], "m8[ms]")),
    }
    pq.write_table(pa.table({name: stored for name, (stored, _) in columns.items()}), tmp_path / "t.parquet")
    found = eg.io.load_table(tmp_path / "t.parquet")
    for name, (_, expected) in columns.items():
        np.testing.assert_array_equal(found[name].numpy(), expected, strict=True)
    np.testing.assert_array_equal(eg.io.load(tmp_path / "t.parquet", columns="day").numpy(), columns["day"][1])
    with pytest.raises(errors.InvalidArgumentError, match="'day' holds times"):
        eg.io.load(tmp_path / "t.parquet", columns=["small", "day"])


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_saved_times_read_back(tmp_path, name):
    saved = {unit: np.array([400, NAT], f"M8[{unit}]") for unit in ("M", "W", "D", "h", "m", "s", "ms", "ns")}
    eg.io.save(tmp_path / name, saved)
    for unit, column in eg.io.load_table(tmp_path / name).items():
        np.testing.assert_array_equal(column.numpy(), saved[unit])


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "t.csv").write_text("Umsatz;;;\n;;;\n;Ort;Preis;\n;Köln;1.234,5;\n;;;\n;Bonn;2;\n", "cp1252")
    columns = eg.io.load_table(tmp_path / "t.csv", encoding="cp1252")
    assert_same(columns, pd.DataFrame({"Ort": ["Köln", "Bonn"], "Preis": [1234.5, 2]}))


@pytest.mark.parametrize(
    ("second", "arguments", "error", "message"),
    [
        ("a\n3\n", {}, errors.NotFoundError, "2.csv has no column 'b'"),
        ("a,b,c\n3,4,5\n", {}, errors.InvalidArgumentError, "2.csv has 'c', unlike the first"),
        ("a,b\n3,4\n5,6\n7\n", {}, errors.InvalidArgumentError, "2.csv, row 4, column 2"),
        (f"a,b\n{2**60 + 1},4\n0.5,1\n", {}, errors.InvalidArgumentError, "2.csv, row 2, column 1.*would round"),
        ("a,b\n3,4\n5,#DIV/0!\n7,8\n", {}, errors.InvalidArgumentError, "2.csv, row 3, column 2.*most cells"),
        ("a;b\n1,234;4\n", {}, errors.InvalidArgumentError, "2.csv, row 2, column 1.*decimal="),
        ("a,b\nx,4\n", {"dtype": {"a": "int8"}}, errors.InvalidArgumentError, "2.csv, row 2.*'x' is not a number"),
        ("a,b\n", {"dtype": {"a": "M8[D]"}}, errors.InvalidArgumentError, "1.csv, row 2.*'1' is not a time"),
        ("a,b\n", {"dtype": {"c": "int8"}}, errors.NotFoundError, "dtype= names 'c'"),
        ("a,b\n", {"dtype": "int8"}, errors.InvalidArgumentError, "dtype= must map"),
        ("a,b\n", {"columns": []}, errors.InvalidArgumentError, "at least one column"),
        ("", {}, errors.InvalidArgumentError, "2.csv holds no table"),
    ],
)
def test_files_that_do_not_make_one_table_are_named(device, tmp_path, second, arguments, error, message):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text(second)
    with pytest.raises(error, match=message):
        eg.io.load_table(tmp_path, **arguments)


def test_what_holds_no_table_is_named(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    for path in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(errors.NotFoundError, match="no Parquet or CSV file"):
            eg.io.load_table(path)
    with pytest.raises(errors.InvalidArgumentError, match=r"not a table.*eg\.io\.load"):
        eg.io.load_table(tmp_path / "a.npy")
    with pytest.raises(errors.FailedPreconditionError, match=r"inside eg\.function"):
        eg.function(lambda: eg.io.load_table(tmp_path))()


def load_on_three(path, **options):
    """The columns, and the number of rows that each worker read."""
    columns = eg.io.load_table(path, device=eg.Mesh([T0, T1, T2]), **options)
    (sharding,) = {column.sharding for column in columns.values()}
    return columns, np.diff(sharding.bounds)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("files", [1, 2, 7])
def test_workers_read_even_shares_and_agree_on_dtypes(ctx, tmp_path, kind, files):
    table = frame(42_000).assign(late=np.arange(42_000).astype(object))
    table.loc[41_999, "late"] = 0.5
    for number, rows in enumerate(np.split(np.arange(42_000), files)):
        write(table.iloc[rows], tmp_path / f"{number}.{kind}")
    columns, counts = load_on_three(tmp_path)
    assert_same(columns, table.astype({"late": float}))
    assert max(counts) < 1.1 * min(counts)
    ctx.sync()


NUMBERED = "".join(f"{n},x\n" for n in range(3000))
TABBED = "x\n" + NUMBERED.replace(",", "\t").strip()


@pytest.mark.parametrize(
    ("content", "options", "notes"),
    [
        ('n,note\n0,"' + NUMBERED + '"\n1,y\n', {}, [NUMBERED, "y"]),
        ('n\tnote\n0\t"' + TABBED + '"\n1\ty\n', {}, [TABBED, "y"]),
        ("a long title\n" * 100 + "n,note\n0,x\n1,y\n", {}, ["x", "y"]),
        ("n,note\n" + NUMBERED, {"skip_footer": 2998}, ["x", "x"]),
        (("n,note\n" + NUMBERED).replace("\n", "\r"), {}, ["x"] * 3000),
        (("n,note\n" + NUMBERED).encode("utf-16"), {}, ["x"] * 3000),
        (gzip.compress(("n,note\n" + NUMBERED).encode(), mtime=0), {}, ["x"] * 3000),
    ],
    ids=["rows inside quotes", "the same with tabs", "title", "footer", "cr", "utf-16", "gzip"],
)
def test_a_file_that_cannot_be_cut_is_read_whole(ctx, tmp_path, content, options, notes):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    columns, _ = load_on_three(tmp_path / "t.csv", **options)
    assert (columns["n"].numpy().tolist(), columns["note"].numpy().tolist()) == (list(range(len(notes))), notes)
    ctx.sync()


def test_an_error_in_a_later_share_has_its_row_in_the_file(ctx, tmp_path):
    (tmp_path / "t.csv").write_text("n,note\n" + NUMBERED + "1,2,3\n")
    with pytest.raises(errors.InvalidArgumentError, match="row 3002, column 3"):
        load_on_three(tmp_path / "t.csv")
    ctx.sync()


def test_a_table_is_analysed_on_the_mesh(ctx, tmp_path):
    write(table := frame(3000), tmp_path / "t.csv")
    with eg.device(eg.Mesh([T0, T1, T2])):
        when = eg.io.load_table(tmp_path / "t.csv", columns=["when"])["when"]
    expected = table["when"].to_numpy()
    for program in [
        lambda xp, x: xp.sort(x),
        lambda xp, x: xp.argsort(x, stable=True),
        lambda xp, x: xp.max(x),
        lambda xp, x: xp.argmin(x[~xp.isnan(x)]),
        lambda xp, x: xp.diff(x),
        lambda xp, x: x[[2999, 4, 0]],
        lambda xp, x: (x - xp.min(x[~xp.isnan(x)])) / np.timedelta64(1, "h"),
        lambda xp, x: xp.where(x > np.datetime64("2024-02-01"), x, np.datetime64("NaT")),
        lambda xp, x: xp.searchsorted(xp.sort(x), x),
        lambda xp, x: xp.unique_counts(xp.astype(x[~xp.isnan(x)], "datetime64[M]")).counts,
    ]:
        np.testing.assert_array_equal(program(eg, when).numpy(), program(np, expected), strict=True)
    assert (when - when).sharding == when.sharding
    ctx.sync()
