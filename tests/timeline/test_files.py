import json
import os
import shutil
import subprocess

import pytest
import torch

from tilewright import timeline
from tilewright.cli import main
from tilewright.kernels.matmul import matmul
from tilewright.passes.instrument import Site
from tilewright.timeline import page
from tilewright.timeline.spans import Call, Span, Track


def test_the_trace_has_every_span_on_a_named_thread(tmp_path):
    a = torch.randn(256, 256).bfloat16()
    with timeline.record(4, tmp_path) as recorded:
        matmul.on("sim:sm_90a")(a, a, torch.empty_like(a))
        matmul.on("sim")(a, a, torch.empty_like(a))
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    threads = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["name"] == "thread_name"}
    assert len({thread for _, thread in threads}) == len(threads)
    for process, call in enumerate(recorded.calls, 1):
        slices = [x for x in events if x["ph"] == "X" and x["pid"] == process]
        assert sorted((threads[process, x["tid"]], x["name"], x["dur"]) for x in slices) == sorted(
            (f"SM {x.place} {x.role}", s.site.name, s.end - s.start) for x in call.tracks for s in x.spans
        )


def test_blocks_that_share_an_sm_get_rows_of_their_own():
    site, times = Site("tile", "tile", "main", None), [(0, 5), (1, 3), (3, 9), (6, 7)]
    tracks = [Track(0, "main", i, a, b, 0, [Span(site, a, b, i)]) for i, (a, b) in enumerate(times)]
    rows = Call("k", "sm_90a", "ns", "SM", tracks, 0).rows()
    assert [[track.block for track in row.tracks] for row in rows] == [[0, 3], [1, 2]]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_page_and_shows_names_as_text(tmp_path):
    role = "</script><img src=x>"
    track = Track(0, role, 0, 0, 8, 2, [Span(Site("tile", "tile", role, None), 0, 8, 0)])
    (tmp_path / "page.html").write_text(page.render([Call("<i>k", "sim", "steps", "SM", [track], 0)], 1, []))
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert "&lt;/script&gt;&lt;img src=x&gt; waits 25.0% of its time" in shown
    assert "&lt;i&gt;k on sim: 8 steps on 1 SM</h1>" in shown and "<img" not in shown
    assert 'aria-label="Swimlanes" width="' in shown


@pytest.mark.parametrize(("flags", "level"), [(["--timeline"], 1), (["--enable-chip-swimlane", "4"], 4)])
def test_bench_records_each_kernel_once(flags, level, tmp_path):
    command = ["bench", "rows", "--cpu", "--shape", "8x64", "--kernel", "softmax", "--dtype", "f32"]
    with pytest.raises(SystemExit) as stopped:
        main([*command, "--rounds", "1", *flags, "--timeline-dir", str(tmp_path)])
    text = (tmp_path / "timeline.html").read_text()
    assert not stopped.value.code and f'{{"level":{level},' in text and text.count('"title":"softmax') == 1
