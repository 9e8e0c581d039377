"""The manual's Python runs, its links lead somewhere, and what it says of the source is there."""

import ast
import re
import runpy
import subprocess
import sys

import pytest

from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("[be]*/README.md"))]
SOLVES = ("geometry.md", "pinns.md", "solving.md")  # their code is mostly long solves


def python_of(page):
    """The page's blocks as one script, on the lines where they stand."""
    text, script = page.read_text(), ""
    for block in re.finditer(r"^(<!-- not run: .*-->\n+)?```python\n((?s:.*?))^```", text, re.MULTILINE):
        if not block[1]:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.exhaustive] * (page.name in SOLVES)) for page in PAGES if python_of(page)],
    ids=lambda page: page.name,
)
def test_the_code_runs(page, tmp_path):
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(python_of(page))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_paths_are_in_the_source(page):
    paths = re.findall(
        r"(?<=[` ])(?:benchmarks|cli|examples|export|runtime|tests|train)/[\w./]*[\w/]", page.read_text()
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_reference_is_that_of_the_docstrings():
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == page, "run `make docs`"


def test_the_troubleshooting_page_quotes_real_messages():
    paths = [path for name in ("cli", "export", "runtime", "train") for path in (ROOT / name).rglob("*.py")]
    trees = [ast.parse(path.read_text()) for path in paths]
    texts = "\n".join(node.value for tree in trees for node in ast.walk(tree) if type(getattr(node, "value", 0)) is str)
    texts += "".join(path.read_text() for path in ROOT.glob("export/_targets/native/[st]*/*"))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [part.strip() for cell in cells for quote in re.findall("`(.*?)`", cell) for part in quote.split("…")]
    assert len(quotes) > 40
    assert [quote for quote in quotes if quote not in texts] == []
