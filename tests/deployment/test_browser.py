"""The console in Chromium, against a real server and three kits on this machine's loopback."""

import re
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from fl_app.node.site import approvals
from fl_app.runtimes.services import free_port

pytestmark = [
    pytest.mark.deploy,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
]

BANKS = Path(__file__).parents[2] / "data" / "banks"
NAMES = "alder", "birch", "cedar"
SITE = "<img src=x onerror=alert(1)>"
COLUMN = "<script>alert(2)</script>"
PATIENCE_MS = 300_000
WIDE, NARROW = {"width": 1100, "height": 800}, {"width": 360, "height": 700}


class Federation:
    """The site of cedar's kit and one of the columns have hostile names."""

    def __init__(self, network):
        # The browser must share the consoles' loopback.
        self.machine = machine = replace(network.machine("one"), prefix=[])
        self.kits = machine.folder / "kits"
        options = f"server=localhost:{free_port()}", f"sites={','.join(NAMES)}"
        machine.run("fl-app", "provision", *options, "task=fraud", "data.label=fraud")
        (self.kits / "server/sites/cedar.pub").rename(self.kits / f"server/sites/{SITE}.pub")
        config = self.kits / "cedar/site.toml"
        config.write_text(config.read_text().replace('"cedar"', f'"{SITE}"'))

        server = machine.start("kits/server/start")
        self.sites = {}
        for name in NAMES:
            rows = pd.read_csv(BANKS / f"{name}.csv").rename(columns={"distance_km": COLUMN})
            rows.to_csv(machine.folder / f"{name}.csv", index=False)
            start = f"kits/{name}/start"
            self.sites[name] = machine.start(start, f"{name}.csv", "require-dp=false")
        server.expect("Sites can connect")
        for site in self.sites.values():
            site.expect("waits for runs")

    def console(self, name):
        program = self.machine.start("fl-app", "console", f"kits/{name}", "port=0")
        return re.search(r"http://\S+", program.expect("Ctrl-C").output)[0]

    def train(self, output, *overrides):
        settings = "task=fraud", "runtime=deployment", f"output={output}", *overrides
        return self.machine.start("fl-app", "train", *settings)

    @property
    def current(self):
        return (self.kits / "alder/latest").resolve().name


class Viewer:
    """A browser that notes every dialog, error and address, and pictures the pages."""

    def __init__(self, browser, pictures):
        self.browser, self.pictures = browser, pictures
        self.context = browser.new_context(viewport=WIDE)
        self.context.set_default_timeout(PATIENCE_MS)
        self.alarms, self.addresses = [], []
        self.context.on("dialog", lambda dialog: (self.alarms.append(dialog), dialog.dismiss()))
        self.context.on("weberror", self.alarms.append)
        self.context.on("request", lambda request: self.addresses.append(request.url))

    def open(self, address):
        page = self.context.new_page()
        page.goto(address)
        return page

    def sees(self, page, text, picture=None):
        expect(page.locator("main")).to_contain_text(text, timeout=PATIENCE_MS)
        assert not page.locator("main script, img:not([src^='data:'])").count()
        for name, size in {"narrow": NARROW, "wide": WIDE}.items() if picture else ():
            page.set_viewport_size(size)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], picture
            page.screenshot(path=self.pictures / f"{picture}-{name}.png", full_page=True)


@pytest.fixture
def viewer(tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield Viewer(browser, tmp_path)
        browser.close()


def post_from_another_origin(viewer, action, folder):
    """From a page on another port, to which the browser adds the console's cookie."""
    (folder / "index.html").write_text(f'<form method="post" action="{action}"><button>Go')
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as other:
        other.timeout = 60
        threading.Thread(target=other.handle_request, daemon=True).start()
        page = viewer.open(f"http://127.0.0.1:{other.server_port}/")
    page.get_by_role("button").click()
    expect(page.locator("body")).to_contain_text("Only the console's own pages")
    page.close()


def press_by_keyboard(page, name, key="Enter"):
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.locator(name).evaluate("element => element === document.activeElement"):
            page.keyboard.press(key)
            return
    pytest.fail(f"The tab key does not reach {name}")


def test_from_approval_to_the_scorecard_and_back_to_an_earlier_model(network, viewer, tmp_path):
    federation = Federation(network)
    alder = federation.kits / "alder"
    owner, operator = (viewer.open(federation.console(name)) for name in ("alder", "server"))
    viewer.sees(owner, "Nothing waits for you", "nothing-waits")
    viewer.sees(operator, "3 of 3 sites are online", "idle")

    # Neither page is reloaded: each follows by itself.
    first = federation.train("first")
    viewer.sees(operator, f"Yet to approve: {SITE}, alder, birch", "unapproved")
    viewer.sees(owner, f"column {COLUMN}", "review")
    viewer.sees(owner, SITE)
    review = approvals.waiting(alder)
    post_from_another_origin(viewer, f"{owner.url}approve/{review.id}", tmp_path)
    assert viewer.browser.new_page().goto(owner.url).status == 403
    assert approvals.waiting(alder) == review

    press_by_keyboard(owner, "input[type=checkbox]", "Space")
    press_by_keyboard(owner, "button:text-is('Approve')")
    viewer.sees(owner, "You last approved")
    viewer.sees(operator, f"Yet to approve: {SITE}, birch")
    for name in NAMES[1:]:
        theirs = approvals.waiting(federation.kits / name)
        assert theirs.roster_code == review.roster_code
        approvals.approve(federation.kits / name, theirs.id)

    birch = federation.sites["birch"].expect("Training round 3 ").process
    birch.suspend()  # or the run would end between two looks
    viewer.sees(operator, re.compile(r"Round \d+ of \d+\s+Waiting for birch"), "progress")
    birch.resume()
    operator.get_by_role("link", name="first").click()
    viewer.sees(operator, "Model card", "report")
    first.finish()
    earlier = federation.current
    owner.get_by_role("link", name="Models", exact=True).click()
    owner.get_by_role("link", name="Read its scorecard").click()
    viewer.sees(owner, "Frauds caught, of", "scorecard")

    federation.train("second", "dp=none", "rounds=5").finish()
    (later,) = {run.name for run in alder.glob("runs/*")} - {earlier}
    owner.get_by_role("link", name="Models", exact=True).click()
    if federation.current == earlier:  # so few rows can go either way
        owner.get_by_role("button", name="Make it current").click()
    viewer.sees(owner, f"The current model is that of run {later}", "models")
    owner.get_by_role("button", name="Go back to it").click()
    viewer.sees(owner, f"The current model is that of run {earlier}")
    assert federation.current == earlier

    endless = federation.train("endless", "model=mlp", "dp=none", "rounds=100000", "patience=null")
    operator.get_by_role("link", name="Sites and runs").click()
    operator.get_by_role("link", name="endless").click()
    viewer.sees(operator, "Validation AUC by round", "curves")
    operator.get_by_role("button", name="Stop this run").click()
    viewer.sees(operator, "This run was stopped", "stopped")
    endless.finish(status=1)
    operator.get_by_role("link", name="Sites and runs").click()
    viewer.sees(operator, "No run is going on", "ended")
    operator.get_by_role("link", name="Columns", exact=True).click()
    viewer.sees(operator, COLUMN, "columns")

    owner.get_by_role("link", name="Budget", exact=True).click()
    viewer.sees(owner, f"Run {earlier}: epsilon", "budget")
    owner.get_by_role("link", name="Record", exact=True).click()
    viewer.sees(owner, "the owner chose it", "record")
    with owner.expect_download() as download:
        owner.get_by_role("link", name="Download the record").click()
    assert "answer released" in set(pd.read_csv(download.value.path())["event"])

    assert not viewer.alarms
    assert all(address.startswith(("http://127.0.0.1:", "data:")) for address in viewer.addresses)
