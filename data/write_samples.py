"""Write this folder's samples from the generated demo sets."""

from pathlib import Path

from fl_app.data.generated import demo
from fl_app.data.transactions import transactions

folder = Path(__file__).parent

messages, _ = demo("spam", 500)
messages.to_csv(folder / "messages.tsv", sep="\t", index=False)
messages.to_json(folder / "messages.jsonl", orient="records", lines=True)

payments, _ = demo("fraud", 800)
payments.to_csv(folder / "payments.csv", index=False)
payments.to_parquet(folder / "payments.parquet")
payments.to_excel(folder / "payments.xlsx", index=False)

transactions(3_000).to_csv(folder / "transactions.csv", index=False)

journeys, _ = demo("journey", 150)
journeys.to_csv(folder / "journeys.csv", index=False)
journeys.to_feather(folder / "journeys.feather")

for bank, rows in demo("fraud", 2_000)[0].groupby("bank"):
    rows.drop(columns="bank").to_csv(folder / "banks" / f"{bank}.csv", index=False)
