"""The files of `rg fit`: each gives exactly its values, or is refused with the line at fault."""

import os
import re
import tracemalloc
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rgcore

# The plugin's package has one name when it is bundled with rg, and another on its own.
PACKAGE = type(rgcore.choose("fitter", "clauset").config).__module__
read_values = import_module(f"{PACKAGE}.values_file").read_values
VALUES = np.round(10 * (1 + np.random.default_rng(0).pareto(1.5, 300)), 3)
COUNTS = np.round(40 * VALUES)
FRAME = pd.DataFrame({"value": VALUES, "other col": VALUES[::-1]})


def rows(heading, form, values=VALUES, **replaced):
    """A line for each value x, at position i; `line_7="..."` replaces the file's seventh."""
    lines = heading.splitlines() + [form.format(i=i, x=x) for i, x in enumerate(values)]
    for key, text in replaced.items():
        lines[int(key.removeprefix("line_")) - 1] = text
    return "\n".join(lines) + "\n"


def read(text, column=None):
    Path("values.csv").write_text(text, encoding="utf-8", newline="")
    return read_values(Path("values.csv"), column).tolist()


def european(text):
    return text.translate(str.maketrans(",.", ".,"))


READABLE = {
    "plain": (rows("", "{x}"), None),
    "three decimals": (rows("", "{x:.3f}"), None),
    "exponents": (rows("# made by numpy", "{x:.18e}"), None),
    "windows": ("\ufeff" + rows("value", "{x}").replace("\n", "\r\n") + "\r\n", None),
    "old mac": (rows("value", "{x}").replace("\n", "\r"), None),
    "title and blanks": (rows("My eigenvalues, sorted\n\nvalue", "{x}\n"), None),
    "one line": (", ".join(map(str, VALUES)), None),
    "one line of spaces": (" ".join(map(str, VALUES)) + "\n", None),
    "pandas": (pd.Series(VALUES).to_csv(), None),
    "pandas without an index": (pd.Series(VALUES).to_csv(index=False), None),
    "pandas printed": (FRAME.to_string(), "value"),
    "decimal comma": (european(rows("name;value", "a;{x}")), None),
    "excel's separator line": (european(rows("sep=;\nname;value", "a;{x}\n;")), None),
    "tabs and quotes": (rows('"name"\t"value"', '"a, b"\t"{x}"'), None),
    "quoted separators": (rows("name,value", '"a, ""b""",{x}'), "VALUE"),
    "pipes in text": (rows("genres,value", "Action|Drama,{x}"), "value"),
    "markdown": (rows("| step | value |\n|---|---|", "| {i} | {x} |"), "value"),
    "a quote as a word": (rows("word\tvalue", '"\t{x}'), "value"),
    "commented heading": (rows("# step value", "{i} {x}"), "value"),
    "comments between": (rows("step,value", "{i},{x}\n# 1, 2, 3"), "value"),
    "units in headings": (rows("time (s)  value  other", "{i}  {x}  7"), "value"),
    "a line of units": (rows("time,value\ns,kg", "{i},{x}"), "value"),
    "settings above": (rows("seed,42\nstep,value", "{i},{x}"), "value"),
    "blanks left off": (rows("value,note", "{x},a", line_2=str(VALUES[0])), "1"),
    "trailing separators": (rows("step,value", "{i},{x},"), "value"),
    "by position": (rows("", "{i},{x}"), "2"),
    "a year as heading": (rows("city,2020", "c{i},{x}"), "2020"),
    "total as a word": (rows("word,value", "w,{x}", line_72=f"total,{VALUES[70]}"), "value"),
}


@pytest.mark.parametrize("form", READABLE)
def test_files_as_people_save_them(form):
    assert read(*READABLE[form]) == VALUES.tolist()


def test_thousands_separators_that_a_cell_proves():
    text = rows("name;value", "a;{x:,.1f}", COUNTS)
    assert read(text) == read(european(text)) == COUNTS.tolist()


@pytest.mark.parametrize("form", ["{x:.3e}", "{x:.3E}", "{x:.4g}", "{x:+.3f}", "{x:9.3f}"])
def test_three_decimals_are_not_thousands(form):
    assert read(rows("", form)) == [float(form.format(x=x)) for x in VALUES]


def test_blank_cells_are_left_out():
    assert read("name,value\na,n/a\nb,1.5\nc,\nd,NULL\ne,-2\nf,2.5") == [1.5, -2, 2.5]


AMBIGUOUS = {
    "a year as heading": (rows("city,2020", "c{i},{x}"), None, 1, "heading or a value"),
    "a year over counts": (rows("city,2020", "c{i},{x:.0f}"), None, 1, "heading or a value"),
    "a count of the values": (rows("300", "{x:.4f}"), None, 1, "heading or a value"),
    "thousands points": ("name;value\na;629\nb;1.186\nc;405", "value", 3, "thousands"),
    "thousands commas": ('name,value\na,629\nb,"1,186"\nc,2.5', "value", 3, "thousands"),
    "two decimal marks": (rows("value", "{x}", line_9="1,5"), None, 9, "not a plain number"),
    "decimal commas alone": (european(rows("value", "{x}")), None, 1, "comma is part of"),
    "their whole parts": (european(rows("value", "{x}")), "1", 2, "one number or two"),
    "decimal commas after words": (european(rows("", "a {x}")), None, 1, "one number or two"),
    "decimal commas in a csv": (rows("step,value", "{i},1,5"), "value", 1, "one heading for"),
    "decimal commas on one line": ("1,5 2,5 3,5", None, 1, "one number or two"),
    "pipes or commas": (rows("ids,value", "5|6,{x:.0f}"), "2", 1, "one heading for"),
    "a comma in a heading": (rows("a, b,value,c", "a,{x},7"), "value", 1, "one heading for"),
    "a space in a heading": (rows("value   other col", "{i} {x} 7"), "value", 1, "one heading"),
    "a blank among spaces": (rows("a value b", "1 {x} 2", line_7="  5 2"), "value", 7, "3 columns"),
    "a short row": (rows("name,value", "a,{x}", line_250="7.5"), "value", 250, "2 columns"),
    "a long row": (rows("a,value,b", "1,{x},", line_250="1,234,5,"), "value", 250, "3 columns"),
    "an open quote": (rows("w,value", "w,{x}", line_22='",1', line_99='",2'), "value", 22, "quote"),
    "a footer": (rows("name,value", "a,{x}") + "Mean,31.4", "value", 302, "summary"),
    "a subtotal": (rows("name,value", "a,{x}", line_99="Subtotal,9e9"), None, 99, "summary"),
    "a bare total": (rows("value", "{x}") + f"{VALUES.sum():.3f}", None, 302, "sum of all"),
    "a word": ("1\n2\nx\n4", None, 3, '"x" is not a plain number'),
    "infinity": ("1\ninf\n3", None, 2, "not a plain number"),
    "overflow": ("1.5\n1e999\n3", None, 2, "too large"),
    "underscores": ("1.5\n1_000\n3", None, 2, "not a plain number"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_what_is_ambiguous_is_refused_with_its_line(form):
    text, column, line, cause = AMBIGUOUS[form]
    with pytest.raises(rgcore.InputError, match=rf"^values.csv: line {line}\b.*{re.escape(cause)}"):
        read(text, column)


@pytest.mark.parametrize("seed", range(100))
def test_a_random_table_is_read_exactly_and_a_spoilt_cell_is_named(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    values = np.round(1 + rng.pareto(1.2, pick(15, 40, 260)) * pick(1, 1e3), pick(1, 2, 5))
    separator, width = pick(",", ", ", ";", "\t", "|", " ", "   "), pick(1, 2, 3, 4)
    at, spaced = rng.integers(width), not separator.strip(" ")
    mark = pick(".", ",") if separator in ";\t|" and width > 1 else "."
    words = ["a", "7", "2.25", "2024-01-05", "x/y", '"p q"', *([] if spaced else ["", "p q"])]
    table = [[pick(*words) for _ in range(width)] for _ in values]
    for row, value in zip(table, values, strict=True):
        row[at] = pick("{}", '"{}"').format(value).replace(".", mark)
    top = [
        *pick([], ["Results"], ["# seed 7", ""]),
        separator.join([*"abc"[:at], "Value", *"xyz"[: width - at - 1]]),
    ]
    gap, ending, column = pick(1, 2), pick("\n", "\r\n"), pick("value", str(at + 1))

    def saved():
        body = (ending * gap).join(map(separator.join, table))
        return pick("", "\ufeff") + ending.join([*top, body]) + pick("", ending)

    assert read(saved(), column) == values.tolist()
    row = pick(0, len(table) - 1, rng.integers(len(table)))
    table[row][at] = pick("#DIV/0!", "nan", "inf", "~12.5", "12kg", "1.2.3", '"about 5"')
    with pytest.raises(rgcore.InputError, match=rf"line {len(top) + 1 + gap * row}\b"):
        read(saved(), column)


def test_lines_are_counted_across_blocks(monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.text_tables.BLOCK_CELLS", 100)
    assert read(rows("step,value", "{i},{x}"), "value") == VALUES.tolist()
    with pytest.raises(rgcore.InputError, match="line 252"):
        read(rows("step,value", "{i},{x}", line_252="1,2,3"), "value")


def test_the_command_fits_a_column_or_an_array(rg_fit, refusal):
    Path("two.csv").write_text(rows("Step,Value", "{i},{x}"))
    np.save("values.npy", VALUES)
    np.save("table.npy", FRAME.to_numpy())
    assert "--column: Step, Value" in refusal("two.csv")
    assert 'Did you mean "Value"' in refusal("two.csv", "--column", "valeu")
    for arguments in (["two.csv", "--column=value"], ["values.npy"], ["table.npy", "--column=1"]):
        assert rg_fit(*arguments) == rgcore.fit(VALUES)


def test_a_pipe_is_read():
    source, sink = os.pipe()
    os.write(sink, rows("value", "{x}").encode())
    os.close(sink)
    assert read_values(Path(f"/dev/fd/{source}")).tolist() == VALUES.tolist()
    os.close(source)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no numbers"),
        (b"name,value\n", "no numbers"),
        (b"caf\xe9\n1\n2\n", "not UTF-8"),
        ("1\n2\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_what_is_no_table_of_numbers_is_refused(data, cause, refusal):
    Path("values.txt").write_bytes(data)
    assert cause in refusal("values.txt")


def test_a_pickle_a_matrix_or_a_cut_array_is_refused(refusal):
    np.save("objects.npy", np.array([{}], dtype=object))
    np.save("matrix.npy", np.ones((8, 8)))
    np.save("nan.npy", [1, 2, np.nan])
    Path("cut.npy").write_bytes(Path("matrix.npy").read_bytes()[:-8])
    assert "plain numbers" in refusal("objects.npy")
    assert "plain numbers" in refusal("cut.npy")
    assert "inspect" in refusal("matrix.npy")
    assert "value 3 is NaN" in refusal("nan.npy")


@pytest.mark.parametrize("name", ["lines.txt", "array.npy"])
def test_too_many_values_are_refused_before_they_are_loaded(name):
    if name == "lines.txt":
        Path(name).write_bytes(b"7\n" * 12_000_000)
    else:
        np.lib.format.open_memmap(name, "w+", np.float64, (12_000_000,))
    tracemalloc.start()
    try:
        with pytest.raises(rgcore.InputError, match="over 10,000,000"):
            read_values(Path(name))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("column", ["value", "3"])
@pytest.mark.parametrize("first_row", ['fc0,"two\nlines",900.5', "fc0,900.5"])
def test_a_broken_first_row_is_refused_as_any_other_would_be(first_row, column):
    text = rows("layer,note,value", "fc{i},none,{x}", line_2=first_row)
    with pytest.raises(rgcore.InputError, match=r"line 2: .* the table's 3 columns"):
        read(text, column)
