"""The examples of the manual run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("typed", "artifacts", "plugins", "inductor")),
    *(f"docs/{name}.md" for name in ("opt", "mlir", "explain", "debugging")),
]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page(page, tmp_path, monkeypatch):
    if page == "docs/mlir.md":
        pytest.importorskip("torch_mlir")
    blocks = re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    script = tmp_path / "example.py"  # in a file, so that reports can quote its lines
    script.write_text("\n\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    # Dynamo remembers modules by their names.
    runpy.run_path(str(script), run_name=f"example_{Path(page).stem}")
