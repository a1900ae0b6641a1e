"""The record's format. Every release must open the files in `records_v1`, so never edit them."""

import json
import shutil
from pathlib import Path

import pytest

from tilewright.runtime import records
from tilewright.runtime.records import Key, Record, Trial

SAMPLES = Path(__file__).parent / "records_v1"
SAMPLE = Record(
    Key(
        "Sample GPU, sm_90a, 132 SMs", "mine.scale", "x=float32[8192], out=float32[8192]", "0123456789abcdef"
    ),
    "x=float32[5000], out=float32[5000]",
    "warps=4, width=1024",
    {
        "warps=4, width=1024": Trial("timed", 2.51),
        "warps=4, width=512": Trial("timed", 3.25),
        "warps=8, width=1024": Trial("timed", 2.5),
        "warps=8, width=512": Trial("wrong", None, "it changed 4 bytes outside its outputs"),
        "warps=1, width=8192": Trial("spills", None, "96 bytes a thread"),
        "warps=1, width=65536": Trial("refused", None, "this tile does not fit in registers"),
        "warps=2, width=512": Trial("crashed", None, "its process ended with status 1"),
        "warps=2, width=1024": Trial("hung", None, "it had not finished after 10 s"),
        "warps=16, width=1024": Trial(),
    },
)


@pytest.fixture
def path(folder):
    shutil.copytree(SAMPLES, folder)
    (path,) = folder.rglob("*.json")
    return path


def test_version_1_is_found_and_read(path):
    assert records.find(SAMPLE.key) == SAMPLE
    assert SAMPLE.ranking() == ["warps=4, width=1024", "warps=8, width=1024", "warps=4, width=512"]
    for name in Key._fields:
        assert records.find(SAMPLE.key._replace(**{name: "another"})) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editors_copy_reads_alike(path, encoding):
    path.write_text(path.read_text().replace("{", '{"note": "é", ', 1), encoding, newline="\r\n")
    assert records.find(SAMPLE.key) == SAMPLE


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"version": 1', '"version": "1"', "\"version\" cannot be '1'"),
        ('"version": 1', '"version": 0', "no version 0"),
        ("tilewright tuning", "other", '"format" is not'),
        ('"example"', '"sample"', '"example" is missing'),
        ('"winner": "warps=4', '"winner": "warps=2', "not among the trials that were timed"),
        ('"winner"', '"winner": null, "winner"', "'winner' is given twice"),
        ("2.51", "NaN", "cannot have taken nan"),
        ("2.51", "2,51", r"line \d+"),
        ('"hung"', '"stuck"', "unknown verdict"),
        ("Sample GPU", "Other GPU", "another device"),
    ],
)
def test_damage_is_named(path, old, new, reason):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(records.DamagedRecord, match=f"{path.name} is damaged: .*{reason}"):
        records.find(SAMPLE.key)


def test_no_part_of_a_file_passes_for_a_record(path):
    data = path.read_bytes().rstrip()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(records.DamagedRecord):
            records.find(SAMPLE.key)


def test_a_newer_version_is_not_taken_for_damage(path):
    path.write_text(json.dumps({"format": "tilewright tuning", "version": 2}))
    with pytest.raises(records.NewerRecord, match="has version 2, and this release reads up to 1"):
        records.find(SAMPLE.key)


def test_a_kernels_name_cannot_leave_the_folder(folder):
    for name in ("..", "../x", "/x", ""):
        assert records.path_of(SAMPLE.key._replace(kernel=name)).resolve().parent.parent == folder.resolve()
