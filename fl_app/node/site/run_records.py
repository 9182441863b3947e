"""What a site keeps of each run: its settings and code hash, the final model and a scorecard."""

import hashlib
import json
import time
from pathlib import Path

from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.files import find_files
from fl_app.data.splits import Split
from fl_app.folder import drafted_folder, write_error, write_json
from fl_app.inference.evaluation import evaluate
from fl_app.inference.saved_model import Model, ModelSpec
from fl_app.learners.evaluation import learner_at
from fl_app.log import log
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.node.site.scorecard import lines, scorecard, site_options
from fl_app.node.site.stored import now
from fl_app.protocol.messages import Plan, Refusal, code_hash
from fl_app.protocol.query import Arrays, Query
from fl_app.protocol.shard import Shard
from fl_app.server.card import copy_card_to_refit, with_own_scores, write_card
from fl_app.server.run_hooks import RunHooks
from fl_app.server.training import RUN_SUFFIX, refit_best
from fl_app.tasks.population import remember
from fl_app.tasks.task import build

BEST = "best"  # in a run's folder: a run folder with the best model for the site's own rows
RELEASES = "releases.jsonl"  # in a run's folder: a line for each noised answer
LATEST = "latest"  # in the site's folder: a link to the run whose model came last
_READING_OF_FORMAT_1 = {
    *("header", "encoding", "delimiter", "quoted", "decimal", "dayfirst", "sheet", "path", "size"),
    *("label", "positive", "classes", "text", "case", "activity", "order", "attributes", "client"),
    *("time", "group", "columns", "drop", "categories"),
}


def snapshot_of(folder: Path) -> tuple[str, str] | None:
    """The name of the copy of a run's rows, and the `data.path` that was copied."""
    path = folder / "run.json"
    copy = json.loads(path.read_bytes()).get("snapshot") if path.exists() else None
    return (copy[0], copy[1]) if copy else None


def enter(site: Site, plan: Plan, settings: Settings, snapshot: tuple[str, str]) -> None:
    """Record a new run. One that is known may go on only with the data that it began with."""
    path = site.run_folder(plan.run) / "run.json"
    known = json.loads(path.read_bytes()) if path.exists() else None
    format_ = known["format"] if known else 2
    key = sources.identity(settings), format_
    fingerprint = remember(f"fingerprint of {site.name}", key, lambda: _digest(settings, format_))
    if known and known["fingerprint"] != fingerprint:
        raise Refusal("its data has changed since this run began; start anew, perhaps with init=")
    settings = settings.but(data=settings.data.but(path=snapshot[1]))
    start = {"code": code_hash(), "settings": settings.model_dump(mode="json")}
    starts = known["starts"] if known else []
    is_new_copy = snapshot_of(path.parent) != snapshot
    if is_new_copy or not start.items() <= starts[-1].items():
        starts.append({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **start})
        record = {"format": format_, "fingerprint": fingerprint, "snapshot": snapshot}
        write_json(path, record | {"starts": starts})
        log.debug("Run %s: code %s, settings %s", plan.run, code_hash(), settings.model_dump_json())


def note_release(site: Site, plan: Plan, query: Query, numbers: int, deviation: float) -> None:
    """Add a line to the run's list of answers. `deviation` is that of this site's own noise."""
    line = {
        "time": now().isoformat(),
        "query": type(query).__name__,
        "numbers": numbers,
        "noise": deviation,
    }
    path = site.run_folder(plan.run) / RELEASES
    try:
        with path.open("a") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise write_error(path, error) from None


def keep_model(site: Site, shard: Shard, state: Arrays, margin: float) -> None:
    """Save the final model whole or not at all, and point `latest` to its run."""
    folder = site.run_folder(shard.plan.run)
    model = _final_model(shard, state, margin)
    if not shard.plan.settings.dp.on:  # a private model holds nothing that is exact
        model = with_own_scores(model, shard.population)
    model.save(folder / "model")
    link = site.folder / f".{LATEST}.part"
    try:
        link.unlink(missing_ok=True)
        link.symlink_to(folder.relative_to(site.folder))
        link.replace(site.folder / LATEST)
    except OSError as error:
        raise write_error(site.folder / LATEST, error) from None
    log.info("The final model is in %s", folder)
    log.info("%s", Ledger.load(site).describe(site.delta))


def keep_scorecard(site: Site, shard: Shard, state: Arrays, margin: float) -> None:
    """Save the best model for this site's rows, a card and a scorecard. It takes a while."""
    folder = site.run_folder(shard.plan.run)
    model = _final_model(shard, state, margin)
    if not shard.plan.settings.split.hold_out:  # a refit, which leaves no rows to test on
        tested = folder.with_name(folder.name.removesuffix(RUN_SUFFIX))
        copy_card_to_refit(tested, folder)
        with drafted_folder(folder / BEST) as draft:
            refit_best(tested / BEST, draft, shard.population.only(shard.clients), model)
        return
    _keep_model_card(site, shard, model)
    options = site_options(shard, model)
    with drafted_folder(folder / BEST) as draft:
        options.save_best(draft)
    log.info("The best model for this site's rows is in %s", folder / BEST)
    card = scorecard(options)
    entries, task_lines = RunHooks.of(model.task).scorecard(shard, model, site.alert_rate)
    write_json(folder / "scorecard.json", card | entries)
    for line in [*lines(card), *task_lines]:
        log.info("%s", line)


def renew(site: Site, plan: Plan, run: str) -> None:
    """Put the plan's shared risk into the models of an earlier run."""
    folders = [site.run_folder(name) for name in (run, run + RUN_SUFFIX)]
    RunHooks.of(build(plan.settings.task)).renew(plan, folders, site.trust)


def _keep_model_card(site: Site, shard: Shard, model: Model) -> None:
    folder, dp = site.run_folder(shard.plan.run), shard.plan.settings.dp
    budget = f"epsilon {dp.epsilon:g} under dp={dp.name}" if dp.on else "no differential privacy"
    test = evaluate(model, shard.population.rows.take(shard.rows(Split.TEST)))
    write_card(
        folder,
        model,
        test.scores,
        test.metrics(model.spec.margin),
        shard.population,
        refit=False,
        parties=", ".join(shard.plan.trainers),
        data=f"{Path(str(site.data.path)).name} at {site.name}",
        data_hash=json.loads((folder / "run.json").read_bytes())["fingerprint"],
        privacy=f"This run had {budget}. {Ledger.load(site).describe(site.delta)}",
    )


def _final_model(shard: Shard, state: Arrays, margin: float) -> Model:
    plan = shard.plan
    spec = ModelSpec.of(plan.settings, shard.population.dataset.roles, plan.schema, margin)
    return Model(spec, learner_at(shard).model(state))


def _digest(settings: Settings, format_: int) -> str:
    """Of the files' bytes and of how they are read. They may move."""
    data = settings.data.but(path=None)
    if format_ == 1:
        reading = data.model_dump_json(include=_READING_OF_FORMAT_1)
    else:  # so that a later version may add settings
        reading = data.model_dump_json(exclude_defaults=True)
    digest = hashlib.sha256(reading.encode())
    for path in find_files(str(settings.data.path)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
