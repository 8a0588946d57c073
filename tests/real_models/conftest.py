import os
from pathlib import Path

import pytest
import torch

torch.set_grad_enabled(False)


@pytest.fixture(scope="module")
def figures(request):
    """Call it with a table's headings and one row. The tables are printed as Markdown."""
    tables = {}

    def add(headings, *cells):
        row = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
        tables.setdefault(tuple(headings), []).append(row)

    yield add
    text = "".join(
        "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows]) + "\n"
        for head, rows in tables.items()
    )
    print("\n" + text)
    if folder := os.environ.get("FP8SERVE_FIGURES"):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"{request.module.__name__.removeprefix('test_')}.md").write_text(text)
