"""Files of texts as people save them: the same samples as a clean file, or the cause."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.samples import SampleLimits, Samples, from_request, read_samples, read_uploads
from onnxkiln_workers.samples.texts import trimmed
from tests.workers.samples.files import refusal, zipped

TEXTS = ["Good, really good", 'He said "no"; twice', "Le café coûte 5 € \u2013 c\u2019est cher"]
CLEAN = Samples("text", tuple((text,) for text in TEXTS))
LINES = "\n".join(TEXTS) + "\n"
RECORDS = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def table(header=("id", "text"), separator=",", texts=TEXTS):
    file = io.StringIO()
    rows = ([*range(len(header) - 1), text] for text in texts)
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return file.getvalue()


def read(name, content, **limits):
    data = content if isinstance(content, bytes) else content.encode()
    return read_uploads([(name, data)], SampleLimits(**limits))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encoding_and_line_ends_change_nothing(encoding, newline):
    for name, content in {"a.txt": LINES, "a.csv": table(), "a.jsonl": RECORDS}.items():
        data = content.replace("\n", newline).encode(encoding)
        assert read(name, data) == read("", data) == CLEAN


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это очень хороший фильм, советую", "cp1251"),
        ("这部电影很好看,我很喜欢", "gbk"),
        ("駅の近くに新しいパン屋ができました", "cp932"),
        ("It costs 5 €", "cp1252"),
        ("Plain words. " * 7000 + "café", "cp1252"),
        ("\x1b[1mbold\x1b[0m", "utf-8"),
    ],
    ids=range(6),
)
def test_a_code_page_is_found_from_the_text(text, encoding):
    assert read("a.txt", (text + "\n").encode(encoding)) == from_request([text])


SPELLINGS = {
    "semicolons": ("a.csv", table(separator=";")),
    "tabs": ("a.tsv", table(separator="\t")),
    "tabs in a .csv": ("a.csv", table(separator="\t")),
    "Excel's Unicode text": ("a.txt", table(separator="\t").encode("utf-16")),
    "a sep= line": ("a.csv", "sep=;\n" + table(separator=";")),
    "a sep= line with a rare separator": ("a.csv", "sep=~\n" + table(separator="~")),
    "capitals and spaces": ("A.CSV", table(("ID", " Text "))),
    "another name": ("a.csv", table(("stars", "Review Text"))),
    "text beside other texts": ("a.csv", table(("context_text", "prompt", "text"))),
    "an unnamed index": ("a.csv", table(("", "text"))),
    "a title": ("a.csv", "Reviews of May\n\n" + table()),
    "a padded title": ("a.csv", "Reviews of May;\n;\n" + table(separator=";")),
    "a title that is a column's name": ("a.csv", "Text\n" + table()),
    "a title that is a column's name, padded": ("a.csv", "Text,\n" + table()),
    "empty rows": ("a.csv", table().replace("\n", "\n,\n \n")),
    "one column": ("a.csv", table(["text"])),
    "one column without a file name": ("", table(["text"])),
    "one column with a title": ("a.csv", "Reviews, May\n" + table(["text"])),
    "one column without quotes": ("a.csv", "text\n" + LINES),
    "two files joined": ("a.csv", table(texts=TEXTS[:1]) + "\ufeff" + table(texts=TEXTS[1:])),
    "a closing fence": ("a.csv", table(["text"]) + "```\n"),
    "a fenced table": ("a.csv", f"Here it is:\n```csv\n{table()}```\n\n"),
    "fenced lines": ("a.txt", f"```\n{LINES}```"),
    "fenced records": ("a.txt", f"```json\n{RECORDS}```"),
    "a Markdown table": ("a.md", "|text|\n|---|\n" + "".join(f"|{text}|\n" for text in TEXTS)),
    "empty lines and spaces": ("a.txt", "\n\n" + LINES.replace("\n", " \n\n\t")),
    "strings": ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
    "a JSON list": ("a.json", json.dumps(TEXTS, indent=2)),
    "a list of records": ("a.jsonl", json.dumps([{"Text": text} for text in TEXTS])),
    "Notepad's suffix": ("a.jsonl.txt", RECORDS),
    "a null": ("a.jsonl", RECORDS + '{"text": null}\n\n'),
    "zipped on a Mac": ("a.zip", zipped({"d/a.csv": table(), "__MACOSX/d/._a.csv": "\0"})),
}


@pytest.mark.parametrize(("name", "content"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_gives_the_clean_samples(name, content):
    assert read(name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,text_pair\nQ,A"),
        ("a.csv", "Hypothesis;idx;Premise\nA;0;Q"),
        ("a.tsv", "idx\tSentence 1\tSentence 2\n0\tQ\tA"),
        ("a.jsonl", '{"context": "A", "question": "Q", "answer": "x"}'),
        ("a.jsonl", '["Q", "A"]'),
        ("a.json", '[["Q", "A"]]'),
    ],
)
def test_a_pair_is_in_the_models_order(name, content):
    assert read(name, content) == Samples("pairs", (("Q", "A"),)) == from_request([["Q", "A"]])


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'id,text\r\n1,"one\r\n\r\ntwo"\r\n', ["one\n\ntwo"]),
        ("a.tsv", 'text\tn\n"Great" film\t1\n"open\t0\nb\t1', ['"Great" film', '"open', "b"]),
        ("a.txt", "Question, please\nYes, or no, then", ["Question, please", "Yes, or no, then"]),
        ("a.txt", '\n"Hi", he said\n[1] a\u2028b', ['"Hi", he said', "[1] a\u2028b"]),
        ("", "BMW makes cars\nID3 tags", ["BMW makes cars", "ID3 tags"]),
        ("a.csv", "text\nQuestion, again\nb", ["Question, again", "b"]),
        ("a.json", '["Q", "A"]', ["Q", "A"]),
        ("a.tsv", 'n\ttext\n1\t"a\n2\tb\n3\tc\n4\td"\n', ['"a', "b", "c", 'd"']),
        ("a.tsv", 'text\tn\n"a\t1\nb\t2\nc"\t3\n', ['"a', "b", 'c"']),
        ("a.tsv", 'text\tn\n"a\nb"\t1\n', ["a\nb"]),
        ("a.txt", "great content, love it\nslow, dull", ["great content, love it", "slow, dull"]),
        ("a.txt", "Question, please\nYes, go on", ["Question, please", "Yes, go on"]),
        ("a.txt", "stars, review\n5, good\n1, bad", ["good", "bad"]),
    ],
)
def test_text_that_looks_like_structure_stays_text(name, content, texts):
    assert read(name, content) == from_request(texts)


@pytest.mark.parametrize("second", ["input", "context"])
def test_an_instruction_and_its_input_are_one_prompt(second):
    rows = [("Name a clay.", "", "Kaolin"), ("Translate.", "Ton", "Clay"), ("Count.", "", "1")]
    names = ("instruction", second, "output")
    records = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    cells = "\n".join(map(",".join, [names, *rows]))
    prompts = from_request(["Name a clay.", "Translate.\n\nTon", "Count."])
    assert read("a.jsonl", records) == read("a.csv", cells) == prompts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "1,great content\n0,dull", "no header .* '1,great content'"),
        ("a.csv", "good,great content\nbad,dull", "no header"),
        ("a.csv", "1,nobody\n0,dull", "no header"),
        ("a.csv", "spam,message\nham,hello\nspam,win", "Line 3 .* a label and no header"),
        ("a.csv", "good\nbad\nfine\nreview\ndull", "no header"),
        ("a.csv", "task,input\nName a clay,\nSay it,Ton", "'input' is empty in 1 of 2 rows"),
        ("a.csv", "text\na\n```\nAnything else?", "Line 3 .* fence"),
        ("a.csv", "id,text\n1,one\nand more\n2,two", "Line 3 .* line break"),
        ("a.tsv", 'text\n"a\nb\nc"', "Line 2 .* one text or several"),
        ("a.txt", "id,text\n1,a\n2,b, c", "Line 3 .* more cells"),
        ("a.txt", "", "holds no text"),
        ("a.csv", "id,text\n", "holds no text"),
        ("a.csv", "id,stars\n1,5", "no header .* 'id,stars'"),
        ("a.csv", "A fine film,1\nA dull one,0", "no header"),
        ("a.csv", "words,intent\nwho is it,question\nhello,greeting", "no header"),
        ("a.csv", "who is it,question\nwhy,question", "Line 2 .* a label and no header"),
        ("a.csv", "prompt,review\na,b", "several columns .* 'prompt', 'review'"),
        ("a.csv", "text,Text\na,b", "several columns"),
        ("a.csv", "premise,hypotesis\na,b", "no text column: it has 'premise', 'hypotesis'"),
        ("a.csv", "text,n\na,1\nb, c,2", "Line 3 .* more cells .* holds ','"),
        ("a.csv", 'text,n\na,1\n"b,2\nc,3', "Line 3 .* quote"),
        ("a.csv", "text,text_pair\na,b\nc,", "Line 3 .* half of a pair"),
        ("a.jsonl", '"a"\n\n{"text": b}', "not JSON from line 3"),
        ("a.jsonl", '"a"\n["b", "c"]', "Line 2 .* a pair among single texts"),
        ("a.jsonl", '"a"\n["b", "c", "d"]', "Line 2 .* 3 texts"),
        ("a.jsonl", '{"text": 5}', "its 'text' is a number"),
        ("a.jsonl", '{"messages": []}', "no text column: it has 'messages'"),
        ("a.jsonl", '"\\ud800"', "surrogate"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.txt", bytes(range(256)), "not text"),
        ("a.xlsx", zipped({"[Content_Types].xml": "", "xl/a.xml": ""}), "Save it as CSV"),
        ("a.csv", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as CSV"),
        ("a.txt", r"{\rtf1\ansi Good}", "a document"),
        ("a.parquet", b"PAR1\x15\x04\x15\x80\x01", "Parquet"),
        ("a.csv.gz", gzip.compress(b"text", mtime=0), "Unpack it"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.zip", zipped({"a.csv": table(), "b.csv": table()}), "'a.csv', 'b.csv'. For texts"),
    ],
)
def test_a_refusal_names_the_cause(name, content, cause):
    with refusal(cause):
        read(name, content)


@pytest.mark.parametrize(
    ("limit", "enough", "variable"),
    [
        ("count", 3, "ONNXKILN_MAX_SAMPLES\\b"),
        ("characters", len(TEXTS[2]), "Line 3 .* ONNXKILN_MAX_SAMPLE_CHARACTERS"),
        ("bytes", len(LINES.encode()), "ONNXKILN_MAX_SAMPLES_BYTES"),
    ],
)
def test_a_limit_holds_exactly_and_is_named(tmp_path, limit, enough, variable):
    (file := tmp_path / "a.txt").write_bytes(LINES.encode())
    assert read_samples(file, SampleLimits(**{limit: enough})) == CLEAN
    with refusal(variable):
        read_samples(file, SampleLimits(**{limit: enough - 1}))


def test_a_cell_may_be_as_long_as_the_limit_allows():
    assert len(read("a.csv", table(texts=["a" * 200_000]), characters=200_000)) == 1


any_text = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1)


@seeded
@given(
    st.lists(any_text.map(trimmed).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_texts_come_back_from_a_table(texts, separator, encoding):
    data = table(separator=separator, texts=texts).encode(encoding)
    assert read("a.csv", data) == from_request(texts)


@seeded
@given(
    st.sampled_from(["", "a.csv", "a.tsv", "a.jsonl", "a.png", "a.wav"]),
    st.lists(st.sampled_from([*'",;\t\n\r[]{}: 1\0é', "text", "sep=", "PK\3\4"]), max_size=20),
)
def test_any_file_is_read_or_refused(name, parts):
    try:
        assert len(read(name, "".join(parts))) > 0
    except KilnError as error:
        assert error.code == "invalid_samples"
