"""Generated card payments, as a bank would export them. Nobody and nothing in them is real."""

import numpy as np
import pandas as pd

from fl_app.randomness import generator

BANKS = {"alder": 0.35, "birch": 0.25, "cedar": 0.2, "elm": 0.12, "fir": 0.08}
CATEGORIES = {"groceries": 3.2, "fuel": 3.8, "restaurant": 3.3, "clothes": 4.1, "online": 3.6}
START = np.datetime64("2024-01-01T00:00:00")
DAYS = 120
PAYMENTS_A_CARD = 50
PAYMENTS_A_MERCHANT = 120


def transactions(size: int | None) -> pd.DataFrame:
    """`size` payments, oldest first. Every call gives the same."""
    rng, size = generator(0, "transactions"), size or 60_000
    cards = max(size // PAYMENTS_A_CARD, 2 * len(BANKS))
    merchants = max(size // PAYMENTS_A_MERCHANT, 2 * len(CATEGORIES))
    card, merchant = rng.integers(cards, size=size), rng.integers(merchants, size=size)
    category = merchant % len(CATEGORIES)
    day = rng.integers(DAYS, size=size) + rng.normal(14, 4, size) % 24 / 24
    usual = np.array(list(CATEGORIES.values()))[category] + rng.normal(0, 0.7, cards)[card]
    amount = rng.lognormal(usual, 0.5)

    # A breached merchant: for four weeks most of its payments are frauds, at every bank.
    breach = np.full(merchants, np.inf)
    breached = rng.choice(merchants, max(6, merchants // 25), replace=False)
    breach[breached] = np.linspace(-14, DAYS - 20, len(breached))
    since_breach = day - breach[merchant]
    fraud = (since_breach >= 0) & (since_breach < 28) & (rng.random(size) < 0.8)

    # A stolen card pays several large sums within hours, and a tested card tiny ones in minutes.
    for factor, length, spacing in ((5.0, 4, 1 / 24), (0.05, 6, 2 / 1440)):
        bursts = rng.choice(size, (size // 250 // length, length), replace=False)
        first = bursts[:, :1]
        amount[bursts] = factor * rng.lognormal(usual[first], 0.4, bursts.shape)
        card[bursts] = card[first]
        day[bursts] = day[first] + rng.exponential(spacing, bursts.shape).cumsum(axis=1)
        fraud[bursts] = True

    bank = rng.choice(len(BANKS), cards, p=list(BANKS.values()))[card]
    table = pd.DataFrame(
        {
            "time": START + (day * 86_400).astype("timedelta64[s]"),
            "bank": pd.Categorical.from_codes(bank, list(BANKS)),
            "card": pd.Categorical.from_codes(card, [f"C{n:06}" for n in range(cards)]),
            "merchant": pd.Categorical.from_codes(merchant, [f"M{n:05}" for n in range(merchants)]),
            "category": pd.Categorical.from_codes(category, list(CATEGORIES)),
            "amount": amount.round(2),
            "fraud": fraud.astype(np.int8),
        }
    )
    return table.sort_values("time", kind="stable", ignore_index=True)
