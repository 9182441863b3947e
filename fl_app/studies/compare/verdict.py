"""A comparison's result in plain words: a headline, then the sentences that support it."""

from collections.abc import Iterator

from fl_app.server.summary import Result
from fl_app.studies.compare.decision import decision, support
from fl_app.studies.compare.trial import ALL, ARMS, MAX_ALONE, OWN, client_name
from fl_app.studies.wording import budget, counted, difference, heading, listed, number
from fl_app.targets.metrics import LABELS
from fl_app.targets.significance import advantage

_PRIVATE = {
    1: "still beats training alone",
    0: "does not clearly beat training alone",
    -1: "does worse than training alone",
}
_IN_USE = {1: "clearly beats", 0: "does not clearly differ from", -1: "is clearly behind"}


def first_screen(result: Result) -> list[str]:
    """The headline, then what a reader must know to act on it."""
    sentences = list(support(result)) if result["own_rows"] else []
    return [headline(result), *sentences, *caveats(result)]


def details(result: Result) -> list[str]:
    """Sentences on the shared model by itself."""
    parts = [_overall, _privacy, _shared_risk, _model_in_use]
    if _learned(result):  # or else no arm's lead over another means much
        parts += [_second_look, _gap, _clients]
    parts += [_budget, _other_tool]
    return [sentence for part in parts for sentence in part(result)]


def headline(result: Result) -> str:
    """One sentence, which claims no more than the intervals do."""
    if len(result["seeds"]) == 1:
        return "One seed cannot tell a gain from noise, so there is no verdict; use seeds=5."
    return decision(result) if result["own_rows"] else _against_pooling(result)


def _against_pooling(result: Result) -> str:
    """Where no client has enough rows to train alone."""
    it = "federating with privacy" if result.get("privacy") else "federating"
    if not _learned(result):
        return (
            f"There is no clear gain from {it}: the model does not clearly beat the trivial guess."
        )
    pooled = [pair for pair in ("centralized", "scikit_learn") if pair in result["arms"]]
    if any(_sign(result, f"federated-{arm}") < 0 for arm in pooled):
        return f"{heading(it)} beats the trivial guess, but falls short of pooling the data."
    return f"{heading(it)} works: it beats the trivial guess and is not clearly behind pooled data."


def _overall(result: Result) -> Iterator[str]:
    name = LABELS[result["metric"]]
    wordings = {
        "federated": "federated",
        "local": "for the average client alone",
        "centralized": "with the data pooled",
        "majority": "for the trivial guess",
        "successor": "for the most frequent successor",
    }
    means = [
        f"{_mean(result, arm)} {words}" for arm, words in wordings.items() if arm in result["arms"]
    ]
    yield f"{heading(name)} on everyone's test rows is {listed(means)}."
    if not result["own_rows"]:
        change = difference(_lead(result, "federated-centralized"))
        yield (
            f"Against pooling, federating changes {name} by {change}. No client has enough rows "
            "to train alone."
        )
        return
    everyone = _lead(result, "federated-local")
    own = _lead(result, "federated-local", OWN)
    sentence = (
        f"Against training alone, the shared model changes {name} by {difference(everyone)} there"
    )
    if own["mean"] is not None:
        sentence += f", and by {difference(own)} on a client's own rows"
    if everyone["low"] is not None:
        sentence += "; brackets hold 95% intervals"
    yield f"{sentence}."


def _privacy(result: Result) -> Iterator[str]:
    if not (result["privacy"] and result["own_rows"]) or len(result["seeds"]) == 1:
        return
    everyone = _PRIVATE[_sign(result, "federated-local")]
    own = _PRIVATE[_sign(result, "federated-local", OWN)]
    start = f"At epsilon {result['privacy']['epsilon']:.2g} the private shared model"
    if everyone == own:
        yield f"{start} {own}, which needs no noise."
    else:
        yield f"{start} {everyone} on everyone's rows, and {own} on a client's own."


def _shared_risk(result: Result) -> Iterator[str]:
    if "unshared" not in result["arms"]:
        return
    sharing = difference(_lead(result, "federated-unshared"))
    without = _mean(result, "unshared")
    yield f"Without shared risk the federation reaches {without}, so sharing adds {sharing}."
    if result["own_rows"]:
        alone = difference(_lead(result, "unshared-local"))
        yield f"The federated model by itself adds {alone} to training alone."


def _model_in_use(result: Result) -> Iterator[str]:
    if "baseline" in result["arms"] and not result["own_rows"]:
        lead = _lead(result, "federated-baseline")
        stands = _IN_USE[_sign(result, "federated-baseline")]
        yield (
            f"The federated model {stands} the model in use, which reaches "
            f"{_mean(result, 'baseline')}: the difference is {difference(lead)}."
        )


def _second_look(result: Result) -> Iterator[str]:
    """What the headline alone would hide."""
    if "successor" in result["arms"] and _sign(result, "federated-successor") < 1:
        yield "The model is not clearly better than guessing each activity's usual successor."
    gains = result["differences"].get("federated-local")
    if result["metric"] == "auc" and gains:
        sharper = gains["average_precision"]  # AUC has little room near 1
        if advantage(sharper, "average_precision") and not advantage(gains["auc"], "auc"):
            yield f"Average precision does change clearly, by {difference(sharper)}."


def _gap(result: Result) -> Iterator[str]:
    closed = result["gap_closed"]
    if closed is None:
        return
    percent = min(100, max(0, round(100 * closed)))
    share = {0: "none", 100: "all"}.get(percent, f"{percent}%")
    yield f"On everyone's rows it closes {share} of the gap between training alone and pooling."


def _clients(result: Result) -> Iterator[str]:
    if len(result["per_client"]) < 2 or len(result["seeds"]) < 2:
        return
    everyone = _winners(result, ALL)
    own = _winners(result, OWN)
    if everyone == own:
        yield f"With the shared model by itself, {own}."
    else:
        yield f"With the shared model by itself, on everyone's rows {everyone}; on their own {own}."


def _winners(result: Result, rows: str) -> str:
    clients = result["per_client"]
    signs = [advantage(client[rows]["federated-local"], result["metric"]) for client in clients]
    claims = []
    for sign, verb in (1, "gain"), (-1, "lose"):
        names = [client_name(c) for c, found in zip(clients, signs, strict=True) if found == sign]
        if len(names) == len(clients):
            return f"all {len(names)} {verb}"
        if names:
            # An artificial client's name means nothing to the reader.
            who = f"{len(names)} of {len(clients)}" if result["rehearsal"] else listed(names)
            claims.append(f"{who} {verb}s" if len(names) == 1 else f"{who} {verb}")
    if not claims:
        return "nobody clearly gains or loses"
    others = " (the others show no clear change)" if 0 in signs else ""
    return ", ".join(claims) + others


def _budget(result: Result) -> Iterator[str]:
    if not result["budget"]:
        return
    start = f"Set for {budget(result['budget'])}, the federated model catches"
    own = result["own_alerts"]
    if own:
        is_clear = advantage(own["differences"]["federated-local"]["recall"], "recall")
        yield (
            f"{start} {_caught(own['arms']['federated'])}; the clients alone, each on its own "
            f"rows, catch {_caught(own['arms']['local'])}. The difference in recall is "
            f"{'clear' if is_clear else 'not clear'}."
        )
    else:
        yield f"{start} {_caught(result['arms']['federated'])}."
    if "baseline" in result["arms"]:
        yield f"On the same budget the model in use catches {_caught(result['arms']['baseline'])}."


def _caught(metrics: Result) -> str:
    mean = {name: estimate["mean"] for name, estimate in metrics.items()}
    return (
        f"{mean['caught']:,.0f} of {mean['caught'] + mean['missed']:,.0f} with "
        f"{mean['alerts']:,.0f} alerts (recall {number(mean['recall'])}, precision "
        f"{number(mean['precision'])})"
    )


def _other_tool(result: Result) -> Iterator[str]:
    if "scikit_learn" in result["arms"] and _sign(result, "federated-scikit_learn") < 0:
        method = next(iter(result["training"]["arms"]["scikit_learn"]["methods"]))
        yield (
            "Another tool does clearly better than the federated model: on pooled data "
            f"scikit-learn reaches {_mean(result, 'scikit_learn')} with {method}."
        )


def _learned(result: Result) -> bool:
    return _sign(result, "federated-majority") > 0


def _sign(result: Result, pair: str, rows: str = ALL) -> int:
    """1 if the pair's first arm is clearly the better, -1 if the second is, and 0 otherwise."""
    return advantage(_lead(result, pair, rows), result["metric"])


def _lead(result: Result, pair: str, rows: str = ALL) -> Result:
    """The difference between two arms in the verdict's metric, with its interval."""
    scope = result["own_rows"] if rows == OWN else result
    return scope["differences"][pair][result["metric"]]


def _mean(result: Result, arm: str) -> str:
    return number(result["arms"][arm][result["metric"]]["mean"])


def caveats(result: Result) -> Iterator[str]:
    """A sentence for each limit of this comparison."""
    if len(result["seeds"]) in (2, 3):
        yield "So few seeds give wide intervals, which hide real differences; use seeds=5 or more."
    if result["handicaps"]:
        yield f"Only the federated model was trained with {listed(result['handicaps'])}."
    yield from _cut_short(result)
    yield from _clients_left_out(result)
    if result["training"]["init"]:
        yield "The models began as an earlier run; if that saw these rows, the metrics flatter."
    if result["rehearsal"]:
        yield (
            f"This is a rehearsal: one data set was cut into "
            f"{counted(result['clients'], 'artificial client')}, and real partners' data will "
            "differ in ways that a cut cannot show."
        )
    if result["generated"]:
        yield "The data is generated, so these metrics say nothing about yours."


def _cut_short(result: Result) -> Iterator[str]:
    arms = [
        ARMS[arm].lower()
        for arm, trained in result["training"]["arms"].items()
        if arm != "fine_tuned" and 2 * trained["capped"] >= trained["models"]
    ]
    if arms:
        yield (
            f"Still improving at the last round: {listed(arms)}. A larger rounds= may change "
            "this verdict."
        )


def _clients_left_out(result: Result) -> Iterator[str]:
    clients = result["per_client"]
    unjudged = [client for client in clients if client[OWN]["federated-local"]["low"] is None]
    if unjudged and len(result["seeds"]) > 1:
        who = listed([client_name(client) for client in unjudged])
        if result["rehearsal"]:
            who = f"{len(unjudged)} of {len(clients)} clients"
        yield f"Too few test rows, or too few of one class, for a verdict on their own rows: {who}."
    if 0 < len(clients) < result["clients"]:
        some = f"{len(clients)} of the {result['clients']:,} clients"
        if len(clients) == MAX_ALONE:
            yield f"A sample of {some} trained alone."
        else:
            yield f"Only {some} have training rows."
