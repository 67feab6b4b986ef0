import doctest
import importlib
import re
from pathlib import Path

import matplotlib
import pytest

import jaxfqe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxfqe/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


def find_examples(page):
    pattern = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return list(pattern.finditer(page.read_text("utf-8")))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Run the test in an empty directory, with a Matplotlib backend that needs no display."""
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.quick] if page == PAGES[0] else [])
        for page in filter(find_examples, PAGES)
    ],
)
def test_examples_run(page, working_directory):
    namespace = {"__name__": "__main__"}
    for example in find_examples(page):
        # The blank lines make a traceback's line numbers those of the page.
        blank_lines = "\n" * example.string.count("\n", 0, example.start(1))
        exec(compile(blank_lines + example[1], page, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("module_name", MODULES_WITH_DOCTESTS)
def test_doctests_pass_and_write_no_files(module_name, working_directory):
    module = importlib.import_module(module_name)
    results = doctest.testmod(module, verbose=False, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0 and results.failed == 0
    assert list(working_directory.iterdir()) == []


@pytest.mark.quick
def test_relative_links_point_to_existing_files():
    paths = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", page.read_text("utf-8"))
    ]
    assert paths and [path for path in paths if not path.exists()] == []


@pytest.mark.quick
def test_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in jaxfqe.__all__ if not re.search(rf"`{name}\b", text)] == []
