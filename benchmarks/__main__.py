"""Print the tables of docs/performance.md.

python -m benchmarks                  A to F beside stock Flower and pfl, then trees, text, serving
python -m benchmarks A C local pfl    only some workloads or systems (local, flwr, flower, pfl)
python -m benchmarks trees [TABLE..]  the trees beside LightGBM at equal AUC: bank and million, or
                                      wide, sparse, categories, classes, ten-million
python -m benchmarks text             the linear model beside scikit-learn's pooled pipeline
python -m benchmarks scale [PART...]  all parts, or some of: clients, rounds, skew
python -m benchmarks width [WORD...]  every command, or the cases whose names hold a word
python -m benchmarks serving [PART]   all parts, or some of: row, export, endpoint, history
python -m benchmarks payments [N...]  history features and training, on N payments
python -m benchmarks parties [NAME..] what each party gets on public data, for docs/results.md
python -m benchmarks whole [CASE...]  default deployments: municipalities, sparkov, 5, 20, 50 kits
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import parties, payments, race, scale, serving, text, trees, whole, width


def main() -> None:
    """Run the benchmarks that the command line names."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("only", nargs="*")
    parser.add_argument("--repeats", type=int, default=3, help="runs, of which the median counts")
    parser.add_argument("--rounds", type=int, help="instead of each workload's own number")
    arguments = parser.parse_args()
    # Installed packages come compiled; without this, ours alone would be compiled at every start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with TemporaryDirectory(prefix="fl-app-benchmark-") as scratch:
        match arguments.only:
            case ["scale", *only]:
                scale.main(Path(scratch), only)
            case ["parties", *only]:
                parties.main(Path(scratch), only)
            case ["payments", *only]:
                payments.main(Path(scratch), only)
            case ["whole", *only]:
                whole.main(only)
            case ["width", *only]:
                width.main(Path(scratch), only)
            case ["trees", *only]:
                trees.main(Path(scratch), only, arguments.repeats)
            case ["text"]:
                text.main(Path(scratch), arguments.repeats)
            case ["serving", *only]:
                serving.main(Path(scratch), only)
            case only:
                race.main(Path(scratch), only, arguments.repeats, arguments.rounds)
                if not only:
                    trees.main(Path(scratch), [], arguments.repeats)
                    text.main(Path(scratch), arguments.repeats)
                    serving.main(Path(scratch), [])


if __name__ == "__main__":
    main()
