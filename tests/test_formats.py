"""Files as people save them give the same rows, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kuberl import conventions, limits
from kuberl.data import json_text
from kuberl.data.rows import read_rows
from kuberl.errors import InputError
from kuberl.reward import code_tests
from kuberl.spec.tasks import Task
from kuberl.usercode import UserFunction

PAIRS = [('Say "café", twice;\nthen\tstop', "007"), ("1 + 0.5?", "1.50"), ("NA", "1e3")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "answer"), **options):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n", **options).writerows([header, *PAIRS])
    return text.getvalue()


def zipped(content, other="__MACOSX/._train.csv"):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(other, "")
        archive.writestr("train.csv", content)
    return packed.getvalue()


def parquet(rows, schema=None):
    pq.write_table(pa.Table.from_pylist(rows, schema), sink := io.BytesIO())
    return sink.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **data):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        task = Task(name="t", data={"path": str(tmp_path / name), **data}, rewards=[{"builtin": "exact"}])
        return [(row.messages[-1]["content"], row.answer) for row in read_rows(task, "spec.tasks.0", False, 0)]

    return read


CHATS = [{"prompt": [{"role": "user", "content": p}], "reward_model": {"ground_truth": a}} for p, a in PAIRS]
SYSTEM = {"role": "system", "content": "} {"}
SAME = {
    "plain.csv": table(),
    "upper.CSV": table(header=(" Prompt", "ANSWER ")),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(";"),
    "bars.csv": table("|"),
    "tabs.csv": table("\t"),
    "plain.tsv": table("\t"),
    "titled.csv": "Prompt,\nExported on 1 May; by hand\n,\n" + table(),
    "gaps.csv": "\n" + table().replace("007\n", "007,,\n,\n\n") + ",,\n\x1a",
    "joined.csv": table().replace("007\n", "007\n\ufeffprompt,Answer\n"),
    "windows.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": table().replace("\n", "\r"),
    "unicode.tsv": table("\t").encode("utf-16"),
    "no-bom.tsv": table("\t").encode("utf-16-le"),
    "indexed.csv": pd.DataFrame(ROWS).to_csv(),
    "from-verl.csv": pd.DataFrame(CHATS).to_csv(),
    "from-numpy.csv": pd.DataFrame([r | {"prompt": np.array([SYSTEM, *r["prompt"]])} for r in CHATS]).to_csv(),
    "named.jsonl": json.dumps([r | {"prompt": json.dumps([{"name": "a"} | r["prompt"][0]])} for r in CHATS]),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.csv.zip": zipped(table()),
    "a.tsv.bz2": bz2.compress(table("\t").encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.parquet.gz": gzip.compress(parquet(ROWS)),
    "a.parquet.zst": pa.compress(parquet(ROWS), "zstd", asbytes=True),
    "list.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=2).encode("utf-32"),
    "lines.json": LINES,
    "mac.jsonl": LINES.replace("\n", "\r"),
    "upper.jsonl": LINES.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"'),
    "pretty.jsonl": "".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "as-text.jsonl": "\n".join(json.dumps({key: json.dumps(part) for key, part in row.items()}) for row in CHATS),
    "parts.json": json.dumps(
        [row | {"prompt": [{"role": "user", "content": [{"type": "text", "text": row["prompt"]}]}]} for row in ROWS]
    ),
    "bytes.parquet": parquet([{key: text.encode() for key, text in row.items()} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(read, name):
    assert read(name, SAME[name]) == PAIRS


@pytest.mark.parametrize(("name", "text"), [("a.csv", table()), ("a.jsonl", LINES)])
def test_an_older_encoding_must_be_named(read, name, text):
    with pytest.raises(InputError, match=r"a.\w+:[12]: not UTF-8 .* set data.encoding"):
        read(name, text.encode("cp1252"))
    assert read(name, text.encode("cp1252"), encoding="cp1252") == PAIRS


def test_labels_keep_their_value(read):
    numbers = ["12345678901234567890123", "0.1", "3.14159265358979323846", "1e400"]
    lines = "\n".join(f'{{"prompt": "?", "reward_model": {{"ground_truth": {number}}}}}' for number in numbers)
    assert [label for _, label in read("a.jsonl", lines)] == [int(numbers[0]), 0.1, *numbers[2:]]
    for kind, value, label in ((pa.float32(), 0.1, 0.1), (pa.decimal128(5, 2), Decimal("1.50"), "1.50")):
        schema = pa.schema({"prompt": pa.string(), "reward_model": pa.struct({"ground_truth": kind})})
        assert read("a.parquet", parquet([{"prompt": "?", "reward_model": {"ground_truth": value}}], schema)) == [
            ("?", label)
        ]


def test_rewards_get_a_nested_cell_as_what_it_was():
    rows = [{"test_list": ["assert f()"], "test_imports": ["import re"]}, {"inputs": ["1", "3"], "outputs": ["2", "4"]}]
    for row, kind in itertools.product(rows, (list, np.array)):
        assert code_tests.tests_of({key: str(kind(value)) for key, value in row.items()}) == code_tests.tests_of(row)
    episode = dict.fromkeys([*conventions.OWN_NAMES, "response"]) | {"row": {"extra_info": "{'index': 7}"}}
    function = UserFunction(lambda solution_str, extra_info: extra_info["index"], {})
    assert conventions.call(function, episode, "t", {})["score"] == 7


def test_spaces_after_separators_count_only_if_the_header_has_none(read):
    assert read("a.csv", 'prompt, answer\nq, "1, 2"') == [("q", "1, 2")]
    assert read("a.csv", "prompt,answer\nq, 1") == [("q", " 1")]


REFUSED = {
    "comma.csv": ("prompt,answer\n\nOne, two?,3\n", "comma.csv:3: the row has 3 cell(s) where the header has 2"),
    "total.csv": (table() + "3 rows\n", "total.csv:6: the row has 1 cell(s)"),
    "open.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', "open.csv:3: a quote is not closed"),
    "joined.tsv": (
        'prompt\tanswer\n"Who said so?\t1\nAnd this?\t2\nIs it 12"\t3\n',
        "joined.tsv:2: a quote opens a cell here that only line 4 closes",
    ),
    "stray.tsv": ('prompt\tanswer\n"Hi" she said\t1\n', "stray.tsv:2: a quote is not closed, or not doubled"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "twice.csv:1: the header has two columns named 'answer'"),
    "headless.csv": ("1 + 1?,2\n", "headless.csv:1: no header with a column 'prompt'"),
    "other.csv": (
        "Sums\nquestion;answer\na;1\n",
        "other.csv:3: no field 'prompt'; set data.promptField: choose from question",
    ),
    "cut.json": (json.dumps(ROWS, indent=1)[:-1], "the file ends before its list does"),
    "broken.json": ('[\n{"prompt": "a", "answer": 1},\n{"prompt": \'b\'}\n]', "broken.json:3: not JSON"),
    "one-line.json": (json.dumps([*ROWS, {"prompt": "a"}]), "one-line.json:1, row 3: no field 'answer'"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-20], "cannot read"),
    "two.csv.zip": (zipped(table(), "test.csv"), "two.csv.zip: holds 2 files; unpack it"),
    "swapped.csv": (
        table() + "answer,prompt\n1,a\n",
        "swapped.csv:6: a second header has the columns in another order",
    ),
    "packed.jsonl": (gzip.compress(LINES.encode()), "packed.jsonl: is compressed with gzip"),
    "seen.jsonl": (
        '{"prompt": "<image>Find x.", "answer": 1, "images": [{}]}',
        "seen.jsonl:1: field 'images': should be an image's path",
    ),
    "role.jsonl": ('{"prompt": [{"role": "human", "content": "a"}]}', "write system, user, assistant or tool"),
    "not.jsonl.xz": (LINES, "cannot read"),
    "book.xlsx": ("PK", "is not named as JSONL, JSON, CSV, TSV or parquet"),
    "deep.jsonl": ('{"prompt": "a", "x": ' + "[" * 60 + "]" * 60 + "}", "deep.jsonl:1: the row is nested over 50 deep"),
    "deeper.jsonl": ('{"x": ' + "[" * 100_000, "deeper.jsonl:1: the row is nested over 50 deep"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_cause_is_named(read, name):
    with pytest.raises(InputError) as caught:
        read(name, REFUSED[name][0])
    assert REFUSED[name][1] in str(caught.value)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", lambda rows: json.dumps(*rows)),
        ("a.csv", lambda rows: pd.DataFrame(rows).to_csv()),
        ("a.parquet", parquet),
    ],
)
def test_limits_on_a_row_and_a_message(read, name, write):
    assert read(name, write([ROWS[1] | {"tests": "x" * (limits.ROW_BYTES - 100)}])) == PAIRS[1:2]
    with pytest.raises(InputError, match=r"a\.\w+(:\d|, row 0): .*over the limit of 16 MiB"):
        read(name, write([ROWS[1] | {"tests": "x" * (limits.ROW_BYTES + 1)}]))
    with pytest.raises(InputError, match="field 'prompt': is over the limit of 4,000,000 characters"):
        read(name, write([ROWS[1] | {"prompt": "x" * (limits.MESSAGE_CHARACTERS + 1)}]))


def test_json_reads_alike_wherever_a_block_ends(monkeypatch):
    draw = random.Random(0)
    for _ in range(200):
        rows = [{"a": draw.choice([1.5e-7, None, True, '\\"é\n😀', [1, {"b": -12}]])} for _ in range(draw.randrange(5))]
        options = {"indent": draw.choice([None, 1]), "ensure_ascii": draw.random() < 0.5}
        text = draw.choice([json.dumps(rows, **options), "\n".join(json.dumps(row, **options) for row in rows)])
        monkeypatch.setattr(json_text, "_BLOCK", draw.randrange(1, 9))
        found = list(json_text.values("a", io.StringIO(text)))
        assert [row for _, row in found] == rows
        assert all("{" in text.split("\n")[int(where[2:].partition(",")[0]) - 1] for where, _ in found)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_quoted_cell_keeps_its_line_breaks(read, name, ending):
    lines = ["prompt,answer", '"a\rb\r\nc\nd",1', '"def f():\n\treturn\n\t",2', ""]
    content = ending.join(lines).replace(",", "," if name == "a.csv" else "\t")
    assert read(name, content) == [("a\rb\r\nc\nd", "1"), ("def f():\n\treturn\n\t", "2")]


def test_a_tsv_cell_of_several_lines_may_be_in_any_column(read):
    assert read("a.tsv", 'id\tprompt\tanswer\n1\t"one\ntwo"\t5\n') == [("one\ntwo", "5")]


def test_a_label_may_list_accepted_answers_but_only_as_text(read):
    assert read("a.jsonl", '{"prompt": "p", "answer": ["3", "7"]}') == [("p", ["3", "7"])]
    with pytest.raises(InputError, match="a list of accepted answers as text, not"):
        read("b.jsonl", '{"prompt": "p", "answer": [3, 7]}')
