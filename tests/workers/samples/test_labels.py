"""Labels and transcripts, in the forms in which people have them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxkiln_workers.samples import (
    Labels,
    from_request,
    id_of,
    load,
    read_uploads,
    require_labels,
    save,
)
from tests.workers.samples.files import audio_file, grain, image_file, refusal, tone, zipped

WAV, PNG = audio_file(tone(seconds=0.01)), image_file(grain(2, 2))
CLIPS = {"clips/a.wav": WAV, "clips/b.wav": WAV, "clips/c.wav": WAV}
SAID = ("Hello, there", "Café", "")


def read(files):
    return read_uploads([(n, d if isinstance(d, bytes) else d.encode()) for n, d in files.items()])


def lines(*records):
    return "\n".join(map(json.dumps, records))


TABLES = {
    "a.csv": "text,label\ngood,1\n,0\nso so,\nbad,0",
    "semicolons.csv": "Reviews\n\nLABEL ; Text\n 1 ;good\n;so so\n0;bad\n",
    "short row.tsv": "text\tlabel\ngood\t1\nso so\nbad\t0",
    "others.csv": "score,text,predicted_label,label\n5,good,0,1\n3,so so,0,\n1,bad,1,0",
    "a.jsonl": lines({"text": "good", "label": 1}, "so so", {"Label": "0", "text": "bad"}),
    "a.json": '[{"text": "good", "label": 1}, {"text": "so so", "label": null},'
    '{"text": "bad", "label": 0}]',
}


@pytest.mark.parametrize("name", TABLES)
def test_each_label_stays_with_its_text(name):
    samples = read({name: TABLES[name]})
    assert samples.texts == (("good",), ("so so",), ("bad",))
    assert samples.labels == (Labels("labels", "the column 'label'", ("1", "", "0")),)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("premise,hypothesis,gold_label\nA,B,neutral", [("neutral",)]),
        ("text,label,label_text\nA,1,joy", [("joy",), ("1",)]),
        ("review,Sentiment\nA,good", [("good",)]),
        ("text,topic_label\nA,sport", [("sport",)]),
        (
            lines({"text": "A", "labels": ["é", 2]}, {"text": "B", "labels": []}),
            [('["é", 2]', "[]")],
        ),
        (lines({"text": "A", "label": True}, {"text": "B", "label": "\ud800"}), [("true", "?")]),
        ("text,label\nA,\nB,", []),
    ],
)
def test_every_column_that_may_be_the_label_is_kept(content, columns):
    assert [labels.values for labels in read({"a": content}).labels] == columns


TRANSCRIPTS = {
    "an audio folder": {
        "metadata.csv": 'file_name,transcription\nclips/b.wav,Café\n./clips/a.wav,"Hello, there"'
    },
    "from Excel": {
        "clips/metadata.csv": "File Name;Text\r\nA.WAV;Hello, there\r\nb.wav;Café".encode("utf-16")
    },
    "JSON Lines": {
        "metadata.jsonl": lines(
            {"file_name": "clips\\a.wav", "text": SAID[0]}, {"file_name": "b.wav", "text": SAID[1]}
        )
    },
    "NeMo": {
        "manifest.json": lines(
            *(
                {"audio_filepath": f"/data/clips/{n}.wav", "text": t}
                for n, t in zip("ab", SAID, strict=False)
            )
        )
    },
    "Common Voice": {
        "test.tsv": "id\tpath\tsentence\n7\ta.wav\tHello, there\n7\tb.wav\tCafé\n7\tz.wav\tNo"
    },
    "LJSpeech": {"metadata.csv": 'a|"Hello" 2|Hello, there\nb|Café|Café', "README.txt": "On this"},
    "LibriSpeech": {"clips/1-2.trans.txt": "a Hello, there\nb Café\n"},
    "no header": {"list.csv": '"a.wav","Hello, there"\nb.wav, Café'},
    "a mapping": {"texts.json": json.dumps({"a.wav": SAID[0], "b": SAID[1]})},
    "beside each": {
        "clips/a.txt": "Hello,\r\nthere\r\n",
        "clips/b.wav.txt": "Café".encode("utf-8-sig"),
        "clips/c.txt": "",
    },
}


@pytest.mark.parametrize("files", TRANSCRIPTS.values(), ids=TRANSCRIPTS)
def test_each_transcript_finds_its_clip(files):
    samples = read(CLIPS | files)
    assert (samples.labels[0].kind, samples.labels[0].values) == ("transcripts", SAID)
    assert not samples.unread


def test_a_name_that_fits_two_files_or_another_folder_labels_none():
    images = {"cat/1.png": PNG, "dog/1.png": PNG, "dog/2.png": PNG}
    table = "file_name,label\n1.png,x\ncat/2.png,y\ndog/1.png,z"
    assert read(images | {"metadata.csv": table}).labels[0].values == ("", "z", "")


def test_a_class_is_an_images_folder_or_its_top_folder():
    images = {"pets/train/cat/a.png": PNG, "pets/test/dog/b.png": PNG, "pets/c.png": PNG}
    samples = read({"pets.zip": zipped(images)})
    assert [each.values for each in samples.labels] == [("", "dog", "cat"), ("", "test", "train")]
    assert not read({"all/a.png": PNG, "all/b.png": PNG}).labels


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.csv", "file_name,speaker\na.wav,Ann", "gives none of the files a label"),
        ("metadata.csv", "file_name,text\nz.wav,Hello", "gives none of the files a label"),
        ("metadata.csv", "file_name,text\nb.wav,Yes\na.wav,Hello, there", "more cells than"),
        ("metadata.csv", "a.wav,3.2,Hello", "several columns and no header"),
        ("metadata.jsonl", '{"file_name": ', "is not JSON"),
        ("metadata.parquet", b"PAR1\0\xff\xfe\x81\0\0\x01", "as JSON Lines"),
    ],
)
def test_a_table_that_gives_no_labels_refuses_only_a_bound(name, content, cause):
    samples = read({"a.wav": WAV, "b.wav": WAV, name: content})
    assert (len(samples), samples.labels) == (2, ())
    assert cause in samples.unread[0]
    require_labels({"label_agreement": 1}, samples)
    with refusal(f"max_score_drop needs samples with labels.*{cause}"):
        require_labels({"max_score_drop": 0}, samples)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.sampled_from(["a.txt", "m.txt", "m.csv", "m.jsonl"]),
    st.lists(st.sampled_from([*'ab,;|"\t\n{}[]: \0/.', "a.wav", "path", "text", '"text"'])),
)
def test_no_file_beside_the_clips_refuses_them(name, parts):
    assert read({"a.wav": WAV, "b.wav": WAV, name: "".join(parts)}).packed()


def test_labels_are_stored_and_change_the_id(tmp_path):
    tables = ("text\nA\nB", "text,label\nA,0\nB,1", "text,label\nA,1\nB,0")
    plain, *labelled = (read({"a.csv": table}) for table in tables)
    assert plain.packed() == from_request(["A", "B"]).packed()
    assert len({id_of(each.packed()) for each in (plain, *labelled)}) == 3
    for samples in (*labelled, read({"a.wav": WAV, "x.csv": "no"})):
        save(samples, tmp_path / "a.zip")
        assert load(tmp_path / "a.zip") == samples
