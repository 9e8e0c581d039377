"""A table as people save it gives the clean file's numbers, or an error with the line and the cause."""

import gzip
import io
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from pinnion.runtime import PinnionError, read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, T = [0.5, -1.25, 0.001], [2.0, 30.5, 400.0]
ROWS = "0.5,2\n-1.25,30.5\n0.001,400\n"
SPACED = ROWS.replace(",", " ")
GERMAN = ROWS.replace(",", ";").replace(".", ",")
SWAPPED = "2,0.5\n30.5,-1.25\n400,0.001\n"

SAME = {
    "clean": "x,t\n" + ROWS,
    "no header": ROWS,
    "no last newline": ROWS.strip(),
    "semicolons": "x;t\n" + ROWS.replace(",", ";"),
    "decimal commas": "x;t\n" + GERMAN,
    "decimal commas, no header": GERMAN,
    "decimal commas and tabs": "x\tt\n" + GERMAN.replace(";", "\t"),
    "decimal commas and spaces": "x t\n" + GERMAN.replace(";", "  "),
    "decimal commas in quotes": '"x","t"\n"0,5","2"\n"-1,25","30,5"\n"0,001","400"\n',
    "tabs": "x\tt\n" + ROWS.replace(",", "\t"),
    "indented with tabs": "\t0.5\t2\n\t-1.25\t30.5\n\t0.001\t400\n",
    "commas and tabs": ROWS.replace(",", ",\t"),
    "commas and spaces": "x, t\n" + ROWS.replace(",", " , "),
    "aligned": "     x      t\n-------  -----\n   0.5      2\n -1.25   30.5\n 0.001    400\n",
    "byte-order mark and CRLF": ("\ufeffx,t\n" + ROWS).replace("\n", "\r\n"),
    "CR": ("x,t\n" + ROWS).replace("\n", "\r"),
    "UTF-16": ("x\tt\n" + ROWS.replace(",", "\t")).encode("utf-16"),
    "Windows-1252": ("x (µm);t (°)\n" + GERMAN).encode("cp1252"),
    "gzip": gzip.compress(ROWS.encode()),
    "titles": "Run 5 of 2024\n\nProbe 3, left wall\n12\nx,t\n" + ROWS,
    "title, no header": "Samples from the wind tunnel\n" + SPACED,
    "padded title": "Report,\n,\n" + ROWS,
    "Excel's hint": "sep=;\nx;t\n" + GERMAN,
    "comments": "# Source: probe\n% made today\nx,t\n0.5,2\n! dropped\n-1.25,30.5  # odd\n0.001,400\n# end\n",
    "comments, no header": "# Source: probe\n" + SPACED,
    "blank rows": "\nx,t\n\n0.5,2\n  \n-1.25,30.5\n\n0.001,400\n\n\n",
    "R's row names": '"t" "x"\n"1" 2 0.5\n"2" 30.5 -1.25\n"3" 400 0.001\n',
    "a unit of -": "t,x\n-,m\n" + SWAPPED,
    "a row commented out": "x,t\n# 7,7\n" + ROWS,
    "case and order": "T,X\n" + SWAPPED,
    "savetxt's header": "# t x\n" + SWAPPED,
    "labelled header": "# columns: t x\n" + SWAPPED.replace(",", " "),
    "Tecplot": 'TITLE = "run"\nVARIABLES = "t", "x"\n' + SWAPPED.replace(",", " "),
    "units": "t [s]   x (m)\n" + SWAPPED.replace(",", " "),
    "row of units": "t,x\ns,m\n" + SWAPPED,
    "units that start with 1": "t,x\n1/s,1/m\n" + SWAPPED,
    "other columns": ',name,t,x,note\n0,"a, b",2,0.5,\n1,c,30.5,-1.25,see 3 of 4\n2,d,400,0.001,\n',
    "a gap in another column": "x,p,t\n0.5,nan,2\n-1.25,,30.5\n0.001,1,400\n",
    "trailing separators": "x,t,\n" + ROWS.replace("\n", ",\n"),
    "Fortran": "  0.5D+00  2.\n -1.25d0  .305E2\n  1.0D-3  0.4+003\n",
    "minus sign": ROWS.replace("-", "\N{MINUS SIGN}"),
}

REFUSED = {
    "x,t\n1,2\n3,abc\n": "line 3, column 't': 'abc' is not a number",
    "x,t\n1,2.5m\n3,4\n5,6\n": "line 2, column 't': '2.5m' is not a number",
    "1,oops\n3,4\n5,6\n": "line 1, column 2: 'oops' is not a number",
    "1x 2x\n3 4\n5 6\n": "line 1, column 1: '1x' is not a number",
    "x,t\n1,2\n,4\n5,6\n": "line 3, column 'x': the cell is empty",
    "1\t2\n\t4\n5\t6\n": "line 2, column 1: the cell is empty",
    "site,x,t\na,,\nb,1,2\n": "line 2, column 'x': the cell is empty",
    "x,t\nm,s\nlost,lost\n1,2\n": "line 3, column 'x': 'lost' is not a number",
    "x,t\nm,1\n1,2\n": "line 2 could be units or data",
    "x,t\n1,2\n#N/A,4\n": "line 3, column 'x': '#N/A' is not a finite",
    "x,t\nnan,nan\n3,4\n": "line 2, column 'x': 'nan' is not a finite",
    "x,t\n1,1e999\n": "line 2, column 't': '1e999' is not a finite",
    "x,t\n1,1_000\n": "'1_000' is not a number",
    "x,t\n1,(2.5)\n": r"'\(2.5\)' is not a number",
    "x,t\n1,10²\n": "'10²' is not a number",
    "x,t\n1,5-100\n": "'5-100' is not a number",
    "1.0 2.0\n3.0 ******\n": "line 2, column 2: .* overflowed its Fortran format",
    "1.0 2.0\n3.0-4.0\n5.0 6.0\n": "line 2 has 1 column",
    "x,t\n1,2\n3,4\n5": r"line 4 has 1 column\(s\), but line 1 has 2",
    "2\n1 2\n3 4\n": "line 1 has 1 column",
    "x,t\n0,5,2,5\n1,5,3,5\n": "line 1 seems to name columns .* Decimal commas need semicolons",
    "t,x,u\n1.5,2.5\n": "line 1 seems to name columns",
    "# first t and then x\n1.5 2.5\n": "line 1 seems to name columns",
    "x;t\n1,5;1.234\n": "line 2 has '1,5' but line 2 has '1.234'",
    "x\tt\n1\t1,234\n2\t980\n": "line 2: '1,234' could be 1.234 or 1234",
    "x;t\n1;1.234\n2;980\n": "line 2: '1.234' could be 1.234 or 1234",
    "x;t\n1,5;1.234,5\n": "thousands separator",
    "0,1\n0.5,2.0\n": "line 1 could be data or the columns' numbers",
    "run,x,t\na,1,2\nb,3,4\nTotal,4,6\n": "line 4 is a summary",
    "x,time\n1,2\n": "line 1: no column is named 't', only 'x', 'time'",
    "# time position\n1 2\n": "line 1: no column is named 'x'",
    "x,t,x\n1,2,3\n": "columns 1 and 3 could each be 'x'",
    "1,2,3\n": r"3 unnamed column\(s\), but 2 are needed",
    "x,t\n": "no rows of numbers",
    "": "no rows of numbers",
    "\x00\x01\x02": "neither text nor a NumPy file",
    "CDF\x01\x00": "is damaged",
    "PAR1": "is a Parquet file",
    "2*1.0\n3 4\n5 6\n": r"line 1 has '2\*1.0', a repeat count",
}

WARNED = {
    "x,t\n0.5,2\n,\n-1.25,30.5\n0.001,400\n,\n": r"line 3 is skipped as it holds no values.*1 more",
    "x,t\n-,-\n" + ROWS: "line 2 is skipped as it holds no values",
    "id,x,t\na,0.5,2\n#2,7,7\nb,-1.25,30.5\nc,0.001,400\n": "line 3 is skipped as a comment.*rename '#2'",
    "id x t\n%RH 7 7\na 0.5 2\nb -1.25 30.5\nc 0.001 400\n": "line 2 is skipped as a comment",
    "site,x,t\n# z,7,7\n" + "".join(f"a,{row}\n" for row in ROWS.split()): "line 2 is skipped as a comment",
    "7.0-7.0\n" + SPACED: "line 1 is skipped as a title",
    "# x t\n-7.0-7.0\n" + SPACED: "line 2 is skipped as units",
    "x\tt\n0.5\t2\n\t\n-1.25\t30.5\n0.001\t400\n": "line 3 is skipped as it holds no values",
    ",\n" + ROWS: "line 1 is skipped as it holds no values",
    "x,t\n0.5,2\n---,---\n-1.25,30.5\n0.001,400\n": "line 3 is skipped as it holds no values",
    "x,t\nTrue,False\n" + ROWS: "line 2 is skipped as units",
    "x,t\n.,.\n" + ROWS: "line 2 is skipped as units",
    "id,x,t\n1,0.5,2\n#2,7,7\n3,-1.25,30.5\n4,0.001,400\n": "line 3 is skipped as a comment",
    "id,x,t\na,0.5,2\n% RH,7,\nb,-1.25,30.5\nc,0.001,400\n": "line 3 is skipped as a comment",
}


def read(tmp_path, content, columns=("x", "t")):
    path = tmp_path / "table"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return {name: column.tolist() for name, column in read_table(path, columns).items()}


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it_gives_the_clean_numbers(tmp_path, name):
    assert read(tmp_path, SAME[name]) == {"x": X, "t": T}


@pytest.mark.parametrize("text", REFUSED)
def test_a_doubtful_table_is_refused_with_the_line_and_the_cause(tmp_path, text):
    with pytest.raises(PinnionError, match=REFUSED[text]):
        read(tmp_path, text)


@pytest.mark.parametrize("text", WARNED)
def test_a_skipped_line_that_could_be_data_gets_a_warning(tmp_path, text):
    with pytest.warns(UserWarning, match=WARNED[text]):
        assert read(tmp_path, text) == {"x": X, "t": T}


def test_a_first_row_that_could_number_the_columns_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="line 1 is read as data"):
        assert read(tmp_path, "0,1\n0.5,2\n") == {"x": [0, 0.5], "t": [1, 2]}
    with pytest.warns(UserWarning, match="line 1 is read as data"):
        assert read(tmp_path, "0\n1.5\n", ["x"]) == {"x": [0, 1.5]}


def test_without_columns_every_numeric_one_is_read(tmp_path):
    assert read(tmp_path, "site,x,T\n[-],[m],[K]\na,1,2\nb,3,4\n", None) == {"x": [1, 3], "T": [2, 4]}
    assert read(tmp_path, "1 2\n3 4\n", None) == {"1": [1, 3], "2": [2, 4]}
    with pytest.raises(PinnionError, match="could each be 'x'"):
        read(tmp_path, "x,x\n1,2\n", None)


def test_temperature_is_not_time(tmp_path):
    assert read(tmp_path, "T (K),t (s)\n300,1\n", ["t", "T"]) == {"t": [1], "T": [300]}
    with pytest.raises(PinnionError, match="no column is named 't'"):
        read(tmp_path, "T\n300\n", ["t", "T"])


def test_one_column_with_decimal_commas_needs_its_name(tmp_path):
    assert read(tmp_path, "t\n0,5\n1\n1,5\n", ["t"]) == {"t": [0.5, 1, 1.5]}
    assert read(tmp_path, "0,5\n1,5\n") == {"x": [0, 1], "t": [5, 5]}
    with pytest.raises(PinnionError, match="2 unnamed column"):
        read(tmp_path, "0,5\n1,5\n", ["t"])


@pytest.mark.parametrize("text", ["0 (1.5,-2.0)\n", "0 ( 1.5D0, -2.0D0)\n", "0,(1.5-2j)\n", "0\t1.5-2i\n"])
def test_complex_numbers(tmp_path, text):
    assert read(tmp_path, text) == {"x": [0], "t": [1.5 - 2j]}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("  ", "."), (" ", ",")]),
    st.sampled_from("eEdD"),
    st.booleans(),
)
def test_every_float_comes_back_with_the_same_bits(tmp_path_factory, rows, style, letter, header):
    separator, mark = style
    lines = [separator.join(f"{value:.17e}".replace("e", letter).replace(".", mark) for value in row) for row in rows]
    table = read(tmp_path_factory.getbasetemp(), "\n".join([f"x{separator}t"] * header + lines))
    assert list(zip(table["x"], table["t"], strict=True)) == rows


@pytest.mark.parametrize(
    "content",
    [
        saved(np.save, np.array([X, T]).T),
        saved(np.save, np.array([X, T], ">f8").T),
        saved(np.save, np.rec.fromarrays([T, X], names="t,x")),
        saved(np.savez, X, T),
        saved(np.savez_compressed, T=T, note="run 5", X=X),
        saved(np.savez, t=T, x=X, options={"run": 5}),
        saved(np.savetxt, np.array([T, X]).T, header="t,x", delimiter=","),
    ],
    ids=["npy", "big-endian", "records", "unnamed npz", "npz", "beside a pickle", "savetxt"],
)
def test_numpy_files(tmp_path, content):
    assert read(tmp_path, content) == {"x": X, "t": T}


def test_bad_numpy_files_are_refused(tmp_path):
    with zipfile.ZipFile(workbook := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    for content, message in [
        (saved(np.save, np.ones((9, 2)))[:-8], "is damaged"),
        (saved(np.savez, x=X, t=T)[:-8], "is damaged"),
        (saved(np.save, np.array([{}], object)), "pickled"),
        (saved(np.savez, x=X, t={}), "array 't' holds pickled"),
        (saved(np.savez, x=X, t=[0, np.nan, 1]), r"array 't' holds nan at index \[1\]"),
        (saved(np.savez, x=X, t=["a", "b", "c"]), "not numbers"),
        (saved(np.save, np.array([X, T])), "3 unnamed column"),
        (workbook.getvalue(), "is a spreadsheet"),
    ]:
        with pytest.raises(PinnionError, match=message):
            read(tmp_path, content)
    with pytest.raises(PinnionError, match=r"Cannot read .*absent\.csv: No such file"):
        read_table(tmp_path / "absent.csv")


def test_classic_netcdf_is_unpacked_and_a_fill_value_is_refused(tmp_path):
    with scipy.io.netcdf_file(path := tmp_path / "run.nc", "w") as file:
        file.createDimension("point", 3)
        for name, dtype, values in [("X", "f8", X), ("t", "i2", [2, 59, 798]), ("u", "i2", [1, -99, 3])]:
            file.createVariable(name, dtype, ["point"])[:] = values
        file.variables["t"].scale_factor, file.variables["t"].add_offset = 0.5, 1.0
        file.variables["u"]._FillValue = np.int16(-99)
    assert read(tmp_path, path.read_bytes()) == {"x": X, "t": T}
    with pytest.raises(PinnionError, match=r"variable 'u' is missing at index \[1\]"):
        read_table(path, ["u"])
    with pytest.raises(PinnionError, match="copy"):
        read(tmp_path, path.read_bytes()[:-20], ["x", "t", "u"])


def test_hdf5_with_groups_and_other_types(tmp_path):
    with h5py.File(path := tmp_path / "run.h5", "w") as file:
        file.create_dataset("probe/x", data=X, compression="gzip")
        file.update({"t": T, "a/u": [1j, 2], "b/u": np.uint8([255, 0]), "ok": [True, False], "note": "run 5"})
    content = path.read_bytes()
    assert read(tmp_path, content, None) == {"x": X, "t": T, "a/u": [1j, 2], "b/u": [255, 0], "ok": [1, 0]}
    with pytest.raises(PinnionError, match="is damaged"):
        read(tmp_path, content[:-50])


@pytest.mark.parametrize("dtype", ["float16", "longdouble", "uint16", ">i2"])
@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}])
def test_hdf5_of_any_numeric_type_beside_what_holds_no_values(tmp_path, dtype, options):
    values = np.array([1, 65535 if dtype == "uint16" else 1024], dtype)  # 65535 is NetCDF's default fill value
    with h5py.File(path := tmp_path / "run.h5", "w", **options) as file:
        file.create_dataset("x", data=values, compression="lzf")
        file.update({"none": h5py.Empty("f4"), "lost": h5py.SoftLink("/nowhere")})
    assert read_table(path, ["x"])["x"].tolist() == values.tolist()
    with pytest.raises(PinnionError, match="'lost' is a link to nothing"):
        read_table(path, ["lost"])


def test_an_hdf5_table_has_a_column_for_each_field(tmp_path):
    with h5py.File(path := tmp_path / "run.h5", "w") as file:
        file["probe"] = np.rec.fromarrays([T, X], names="t,x")
    assert read(tmp_path, path.read_bytes()) == {"x": X, "t": T}
    assert read(tmp_path, path.read_bytes(), ["probe/x"]) == {"probe/x": X}


def test_hdf5_is_unpacked_and_masked_as_netcdf_is(tmp_path):
    with h5py.File(path := tmp_path / "run.h5", "w") as file:
        file.update({"t": np.int16([2, 59, 798]), "u": [1, -99, 3], "v": [1, 2, 9]})
        file["t"].attrs.update(scale_factor=0.5, add_offset=1.0)
        file["u"].attrs["_FillValue"], file["v"].attrs["valid_range"] = -99, [0, 5]
    assert read_table(path, ["t"])["t"].tolist() == T
    for name, index in [("u", 1), ("v", 2)]:
        with pytest.raises(PinnionError, match=rf"'{name}' is missing at index \[{index}\]"):
            read_table(path, [name])
