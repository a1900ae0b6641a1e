"""The published tables and chart are those of the saved results."""

import json
from pathlib import Path

import pytest
from tools.figures import tables

DOCS = Path(__file__).parent.parent / "docs"


def test_the_tables_match_the_results():
    page = (DOCS / "performance.md").read_text()
    assert "<!-- table: " in page and tables.filled(page, DOCS / "results") == page


def test_the_chart_draws_every_family():
    pytest.importorskip("matplotlib")
    from tools.figures import chart

    for picture in (chart.drawn(DOCS / "results").decode(), (DOCS / "performance.svg").read_text()):
        assert all(label in picture for label, *_ in chart.FAMILIES)


def saved(folder, *results):
    rows = [
        {
            "case": {"shape": shape},
            "kernel": "ours",
            "failure": failure,
            "timing": {"microseconds": 2},
            "rate": 50,
            "peers": {"slow": {"microseconds": 8}, "fast": {"microseconds": 1}},
        }
        for shape, failure in results
    ]
    (folder / "run.json").write_text(json.dumps({"benchmark": "run", "unit": "GB/s", "results": rows}))


def test_a_table(tmp_path):
    saved(tmp_path, ("1", None), ("2", None), ("3", None))
    wish = "<!-- table: run; shape=1|3; show: us, slow rate, slow, * -->\n"
    assert tables.filled(f"{wish}\n| stale |\n\nText.\n", tmp_path) == (
        f"{wish}\n| shape | µs | slow GB/s | to slow | to the fastest |\n| --- | --- | --- | --- | --- |\n"
        "| 1 | 2.00 | 12.5 | 4.00 | 0.500 |\n| 3 | 2.00 | 12.5 | 4.00 | 0.500 |\n\nText.\n"
    )


@pytest.mark.parametrize(("failure", "message"), [("wrong", "has a failure"), (None, "has no result")])
def test_nothing_is_left_out_silently(tmp_path, failure, message):
    saved(tmp_path, ("1", failure))
    with pytest.raises(ValueError, match=message):
        tables.filled("<!-- table: run; shape=2; show: us -->\n", tmp_path)
