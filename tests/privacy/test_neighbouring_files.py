"""One more unit in a site's file, in any format, moves no exact answer beyond its sensitivity.

The queries are those of real private runs, with every model that conf/ offers. The added unit is
made of cells that would change how a column is read, if anything but the contract decided that.
"""

import json
import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from xml.sax.saxutils import quoteattr

import numpy as np
import pandas as pd
import pytest

import fl_app
from fl_app.config.compose import compose
from fl_app.config.data import Reading
from fl_app.config.loading import read_group
from fl_app.data import sources
from fl_app.errors import UserError
from fl_app.learners.learner import learner_class
from fl_app.learners.network import private_rounds
from fl_app.learners.noised_evaluation import NoisedEvaluate
from fl_app.node.site import admission
from fl_app.node.site.site_contract import contract_for
from fl_app.protocol.messages import Plan
from fl_app.protocol.query import Query
from fl_app.protocol.wire import pack

CASE, ACTIVITY, ORDER = "case:concept:name", "concept:name", "time:timestamp"
TABLE = {"label": "fraud", "columns": "amount,code,flag,since"}
QUANTITY = {"label": "code", "columns": "amount,flag,since"}
TEXT = {"label": "fraud", "text": "note"}
LOG = {"case": CASE, "activity": ACTIVITY, "order": ORDER, "attributes": "amount,code"}
CLIENT = {"client": "person"}
# The run, the sites' roles, and the column that names a unit.
SCENARIOS = {
    "row": (["task=fraud"], TABLE, None),
    "dated row": (["task=fraud"], TABLE | {"time": ORDER}, None),
    "card": (["task=fraud"], TABLE | {"time": ORDER, "entity": CASE, "amount": "amount"}, CASE),
    "row without a card": (["task=fraud"], TABLE | {"time": ORDER, "entity": "card"}, None),
    "client of cards": (
        ["task=fraud", "dp=client"],
        TABLE | CLIENT | {"time": ORDER, "entity": "card"},
        "person",
    ),
    "client of rows": (["task=fraud", "dp=client"], TABLE | CLIENT, "person"),
    "quantity": (["task=fraud", "task.predict=number"], QUANTITY, None),
    "card's quantity": (
        ["task=fraud", "task.predict=number"],
        QUANTITY | {"time": ORDER, "entity": CASE},
        CASE,
    ),
    "text": (["task=spam"], TEXT, None),
    "client of texts": (["task=spam", "dp=client"], TEXT | CLIENT, "person"),
    "case": (["task=journey"], LOG, CASE),
    "case with times": (["task=journey", "task.predict=remaining_time"], LOG, CASE),
    "client of cases": (["task=journey", "dp=client"], LOG | CLIENT, "person"),
}
UNITS = 40
ODD_CELLS = ["unknown", "12,5", "1.234", "007", "13/02/2024", "Привет", '"', "n/a", "9:50", None]
ODD_CELLS += [1e30, -5, 2**60 + 1, True]


def rows(units, rng):
    """Generated rows that every task can read, three for each case or card."""
    count = 3 * len(units)
    starts = np.repeat(rng.random(len(units)) * 300, 3) + np.tile([0, 1, 2], len(units))
    moments = pd.Timestamp("2024-01-01") + pd.to_timedelta(starts + rng.random(count), "D")
    return pd.DataFrame(
        {
            CASE: [f"K{unit}" for unit in np.repeat(units, 3)],
            ACTIVITY: np.tile(["ask", "check", "pay"], len(units)),
            ORDER: moments.strftime("%Y-%m-%dT%H:%M:%S"),
            "card": [None if unit % 2 == 0 else f"K{unit % 3}" for unit in np.repeat(units, 3)],
            "person": [f"P{unit // 4}" for unit in np.repeat(units, 3)],
            "amount": rng.lognormal(3, 1, count).round(2),
            "code": rng.choice([10, 11, 12], count),
            "flag": rng.choice(["no", "yes"], count),
            "since": rng.choice(["2020-05-01", "2021-03-02"], count),
            "note": [" ".join(rng.choice(["win", "call", "home", "now"], 4)) for _ in range(count)],
            "fraud": rng.choice(["ok", "bad"], count),
        }
    )


def with_odd_unit(frame, unit, rng):
    """The rows with one more unit, somewhere among them."""
    further = rows([1000, 1001] if unit == "person" else [1000], rng).astype(object)
    further = further if unit else further[:1]
    for name in ("amount", "code", "flag", "since", "note"):
        further[name] = [
            ODD_CELLS[pick] for pick in rng.integers(len(ODD_CELLS), size=len(further))
        ]
    further[ACTIVITY] = rng.choice(["ask", "check", "pay", "Pay.", "new"], len(further))
    place = 3 * rng.integers(len(frame) // 3)
    return pd.concat([frame[:place].astype(object), further, frame[place:].astype(object)])


def in_one_type(frame):
    """As a typed format must hold them: a single odd cell makes text of its column."""
    frame = frame.reset_index(drop=True).infer_objects()
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "str"))


def write_xes(frame, path):
    def attribute(key, value):
        kind = {bool: "boolean", int: "int", float: "float"}.get(type(value), "string")
        kind = "date" if key == ORDER else kind
        return f"<{kind} key={quoteattr(key)} value={quoteattr(str(value))}/>"

    lines = []
    for case, events in frame.groupby(CASE, sort=False):
        lines += ["<trace>", attribute("concept:name", case)]
        for event in events.drop(columns=CASE).to_dict("records"):
            filled = [attribute(key, value) for key, value in event.items() if value is not None]
            lines += ["<event>", *filled, "</event>"]
        lines.append("</trace>")
    path.write_text("\n".join(["<log>", *lines, "</log>"]), encoding="utf-8")


def write_json_lines(frame, path):
    path.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))


def write_stata(frame, path):
    names = {name: name.replace(":", "_") for name in frame}
    typed = in_one_type(frame).rename(columns=names)
    typed = typed.fillna(dict.fromkeys(typed.select_dtypes(exclude="number"), ""))
    typed.to_stata(path, write_index=False, version=118)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": write_json_lines,
    "parquet": lambda frame, path: in_one_type(frame).to_parquet(path),
    "feather": lambda frame, path: in_one_type(frame).to_feather(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "dta": write_stata,
    "xes": write_xes,
}
STATA_NAMES = tuple((name.replace(":", "_"), name) for name in (CASE, ACTIVITY, ORDER))


@pytest.fixture
def noised_questions(federate, recorder, banks, tmp_path, monkeypatch):
    """Runs a scenario with each model. Returns each kind's last query, and how rows were read."""
    shard_of, admitted = admission._shard, []

    def spy(site, plan, settings):
        admitted.append((site, plan, settings))
        return shard_of(site, plan, settings)

    def ask(scenario, models):
        run, roles, _ = SCENARIOS[scenario]
        path = tmp_path / "rows.csv"
        rows(np.arange(UNITS), np.random.default_rng(0)).to_csv(path, index=False)
        own = {f"data.{role}": name for role, name in (roles | {"path": str(path)}).items()}
        questions = {}
        for model in models:
            overrides = [*run, f"model={model}", "runtime=deployment", "num_nodes=2", "rounds=2"]
            overrides += ["dp.epsilon=16"]
            if "dp=client" in run and model in ("mlp", "gru"):  # one batch, which nothing shuffles
                overrides += ["client.batch_size=1000"]
            try:
                learner_class(settings := compose(overrides)).check(settings)
            except UserError:  # the model does not go with the task or the unit
                continue
            folder = tmp_path / scenario / model
            configs = [own | {"name": name, "folder": str(folder / name)} for name in "ab"]
            federate(*overrides, grid=(grid := recorder(2, configs)))
            for heard in grid.heard:
                if heard.query and not heard.query.diagnostic:
                    reading = next(one for one in reversed(admitted) if one[1] == heard.plan)
                    kind = type(heard.query), model, getattr(heard.query, "step", 0)
                    questions[kind] = heard.query, reading
        return list(questions.values())

    tables = cache(sources.read_table)  # for all the models and queries
    monkeypatch.setattr(
        sources,
        "read_table",
        lambda file, data, parts: tables(file, Reading(settled=data.settled)).copy(),
    )
    monkeypatch.setattr(admission, "_shard", spy)
    monkeypatch.setattr(private_rounds, "poisson_sample", lambda units, rate: np.arange(units))
    return ask


def exact_answers(questions, drafted_from, path):
    """Each query's answer over its sensitivity, by the contract of the file `drafted_from`."""
    answers = []
    for query, (site, plan, settings) in questions:
        rename = STATA_NAMES if path.suffix == ".dta" else ()
        site = site.but(
            folder=path.parent, data=site.data.but(path=str(drafted_from), rename=rename)
        )
        reading = contract_for(site, plan.settings).reading()
        data = settings.data.but(
            path=str(path), rename=rename, settled=reading.settled, contracts=reading.contracts
        )
        shard = admission._shard(site, plan, settings.but(data=data))
        everyone = replace(query, rate=1.0) if hasattr(query, "rate") else query
        answer = pack(everyone.compute(shard), query.shapes(plan))
        answers.append(answer / query.sensitivity(plan).norm)
    return answers


def check_neighbours(questions, scenario, extensions, folder):
    rng = np.random.default_rng(list(SCENARIOS).index(scenario))
    frame = rows(np.arange(UNITS), np.random.default_rng(0))
    largest = 0.0
    for extension in extensions:
        base, path = (folder / f"{scenario} {which}.{extension}" for which in ("base", "more"))
        WRITERS[extension](frame, base)
        WRITERS[extension](with_odd_unit(frame, SCENARIOS[scenario][2], rng), path)
        before, after = (exact_answers(questions, base, file) for file in (base, path))
        for (query, _), old, new in zip(questions, before, after, strict=True):
            change = np.linalg.norm(new - old)
            assert change <= 1 + 1e-3, f"{type(query).__name__} on {path}"
            largest = max(largest, change)
    assert largest > 0.5  # or the comparisons above would show nothing


def built_in_queries():
    """Those that declare a sensitivity, and so may run under DP."""
    for module in pkgutil.walk_packages(fl_app.__path__, "fl_app."):
        import_module(module.name)
    found = [Query]
    for kind in found:  # the list grows
        found += kind.__subclasses__()
    own = {kind for kind in found[1:] if kind.__module__.startswith("fl_app.")}
    return {kind for kind in own if "sensitivity" in vars(kind)}


def test_one_more_row_moves_no_answer_beyond_its_sensitivity(noised_questions, tmp_path):
    check_neighbours(noised_questions("row", ["linear"]), "row", ["csv", "xes"], tmp_path)


def test_a_server_cannot_lower_the_sensitivity_of_the_scores():
    plan = Plan(settings=compose(["task=fraud", "dp=record"]), run="run")
    honest, crafted = (NoisedEvaluate({}, [1.0], within) for within in (True, -5.5))
    assert crafted.sensitivity(plan).norm == honest.sensitivity(plan).norm > 1


@pytest.mark.slow
def test_that_holds_for_every_query_unit_and_format(noised_questions, tmp_path):
    models = sorted(set(read_group("model")) - {"pretrained"})  # which asks as `linear` does
    unasked = built_in_queries()
    for scenario in SCENARIOS:
        questions = noised_questions(scenario, models)
        check_neighbours(questions, scenario, WRITERS, tmp_path)
        unasked -= {kind for query, _ in questions for kind in type(query).mro()}
    assert not unasked, "add a scenario that asks these"
