"""The commands that the docs show. tests/deployment runs those of a deployment."""

import re
import shlex
from pathlib import Path

import pytest

from fl_app.commands.arguments import parse
from fl_app.config.compose import compose

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDES = ["README.md", "docs/payments.md", "docs/texts.md", "docs/journeys.md"]
# These need other processes or the reader's own code, and have tests of their own.
ELSEWHERE = re.compile(
    r"endpoint|provision|refresh|status|runtime=(deployment|simulation)|^audit|_target_"
)


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    lines = re.findall(r"^ *fl-app (\w.*)$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def names_a_missing_file(command):
    """Some examples name files that stand for the reader's own."""
    values = [word.partition("=")[::2] for word in command]
    files = [value for key, value in values if key in ("data.path", "input", "history", "run")]
    return not all(Path(file).exists() for file in files)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_s_commands_run_in_order(cli, tmp_path, page):
    (tmp_path / "data").symlink_to(ROOT / "data")
    ran = 0
    for command in commands(ROOT / page):
        if not (ELSEWHERE.search(" ".join(command)) or names_a_missing_file(command)):
            cli(*command)
            ran += 1
    assert ran >= 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_settings_that_a_page_shows_are_valid(page, caplog):
    own = re.compile(r"_target_|resume=|init=|--|model\.learner|client\.(loss|mods)")
    for name, *arguments in commands(page):
        if name in ("train", "compare") and not own.search(" ".join(arguments)):
            invocation = parse(arguments)
            if not invocation.multirun:
                compose(invocation.overrides)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
