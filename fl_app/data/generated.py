"""Generated data sets, which need no network. Nobody and nothing in them is real."""

from typing import Any

import numpy as np
import pandas as pd

from fl_app.errors import UserError
from fl_app.randomness import generator

Generated = tuple[pd.DataFrame, dict[str, Any]]  # the rows, and their columns' roles

# A message is an opening, a subject, a detail and a closing. All kinds share the other three
# parts, and each kind of spam has an honest twin, so no single word settles the label.
OPENINGS = ["hi", "hello", "hey", "good morning", "reminder:", "urgent:", "good news,", "sorry,"]
HONEST = [
    "are you free for lunch",
    "the meeting has moved",
    "my train is late again",
    "I left the keys with your sister",
    "dinner is ready, come home",
    "our team won the quiz prize",
    "I have two free tickets for the match",
    "your parcel is with the neighbour",
    "I paid the delivery fee for you",
    "I sent the rent to your account",
    "the bank found my card",
    "thanks for the loan of your bike",
    "can you lend me some cash",
]
SPAM = [
    ["you have won our prize draw", "claim your free tickets", "you are our lucky winner"],
    ["your parcel is on hold", "pay the delivery fee", "customs has stopped your package"],
    ["your account is locked", "verify your bank card", "we found an unusual login"],
    ["your loan is approved", "get instant cash, no credit check", "write off your debt"],
]
DETAILS = ["today", "tonight", "by Friday", "this week", "right now", "before noon", "tomorrow"]
CLOSINGS = [
    "see you soon",
    "let me know",
    "thanks",
    "please reply",
    "it is ${amount}",
    "call {number}",
    "see https://www.example.com/{amount}",
    "go to http://example.org/{number}",
]
SITES = ["north", "east", "south", "west"]

BANKS = {"alder": 0.35, "birch": 0.25, "cedar": 0.2, "elm": 0.12, "fir": 0.08}
CHANNELS = ["shop", "online", "cash machine", "transfer"]
MERCHANTS = ["groceries", "fuel", "restaurant", "clothes", "travel", "electronics"]

# Activities 1 to 10 lie on the paths; 11 to 15 are noise.
PATHS = {
    (1, 4, 7, 6, 5, 5, 2, 3): 0.1,
    (3, 1, 4, 1, 5): 0.1,
    (10, 6, 2, 3, 7): 0.2,
    (10, 7, 8, 9): 0.2,
    (9, 4, 2): 0.4,
}
ATTRIBUTES = {
    "age": ["18-29", "30-39", "40-49", "50-64", "65+"],
    "income": ["low", "middle", "high"],
    "owner": ["no", "yes"],
    "employed": ["no", "yes"],
}


def demo(task: str, size: int | None) -> Generated:
    """The same draw on every call. `size` counts messages, payments or customers."""
    demos = {"spam": (_messages, 4_000), "fraud": (_payments, 12_000), "journey": (_events, 5_000)}
    if task not in demos:
        raise UserError(f"task={task} has no demo data; give your own file with data.path=FILE")
    draw, default_size = demos[task]
    return draw(generator(0, task), size or default_size)


def fedprox_synthetic(seed: int) -> Generated:
    """Synthetic(1, 1) of Li et al. 2020, except that a client has at most 2,000 rows."""
    rng = generator(seed, "fedprox_synthetic")
    features, classes = 60, 10
    deviations = np.arange(1, features + 1) ** -0.6
    tables = []
    for client in range(30):
        rows = min(int(rng.lognormal(4, 2)) + 50, 2_000)
        model_mean, feature_mean = rng.normal(size=2)
        weights = rng.normal(model_mean, 1, (features, classes))
        bias = rng.normal(model_mean, 1, classes)
        x = rng.normal(rng.normal(feature_mean, 1, features), deviations, (rows, features))
        table = pd.DataFrame(x).add_prefix("x")
        tables.append(
            table.assign(client=f"client_{client:02}", label=(x @ weights + bias).argmax(1))
        )
    return pd.concat(tables, ignore_index=True), {"label": "label", "client": "client"}


def _favouring(rng: np.random.Generator, owner: np.ndarray, kinds: int) -> np.ndarray:
    """A kind per row: mostly the one that is typical of the row's owner."""
    return np.where(rng.random(len(owner)) < 0.85, owner % kinds, rng.choice(kinds, len(owner)))


def _messages(rng: np.random.Generator, size: int) -> Generated:
    site = rng.choice(len(SITES), size, p=[0.4, 0.3, 0.2, 0.1])
    spam = rng.random(size) < 0.16
    lures = np.array(SPAM)[_favouring(rng, site, len(SPAM)), rng.choice(len(SPAM[0]), size)]
    disguised = rng.random(size) < 0.08
    subjects = np.where(spam & ~disguised, lures, rng.choice(HONEST, size))
    # The second half of CLOSINGS holds the amounts, numbers and addresses that spam prefers.
    half = len(CLOSINGS) // 2
    pushy = rng.random(size) < np.where(spam, 0.9, 0.15)
    closings = np.array(CLOSINGS)[rng.choice(half, size) + half * pushy]
    texts = [
        f"{opening} {subject} {detail}, {closing.format(amount=amount, number=f'0{number}')}"
        for opening, subject, detail, closing, amount, number in zip(
            rng.choice(OPENINGS, size),
            subjects,
            rng.choice(DETAILS, size),
            closings,
            rng.integers(5, 2_000, size),
            rng.integers(7_700_900_000, 7_700_901_000, size),  # reserved for fiction in the UK
            strict=True,
        )
    ]
    mislabelled = rng.random(size) < 0.005
    table = pd.DataFrame(
        {
            "site": np.array(SITES)[site],
            "label": np.where(spam ^ mislabelled, "spam", "ham"),
            "text": texts,
        }
    )
    return table, {"label": "label", "text": "text", "client": "site"}


def _payments(rng: np.random.Generator, size: int) -> Generated:
    bank = rng.choice(len(BANKS), size, p=list(BANKS.values()))
    fraud = rng.random(size) < 0.07
    # One fraud in eight looks like any other payment.
    kind = np.where(fraud & (rng.random(size) > 0.125), _favouring(rng, bank, 5), -1)
    card_testing, takeover, cloned_card, new_account, skimming = (kind == k for k in range(5))

    # Kinds pull a column in opposite directions, so no linear model finds them all.
    amount = 3.6 - 2.4 * card_testing + 2.0 * takeover + 1.2 * new_account
    distance = 2.0 + 3.0 * cloned_card - 2.2 * skimming
    account_age = 6.5 - 2.4 * new_account + 1.0 * takeover
    hour = rng.normal(14 - 10 * takeover + 7 * skimming, np.where(takeover | skimming, 1.5, 4))
    channel = np.select(
        [card_testing, takeover, cloned_card, skimming],
        ["online", "transfer", "shop", "cash machine"],
        rng.choice(CHANNELS, size, p=[0.45, 0.3, 0.1, 0.15]),
    )
    table = pd.DataFrame(
        {
            "bank": np.array(list(BANKS))[bank],
            "amount": rng.lognormal(amount, 0.9).round(2),
            "hour": hour.astype(int) % 24,
            "distance_km": rng.lognormal(distance, 1.0).round(1),
            "account_days": rng.lognormal(account_age, 0.8).astype(int),
            "payments_today": rng.poisson(2 + 4 * card_testing),
            "channel": channel,
            "merchant": np.where(new_account, "electronics", rng.choice(MERCHANTS, size)),
            "fraud": fraud.astype(int),
        }
    )
    for column in ("distance_km", "merchant"):
        table[column] = table[column].mask(rng.random(size) < 0.04)
    return table, {"label": "fraud", "client": "bank"}


def _events(rng: np.random.Generator, size: int) -> Generated:
    """The customer journeys of the City of Helsinki's federated learning experiment."""
    # A customer's row has a free slot for noise after each activity; 0 marks an empty slot.
    templates = np.zeros((len(PATHS), 2 * max(map(len, PATHS))), np.int8)
    for template, activities in zip(templates, PATHS, strict=True):
        template[: 2 * len(activities) : 2] = activities
    path = rng.choice(len(PATHS), size, p=list(PATHS.values()))
    slots = templates[path]
    gaps = slots[:, 1::2]
    noisy = (slots[:, ::2] > 0) & (rng.random(gaps.shape, np.float32) < 0.1)
    gaps[noisy] = rng.integers(11, 16, noisy.sum())

    filled = slots > 0
    lengths = filled.sum(1)
    codes = {
        name: rng.integers(len(values), size=size, dtype=np.int8)
        for name, values in ATTRIBUTES.items()
    }
    codes["income"][path == len(PATHS) - 1] = ATTRIBUTES["income"].index("high")
    columns = {
        "case": np.arange(size, dtype=np.int32).repeat(lengths),
        "step": filled.cumsum(1, dtype=np.int8)[filled],
        "activity": pd.Categorical.from_codes(slots[filled] - 1, [str(n) for n in range(1, 16)]),
    } | {
        name: pd.Categorical.from_codes(codes[name].repeat(lengths), values)
        for name, values in ATTRIBUTES.items()
    }
    roles = {"case": "case", "activity": "activity", "order": "step"}
    return pd.DataFrame(columns), {**roles, "attributes": tuple(ATTRIBUTES)}
