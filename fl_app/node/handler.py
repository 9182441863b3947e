"""How a node answers the server. Every number leaves through `_seal`."""

import sys
import traceback
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict

from fl_app.config.settings import Data
from fl_app.errors import UserError
from fl_app.learners.network.work import work
from fl_app.log import log, print_log
from fl_app.node.site import ledger, records
from fl_app.node.site.policy import Site, shared_classes
from fl_app.privacy import masking
from fl_app.protocol.messages import (
    Ask,
    Census,
    Fault,
    Hello,
    Plan,
    Refusal,
    Request,
    code_hash,
    parse_plan,
)
from fl_app.protocol.metrics import Scores
from fl_app.protocol.shard import Shard
from fl_app.tasks.population import load_population, remember

IN_PROCESS = "in-process"  # a node config key that only our own grid sets
_MODEL_ROLES = {"label", "text", "case", "activity", "order", "attributes", "columns", "categories"}


def answer(message: Message, context: Context) -> Message:
    config = context.node_config
    if IN_PROCESS not in config:
        print_log()
    # The node config of a simulation can be imitated by a SuperNode, but Ray cannot.
    if IN_PROCESS in config or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        try:
            return _answer(message, context, None)
        except UserError as error:
            return Message(Error(Fault.REFUSED, str(error)), reply_to=message)
    name = config.get("name", f"node {context.node_id}")
    try:
        return _answer(message, context, Site.from_config(config, context.node_id))
    except Refusal as refusal:
        reason = f"{name} refuses: {str(refusal).removesuffix('.')}."
        log.error("%s", reason)
    except Exception as error:
        _log_failure(error)  # the text may quote the site's data, so it stays here
        reason = f"{name} could not answer; its own log says why."
    return Message(Error(Fault.REFUSED, reason), reply_to=message)


def _answer(message: Message, context: Context, site: Site | None) -> Message:
    asked = message.content.config_records.get("ask", ConfigRecord())
    if asked.get("code") != code_hash():  # at a site, or on another machine of a Ray cluster
        raise Refusal(f"this node's fl-app ({code_hash()}) is not the server's; install the same")
    ask, plan = Ask(message.metadata.message_type), parse_plan(cast(str, asked["plan"]))
    request = Request.model_validate_json(cast(str, asked["request"]))
    shard = _own_shard(plan, site, ask) if site else _shard(plan, context, fresh=ask == Ask.HELLO)
    if ask == Ask.HELLO:
        hello = _hello(shard, context, site).model_dump_json()
        return Message(RecordDict({"hello": ConfigRecord({"json": hello})}), reply_to=message)

    if site and not request.roster and not site.allow_unmasked:
        raise Refusal("it sends nothing unmasked unless its config has allow-unmasked = true")
    secrets = context.state.config_records.get("masks")
    if request.roster and not (secrets and request.counter > cast(int, secrets["counter"])):
        return Message(Error(Fault.NO_KEY, "no key for this sum"), reply_to=message)
    if site and ask in (Ask.COUNT, Ask.TRAIN):
        ledger.charge(site, plan, ask, request, len(shard.clients))
    if site and ask == Ask.TRAIN:
        log.info("Training round %s of %s.", request.step, plan.settings.rounds)

    # Under DP a site's exact figures stay there, and zeros take their place.
    exact, arrays = not (site and plan.settings.dp.on), ArrayRecord()
    if ask == Ask.CENSUS:
        values = np.array(shard.census(), float) if exact else np.zeros(len(Census._fields))
    elif ask == Ask.COUNT:
        values = shard.count(request.step)
    elif ask == Ask.TRAIN:
        done, each = work(shard, _weights(message), request)
        if not exact:
            done = done._replace(scoring_seconds=0.0, scores=np.zeros_like(done.scores))
        values = done.pack()
        if each and not request.roster:
            arrays["each"] = Array(np.concatenate(each))
    else:
        assert request.evaluate is not None
        values = np.zeros(Scores.size(len(shard.schema.classes)))
        if exact:
            values = shard.score(_weights(message), request.evaluate, request.sample).vector
        if site and request.margin is not None:
            try:
                records.finish(site, shard, _weights(message), request.margin)
            except Exception as error:  # one site's trouble must not cost the others their run
                _log_failure(error)
    arrays["sum"] = Array(_seal(values, request, context))
    return Message(RecordDict({"arrays": arrays}), reply_to=message)


def _weights(message: Message) -> np.ndarray:
    return message.content.array_records["model"]["weights"].numpy()


def _log_failure(error: Exception) -> None:
    text = str(error) if isinstance(error, UserError) else traceback.format_exc()
    for line in text.splitlines():
        log.error("%s", line)


def _own_shard(plan: Plan, site: Site, ask: Ask) -> Shard:
    settings = site.apply(plan.settings)
    if ask == Ask.HELLO:
        ledger.check_affordable(site, plan)
    else:  # by now the server has settled the settings
        records.enter(site, plan, settings)
    population = load_population(settings, site.name, plan.agreed.classes if plan.agreed else ())
    if not site.data.text and (guessed := population.dataset.roles.text):
        site.check_columns([guessed])
    return Shard(site.name, plan, population, range(population.clients))


def _shard(plan: Plan, context: Context, fresh: bool) -> Shard:
    index, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    # A Ray worker serves any node, so it keeps them all for as long as the plan stays.
    shards: dict[int, Shard] = remember("shards", (plan, nodes), dict)
    if fresh or index not in shards:
        population = load_population(plan.settings)
        shards[index] = Shard(
            f"node {index + 1}", plan, population, population.hosted(index, nodes)
        )
    return shards[index]


def _hello(shard: Shard, context: Context, site: Site | None) -> Hello:
    key = masking.new_key()
    context.state["masks"] = ConfigRecord({"key": key, "counter": 0})
    dataset = shard.population.dataset
    classes, roles = dataset.classes, dataset.roles.but(path=None)
    if site:
        roles = Data(**roles.model_dump(include=_MODEL_ROLES))
        # Under DP even a name tells too much.
        public = not shard.plan.settings.dp.on and not shard.plan.settings.data.classes
        classes = shared_classes(shard.population) if public else ()
    return Hello(
        name=shard.name,
        nodes=None if site else int(context.node_config["num-partitions"]),
        clients=len(shard.clients),
        trainers=len(shard.trainers),
        columns=dataset.rows.columns,
        classes=classes,
        roles=roles,
        key=masking.public_key(key).hex(),
    )


def _seal(values: np.ndarray, request: Request, context: Context) -> np.ndarray:
    if not request.roster:
        return values
    secrets = context.state.config_records["masks"]
    secrets["counter"] = request.counter
    roster = [bytes.fromhex(key) for key in request.roster]
    try:
        return masking.mask(values, cast(bytes, secrets["key"]), roster, request.counter)
    except UserError as error:  # its wording is fixed, and the remedy is the server's
        raise Refusal(str(error)) from None
