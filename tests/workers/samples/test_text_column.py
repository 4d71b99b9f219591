"""Naming the text column, and the account of what was read and left out."""

import pytest

from onnxkiln_workers.reporting.sample_files import how_read
from onnxkiln_workers.samples import from_request, read_uploads, require_column
from tests.workers.samples.files import grain, image_file, refusal, zipped

TWO = "title,prompt,review\nT,P,R\nt,p,r\n"


def read(name, content, column=None):
    data = content if isinstance(content, bytes) else content.encode()
    return read_uploads([(name, data)], text_column=column)


@pytest.mark.parametrize(
    ("name", "content", "column", "texts"),
    [
        ("a.csv", TWO, "review", ["R", "r"]),
        ("a.csv", TWO, " Title ", ["T", "t"]),
        ("a.csv", TWO, "review, title", [["R", "T"], ["r", "t"]]),
        ("a.zip", zipped({"a.csv": TWO}), "review", ["R", "r"]),
        ("a.csv", "text,Text\na,b", "Text", ["b"]),
        ("a.csv", 'a,b,ab,"a,b"\n1,2,3,4', "a,b", ["4"]),
        ("a.csv", "a,b,ab\n1,2,3", "a,b", [["1", "2"]]),
        ("a.csv", "May\n\nNr;What did you like most?\n1;All", "What did you like most?", ["All"]),
        ("a.csv", "Kommentar\nGut, sehr gut\n", "Kommentar", ["Gut, sehr gut"]),
        ("a.txt", "lang, words\nen, good", "words", ["good"]),
        ("a.csv", "task,input\nName a clay,\nSay it,Ton", "input", ["Ton"]),
        ("a.jsonl", '{"instruction": "Do", "input": "it", "output": "No"}', "output", ["No"]),
        ("a.jsonl", '{"instruction": "Do", "output": "No"}', "instruction,output", [["Do", "No"]]),
        ("a.csv", '1,great content\n0,"dull, long"', "2", ["great content", "dull, long"]),
        ("a.csv", "spam,message\nham,hi\nspam,win", "2", ["message", "hi", "win"]),
        ("a.csv", "sep=;\nGood, very;1\nBad, very;0", "1", ["Good, very", "Bad, very"]),
        ("a.txt", '1\t"a, b\n0\tc, d"', "2", ['"a, b', 'c, d"']),
        ("a.csv", "Good, very\nBad\nFine", "1", ["Good, very", "Bad", "Fine"]),
        ("a.tsv", "Good, very\nBad, very", "1", ["Good, very", "Bad, very"]),
        ("a.tsv", "1\tQ\tA", "2,3", [["Q", "A"]]),
    ],
)
def test_the_named_column_is_read(name, content, column, texts):
    samples = read(name, content, column)
    assert samples.texts == from_request(texts).texts
    require_column(column.strip(), samples.file)
    with refusal("Upload the file again"):
        require_column("another", samples.file)


@pytest.mark.parametrize(
    ("name", "content", "column", "cause"),
    [
        ("a.csv", TWO, None, "several columns .* --text-column"),
        ("a.csv", "1,great content\n0,dull", None, "--text-column .* its number"),
        ("a.csv", "task,input\nName a clay,\nSay it,Ton", None, "empty .* --text-column"),
        ("a.jsonl", '{"a": "b"}', None, "no text column.* --text-column"),
        ("a.txt", "review,stars\na,1\nb, c,2\nd,3", None, "Line 3 .* more cells"),
        ("a.csv", TWO, "reveiw", "no column 'reveiw': it has 'title', 'prompt', 'review'"),
        ("a.csv", TWO, "title,prompt,review", "names 3 columns"),
        ("a.csv", TWO, "review,review", "one column twice"),
        ("a.csv", "1,a\n0,b", "2,2", "one column twice"),
        ("a.csv", "a,a\n1,2", "a", "several columns named 'a'"),
        ("a.csv", "id,text\n1,a", "2", "has a header"),
        ("a.csv", "1,a\n0,b", "3", "no column 3: its rows have 2"),
        ("a.csv", "1,a\n0,b, c\n1,d", "2", "Line 2 .* does not have 2 cells"),
        ("a.csv", "May\na,1\nb,0", "1", "Line 1 .* if it is a title"),
        ("a.txt", "Nr\tKommentar\n1\tGut\n2\tSehr gut", None, "no header .* --text-column"),
        ("a.txt", "sep=;\nLand;Kommentar\nde;Gut", None, "no header .* --text-column"),
        (
            "a.txt",
            "Kommentar\nGut, sehr gut\0\nLe café est cher\ngeht so.\n",
            None,
            "Line 2 .* NUL",
        ),
        ("a.csv", "a,text\n,b", "a", "The column 'a' .* holds no text"),
        ("a.txt", "one\ntwo", "review", "no header that names 'review'"),
        ("a.jsonl", '"one"', "review", "has no fields"),
        pytest.param("a.png", image_file(grain(8, 8)), "a", "no text column", id="image"),
    ],
)
def test_an_unclear_file_or_column_is_refused_with_the_way_out(name, content, column, cause):
    with refusal(cause):
        read(name, content, column)


@pytest.mark.parametrize(
    "lines",
    [
        ["text, me later", "fine, I will"],
        ["Review | not bad", "Question | why so"],
        ["Message; call me", "Answer; not now"],
        ["Great Content, Love It", "Slow, Dull"],
    ],
)
def test_prose_in_a_txt_is_lines(lines):
    assert read("a.txt", "\n".join(lines)) == from_request(lines)


@pytest.mark.parametrize(
    "content",
    [
        "lang\treview\nen\tgood",
        "lang,review\nen,good",
        "user name, text\nan, good",
        "lang, review\nen, good\nen, good",
        "label, review\npos, good",
        "Star Rating;Review Text\n5;good",
        "| lang | review |\n| --- | --- |\n| en | good |",
    ],
)
def test_an_export_in_a_txt_is_a_table(content):
    assert set(read("a.txt", content).texts) == {("good",)}


def test_the_account_of_a_numbered_column_says_that_the_first_row_is_a_sample():
    assert "from column 2, with no row as a header" in how_read(read("a.csv", "1,a", "2").file)


def test_the_texts_column_is_not_also_their_label():
    assert read("a.csv", "source,target\nTon,clay", "target").labels == ()


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.txt", "a\n\nb\n", ""),
        ("a.txt", "```\na\n```", "2 rows were left out: 2 of Markdown, such as a code fence."),
        (
            "a.csv",
            "sep=;\nText;n\na;1\n;\n",
            "The texts were read from the column 'Text'. No row was left out.",
        ),
        (
            "a.csv",
            "May\nid,review\n1,a\n2,\nid,review\n3,b\n4,\n",
            "The texts were read from the column 'review'. 4 rows were left out: 2 without text, "
            "1 above the header, 1 that repeated the header.",
        ),
        (
            "a.jsonl",
            '{"question": "a", "context": "b"}\nnull',
            "The texts were read from the columns 'question' and 'context'. 1 row was left out: "
            "1 without text.",
        ),
    ],
)
def test_the_account_names_the_column_and_each_row_that_was_left_out(name, content, told):
    assert how_read(read(name, content).file) == told
