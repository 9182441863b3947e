"""The console through its test client. tests/deployment/test_browser.py uses a real browser."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from datetime import date
from html.parser import HTMLParser

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
from fastapi.testclient import TestClient

import fl_app
from fl_app.config.compose import compose
from fl_app.console.access import ROOT
from fl_app.console.console_app import make_console
from fl_app.deployment import kits, site_status
from fl_app.errors import UserError
from fl_app.node.site import approvals, promotions
from fl_app.node.site.charges import Months, RunCharges
from fl_app.node.site.delivery import make_site_model
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.stored import write_stored
from fl_app.runtimes import latest_facts
from fl_app.runtimes.local import LocalGrid
from fl_app.server.agreed_columns import agreed_columns
from fl_app.server.coordinator import coordinate
from tests import manual

pytestmark = pytest.mark.usefixtures("by_hand")

TOKEN = "the-printed-token"
ORIGIN = "http://127.0.0.1:8765"
OWN = {"Origin": ORIGIN}
SITE = '=1+1"><img src=x onerror=alert(1)>'
COLUMN = "</td><script>alert(2)</script>{{7*7}}"
SITE_PAGES = "/", "/budget", "/models", "/record", "/record.csv", "/live.js"


class Shown(HTMLParser):
    """A page's text and its elements."""

    def __init__(self, response, status=200):
        super().__init__()
        assert response.status_code == status, response.text
        self.words, self.elements = [], []
        self.feed(response.text)
        self.text = " ".join("".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.words.append(" " * (tag == "td"))

    def handle_data(self, data):
        self.words.append(data)

    def is_inert(self):
        sources = [own.get("src", "") for tag, own in self.elements if tag in ("script", "img")]
        handlers = [name for _, own in self.elements for name in own if name.startswith("on")]
        return not handlers and all(re.match(r"/\w+/live\.js|data:", one) for one in sources)


def console(folder, role="site", *, opened=True):
    client = TestClient(make_console(folder, role, TOKEN), base_url=ORIGIN + ROOT)
    if opened:
        client.get(f"/?token={TOKEN}", follow_redirects=False)
    return client


def payments(seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"amount": random.uniform(0, 1000, 900).round(2)})
    frame[COLUMN] = random.normal(50, 10, 900).round(3)
    frame["shop"] = random.choice(["north", "south", "west", None], 900)
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(900), "h")
    return frame.assign(fraud=(frame[COLUMN] + random.normal(0, 4, 900) > 60).astype(int))


def make_only_alder_s_model(site, *delivered):
    if site.name == "alder":
        make_site_model(site, *delivered)


class Sites:
    """Three sites from real kits, in this process. The second has a hostile name."""

    def __init__(self, folder):
        names = "alder", "birch", "cedar"
        kits.provision(folder / "kits", "localhost", names, {"data.label": "fraud"})
        self.folder, self.kits = folder, [folder / "kits" / name for name in names]
        self.alder = self.kits[0]
        for seed, kit in enumerate(self.kits):
            payments(seed).to_csv(kit / "own.csv", index=False)

    def train(self, *given):
        grid, names = LocalGrid(3), ["alder", SITE, "cedar"]
        for kit, name, node in zip(self.kits, names, grid.contexts.values(), strict=True):
            own = {"name": name, "data.path": str(kit / "own.csv"), "require-dp": False}
            node.node_config = kits.node_config(kit) | own
            node.node_config |= {"data.time": "time", "data.amount": "amount"}
        settings = "runtime=deployment", "num_nodes=3", "deadline=0.01", "model=linear", "rounds=3"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fl_app.node.handler.print_log", lambda: None)
            patch.setattr("fl_app.node.site.delivery.make_site_model", make_only_alder_s_model)
            coordinate(grid, compose([*settings, *given]))

    def ask(self):
        with pytest.raises(UserError, match="waits for its owner"):
            self.train()
        return approvals.waiting(self.alder)

    def approve(self):
        self.ask()
        for kit in self.kits:
            approvals.approve(kit, approvals.waiting(kit).id)


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """After a private run and one without DP."""
    sites = Sites(tmp_path_factory.mktemp("trained"))
    sites.approve()
    sites.train()
    sites.train("dp=none", f"output={sites.folder / 'outputs' / 'exact'}")
    return sites


@pytest.fixture
def alder(trained, tmp_path):
    return shutil.copytree(trained.alder, tmp_path / "alder", symlinks=True)


def test_the_token_becomes_a_cookie_and_leaves_the_address(sites):
    client = console(sites.alder, opened=False)
    for path in [*SITE_PAGES, "/?token=", "/?token=wrong", "/?token=é", "/nowhere"]:
        refusal = client.get(ORIGIN + path)
        assert refusal.status_code == 403 and ROOT not in f"{refusal.text} {refusal.headers}"
        assert client.get(path).status_code == 403
    response = client.get(f"/?token={TOKEN}", follow_redirects=False)
    assert response.headers["location"] == f"{ROOT}/"
    assert "HttpOnly" in response.headers["set-cookie"]
    for path in SITE_PAGES:
        response = client.get(path)
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert TOKEN not in response.text


def test_the_cookie_goes_with_every_link_but_not_to_another_port_s_pages(alder):
    client = console(alder)
    assert "cookie" not in client.build_request("GET", "http://127.0.0.1:9999/").headers
    for path in "/", "/models", "/record":
        for _, own in Shown(client.get(path)).elements:
            address = own.get("href") or own.get("action") or own.get("src") or "#"
            assert address.startswith((f"{ROOT}/", "#", "data:"))


def test_only_the_console_s_own_page_with_the_token_changes_anything(sites):
    review = sites.ask()
    owner, stranger = console(sites.alder), console(sites.alder, opened=False)
    origins = "http://example.org", "http://127.0.0.1:9999", "null", f"{ORIGIN}.example.org"
    for path in f"/approve/{review.id}", f"/decline/{review.id}", "/promote/any":
        assert stranger.post(path, headers=OWN).status_code == 403
        assert stranger.post(f"{path}?token={TOKEN}", headers=OWN).status_code == 403
        assert owner.post(path).status_code == 403
        assert owner.get(path).status_code == 405
        for origin in origins:
            assert owner.post(path, headers={"Origin": origin}).status_code == 403
    assert owner.post("/approve/ANOTHER-ID", headers=OWN).status_code == 409
    assert approvals.waiting(sites.alder) == review and not approvals.history(sites.alder)

    assert "Nothing waits" in Shown(owner.post(f"/approve/{review.id}", headers=OWN)).text
    assert [past.review for past in approvals.history(sites.alder)] == [review]


@pytest.mark.parametrize(
    "host", ["example.org:8765", "localhost.example.org:8765", "example.org@localhost:8765", ""]
)
def test_another_host_is_refused_even_with_the_token(sites, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Cookie": f"fl-app-console={TOKEN}"}
    client = console(sites.alder, opened=False)
    assert client.get("/", headers=headers | {"Host": "localhost:8765"}).status_code == 200
    assert client.get(f"/?token={TOKEN}", headers=headers).status_code == 403
    assert client.post("/promote/any", headers=headers).status_code == 403


def test_what_waits_is_shown_as_text(sites):
    review = sites.ask()
    page = Shown(console(sites.alder).get("/"))
    assert page.is_inert()
    for text in SITE, f"column {COLUMN}", review.roster_code, "13 runs", *review.guarantee:
        assert text in page.text


def test_a_declined_run_is_refused_until_the_owner_approves_after_all(sites, cli):
    review = sites.ask()
    page = Shown(console(sites.alder).post(f"/decline/{review.id}", headers=OWN))
    assert "You have declined" in page.text
    with pytest.raises(UserError, match="alder refuses: its owner has declined"):
        sites.train()
    assert f"id={review.id}" in cli("approve", sites.alder)

    cli("approve", sites.alder, f"id={review.id}")
    other = sites.kits[1]
    cli("approve", other, re.search(r"decline=\S+", cli("approve", other))[0])
    with pytest.raises(UserError, match=r"onerror.* refuses: its owner has declined"):
        sites.train()
    assert [past.declined for past in approvals.history(sites.alder)] == [True, False]
    assert not list(sites.alder.glob("runs/*"))


def test_a_failure_s_text_is_in_no_page_since_it_may_quote_a_row(sites):
    approvals.stop(site_status.site_of(sites.alder), "run", ValueError("card 4111-1111"))
    client, id = console(sites.alder), approvals.waiting(sites.alder).id
    page = Shown(client.get("/"))
    assert "has stopped" in page.text and "4111" not in page.text
    assert client.post(f"/decline/{id}", headers=OWN).status_code == 409
    client.post(f"/approve/{id}", headers=OWN)
    assert not approvals.waiting(sites.alder)
    assert not any("4111" in client.get(path).text for path in SITE_PAGES)


def test_the_budget_names_the_runs_that_spent_it(alder):
    private, exact = (decision.run for decision in promotions.decisions(alder))
    spent = site_status.status(alder)["budget"]["spent"]["record"]
    text = Shown(console(alder).get("/budget")).text
    assert f"{spent:.3g} of 20 spent" in text and f"Run {private}: epsilon {spent:.3g}" in text
    assert exact not in text and "1 run had no differential privacy" in text


def test_each_bar_of_the_budget_names_its_months_and_their_runs(sites):
    def run(cutoff):
        months = Months(calendar="time", cutoff=cutoff)
        return RunCharges(dp="record", budget=(4, 1e-5), months=months).whole

    runs = {"spring": run(date(2024, 3, 31)), "summer": run(date(2024, 6, 30))}
    write_stored(sites.alder / "ledger.json", Ledger(runs=runs))
    text = Shown(console(sites.alder).get("/budget")).text
    assert re.search(r"2024-07 to \d{4}-\d\d ?0 of 20 spent; 13 runs left 2024-04", text)
    assert re.search(
        r"2024-04 to 2024-06 ?4 of 20 spent; 12 runs left Run summer: epsilon 4 2", text
    )
    assert re.search(r"2024-03 and earlier.* 11 runs left Run summer: epsilon 4 Run spring", text)


def test_the_scorecard_counts_frauds_and_money_as_the_file_has_them(alder):
    run = promotions.decisions(alder)[-1].run
    card = json.loads((alder / "runs" / run / "scorecard.json").read_text())
    latest = payments(0).tail(card["test_rows"])
    frauds = latest[latest["fraud"] == 1]
    page = Shown(console(alder).get(f"/models/{run}"))
    caught, money = (
        " ".join(f"{card['alerts'][model][name]:,.0f}" for model in ("blend", "alone"))
        for name in ("caught", "value_caught")
    )
    assert f"Frauds caught, of {len(frauds)} {caught}" in page.text
    assert f"Money caught, of {frauds['amount'].sum():,.0f} {money}" in page.text
    assert card["alerts"]["blend"]["value_caught"] == pytest.approx(
        card["payments"]["value_caught"]
    )
    assert page.is_inert() and SITE in page.text and COLUMN in page.text


def test_the_owner_promotes_and_goes_back(alder):
    client = console(alder)
    for decision in reversed(promotions.decisions(alder)):
        page = Shown(client.post(f"/promote/{decision.run}", headers=OWN))
        assert f"The current model is that of run {decision.run}." in page.text
        assert (alder / "latest").resolve().name == decision.run
    assert Shown(client.post("/promote/<img src=x>", headers=OWN), 409).is_inert()
    assert client.get("/models/%2e%2e").status_code == 404


def test_the_record_has_every_approval_release_and_promotion(alder, cli):
    client = console(alder)
    download = client.get("/record.csv").content
    rows = list(csv.DictReader(io.StringIO(download.decode())))
    events = [row["event"] for row in rows]
    (releases,) = alder.glob("runs/*/releases.jsonl")
    assert events[0] == "approved" and SITE in rows[0]["details"]
    assert events.count("run began") == 2
    assert events.count("answer released") == len(releases.read_text().splitlines()) > 3
    assert sum(event.startswith("model ") for event in events) == 2
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert Shown(client.get("/record")).is_inert()

    cli("status", alder, "record=record.csv")
    assert (alder.parent / "record.csv").read_bytes() == download
    assert "already exists" in cli("status", alder, "record=record.csv", fails=True)


def test_the_agreed_columns_are_those_of_the_pooled_rows(trained):
    columns = {one.name: one for one in agreed_columns(trained.folder / "outputs" / "exact")}
    pooled = pd.concat(map(payments, range(3)))
    low, high = map(float, columns[COLUMN].mostly.split(" to "))
    found = low, float(columns[COLUMN].middle), high
    assert found == pytest.approx(pooled[COLUMN].quantile([0.1, 0.5, 0.9]).tolist(), abs=1.5)
    assert columns["shop"].holds == "categories (3 common)"
    assert float(columns["shop"].blank.removesuffix("%")) == pytest.approx(25, abs=3)


def test_a_server_that_is_down_still_shows_its_runs_and_columns(trained, tmp_path, cli):
    kit = shutil.copytree(trained.folder / "kits/server", tmp_path / "server")
    client = console(kit, "server")
    assert "No run has agreed" in Shown(client.get("/columns")).text
    (kit / "state/facts").mkdir(parents=True)
    facts = {
        7: {"folder": str(trained.folder / "outputs" / "exact")},
        8: {"folder": str(tmp_path / "gone"), "fatal": f"{SITE} refuses.", "unapproved": [SITE]},
    }
    for id, known in facts.items():
        latest_facts.of_run(kit / "state", id).write_text(json.dumps(known))
    expected = {
        "/": "The server is not running",
        "/runs/7": "The model reaches",
        "/runs/8": f"Had not approved: {SITE}",
        "/columns": COLUMN,
    }
    for path, text in expected.items():
        page = Shown(client.get(path))
        assert page.is_inert() and text in page.text
    assert "categories (3 common)" in cli("status", kit, "show=columns")


def test_without_a_kit_it_lists_results_and_opens_no_other_folder(tmp_path, samples):
    outputs = tmp_path / "outputs"
    client = console(outputs, None)
    assert "fl-app compare" in Shown(client.get("/")).text
    name = "june/<img src=x onerror=alert(1)> & #1"
    data = f"data.path={samples / 'banks/alder.csv'}", "data.label=fraud", "model=linear"
    fl_app.train(*data, "rounds=2", f"output={tmp_path / 'private'}")
    shutil.copytree(tmp_path / "private", outputs / name)
    (outputs / "cut").mkdir()
    (outputs / "cut" / "config.yaml").touch()
    page = Shown(client.get("/"))
    assert page.is_inert() and name in page.text and "cut unfinished" in page.text
    (link,) = [own["href"] for tag, own in page.elements if "of=" in own.get("href", "")]
    assert "The model reaches" in Shown(client.get(ORIGIN + link)).text
    for other in "../private", str(tmp_path / "private"):
        assert client.get("/report", params={"of": other}).status_code == 404


def test_the_command_names_a_wrong_folder_or_port(cli):
    assert "neither a kit nor a folder" in cli("console", "kits/none", fails=True)
    assert "must be a number" in cli("console", "port=x", fails=True)
    assert 'no option "host"' in cli("console", "host=0.0.0.0", fails=True)


@pytest.mark.parametrize("stored", ["format_1", "format_2_kits"])
def test_the_kits_of_earlier_releases_open(stored, tmp_path):
    kit = shutil.copytree(manual.ROOT / "tests/node" / stored / "alder", tmp_path / "alder")
    client = console(kit)
    for path in SITE_PAGES:
        assert client.get(path).status_code == 200
    assert "run began" in Shown(client.get("/record")).text
    for run in kit.glob("runs/*/card.json"):
        assert "Model card" in Shown(client.get(f"/models/{run.parent.name}")).text


@pytest.mark.slow
@pytest.mark.parametrize("command", manual.all_commands(manual.Check.CONSOLE), ids=" ".join)
def test_a_documented_console_answers_on_loopback_only(sites, command):
    words = [sys.executable, "-m", "fl_app", *command[1:], "port=0"]
    with psutil.Popen(words, cwd=sites.folder, stdout=subprocess.PIPE, text=True) as program:
        try:
            address = program.stdout.readline().split()[1]
            with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
                assert Shown(client.get(address)).is_inert()
            assert {own.laddr.ip for own in program.net_connections()} == {"127.0.0.1"}
        finally:
            program.terminate()
