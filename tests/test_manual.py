"""The README's and the docs' code, and the notebooks, run as written."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

import jaxdelay as jd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def name(path):
    return path.name


WITH_CODE = [
    pytest.param(page, marks=pytest.mark.slow) for page in PAGES[1:] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", [PAGES[0], *WITH_CODE], ids=name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [public for public in jd.__all__ if f"`{public}`" not in text or not getattr(jd, public)] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=name)
@pytest.mark.slow
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
