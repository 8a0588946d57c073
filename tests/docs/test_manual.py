import re

import pytest
from documented_commands import code_blocks, readme_blocks, run_documented
from serving import ROOT, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_readme_works():
    printed = run_documented(readme_blocks(needing_downloads=False))
    for expected in ("error against FP32", "float16 (4, 512)", "demo: recipe delayed"):
        assert expected in printed


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@each_page
def test_the_flags_in_examples_exist(page):
    for _, text in code_blocks(page.read_text()):
        pattern = r"^\s*(?:build/fp8serve|fp8serve|scripts/run) ([a-z]+) ([^#|\n]*)"
        for command, arguments in re.findall(pattern, text.replace("\\\n", " "), re.MULTILINE):
            known = re.findall(r"--[\w-]+", run_cli(command, "--help").stdout)
            assert set(re.findall(r"--[\w-]+", arguments)) <= set(known), (command, arguments)
