"""What a site keeps of each run: its settings and code hash, the final model and a scorecard."""

import hashlib
import json
import time
from pathlib import Path

from fl_app.config.settings import Settings
from fl_app.data import sources
from fl_app.data.files import find_files
from fl_app.folder import write_error, write_json
from fl_app.inference.model import Model, ModelSpec
from fl_app.learners.evaluation import learner_at
from fl_app.log import log
from fl_app.node.site.ledger import Ledger
from fl_app.node.site.policy import Site
from fl_app.node.site.scorecard import lines, scorecard
from fl_app.protocol.messages import Plan, Refusal, code_hash
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import remember

LATEST = "latest"  # in the site's folder: a link to the run whose model came last


def enter(site: Site, plan: Plan, settings: Settings) -> None:
    """Record a new run. One that is known may go on only with the data that it began with."""
    path = run_folder(site, plan) / "run.json"
    fingerprint = remember("fingerprint", sources.identity(settings), lambda: _digest(settings))
    known = json.loads(path.read_bytes()) if path.exists() else None
    if known and known["fingerprint"] != fingerprint:
        raise Refusal("its data has changed since this run began; start anew, perhaps with init=")
    start = {"code": code_hash(), "settings": settings.model_dump(mode="json")}
    starts = known["starts"] if known else []
    if not (starts and start.items() <= starts[-1].items()):
        starts.append({"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **start})
        write_json(path, {"format": 1, "fingerprint": fingerprint, "starts": starts})
        log.info("Run %s: code %s, settings %s", plan.run, code_hash(), settings.model_dump_json())


def keep_model(site: Site, shard: Shard, state: Arrays, margin: float) -> None:
    """Save the final model whole or not at all, and point `latest` to its run."""
    folder = run_folder(site, shard.plan)
    _final_model(shard, state, margin).save(folder / "model")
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
    """Compare the final model with one trained here alone, which takes a while."""
    card = scorecard(shard, _final_model(shard, state, margin))
    write_json(run_folder(site, shard.plan) / "scorecard.json", card)
    for line in lines(card):
        log.info("%s", line)


def run_folder(site: Site, plan: Plan) -> Path:
    """Where a site keeps a run's files."""
    return site.folder / "runs" / plan.run


def _final_model(shard: Shard, state: Arrays, margin: float) -> Model:
    plan = shard.plan
    spec = ModelSpec.of(plan.settings, shard.population.dataset.roles, plan.schema, margin)
    return Model(spec, learner_at(shard).model(state))


def _digest(settings: Settings) -> str:
    """Of the files' bytes and of how they are read. They may move."""
    digest = hashlib.sha256(settings.data.but(path=None).model_dump_json().encode())
    for path in find_files(str(settings.data.path)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
