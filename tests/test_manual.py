import re
import runpy
from pathlib import Path

import pytest

DOC = Path(__file__).parents[1] / "doc"


@pytest.mark.parametrize(
    "page", ["../README.md", "fitting.md", "uncertainty.md", "architecture.md"]
)
def test_python_examples_run_and_fit(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", (DOC / page).read_text("utf-8"), re.M | re.S):
        exec(block, names)
    assert names["fit"].fitted.any()


def test_the_reference_page_matches_the_declarations():
    page = runpy.run_path(str(DOC / "make_reference.py"))["page"]()
    assert (DOC / "models.md").read_text("utf-8") == page, "run: make reference"


def test_links_lead_somewhere():
    for page in [*DOC.glob("*.md"), DOC.parent / "README.md"]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
