"""The examples in the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.optional import need

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: [^\n]* -->\n)?```python\n(.*?)```", re.DOTALL)
OPTIONAL = ("torch", "ml_dtypes", "jax", "dask", "distributed", "pandas", "matplotlib", "sklearn")


def examples(page):
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, found.start(2))
        + found[2]  # So that errors give the page's line.
        for found in EXAMPLE.finditer(text)
        if not found[1]
    ]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "__main__"}
    for source in examples(page):
        for module in OPTIONAL:
            if re.search(rf"^(import|from) {module}\b", source, re.MULTILINE):
                need(module)
        exec(compile(source, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
