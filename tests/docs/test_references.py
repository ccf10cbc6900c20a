"""What the manual points to exists: pages, headings, files, commands and options."""

import re
import shlex
from importlib.util import find_spec

import pytest

from tests.docs.pages import PAGES, ROOT, blocks_of, name_of, prose_of
from warmfront.cli import COMMANDS, parser_for


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        if "://" not in link:
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {target for _, target, _ in links(ROOT / "README.md")} <= {
        ROOT / "README.md"
    }


def test_every_command_that_is_shown_parses():
    shown = [
        shlex.split(line, comments=True)[1:]
        for page in PAGES
        for block in blocks_of(page)
        for line in block.commands
        if block.language == "sh" and line.startswith("warmfront ")
    ]
    shown += [[name, *shlex.split(each.example)] for name, each in COMMANDS.items()]

    assert len(shown) > 50
    for words in shown:
        assert "run" in parser_for(words).parse_args(words), words


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_manual_and_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit):
        parser_for([name]).parse_args([name, "--help"])
    printed, manual = capsys.readouterr().out, "".join(x.read_text("utf-8") for x in PAGES)

    assert f"example:\n  warmfront {name} " in printed
    assert [x for x in re.findall(r"^  (--[\w-]+)", printed, re.MULTILINE) if x not in manual] == []


def test_every_benchmark_that_is_named_exists():
    pages = [page.read_text("utf-8") for page in PAGES if page.name != "CHANGELOG.md"]
    names = set(re.findall(r"python -m (benchmarks[\w.]*\w)", "".join(pages)))

    assert len(names) > 10
    assert [name for name in names if not find_spec(name)] == []
