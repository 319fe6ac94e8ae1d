"""The tutorials and every example run, and the pages keep up with the code."""

import ast
import doctest
import importlib
import pkgutil
import re
import textwrap
from pathlib import Path

import nbclient
import nbformat
import pyro.distributions as dist
import pytest
from matplotlib import pyplot

import pyro_samplers
from docs import build_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "tutorials/README.md"]
NOTEBOOKS = sorted(ROOT.glob("tutorials/*.ipynb"))
SOURCES = {path: path.read_text("utf-8") for path in sorted(ROOT.glob("pyro_samplers/**/*.py"))}
_EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@each([page for page in PAGES if _EXAMPLE.search(page.read_text("utf-8"))])
def test_examples_of_a_page_run_in_order(path):
    text, names = path.read_text("utf-8"), {"__name__": "example"}
    for example in _EXAMPLE.finditer(text):
        padding = "\n" * text.count("\n", 0, example.start(1))  # for the line of a traceback
        exec(compile(padding + example[1], str(path), "exec"), names)


def test_examples_in_docstrings():
    attempted = 0
    for found in pkgutil.walk_packages(pyro_samplers.__path__, "pyro_samplers."):
        module = importlib.import_module(found.name)
        result = doctest.testmod(module)
        assert not result.failed, found.name
        attempted += result.attempted
        for test in doctest.DocTestFinder().find(module):
            for block in re.findall(r"::\n\n(( +).*\n(?:\2.*\n|\n)*)", test.docstring):
                exec(textwrap.dedent(block[0]), {**vars(module), "dist": dist})
    assert attempted


@each(NOTEBOOKS)
def test_tutorial_runs_and_has_its_plots_stored(path, monkeypatch):
    def plots(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        return sum("image/png" in output.get("data", ()) for output in outputs)

    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # models/ is not installed
    notebook = nbformat.read(path, as_version=4)
    if "botorch" in path.name:
        pytest.importorskip("botorch")
    stored = plots(notebook)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert plots(nbclient.execute(notebook, timeout=600)) == stored
    assert path.stat().st_size < 300_000


@each(NOTEBOOKS)
def test_tutorial_stores_nothing_of_the_machine_that_ran_it(path):
    stored = path.read_text("utf-8")
    assert not re.findall(r"site-packages|ipykernel_\d+|TqdmWarning|[\s\"'](?:/\w+){2,}/", stored)


def test_the_tutorials_kernel_is_under_50_lines():
    cells = nbformat.read(ROOT / "tutorials/7_a_new_kernel.ipynb", as_version=4).cells
    (source,) = [cell.source for cell in cells if "class Barker(Kernel)" in cell.source]
    assert len(source.splitlines()) < 50


def test_api_reference_is_current():
    assert build_api.PAGE.read_text("utf-8") == build_api.page(), "Run `make docs`."


def test_troubleshooting_quotes_real_warnings():
    nodes = [node for source in SOURCES.values() for node in ast.walk(ast.parse(source))]
    messages = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    text = (ROOT / "docs/troubleshooting.md").read_text("utf-8").split("## Errors")[0]
    quotes = re.findall(r"^\| `(.+?)` \|", text, re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in messages] == []


def test_links_lead_to_files():
    broken = [
        f"{path.name}: {link}"
        for path in PAGES + NOTEBOOKS
        for link in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", path.read_text("utf-8"))
        if not (path.parent / link).exists()
    ]
    assert broken == []
