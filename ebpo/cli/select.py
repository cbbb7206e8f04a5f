"""Rank policies from their dataset alone, and compare them with the behavior policy."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

import ebpo

if TYPE_CHECKING:
    from ebpo.selection.select import Selection

HEADER = ["", "algorithm", "return", "low", "high", "vs. behavior", "energy", "OOD"]
COMPARISON_MESSAGES = {
    "better": "It is estimated to outperform the behavior policy.",
    "unclear": "The dataset does not show that it outperforms the behavior policy.",
    "worse": "It is estimated to be worse than the behavior policy: do not deploy it.",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run directories on one dataset")
    parser.add_argument("--data", metavar="SOURCE", help="that dataset, if it has moved")
    parser.add_argument("--horizon", type=int, help="steps per return (default: from the dataset)")
    parser.add_argument("--discount", type=float, help="default: the task's, or 1")
    parser.add_argument("--updates", type=int, help="updates of the evaluation's dynamics model")
    parser.add_argument("--task", help="sets termination and discount (default: the runs' task)")
    parser.add_argument("--ending", metavar="failure|natural", help="default: the runs' value")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: Namespace) -> None:
    names = "horizon", "discount", "updates", "task", "ending"
    options = {name: getattr(arguments, name) for name in names}
    selection = ebpo.select(arguments.runs, arguments.data, **options)
    if arguments.json:
        print(json.dumps(asdict(selection)))
    else:
        _print_selection(selection)


def _print_selection(selection: "Selection") -> None:
    from ebpo.text import escape_unprintable, format_table

    if behavior := selection.logged:
        print(
            f"Returns over {selection.horizon} steps with discount {selection.discount:g}, "
            f"from {selection.starts} start states."
        )
        if selection.after_end:
            print(f"Each step after a failure has reward {selection.after_end:.6g}.")
        rows = []
        for item in selection.candidates:
            returns = (f"{value:.6g}" for value in (item.estimate, item.low, item.high))
            energies = f"{item.energy:.2f}", f"{item.unfamiliar:.0%}"
            rows.append([item.run, item.algorithm, *returns, item.against_logged, *energies])
        returns = (f"{value:.6g}" for value in asdict(behavior).values())
        rows.append(["behavior policy", "", *returns, "", "", ""])
        header = HEADER
        if selection.logged_violation_rate is not None:
            rates = [item.violation_rate for item in selection.candidates]
            rates.append(selection.logged_violation_rate)
            header = [*HEADER, "violations"]
            rows = [[*row, f"{rate:.2%}"] for row, rate in zip(rows, rates, strict=True)]
        print(f"\n{format_table(header, rows)}\n")
    for item in selection.candidates:
        if item.unsupported:
            print(escape_unprintable(f"Unsupported: {item.run}: {item.unsupported}."))
    if selection.choice is None:
        print(escape_unprintable(f"No choice: {selection.reason}."))
    else:
        comparison = COMPARISON_MESSAGES[selection.candidates[0].against_logged]
        print(escape_unprintable(f"Choice: {selection.choice}. {comparison}"))
