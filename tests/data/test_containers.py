"""Files as people save them."""

import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from orpo_exp.data.rows import MAX_ROW_CHARS
from orpo_exp.errors import OrpoError
from tests.helpers import chat_pair, read_jsonl, write_jsonl

HEADER = ("prompt", "chosen", "rejected")
PAIRS = [
    ('Say "café", twice; please.', "café\ncafé", "It’s 5 €, no"),
    ("Which agent?", "007", "7"),
    ("How much?", "1.50", "1e3"),
    ("Which code?", "NA", "null"),
    ("When?", "2024-01-02", "true"),
    ("Indent it. ", "  x", "\tx"),
]
ROWS = [dict(zip(HEADER, pair, strict=True)) for pair in PAIRS]
EXPECTED = [chat_pair(*pair) for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=(HEADER, *PAIRS), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def parquet():
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer)
    return buffer.getvalue()


def as_messages(role, text):
    return [{"role": role, "content": text}]


SAVED = {
    "plain.jsonl": JSONL,
    "MARKED.JSONL": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "western.jsonl": JSONL.encode("cp1252"),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no_ending": JSONL,
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS)[:-1] + ",]",
    "pasted.jsonl": f"```json\n// An export\n{JSONL}```\n",
    "list_first.jsonl": JSONL.replace('{"prompt"', '{"items": [1], "prompt"'),
    "wrapped.json": json.dumps({"data": ROWS}),
    "extras.jsonl": "\n".join(
        json.dumps(row | {"x": extra})
        for row, extra in zip(ROWS, [1, "a", [], {}, None, 0.5], strict=True)
    ),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": table(),
    "my file [1].csv": table(quoting=csv.QUOTE_ALL).replace("\n", "\r"),
    "plain.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "unmarked.csv": table().encode("utf-16-be"),
    "western.csv": ("sep=;\n" + table(delimiter=";")).encode("cp1252"),
    "titled.csv": table(
        [("My prompt export", "", ""), (), ("Prompt", " CHOSEN", "Rejected "), *PAIRS, ("",) * 3],
        delimiter=";",
    ).encode("utf-8-sig"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "indexed.csv": table([("", *HEADER, ""), *((n, *pair, "") for n, pair in enumerate(PAIRS))]),
    "pandas.csv": table([HEADER, *((as_messages("user", p), c, r) for p, c, r in PAIRS)]),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "plain.parquet": parquet(),
    "zipped.parquet.gz": gzip.compress(parquet()),
}


def save(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_text_stays_as_typed_however_it_is_saved(name, inspect, tmp_path):
    found = inspect(save(tmp_path, name, SAVED[name]))
    assert found.texts == EXPECTED
    assert found.rows == [1, 2, 3, 4, 5, 6]


def test_bare_json_values_stay_as_typed(inspect, tmp_path):
    text = '{"prompt": 1e3, "chosen": 1.50, "rejected": true}\n'
    text += '{"PROMPT": 1, "Chosen": 2, "rejected": 3}'
    found = inspect(save(tmp_path, "a.jsonl", text))
    assert found.texts == [chat_pair("1e3", "1.50", "true"), chat_pair("1", "2", "3")]


def test_invisible_differences_are_kept_and_reported(inspect):
    prompts = ["a\xa0b", "a\x00", "cafe\u0301", " a "]
    found = inspect([ROWS[1] | {"prompt": prompt} for prompt in prompts])
    assert found.texts == [chat_pair(prompt, "007", "7") for prompt in prompts]
    assert [note["rows"] for note in found.summary["data"]["notes"].values()] == [2, 1, 1]


def test_a_tsv_that_never_quotes(inspect, tmp_path):
    found = inspect(save(tmp_path, "a.tsv", 'prompt\tchosen\trejected\n"Hi," I said\t"a\tb\n'))
    assert found.texts == [chat_pair('"Hi," I said', '"a', "b")]


@pytest.mark.parametrize("top", ["", "Complaints\n\n", "Exported,2024-01-02\nBy,Sales\n,\n"])
def test_a_header_of_unknown_names_is_found_below_a_title(top, inspect, tmp_path):
    rows = [(f"Parcel {n}, alas, is late", ("Post", "Bills")[n % 2]) for n in range(12)]
    text = top + table([("Trouble", "Desk"), *rows[:2], (), *rows[2:]])
    assert [texts[:2] for texts in inspect(save(tmp_path, "a.csv", text)).texts] == [
        chat_pair(*row, "")[:2] for row in rows
    ]


def test_a_text_file_has_one_text_a_line(inspect, tmp_path):
    file = save(tmp_path, "a.txt", "One, two.\r\n\r\n007\n")
    assert [text[1] for text in inspect(file, "loss=sft").texts] == [
        "One, two.<|im_end|>",
        "007<|im_end|>",
    ]
    with pytest.raises(OrpoError, match="loss=sft"):
        inspect(file)


LINE = '{"prompt": "a", "chosen": "b", "rejected": "c"}\n'
HEAD = "prompt,chosen,rejected\n"
BROKEN = {
    "cut.jsonl": (LINE * 2 + LINE[:20] + "\n" + LINE, "line 3"),
    "brace.jsonl": (LINE + "\n" + LINE[:-2] + "\n" + LINE, "line 3"),
    "open.json": (f"[\n{LINE},{LINE}", "line 4"),
    "quote.csv": (HEAD + 'a,b,c\na,"b,c\na,b,c\n', "line 3"),
    "wide.csv": (HEAD + "a,b,c\nwell, a,b,c\n", "line 3.*4 cells"),
    "twice.csv": ("prompt,chosen,Chosen,rejected\na,b,c,d\n", "two columns"),
    "russian.csv": ((HEAD + "Привет,b,c\n").encode("cp1251"), r"line 2.*data\.encoding"),
    "polish.csv": (
        (HEAD + "Jak się masz?,Dziękuję; świetnie,Źle\n").encode("cp1250"),
        r"data\.encoding",
    ),
    "mixed.csv": ((HEAD + "é,b,c\n").encode() + b"\xe9,b,c\n", "line 3"),
    "empty.jsonl": ("", "empty"),
    "empty.csv": ("", "empty"),
    "header.csv": (HEAD, "no usable row"),
    "numbers.json": ("[1, 2]", "not a JSON object"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-30], "whole"),
    "cut.parquet": (parquet()[:-30], "whole"),
    "book.xlsx": (b"PK\x03\x04", "Save it as"),
    "rows.pkl": (b"\x80\x04", "Save it as"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_fault(name, inspect, tmp_path):
    content, fault = BROKEN[name]
    with pytest.raises(OrpoError, match=f"{name}.*{fault}"):
        inspect(save(tmp_path, name, content))


def test_a_named_encoding_is_used(inspect, tmp_path):
    found = inspect(save(tmp_path, "a.csv", BROKEN["russian.csv"][0]), "data.encoding=cp1251")
    assert found.texts == [chat_pair("Привет", "b", "c")]


@pytest.mark.parametrize("times", [1, 4])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.jsonl", LINE + '{"prompt": "', '"}'),
        ("a.csv", HEAD + '"', '",b,c'),
        ("a.txt", "a\n", ""),
    ],
)
def test_a_huge_row_is_refused(name, before, after, times, inspect, tmp_path):
    file = save(tmp_path, name, before + "x" * (MAX_ROW_CHARS * times + 9) + after)
    with pytest.raises(OrpoError, match=r"line 2.*over the limit"):
        inspect(file, "loss=sft")


def test_records_span_the_readers_buffers(inspect, tmp_path):
    rows = [row | {"padding": "x" * (MAX_ROW_CHARS - 999)} for row in ROWS]
    assert inspect(save(tmp_path, "a.json", json.dumps(rows, indent=1))).texts == EXPECTED


@pytest.mark.parametrize("pattern", ["", "/**/part*"])
def test_folders_and_globs_name_each_rows_file(pattern, inspect, tmp_path):
    folder = tmp_path / "data"
    (folder / "more").mkdir(parents=True)
    first = save(folder, "more/part1.csv", table([HEADER, *PAIRS[:4]]))
    second = write_jsonl(folder / "part2.jsonl", [ROWS[4], {"prompt": "x"}, ROWS[5]])
    save(folder, "README.txt", "About")
    found = inspect(f"{folder}{pattern}")
    assert found.texts == EXPECTED
    assert [(e["file"], e["row"]) for e in found.examples[3:5]] == [
        (str(first), 4),
        (str(second), 1),
    ]
    assert read_jsonl(found.run_dir / "skipped.jsonl")[0]["file"] == str(second)


def test_saved_datasets_and_their_splits(inspect, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk(tmp_path / "one [1]")
    assert inspect(tmp_path / "one [1]").texts == EXPECTED
    splits = {"test": dataset.select([0]), "train": dataset.select([3, 2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "two")
    found = inspect(tmp_path / "two", "data.eval_split=test")
    assert found.texts == [EXPECTED[3], EXPECTED[2]]
    assert found.summary["split"]["eval"] == 1
    assert inspect(tmp_path / "two", "data.split=test").texts == EXPECTED[:1]
    with pytest.raises(OrpoError, match=r"no split 'dev'\. It has: test, train"):
        inspect(tmp_path / "two", "data.split=dev")


def test_class_labels_are_read_by_name(inspect, tmp_path):
    dataset = datasets.Dataset.from_dict({"text": ["Fine.", "Dull."], "label": [1, 0]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert inspect(tmp_path / "a.parquet").texts[0] == chat_pair("Fine.", "good", "bad")


def test_a_mistyped_path_is_not_taken_for_a_hub_name(inspect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "pairs.jsonl", JSONL)
    with pytest.raises(OrpoError, match=r"no file pair\.jsonl.*Did you mean pairs\.jsonl"):
        inspect("pair.jsonl")
