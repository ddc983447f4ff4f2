"""The same documents give the same tokens in every wrapping."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from test_text_files import BYTES, opened, read, write, zstd

from common.support.errors import UserError
from common.text.chat.dataset import open_instructions
from common.text.chat.template import with_template
from common.text.readers import fields, textfile
from common.text.readers.csv_records import csv_records
from common.text.request import DataRequest

DOCUMENTS = [f' Loaf {i}; rye, "dark" | naïve\tcrust.\nSold by noon.' for i in range(130)]
EXPECTED = "<EOT>".join(DOCUMENTS)
RECORDS = [{"id": i, "day": "2021-03-04", "text": text} for i, text in enumerate(DOCUMENTS)]
ROWS = [list(record.values()) for record in RECORDS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
LABELS = [f"row {i}" for i in range(len(ROWS))]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def sheet(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def table(writer, records=RECORDS):
    data = pa.Table.from_pylist(records)
    with writer(sink := io.BytesIO(), data.schema) as out:
        out.write_table(data, 50)
    return sink.getvalue()


WRAPPINGS = {
    "a.jsonl": lines(RECORDS),
    "no-ending": lines(RECORDS),
    "objects.json": json.dumps(RECORDS, indent=2).encode(),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "wrapped.json": json.dumps({"version": 3, "data": RECORDS}).encode(),
    "other-name.jsonl": lines({"id": f"a{i}", "Body": text} for i, text in enumerate(DOCUMENTS)),
    "only-prose.csv": sheet([["n", "day", "review"], *ROWS]),
    "indexed.csv": sheet([["", "day", "review"], *ROWS]),
    "numbered-fields.json": lines(dict(enumerate(row)) for row in ROWS),
    "a.csv": sheet([["id", "day", "text"], *ROWS]),
    "a.tsv": sheet([["id", "day", "text"], *ROWS], "\t"),
    "one-column.csv": sheet([["text"], *([text] for text in DOCUMENTS)]),
    "excel.csv": b"\xef\xbb\xbfsep=;\r\n"
    + sheet([["Bread, 2021", "", ""], [], ["Id", "Day", " Text "], ["", "", ""], *ROWS], ";"),
    "joined.csv": sheet([["id", "day", "text"], *ROWS[:9], ["id", "day", "text"], *ROWS[9:]]),
    # The layouts of pandas' to_json, and a data set's to_dict.
    "split.json": json.dumps({"columns": list(COLUMNS), "index": LABELS, "data": ROWS}).encode(),
    "values.json": json.dumps(ROWS).encode(),
    "index.json": json.dumps(dict(enumerate(RECORDS))).encode(),
    "named-index.json": json.dumps(dict(zip(LABELS, RECORDS, strict=True))).encode(),
    "columns.json": json.dumps({k: dict(enumerate(v)) for k, v in COLUMNS.items()}).encode(),
    "series.json": json.dumps(dict(enumerate(DOCUMENTS))).encode(),
    "lists.json": json.dumps(COLUMNS).encode(),
    "a.parquet": table(pq.ParquetWriter),
    "file.arrow": table(pa.ipc.new_file),
    "stream.arrow": table(pa.ipc.new_stream),
}
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": zstd,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
}


@pytest.mark.parametrize("name", WRAPPINGS)
def test_every_wrapping_gives_the_same_documents(name):
    for ending, pack in PACKERS.items():
        assert read(write(name + ending, pack(WRAPPINGS[name]))) == EXPECTED
    assert opened(name).fingerprint == opened(write("b.jsonl", lines(RECORDS))).fingerprint


@pytest.mark.parametrize("name", ["a.jsonl", "objects.json", "strings.json", "a.csv"])
def test_records_may_span_blocks(name, monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK_BYTES", 7)
    assert read(write(name, WRAPPINGS[name])) == EXPECTED


def test_tables_that_quote_little():
    assert (
        read(write("a.tsv", 'id\ttext\n1\t"Go," she said.\n2\tNo.\n')) == '"Go," she said.<EOT>No.'
    )
    assert read(write("a.csv", "text\nOne, two.\nThree, four.\n")) == "One, two.<EOT>Three, four."


def test_the_report_names_the_field_and_counts_rows_without_text():
    write("a.jsonl", lines([{"content": None}, {"content": "Rye."}, {}, {"content": " "}]))
    for _ in range(2):  # from the cache too
        notes = " ".join(opened("a.jsonl").notes)
        assert "'content'" in notes and "passed over 3 row" in notes
    assert read("a.jsonl") == "Rye."


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_several_fields_must_be_named(name):
    records = [{"ask": "Which loaf is it?", "reply": "The dark one.", "meta": {"by": "Ann"}}]
    write(name, lines(records) if name == "a.jsonl" else table(pq.ParquetWriter, records))
    with pytest.raises(UserError, match=r"ask, reply, meta.*--text-field ask reply"):
        read(name)
    with pytest.raises(UserError, match=r"no field answer\. Its fields are ask"):
        read(name, text_field=["answer"])
    assert read(name, text_field=["Reply", "ask"]) == "The dark one.\nWhich loaf is it?"
    assert read(name, text_field=["meta.by"]) == "Ann"


def test_a_conversation_is_a_document():
    turns = [("user", "Rye?"), ("assistant", "Sold out.")]
    chats = [{"messages": [{"role": who, "content": what} for who, what in turns]}]
    write("a.jsonl", lines(chats))
    write("b.parquet", table(pq.ParquetWriter, chats))
    write("c.jsonl", lines([{"conversations": [{"from": w, "value": v} for w, v in turns]}]))
    expected = "<EOT>".join(["user: Rye?\nassistant: Sold out."] * 5)
    write("d.jsonl", lines([chats[0]["messages"]] * 2))
    assert read("a.jsonl", "b.parquet", "c.jsonl", "d.jsonl") == expected


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_long_records_are_read_up_to_the_limit(name, monkeypatch):
    def save(text):
        if name == "a.csv":
            return write(name, sheet([["text"], [text]]))
        records = [{"text": text}]
        return write(
            name, lines(records) if name == "a.jsonl" else table(pq.ParquetWriter, records)
        )

    monkeypatch.setattr(fields, "MAX_RECORD_CHARS", 200_000)
    monkeypatch.setattr(textfile, "BLOCK_BYTES", 10_000)
    assert len(opened(save("rye " * 40_000)).tokens) == 160_000  # over csv's own limit
    with pytest.raises(UserError, match="record of over 200,000 characters"):
        read(save("rye " * 60_000))


def test_a_data_sets_folder_gives_its_training_split_alone():
    write("d/README.md", "A card.")
    write("d/dataset_info.json", '{"description": "All about bread."}')
    write("d/figures.csv", "day,sold\n1,2\n")
    write("d/data/train-0.parquet", WRAPPINGS["a.parquet"])
    write("d/data/test-0.parquet", table(pq.ParquetWriter, [{"text": "Held out."}]))
    assert read("d") == EXPECTED
    notes = " ".join(opened("d").notes)
    assert all(name in notes for name in ("README.md", "test-0.parquet", "figures.csv"))
    with pytest.raises(UserError, match="no obvious text field"):
        read("d/figures.csv")
    write("prose/README.md", "Part of it.")
    assert read("prose") == "Part of it."


CELL = st.lists(st.sampled_from(["7", "a b", "story", "text", *',;|\t"\n ']), max_size=6).map(
    "".join
)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", [["id", "review"], ["", "review"], ["text", "genre"]])
@example([("1", "It opened in\n1850, in May."), ("2", "a\n3\tb"), ("3", "c\n4;d"), ("4", "e\n5|f")])
@example([("story", "question"), ("text", "Once upon a time.")])
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5))
def test_what_the_csv_module_wrote_is_read_as_it_reads_it(header, delimiter, rows):
    text = sheet([header, *rows], delimiter).decode().replace("\r\n", "\n")
    theirs = csv.DictReader(io.StringIO(text), delimiter=delimiter)
    filled = [row for row in theirs if "".join(row.values()).strip()]
    ours = csv_records([text], "a.csv", ".csv", (), DataRequest.reader)
    assert list(ours) == [{name: row[name] for name in header if name} for row in filled]


def test_a_row_of_data_is_not_taken_for_the_header():
    write("a.csv", "sentence,kind\nIs the tide in?,question\nOnce there was a boat.,story\n")
    assert read("a.csv") == "Is the tide in?<EOT>Once there was a boat."
    with pytest.raises(UserError, match=r"fields are sentence, kind.*--prompt-field"):
        open_instructions(DataRequest(instructions=["a.csv"]), with_template(BYTES), 64)


def test_merged_headings_above_the_header_are_left_out():
    assert read(write("a.csv", "Post,,Votes\nid,text,up\n1,A calm sea.,4\n")) == "A calm sea."


def test_no_other_columns_type_matters():
    far, fine = pa.array([2**31 - 1], pa.date32()), pa.array([10**18 + 1], pa.timestamp("ns"))
    turn = pa.StructArray.from_arrays([["user"], ["Rye?"], far], ["role", "content", "sent"])
    columns = {"due": far, "at": fine, "messages": pa.ListArray.from_arrays([0, 1], turn)}
    pq.write_table(pa.table(columns | {"last": turn}), "a.parquet")
    assert read("a.parquet") == "user: Rye?"
    assert read("a.parquet", text_field=["last.content"]) == "Rye?"
    with pytest.raises(UserError, match="no text in the field 'due'"):
        read("a.parquet", text_field=["due"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_of_ids_gives_a_document_a_row(name):
    def save(rows):
        records = [{"input_ids": r, "attention_mask": [int(i != 0) for i in r]} for r in rows]
        return write(name, lines(records) if "json" in name else table(pq.ParquetWriter, records))

    assert opened(save([[5, 6, 0], [7, 256], [8]])).tokens.tolist() == [5, 6, 256, 7, 256, 8]
    with pytest.raises(UserError, match="holds the id 65,541"):
        opened(save([[5, 2**16 + 5]]))


def test_a_named_field_is_used_or_refused():
    assert read(write("a.json", WRAPPINGS["split.json"]), text_field=["day"]).startswith("2021")
    assert read(write("b.json", json.dumps([["a", "b"]])), text_field=["1"]) == "b"
    for names in ([], [write("a.txt", "text\nRye.")], [write("c.json", WRAPPINGS["strings.json"])]):
        with pytest.raises(UserError, match="--text-field day names a field"):
            read(*names, text_field=["day"])
    assert "read all of a.txt" in " ".join(opened("a.json", "a.txt", text_field=["day"]).notes)


@pytest.mark.parametrize("name", ["split.json", "columns.json", "index.json"])
def test_a_whole_table_is_not_taken_for_one_line_of_records(name):
    with pytest.raises(UserError, match=r"whole table.*ends in \.json"):
        read(write("a.jsonl", WRAPPINGS[name]))


def test_a_table_with_a_missing_cell_is_still_a_table():
    by_column = {"label": {"0": "sea"}, "text": {"0": "One.", "1": "Two."}}
    by_row = {"columns": ["text", "label"], "data": [["One.", "sea"], ["Two."]]}
    for layout in (by_column, by_row):
        assert read(write("a.json", json.dumps(layout))) == "One.<EOT>Two."
