import json
import re
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.check import config

SAMPLES = Path(__file__).parent / "version_1"
TEXT = (SAMPLES / "timing-matrix.json").read_text()
TIMING = config.Config(7, 0, 0.001, 0.01, 99.5, timing_warmups=1, timing_trials=4)


def read(tmp_path, data, check="timing-matrix"):
    (tmp_path / "c.json").write_bytes(data)
    return config.Config(**config.read(tmp_path / "c.json", check))


def test_version_1_of_the_sanitizers_config():
    found = config.Config(**config.read(SAMPLES / "compute-sanitizer.json", "compute-sanitizer"))
    assert found == config.Config(
        7, graph_replays=3, graph_warmups=2, tool_timeout_seconds=90, print_limit=25
    )


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(dict(reversed(json.loads(TEXT).items()))).encode(),
        TEXT.replace("0.001", "1E-3").replace(": 4", ": 4.0").encode(),
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF", "reordered", "numbers"],
)
def test_forms_that_read_the_same(tmp_path, data):
    assert read(tmp_path, data) == TIMING


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"timing_trails": 3}', "unknown key 'timing_trails'. Did you mean 'timing_trials'?"),
        ('{"print_limit": 3}', "'print_limit' is a key of compute-sanitizer"),
        ('{"seed": "7"}', 'seed must be an integer from 0 to 9223372036854775807, not "7"'),
        ('{"seed": true}', "not true"),
        ('{"timing_trials": 2.5}', "timing_trials must be an integer"),
        ('{"timing_trials": 0}', "from 1 to"),
        ('{"atol": NaN}', "atol must be a number, zero or more, not NaN"),
        ('{"rtol": 1e999}', "rtol must be"),
        ('{"min_percent_within_tolerance": 0.99}', "a percentage"),
        ('{"schema_version": 2, "new": 1}', "schema_version 2 is newer"),
        ('{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ('{"seed": 1,}', "is not JSON"),
        ('// mine\n{"seed": 1}', "no comments"),
        (" \n", "is empty"),
        ("[]", "one JSON object"),
    ],
)
def test_faults_are_named(tmp_path, text, cause):
    with pytest.raises(tw.ArgumentError, match=re.escape(cause)):
        read(tmp_path, text.encode())


@pytest.mark.parametrize("check", config.KEYS)
def test_what_is_written_reads_back(tmp_path, check):
    assert read(
        tmp_path, json.dumps(config.document(config.Config(5), check)).encode(), check
    ) == config.Config(5)


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "check.md").read_text()
    assert [key for key in config.ALL_KEYS if f"`{key}`" not in manual] == []
