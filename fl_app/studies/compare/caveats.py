"""What a reader must know before relying on a comparison's verdict."""

from collections.abc import Iterator

from fl_app.server.summary import Result
from fl_app.studies.compare.entries import ARMS, MAX_ALONE, OWN, client_name
from fl_app.studies.wording import counted, listed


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
