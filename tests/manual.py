"""The commands and the code in the README and the docs, and which check runs each command."""

import re
import shlex
from enum import Enum, auto
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "data/README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]

# Within a sentence, these start a command. `fl-app train` alone only names one.
_INLINE = re.compile(
    r"(fl-app (\w+ .|--|status|stop)|flwr run .|"
    r"(\.venv/bin/)?(python3?|pytest|pip|npm|make|apt|docker|journalctl|curl) .|\. \.venv)"
)


class Check(Enum):
    """Where a command is run."""

    HERE = auto()  # tests/test_docs.py, in the page's order
    PUBLIC_DATA = auto()  # tests/test_docs.py, one at a time, as are the next three
    FLOWER = auto()
    BENCHMARK = auto()
    SAMPLES = auto()
    DEPLOYMENT = auto()  # tests/deployment/test_documented.py
    CONSOLE = auto()  # tests/console/test_console.py
    CI = auto()  # .ci/run
    NONE = auto()  # for a reason in `NOT_RUN`


NOT_RUN = {
    r"docker ": "CI has no Docker; tests/deployment/test_compose.py checks compose.yaml",
    r".*(/opt/fl-app|/var/lib/fl-app|/srv/)|systemctl |journalctl ": "it installs a system service",
    r"apt |pip install ": "a download; .ci/run, `make install` and .ci/wheel install the same",
    r"npm install ": "tests/export/test_command.py installs the same, and runs the page's code",
    r"ssh -N ": "it names the reader's machine",
    r"HTTPS_PROXY=": "it names the reader's web proxy",
    r"RAY_ADDRESS=": "it names the reader's cluster; tests/deployment/test_cluster.py makes one",
    r"FL_APP_LONG_TESTS=": "it takes many minutes; `make test-slow` runs the file's short cases",
    r"\. \.venv/bin/activate": "the tests run in that environment",
}
_CHECKS = {
    "|".join(NOT_RUN): Check.NONE,
    r"(\.venv/bin/)?python -m benchmarks\.deployed": Check.DEPLOYMENT,
    r"(\.venv/bin/)?python -m benchmarks|make bench": Check.BENCHMARK,
    r"make |pytest -m slow ": Check.CI,
    r"fl-app console": Check.CONSOLE,
    r"python data/write_samples.py": Check.SAMPLES,
    r"fl-app (provision|check|approve|promote|status|stop)\b|fl-app .*(kits/|=deployment|=RUN_DIR)|"
    r"kits/\w+/start|flwr run \. deployment|flower-supernode --superlink localhost:|"
    r"ssh-keygen ": Check.DEPLOYMENT,
    r"flwr run \. |fl-app .*runtime=simulation": Check.FLOWER,
    r"fl-app .*(dataset=(sms|bank|eshop|helpdesk)|=(spam|fraud)_reference)|"
    r"fl-app .*data\.path=(?!data/)": Check.PUBLIC_DATA,
    r"fl-app |curl localhost:": Check.HERE,
}
_SHORT = {"seed": 0, "hydra.sweeper.n_trials": 2}


def check_of(command):
    """The check that runs a command, or None if there is none yet."""
    line = " ".join(command)
    return next((check for start, check in _CHECKS.items() if re.match(start, line)), None)


def commands(page, check=None):
    """A page's commands in order, each as its words; with `check`, only those that it runs."""
    found = []
    for token in _tokens(page):
        if token.type == "code_block" or (token.type == "fence" and token.info in ("", "sh")):
            found += _split(token.content)
        for span in token.children or ():
            if span.type == "code_inline" and _INLINE.match(span.content):
                found.append(shlex.split(span.content.removesuffix(" ...")))
    return [command for command in found if check in (None, check_of(command))]


def all_commands(check):
    """The distinct commands of all pages that a check runs."""
    found = [tuple(command) for page in PAGES for command in commands(page, check)]
    return list(dict.fromkeys(found))


def shortened(command):
    """A command that trains, with one seed and two rounds. Any other comes back as it is."""
    if command[0] == "flwr":
        return _shortened_flwr_run(command)
    if command[0] != "fl-app" or command[1] not in ("train", "compare", "audit"):
        return list(command)
    given = {word.partition("=")[0] for word in command}
    short = {key: value for key, value in _SHORT.items() if key in given}
    if "resume" not in given:
        short["rounds"] = 2
    if command[1] == "compare":
        short["seeds"] = 1
    if command[1] == "audit":
        short["dp.epsilon"] = 4
    kept = [word for word in command if word.partition("=")[0] not in short]
    return [*kept, *(f"{key}={value}" for key, value in short.items())]


def _shortened_flwr_run(command):
    """One without a config stays whole, since it shows what the defaults do."""
    if "-c" not in command or "rounds=" in " ".join(command):
        return list(command)
    return [*command, "-c", "num-server-rounds=2"]


def write_files(page, folder):
    """Save the page's code that names its file in a comment, and return its other Python code."""
    scripts = []
    for token in _tokens(page):
        if token.type != "fence" or token.info not in ("python", "yaml"):
            continue
        named = re.search(r"^# (\S+\.(py|yaml))$", token.content, re.MULTILINE)
        if named:
            file = folder / named[1]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(token.content)
        elif token.info == "python":
            scripts.append(token.content)
    return scripts


def _tokens(page):
    return MarkdownIt().parse((ROOT / page).read_text())


def _split(block):
    """A command goes on after a backslash, and within quotes."""
    found = []
    pending = ""
    for line in block.replace("\\\n", " ").splitlines():
        pending += line
        try:
            words = shlex.split(pending, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            found.append(words)
    assert not pending, f"an open quote in: {pending}"
    return found
