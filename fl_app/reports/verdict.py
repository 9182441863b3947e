"""A comparison's result in plain words: a headline, then the sentences that support it."""

from collections.abc import Iterator
from typing import Any

from fl_app.server.summary import LABELS
from fl_app.studies.compare.entries import ALL, ARMS, OWN
from fl_app.studies.compare.setup import MAX_ALONE
from fl_app.studies.intervals import direction
from fl_app.studies.wording import budget, counted, difference, heading, listed, number

Result = dict[str, Any]
_NO_GAIN = "There is no clear gain from federating"
_ELSEWHERE = "Federating helps on everyone's rows"
_WORSE = "Federating does worse than training alone"
# By how the federated model does against a client alone: on everyone's rows, and on its own.
_HEADLINES = {
    (1, 1): "Federating helps: it beats training alone, even on a client's own rows.",
    (1, 0): f"{_ELSEWHERE}; on a client's own rows it makes no clear difference.",
    (1, -1): f"{_ELSEWHERE}, but on its own a client does better alone.",
    (0, 1): "Federating helps on a client's own rows.",
    (-1, 1): "Federating helps on a client's own rows, but does worse on everyone's.",
    (0, -1): f"{_WORSE} on a client's own rows, with these settings.",
    (-1, 0): f"{_WORSE} on everyone's rows, with these settings.",
    (-1, -1): f"{_WORSE}, with these settings.",
}


def verdict(result: Result) -> list[str]:
    parts = [_overall, _second_look, _gap, _clients, _budget, _limit, _caveats]
    if not _learned(result):  # then nobody's edge over another means much
        parts = [_overall, _budget, _limit, _caveats]
    return [headline(result), *(sentence for part in parts for sentence in part(result))]


def headline(result: Result) -> str:
    if len(result["seeds"]) == 1:
        return "One seed cannot tell a gain from noise, so there is no verdict; use seeds=5."
    unlearned = f"{_NO_GAIN}: the model does not clearly beat the trivial guess."
    if not result["own_rows"]:
        if not _learned(result):
            return unlearned
        if direction(_pair(result, "federated-centralized")) < 0:
            return "Federating beats the trivial guess, but falls short of pooling the data."
        return "Federating works: it beats the trivial guess and is not clearly behind pooled data."
    everyone, own = (_pair(result, "federated-local", r) for r in (result, result["own_rows"]))
    signs = direction(everyone), direction(own)
    if not _learned(result) and (1 in signs or -1 not in signs):
        return unlearned
    if signs == (1, 0) and own["low"] is None:
        return f"{_ELSEWHERE}; on a client's own rows it cannot be judged."
    if any(signs):
        return _HEADLINES[signs]
    steady = everyone["low"] is not None and everyone["low"] * everyone["high"] > 0
    size = "too small to matter" if steady else "within noise"
    return f"{_NO_GAIN}: the difference from training alone is {size}."


def _overall(result: Result) -> Iterator[str]:
    name, mean = LABELS[result["metric"]], _means(result)
    alone = f"{mean['local']} for the average client alone, " if "local" in mean else ""
    successor = (
        f" and {mean['successor']} for the most frequent successor" if "successor" in mean else ""
    )
    yield (
        f"{heading(name)} on everyone's test rows is {mean['federated']} federated, {alone}"
        f"{mean['centralized']} with the data pooled{',' if successor else ' and'} "
        f"{mean['majority']} for the trivial guess{successor}."
    )
    if result["own_rows"]:
        own = _pair(result, "federated-local", result["own_rows"])
        yield (
            f"Against training alone, federating changes {name} by "
            f"{difference(_pair(result, 'federated-local'))} there"
            + f", and by {difference(own)} on a client's own rows" * (own["mean"] is not None)
            + "; brackets hold 95% intervals" * (len(result["seeds"]) > 1)
            + "."
        )
    else:
        yield (
            f"Against pooling, federating changes {name} by "
            f"{difference(_pair(result, 'federated-centralized'))}. Each case is a client, with "
            "too few events to train alone."
        )


def _second_look(result: Result) -> Iterator[str]:
    """What the headline alone would hide."""
    differences, metric = result["differences"], result["metric"]
    if "federated-successor" in differences and direction(_pair(result, "federated-successor")) < 1:
        yield "The model is not clearly better than guessing each activity's usual successor."
    if metric == "auc" and (gains := differences.get("federated-local")):
        sharper = gains["average_precision"]  # AUC has little room near 1
        if direction(sharper) and not direction(gains[metric]):
            yield f"Average precision does change clearly, by {difference(sharper)}."


def _gap(result: Result) -> Iterator[str]:
    closed = result["gap_closed"]
    if closed is not None:
        share = "none" if closed < 0.005 else "all" if closed >= 0.995 else f"{closed:.0%}"
        yield f"Federating closes {share} of the gap between training alone and pooling."


def _clients(result: Result) -> Iterator[str]:
    if len(result["per_client"]) < 2 or len(result["seeds"]) < 2:
        return
    everyone, own = (_winners(result, rows, "federated") for rows in (ALL, OWN))
    if everyone == own:
        yield f"Client by client, {own}."
    else:
        yield f"Client by client, on everyone's rows {everyone}. On their own rows {own}."
    tuned = _pair(result, "fine_tuned-local", result["own_rows"])
    untuned = _pair(result, "federated-local", result["own_rows"])
    if direction(tuned) > direction(untuned):
        yield (
            "If each client then fine-tunes the federated model, the change on its own rows is "
            f"{difference(tuned)}{', a clear gain' * (direction(tuned) > 0)}."
        )


def _winners(result: Result, rows: str, arm: str) -> str:
    clients, claims = result["per_client"], []
    signs = [direction(client[rows][f"{arm}-local"]) for client in clients]
    for sign, verb in (1, "gain"), (-1, "lose"):
        names = [_name(c) for c, found in zip(clients, signs, strict=True) if found == sign]
        if len(names) == len(clients):
            return f"all {len(names)} {verb}"
        if names:
            # An artificial client's name means nothing to the reader.
            who = f"{len(names)} of {len(clients)}" if result["rehearsal"] else listed(names)
            claims.append(f"{who} {verb}{'s' * (len(names) == 1)}")
    if not claims:
        return "nobody clearly gains or loses"
    return ", ".join(claims) + " (the others show no clear change)" * (0 in signs)


def _name(client: Result) -> str:
    return f"client {client['name']}" if client["name"].isdigit() else client["name"]


def _budget(result: Result) -> Iterator[str]:
    if not result["budget"]:
        return
    start = f"Set for {budget(result['budget'])}, the federated model catches"
    if own := result["own_alerts"]:
        clear = direction(own["differences"]["federated-local"]["recall"])
        yield (
            f"{start} {_counts(own['arms']['federated'])}; the clients alone, each on its own "
            f"rows, catch {_counts(own['arms']['local'])}. The difference in recall is "
            f"{'clear' if clear else 'not clear'}."
        )
    else:
        yield f"{start} {_counts(result['arms']['federated'])}."


def _counts(metrics: Result) -> str:
    mean = {name: figure["mean"] for name, figure in metrics.items()}
    return (
        f"{mean['caught']:,.0f} of {mean['caught'] + mean['missed']:,.0f} with "
        f"{mean['alerts']:,.0f} alerts (recall {number(mean['recall'])}, precision "
        f"{number(mean['precision'])})"
    )


def _limit(result: Result) -> Iterator[str]:
    if (
        "scikit_learn" in result["arms"]
        and direction(_pair(result, "scikit_learn-centralized")) > 0
    ):
        method = next(iter(result["training"]["arms"]["scikit_learn"]["methods"]))
        yield (
            f"The network is a limit too: on pooled data scikit-learn reaches "
            f"{_means(result)['scikit_learn']} with {method}."
        )


def _caveats(result: Result) -> Iterator[str]:
    if len(result["seeds"]) in (2, 3):
        yield "So few seeds give wide intervals, which hide real differences; use seeds=5 or more."
    if result["handicaps"]:
        yield f"Only the federated model was trained with {listed(result['handicaps'])}."
    training, sampled = result["training"], len(result["per_client"])
    capped = [
        ARMS[arm].lower()
        for arm, trained in training["arms"].items()
        if arm != "fine_tuned" and 2 * trained["capped"] >= trained["models"]
    ]
    if capped:
        yield (
            f"Stopped by the cap of {counted(training['cap'], 'round')}, perhaps too early: "
            f"{listed(capped)}. A larger rounds= may change this verdict."
        )
    unjudged = [_name(c) for c in result["per_client"] if c[OWN]["federated-local"]["low"] is None]
    if unjudged and len(result["seeds"]) > 1:
        yield (
            "Too few test rows, or too few of one class, for a verdict on their own rows: "
            + (f"{len(unjudged)} of {sampled} clients" if result["rehearsal"] else listed(unjudged))
            + "."
        )
    if 0 < sampled < result["clients"]:
        some = f"{sampled} of the {result['clients']:,} clients"
        yield (
            f"A sample of {some} trained alone."
            if sampled == MAX_ALONE
            else f"Only {some} have training rows."
        )
    if training["init"]:
        yield "Every network began as an earlier run; if that saw these rows, the figures flatter."
    if result["rehearsal"]:
        yield (
            f"This is a rehearsal: one data set was cut into "
            f"{counted(result['clients'], 'artificial client')}, and real partners' data will "
            "differ in ways that a cut cannot show."
        )
    if result["generated"]:
        yield "The data is generated, so these figures say nothing about yours."


def _learned(result: Result) -> bool:
    return direction(_pair(result, "federated-majority")) > 0


def _pair(result: Result, pair: str, rows: Result | None = None) -> Result:
    return (rows or result)["differences"][pair][result["metric"]]


def _means(result: Result) -> dict[str, str]:
    return {arm: number(found[result["metric"]]["mean"]) for arm, found in result["arms"].items()}
