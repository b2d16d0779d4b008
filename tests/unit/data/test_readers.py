import bz2
import csv
import gzip
import io
import json
import lzma
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.data.helpers import documents, prose
from torchtitan_like.data.readers import tables, text
from torchtitan_like.data.readers.find import find_files
from torchtitan_like.errors import UserError

TEXTS = ['One, "two"; three', "Größe\n日本語 \u2028👩‍💻", "007"]


def as_csv(texts, delimiter=","):
    out = io.StringIO()
    table = [("id", "text"), *enumerate(texts)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(table)
    return out.getvalue()


CLEAN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.jsonl": "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    "a.json": json.dumps([{"id": 1, "text": t} for t in TEXTS], indent=2) + "\n",
    "a.csv": as_csv(TEXTS),
}
PACKERS = {"gz": gzip.compress, "zst": text.zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
SAVED = {
    "clean": str.encode,
    "bom": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "utf-16": lambda s: s.encode("utf-16"),
    "utf-16-be": lambda s: ("\ufeff" + s).encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "no final newline": lambda s: s[:-1].encode(),
} | {
    kind: lambda s, pack=pack: pack(s[:9].encode()) + pack(s[9:].encode())  # joined with cat
    for kind, pack in PACKERS.items()
}


def read(folder, name, content, field=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return documents(folder / name, field)


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(tmp_path, how):
    for name, clean in CLEAN.items():
        saved_as = f"my {name.upper()}" + (f".{how}" if how in PACKERS else "")
        assert read(tmp_path, saved_as, SAVED[how](clean)) == ([clean] if "txt" in name else TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", as_csv(TEXTS, ";")),
        ("a.tsv", as_csv(TEXTS, "\t")),
        ("a.csv", "sep=;\n" + as_csv(TEXTS, ";")),
        ("a.csv", "My export,\n\n" + as_csv(TEXTS) + "\n\n"),
        ("a.csv", as_csv(TEXTS).replace("id,text", "ID,Text ")),
        ("a.csv", as_csv(TEXTS[:1]) + "\ufeff" + as_csv(TEXTS[1:])),
        ("a.csv", f'Text\nOne, "two"; three\n"{TEXTS[1]}"\n007'),
        ("a.json", CLEAN["a.jsonl"]),
        ("a.json", json.dumps(TEXTS)),
        ("a.jsonl", CLEAN["a.jsonl"].replace("}\n", "}\n \n\ufeff").replace('"text"', '"TEXT"')),
        ("a.jsonl", "".join(json.dumps({"Text": 1, "text": t}, indent=1) for t in TEXTS)),
    ],
    ids=range(11),
)
def test_other_layouts(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "My export\nid,text\n1,a\n", "above the header, line 2: 'My export'"),
        ("a.jsonl", "", "has no records"),
        ("a.txt", CLEAN["a.jsonl"], "looks like JSON Lines"),
    ],
    ids=range(3),
)
def test_what_is_passed_over_is_said(tmp_path, said, name, content, warning):
    read(tmp_path, name, content)
    assert warning in said.text


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")), max_size=5),
    st.integers(4, 40),
    st.booleans(),
)
def test_records_survive_any_block_size(tmp_path_factory, texts, block, escape):
    folder = tmp_path_factory.mktemp("blocks")
    records = [{"n": [-1.5e10, None, True], "text": t} for t in texts]
    lines = "\r\n".join(json.dumps(record, ensure_ascii=escape) for record in records)
    with mock.patch.object(text, "_BLOCK_BYTES", block):
        assert read(folder, "a.jsonl", lines) == texts
        assert read(folder, "a.json", json.dumps(records, ensure_ascii=escape)) == texts
        table = read(folder, "a.csv", as_csv(texts).replace("\n", "\r\n").encode("utf-16"))
        assert table == texts


GOOD = b'{"text": "fine"}\n' * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "open\n' + GOOD, "line 4: .*not valid JSON"),
        ("a.jsonl", GOOD + b'{"text": "a"\n' + GOOD, "line 4: .*not valid JSON"),
        ("a.jsonl", GOOD + b'{"text": "cu', "line 4: .*cut off"),
        ("a.jsonl", GOOD + b'\n{"txt": "a"}', "line 5: .*no field 'text', only 'txt'"),
        ("a.jsonl", GOOD + b'{"text": ["a"]}', "line 4: .*not text"),
        ("a.jsonl", GOOD + b'{"text": "a", "text": "b"}', "line 4: 2 fields"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 4: .*surrogate"),
        ("a.jsonl", GOOD + b"12", "line 4: .*no object"),
        ("a.jsonl", GOOD + b'{"a":' * 100_000, "line 4: .*nested too deeply"),
        ("a.jsonl", b'["a"]\n["b"]', "line 2: .*after the array"),
        ("a.json", b'[\n"a",\n"b"', "line 3: .*cut off"),
        ("a.json", b'[\n"a"\n"b"]', "line 3: .*comma"),
        ("a.txt", GOOD + b"caf\xe9 au lait", "line 4: byte 0xE9 is not valid UTF-8"),
        ("a.txt", b"a\r\n" * 40 + "é".encode()[:1], "line 41: byte 0xC3"),
        ("a.txt", "some text".encode("utf-16-le"), "Save text as UTF-8"),
        ("a.txt", b"PK\3\4\x14\0..", "zip or tar"),
        ("a.csv", b"id,kind,body\n1,text,hello\n", "line 1: .*only 'id', 'kind', 'body'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells"),
        ("a.csv", b"id,text\n1,a\nb\n", "line 3: the row has 1 cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote"),
    ],
    ids=range(20),
)
@pytest.mark.parametrize("block", [32, 2**18])
def test_bad_input_is_named_by_file_and_line(tmp_path, monkeypatch, name, content, message, block):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("kind", PACKERS)
def test_a_cut_off_archive(tmp_path, kind):
    packed = PACKERS[kind](prose(5000).encode())
    for keep in (len(packed) // 2, len(packed) - 1):
        with pytest.raises(UserError, match=rf"a\.txt\.{kind}, line \d+ .*cut off"):
            read(tmp_path, f"a.txt.{kind}", packed[:keep])


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.jsonl", '"a"\n"', "x"), ("a.csv", "text\n", "x"), ("a.csv", 'text\n"', "x\n")],
)
def test_a_record_over_the_limit_is_refused_unread(tmp_path, monkeypatch, name, start, filler):
    monkeypatch.setattr(text, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr(text, "_BLOCK_BYTES", 100)
    with pytest.raises(UserError, match=r"line 2: .*limit of 1,000"):
        read(tmp_path, name, (start + filler * 5000).encode() + b"\xff")


def test_parquet(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"Body": [*TEXTS, None], "raw": [b"a", b"b", b"\xff", b""]})
    parquet.write_table(table, path, row_group_size=2)
    assert documents(path, "body") == [*TEXTS, ""]
    with pytest.raises(UserError, match=r"a\.parquet, row 3: .*UTF-8"):
        documents(path, "raw")
    with pytest.raises(UserError, match="no field 'text', only 'Body', 'raw'"):
        documents(path)
    with pytest.raises(UserError, match=r"a\.parquet: the file is cut off"):
        read(tmp_path, "a.parquet", path.read_bytes()[:-9])


def test_folders_and_globs(tmp_path):
    names = ["a[1].txt", "b/c.jsonl", "b/d.txt", "README.md", ".git/config"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (tmp_path / "b/up").symlink_to(tmp_path)
    data = [tmp_path / name for name in names[:3]]
    found = find_files([str(tmp_path), str(data[0])], "test")
    assert found.files == data
    for skipped in (".git", "README.md", "logo.png", "already listed"):
        assert skipped in " ".join(found.notes)
    assert find_files([f"{tmp_path}/**/*.txt"], "test").files == [data[0], data[2]]
    with pytest.raises(UserError, match=r"key: no file .*Did you mean d\.txt"):
        find_files([f"{tmp_path}/b/d.text"], "key")


@pytest.mark.parametrize(
    ("rows", "warned"),
    [
        ('1\t"open quote\n2\tsecond\n3\tsize 5"\n', True),
        ('1\t"two lines,\nproperly quoted"\n2\tsecond\n', False),
    ],
)
def test_a_quote_that_takes_in_tsv_rows_is_reported(tmp_path, rows, warned):
    with mock.patch.object(tables.log, "warning") as warning:
        list(tables.csv_documents(tmp_path / "a.tsv", iter([f"id\ttext\n{rows}"]), "text"))
    assert ["a.tsv, line 2" in call.args[0] for call in warning.mock_calls] == [True] * warned
