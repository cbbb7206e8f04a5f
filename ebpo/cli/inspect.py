"""Audit a dataset before training on it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebpo.data.audit import Audit
    from ebpo.data.response_audit import ResponseStatistics


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="any data.source")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as task=hopper")
    parser.add_argument("--config", metavar="FILE_OR_NAME", help="supplies data.* and task")
    parser.add_argument("--json", action="store_true", help="print the audit as JSON")


def run(arguments: Namespace) -> None:
    from ebpo.config.build import ConfigBuilder
    from ebpo.data.audit import audit_dataset
    from ebpo.data.plant import identify_plant
    from ebpo.envs.resolve import resolve_task
    from ebpo.sources import open_source

    config = ConfigBuilder(arguments.config, arguments.overrides).build_shared()
    resolved = resolve_task(
        config.task, open_source(arguments.source, config.data), config.data.ending
    )
    dataset, notices = identify_plant(resolved.dataset, config.data, resolved.action_bounds)
    task, result = resolved.task, audit_dataset(dataset, resolved.action_bounds)
    result.warnings.extend(resolved.notices + notices)
    score = round(task.score(result.returns.mean), 1) if task and task.reference else None
    metadata = {"source": arguments.source, "task": task and task.name, "score": score}
    if arguments.json:
        print(json.dumps(metadata | asdict(result)))
    else:
        print("\n".join(f"{key}: {value}" for key, value in metadata.items() if value is not None))
        _print_audit(result)


def _print_audit(result: "Audit") -> None:
    from ebpo.text import format_table

    terminated, frame_size = result.terminal_episodes, len(result.observations)
    truncated, order = result.episodes - terminated, "newest" if result.newest_first else "oldest"
    stack = f" ({result.frames} frames of {frame_size}, {order} first)" if result.frames > 1 else ""
    if result.past_actions:
        stack = f" ({result.frames} frames of {frame_size} and the previous action, newest first)"
        frame_size += len(result.actions)
    print(f"transitions: {result.transitions:,}")
    print(f"episodes: {result.episodes:,} ({terminated:,} terminated, {truncated:,} truncated)")
    print(f"observations: {frame_size * result.frames}{stack}")
    period = f"sample period: {result.sample_period:.6g}\n" if result.sample_period else ""
    print(f"actions: {len(result.actions)}\n{period}")

    columns = result.lengths, result.returns, result.rewards, *result.observations, *result.actions
    rows = [
        [item.name, *(f"{value:.6g}" for value in (item.low, item.high, item.mean, item.deviation))]
        for item in columns
    ]
    print(format_table(["", "min", "max", "mean", "std"], rows), end="\n\n")
    rows = [
        [item.name, f"{item.at_bounds:.1%}", f"{item.past_bounds:.1%}", f"{item.variation:.2f}"]
        for item in result.actions
    ]
    header = ["", "at bounds", "out of bounds", "variation given the state"]
    print(format_table(header, rows), end="\n\n")
    if rows := [_format_response(item) for item in result.responses if item.is_identified]:
        header = ["step response", "dead time (steps)", "settling time (steps)", "gain"]
        print(format_table(header, rows), end="\n\n")
    print("\n".join(f"warning: {warning}" for warning in result.warnings) or "No warnings.")


def _format_response(item: "ResponseStatistics") -> list[str]:
    gain = f"{item.gain:.3g} ± {item.gain_error:.2g}" + (" per step" if item.is_integrating else "")
    settling_time = "integrating" if item.is_integrating else str(item.settling_time)
    return [f"{item.action} → {item.output}", str(item.dead_time), settling_time, gain]
