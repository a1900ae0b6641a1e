"""Writes the tables and the chart of docs/performance.md from the JSON in docs/results.

Run it from the repository's root: python -m tools.figures
"""

from pathlib import Path

from tilewright.runtime.files import write_atomically
from tools.figures import chart, tables

DOCS = Path(__file__).parents[2] / "docs"

page = DOCS / "performance.md"
write_atomically(page, tables.filled(page.read_text(), DOCS / "results").encode())
write_atomically(DOCS / "performance.svg", chart.drawn(DOCS / "results"))
