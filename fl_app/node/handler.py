"""How a node answers the server's messages."""

import sys
import traceback
from pathlib import Path
from typing import cast

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

from fl_app.errors import UserError, is_out_of_memory
from fl_app.log import log, print_log
from fl_app.node.greeting import first_hello, signed_hello, simulated_hello
from fl_app.node.own_models import save_personal_models
from fl_app.node.release import release
from fl_app.node.site import admission, approvals, delivery
from fl_app.node.site.policy import Site
from fl_app.privacy import masking
from fl_app.protocol import wire
from fl_app.protocol.messages import Ask, Fault, Hello, Plan, Refusal, Request, code_hash
from fl_app.protocol.query import Arrays
from fl_app.protocol.shard import Shard
from fl_app.server.continuation import KeepTrainedRows
from fl_app.tasks.checks import refuse_only_text
from fl_app.tasks.population import load_population, remember

IN_PROCESS = "in-process"  # a node config key that only our own grid sets


def answer(message: Message, context: Context) -> Message:
    """The reply to any message of a run. A site's errors quote nothing from its data."""
    config = context.node_config
    if IN_PROCESS not in config:
        print_log()
    if _simulated(context):
        try:
            return _answer(message, context, None)
        except UserError as error:
            return Message(Error(Fault.REFUSED, str(error)), reply_to=message)
    name = str(config.get("name", f"node {context.node_id}"))
    try:
        return _answer(message, context, Site.from_config(config, context.node_id))
    except approvals.AwaitsApproval as waiting:
        return Message(Error(Fault.UNAPPROVED, str(waiting)), reply_to=message)
    except Refusal as refusal:
        log.error("%s", _refuses(name, str(refusal)))
        reason = _refuses(name, refusal.public or str(refusal))
    except Exception as error:
        _log_failure(error)  # the text may quote the site's data, so it stays here
        reason = f"{name} could not answer{_public_cause(error)}."
    return Message(Error(Fault.REFUSED, reason), reply_to=message)


def _refuses(name: str, why: str) -> str:
    return f"{name} refuses: {why.removesuffix('.')}."


def _public_cause(error: Exception) -> str:
    if isinstance(error, UserError) and error.public:
        return f": {error.public}"
    if is_out_of_memory(error):
        return ": it has run out of memory"
    return "; its own log says why"


def _simulated(context: Context) -> bool:
    # The node config of a simulation can be imitated by a SuperNode, but Ray cannot.
    on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return IN_PROCESS in context.node_config or on_ray


def _answer(message: Message, context: Context, site: Site | None) -> Message:
    asked = message.content.get("ask", ConfigRecord())  # see `wire.read`
    if asked.get("code") != code_hash():  # at a site, or on another machine of a Ray cluster
        raise Refusal(f"this node's fl-app ({code_hash()}) is not the server's; install the same")
    ask = Ask(message.metadata.message_type)
    plan, request, arrays = wire.read(message)
    if ask == Ask.HELLO:
        hello = ConfigRecord({"json": _hello(plan, request, context, site).model_dump_json()})
        return Message(RecordDict({"hello": hello}), reply_to=message)
    if site:
        shard = admission.admitted_shard(site, plan, ask, request)
    else:
        shard = _simulated_shard(plan, context, ask)
    if ask == Ask.DELIVER:
        if not site:
            save_personal_models(shard, arrays, request.margin)
        elif not admission.is_closed(site, plan):  # a run has one model
            _accept_delivery(site, shard, request, arrays)
            admission.close(site, plan)
        return Message(RecordDict(), reply_to=message)
    key = _masking_key(request, context)
    if key is None:
        return Message(Error(Fault.NO_KEY, "no key for this sum"), reply_to=message)
    if site and request.round:
        _log_round(request.round, plan.settings.rounds, context)
    reply = release(shard, request, arrays, site, key)
    return Message(RecordDict({"arrays": wire.to_record(reply)}), reply_to=message)


def _accept_delivery(site: Site, shard: Shard, request: Request, arrays: Arrays) -> None:
    if request.renews:
        delivery.renew(site, shard.plan, request.renews)
        return
    if shard.plan.protection.exact:
        KeepTrainedRows().compute(shard)
    save_personal_models(shard, arrays, request.margin)
    shared = delivery.keep_shared_model(site, shard, arrays, request.margin)
    try:
        delivery.make_site_model(site, shard, shared)
    except Exception as error:
        if isinstance(error, UserError) and error.public:  # such as a full disk
            raise
        _log_failure(error)  # it may depend on the rows, so the server is not told
        delivery.record_failure(site, shard.plan.run)


def _log_round(number: int, rounds: int, context: Context) -> None:
    """Once, though a round may take many exchanges."""
    logged = context.state.config_records.get("logged", ConfigRecord())
    if logged.get("round") != number:
        context.state["logged"] = ConfigRecord({"round": number})
        log.debug("Training round %s of %s.", number, rounds)


def _masking_key(request: Request, context: Context) -> bytes | None:
    """The key for this sum. None if the node has restarted, or has seen the counter before."""
    if not request.roster:
        return b""
    secrets = context.state.config_records.get("masks")
    if not secrets or request.counter <= cast(int, secrets["counter"]):
        return None
    secrets["counter"] = request.counter
    return cast(bytes, secrets["key"])


def _log_failure(error: Exception) -> None:
    text = str(error) if isinstance(error, UserError) else traceback.format_exc()
    for line in text.splitlines():
        log.error("%s", line)


def _simulated_shard(plan: Plan, context: Context, ask: Ask) -> Shard:
    index = int(context.node_config["partition-id"])
    nodes = int(context.node_config["num-partitions"])
    # A Ray worker serves any node, so it keeps them all for as long as the plan stays.
    shards: dict[int, Shard] = remember("shards", (plan, nodes), dict)
    if ask == Ask.HELLO or index not in shards:
        population = load_population(plan.settings)
        if ask == Ask.HELLO and population.task.is_table:
            refuse_only_text(population.rows)
        clients = population.hosted(index, nodes)
        folder = Path(plan.folder) if plan.folder else None
        shards[index] = Shard(f"node {index + 1}", plan, population, clients, folder)
    return shards[index]


def _hello(plan: Plan, request: Request, context: Context, site: Site | None) -> Hello:
    if site and site.name not in plan.peers:
        admission.try_run(site, plan)
        return first_hello(site)
    key = masking.new_key()
    public = masking.public_key(key).hex()
    if site:
        shard = admission.admitted_shard(site, plan, Ask.HELLO, request)
        hello = signed_hello(site, shard, request, public)
    else:
        nodes = int(context.node_config["num-partitions"])
        hello = simulated_hello(_simulated_shard(plan, context, Ask.HELLO), nodes, public)
    context.state["masks"] = ConfigRecord({"key": key, "counter": 0})
    return hello
