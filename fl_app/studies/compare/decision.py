"""A comparison's first screen: should a party federate, judged on its own rows?"""

from collections.abc import Iterator

from fl_app.server.summary import Result
from fl_app.studies.wording import difference, listed, number
from fl_app.targets.metrics import LABELS, LOWER_IS_BETTER
from fl_app.targets.significance import advantage

_SMALL_GAIN = 0.01  # where the intervals rule out more, training alone is enough
_LARGE_LEAD = 0.2
_IN_USE = {1: "clearly beats", 0: "does not clearly differ from", -1: "is clearly behind"}


def party_arms(result: Result) -> dict[str, str]:
    """The arms that are a party's model, each with the words for how it came about."""
    arms = {}
    if "deployed" in result["own_rows"]["arms"]:
        arms["deployed"] = "with this privacy" if result["privacy"] else "in a default deployment"
    if not result["privacy"]:
        arms["best"] = "with exact sums"
    return arms


def decision(result: Result) -> str:
    """One sentence, which claims no more than the intervals do."""
    arms, metric = party_arms(result), result["metric"]
    signs = {arm: advantage(_lead(result, arm, "local"), metric) for arm in arms}
    first = next(iter(arms))
    figures = _figures(result, arms)
    if _lead(result, first, "local")["low"] is None:
        return "There is no verdict: the clients have too few test rows of their own to judge."
    if signs[first] < 0:
        return (
            f"Do not federate with these settings, as it is worse than training alone: {figures}."
        )
    if not any(_may_have_skill(_lead(result, arm, "majority"), metric) for arm in arms):
        return (
            "Do not federate on this data: there is no clear gain, as no model clearly beats the "
            "trivial guess on a client's own rows."
        )
    if signs[first] > 0 and first == "deployed":
        return f"Federate: {figures}."
    if signs.get("best", 0) > 0:
        return f"Federate if the parties accept exact sums (dp=none): {figures}."
    if max(_most_gained(result, arm) for arm in arms) < _SMALL_GAIN:
        return f"Training alone is enough, as federating brings no clear gain: {figures}."
    return f"It is too early to federate, as these rows show no clear gain: {figures}."


def support(result: Result) -> Iterator[str]:
    """The few sentences that belong beside the decision."""
    arms = party_arms(result)
    gains = [f"{difference(_lead(result, arm, 'local'))} {how}" for arm, how in arms.items()]
    sentence = f"Against training alone, that is {' and '.join(gains)}"
    if _lead(result, "best", "local")["low"] is not None:
        sentence += "; brackets hold 95% intervals"
    yield f"{sentence}."
    if result["deployment"] and result["deployment"]["error"]:
        yield f"A default deployment of these settings would stop: {result['deployment']['error']}"
    if result.get("ranked_backwards"):
        yield (
            f"The shared model ranks the rows of {listed(result['ranked_backwards'])} backwards; "
            "if the labels are swapped there, correct them and compare again."
        )
    yield from _model_in_use(result, arms)
    yield from _telling_apart(result)


def _model_in_use(result: Result, arms: dict[str, str]) -> Iterator[str]:
    if "baseline" not in result["arms"]:
        return
    arm, how = next(iter(arms.items()))
    lead = _lead(result, arm, "baseline")
    yield (
        f"On its own rows, a client's model {how} {_IN_USE[advantage(lead, result['metric'])]} the "
        f"model in use, which reaches {_mean(result, 'baseline')}: the difference is "
        f"{difference(lead)}."
    )


def _telling_apart(result: Result) -> Iterator[str]:
    """Clients with different shares of a class let a model look skilled that knows nothing."""
    metric = result["metric"]
    overall = advantage(result["differences"]["federated-majority"][metric], metric)
    within = advantage(_lead(result, "federated", "majority"), metric)
    if overall > 0 and within < 1 and _lead(result, "federated", "majority")["low"] is not None:
        everyone = number(result["arms"]["federated"][metric]["mean"])
        yield (
            f"The shared model's {LABELS[metric]} is {everyone} on everyone's rows but "
            f"{_mean(result, 'federated')} within a client, so what looks like skill there comes "
            "from telling the clients apart."
        )


def _figures(result: Result, arms: dict[str, str]) -> str:
    after = [f"{_mean(result, arm)} {how}" for arm, how in arms.items()]
    levels = [f"{_mean(result, 'local')} alone", *after]
    listed = f"{', '.join(levels[:-1])} and {levels[-1]}"
    return f"on its own rows the average client's {LABELS[result['metric']]} is {listed}"


def _may_have_skill(lead: Result, metric: str) -> bool:
    """Whether a lead over the trivial guess is clear, or large though few seeds blur it."""
    is_large = metric not in LOWER_IS_BETTER and lead["mean"] > _LARGE_LEAD
    return is_large or advantage(lead, metric) > 0


def _most_gained(result: Result, arm: str) -> float:
    """The largest gain over training alone that the interval allows."""
    lead = _lead(result, arm, "local")
    if lead["low"] is None:
        return float("inf")
    return -lead["low"] if result["metric"] in LOWER_IS_BETTER else lead["high"]


def _lead(result: Result, first: str, second: str) -> Result:
    return result["own_rows"]["differences"][f"{first}-{second}"][result["metric"]]


def _mean(result: Result, arm: str) -> str:
    return number(result["own_rows"]["arms"][arm][result["metric"]]["mean"])
