import sqlite3

import numpy as np
import pytest

from fl_app.errors import UserError
from fl_app.protocol.shard import FILE, ClientStore


def test_it_agrees_with_a_copy_of_every_round_and_stays_small(tmp_path):
    """Rounds are repeated, and the run goes back to its checkpoint, at random."""
    random = np.random.default_rng(0)
    clients = range(6)
    after = {0: [None] * len(clients)}
    number, checkpoint = 1, 0
    with ClientStore.open(tmp_path) as store:
        for attempt in range(300):
            store.begin(number, clients, kept=[checkpoint])
            assert store.load(clients, number - 1) == after[number - 1]
            assert store.load(clients, checkpoint) == after[checkpoint]
            cohort = random.choice(clients, 2, replace=False).tolist()
            written = {client: f"{client} {attempt}".encode() for client in cohort}
            store.save(written, number)
            after[number] = [written.get(c, after[number - 1][c]) for c in clients]
            match random.choice(["on", "repeat", "save", "resume"], p=[0.6, 0.15, 0.15, 0.1]):
                case "on":
                    number += 1
                case "save":
                    number, checkpoint = number + 1, number
                case "resume":
                    number = checkpoint + 1
        with pytest.raises(UserError, match="is gone"):
            store.require(1)
    assert number > 50
    (versions,) = sqlite3.connect(tmp_path / FILE).execute("SELECT count(*) FROM states").fetchone()
    assert versions <= 3 * len(clients)
