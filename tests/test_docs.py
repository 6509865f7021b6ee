"""The README's example and figures, and the links of all the pages."""

import re

import pytest

import harness
from harness.report import terminal
from harness.results.ranking import boards
from harness.results.store import Store
from harness.system.cards import gpus

from texts import ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(start):
    return re.search(rf"^```\w+\n({start}.*?)^```$", README, re.M | re.S)[1]


def anchors(page):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target.read_text())), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in README] == []


def test_the_readmes_table_is_what_the_shipped_results_print(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "140")
    (folder,) = (ROOT / "results").glob("nvidia-*")
    records = Store(folder).read().records
    terminal.show(records, boards(records), Store(folder))
    assert "\n".join(map(str.rstrip, capsys.readouterr().out.splitlines())).startswith(block("Speedup over"))


@pytest.mark.slow
def test_the_readmes_solution_solves_its_problem(evaluator):
    record = evaluator.evaluate(block("# problems/"), block("# solutions/"))
    assert record.verdict == ("correct" if gpus() else "needs_gpu") and record.builds[0].kernels, record.reason


def test_the_changelog_starts_with_this_version():
    assert re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1] == harness.__version__
    assert f'\nversion = "{harness.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
