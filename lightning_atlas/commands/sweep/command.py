"""`lightning-atlas sweep`"""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.commands.sweep.file import (
    SET_BY_SWEEP,
    as_seed,
    find_grid,
    read_grids,
    shipped_grids,
)
from lightning_atlas.commands.sweep.plan import PlannedRun, plan_runs
from lightning_atlas.commands.sweep.runner import Runner, next_command, next_step
from lightning_atlas.errors import InputError, did_you_mean, nearest
from lightning_atlas.recipes.experiment_keys import GAME, SEED, plain_key

Flag = tuple[str, str]
_SPELLINGS = {
    "--dry_run": "--dry-run",
    "--games": "--game",
    "--seeds": "--seed",
    "--data.init_args.game": "--game",
    f"--{GAME}": "--game",
    f"--{SEED}": "--seed",
    "-c": "--config",
}
_SWEEP_FLAGS = ("--shard", "--dry-run", "--wandb", "--game", "--seed", "--experiment", "--config")


def main(arguments: list[str]) -> int:
    sweep_words, flags = _split(arguments[1:])
    options = _parser().parse_args(sweep_words)
    if options.wandb and options.shard:
        raise InputError("W&B's agents share the grid among themselves. Leave out --shard.")
    if options.wandb and not any(Path(name).stem == "wandb" for name in options.config):
        options.config = ["wandb.yaml", *options.config]
    path = find_grid(options.file)
    grids = read_grids(path)
    if options.game:
        grids = [replace(grid, games=tuple(_items(options.game))) for grid in grids]
    if options.seed:
        grids = [replace(grid, seeds=tuple(map(as_seed, _items(options.seed)))) for grid in grids]
    runs = plan_runs(grids, options.config, flags, Path("runs") / path.stem)
    runs = _chosen(runs, options.experiment) if options.experiment else runs
    share = _shard(runs, options.shard) if options.shard else runs
    if options.wandb or any(next_step(run) != "skip" for run in share):
        from lightning_atlas.commands.sweep.check import check_runs  # It imports torch.

        check_runs(runs)
    if options.wandb:
        config = wandb_sweep(runs, path.stem, options.file, options.config, flags)
        print(yaml.safe_dump(config, sort_keys=False, width=sys.maxsize), end="")
        return 0
    if options.dry_run:
        _print_plan(share)
        return 0
    runner = Runner()
    runner.run(share)
    return _conclude(runner, share)


def wandb_sweep(
    runs: Sequence[PlannedRun], name: str, file: str, overlays: Sequence[str], flags: Sequence[Flag]
) -> dict[str, Any]:
    """A W&B grid sweep in which each agent calls this command for one run."""
    axes: dict[str, list[Any]] = {
        "experiment": list(dict.fromkeys(run.label for run in runs)),
        "game": list(dict.fromkeys(run.game for run in runs)),
        "seed": list(dict.fromkeys(run.seed for run in runs)),
    }
    is_product = len(runs) == len(axes["experiment"]) * len(axes["game"]) * len(axes["seed"])
    if not is_product or any(None in values and len(values) > 1 for values in axes.values()):
        axes = {"experiment": [run.name for run in runs]}  # W&B runs every combination of axes.
    configs = [("config", overlay) for overlay in overlays]
    words = [f"--{key}={value}" for key, value in (*configs, *flags)]
    return {
        "name": name,
        "program": "lightning-atlas",
        "method": "grid",
        "parameters": {key: {"values": values} for key, values in axes.items() if values != [None]},
        "command": ["${env}", "${program}", "sweep", file, *words, "${args}"],
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning-atlas sweep",
        usage="%(prog)s FILE [options] [any flag of fit, such as --data.data_dir DIR]",
        description="Run a grid of recipes, games, seeds and overrides, in runs/<FILE's stem>. "
        "It skips finished runs, resumes broken ones, and lists those that failed at the end.",
        epilog=f"shipped grids: {', '.join(shipped_grids())}",
        allow_abbrev=False,
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("file", metavar="FILE", help="a grid: your own, or a shipped one's name")
    parser.add_argument("--dry-run", action="store_true", help="check and print the runs' commands")
    parser.add_argument("--shard", metavar="I/N", help="run only share I of N, from 1/N to N/N")
    parser.add_argument("--wandb", action="store_true", help="print the grid as a W&B sweep config")
    parser.add_argument("--game", **many, help="games, in place of the grid's")
    parser.add_argument("--seed", **many, help="seeds, in place of the grid's")
    parser.add_argument(
        "--experiment",
        metavar="NAME",
        **many,
        help="only these experiments or runs; * is a wildcard",
    )
    parser.add_argument(
        "--config", metavar="OVERLAY", action="append", default=[], help="an overlay for every run"
    )
    return parser


def _split(arguments: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """Separate the arguments of `sweep` from the flags that it passes on to `fit`."""
    sweep_words: list[str] = []
    flags: list[Flag] = []
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        flag = _SPELLINGS.get(flag, flag)
        if flag in (*_SWEEP_FLAGS, "--help") or not flag.startswith("--"):
            sweep_words.append(flag + equals + value)
            continue
        if plain_key(flag) in SET_BY_SWEEP:
            raise InputError(f"A sweep takes no {flag}. --dry-run shows what each run is given.")
        value = value if equals else next(words, "--")
        if value.startswith("--") and not equals:
            hint = nearest(flag, _SWEEP_FLAGS) or "It would be passed on to `fit`."
            raise InputError(f"{flag} needs a value. {hint}")
        flags.append((plain_key(flag), value))
    return sweep_words, flags


def _items(words: Sequence[str]) -> list[str]:
    return [item.strip() for word in words for item in word.strip("[]").split(",")]


def _chosen(runs: Sequence[PlannedRun], patterns: Sequence[str]) -> list[PlannedRun]:
    def matches(run: PlannedRun, pattern: str) -> bool:
        literal = re.sub(r"[\[?]", r"[\g<0>]", pattern)  # Only * is special: values hold brackets.
        return fnmatchcase(run.label, literal) or fnmatchcase(run.name, literal)

    for pattern in patterns:
        if not any(matches(run, pattern) for run in runs):
            hint = did_you_mean(pattern, (run.label for run in runs))
            raise InputError(f"The grid has no experiment {pattern!r}. {hint}")
    return [run for run in runs if any(matches(run, pattern) for pattern in patterns)]


def _shard(runs: list[PlannedRun], shard: str) -> list[PlannedRun]:
    """Shard 0/N is shard N/N, so that a job array which counts from 0 covers the grid too."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", shard)
    index, count = map(int, match.groups()) if match else (0, 0)
    if count == 0 or index > count:
        raise InputError(f"--shard cannot be {shard!r}. Write I/N, as in 1/4 to 4/4.")
    return runs[(index - 1) % count :: count]


def _print_plan(runs: Sequence[PlannedRun]) -> None:
    steps: list[str] = [next_step(run) for run in runs]
    for run, step in zip(runs, steps, strict=True):
        print(f"# finished: {run.name}" if step == "skip" else next_command(run))
    new, broken, finished = map(steps.count, ("start", "resume", "skip"))
    print(f"# {_count(len(runs))}: {new} to start, {broken} to resume, {finished} finished.")


def _conclude(runner: Runner, runs: Sequence[PlannedRun]) -> int:
    counts = {
        "finished now": len(runner.done),
        "finished before": len(runner.skipped),
        "left to another sweep": len(runner.taken),
        "failed": len(runner.failed),
    }
    counts["left to do"] = len(runs) - sum(counts.values())
    outcome = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    print(f"\n{_count(len(runs))}: {outcome or 'this shard is empty'}.")
    if roots := sorted({str(run.folder.parent) for run in runner.done + runner.skipped}):
        print(f"Compare them with: {shlex.join(['lightning-atlas', 'report', *roots])}")
    sys.stdout.flush()
    for run, cause in runner.failed:
        print(f"\nFailed: {run.name}\n  {cause}\n  {next_command(run)}", file=sys.stderr)
    if runner.signal is not None:
        print("\nThe sweep was stopped. The same command goes on from here.", file=sys.stderr)
        return 128 + runner.signal
    return 1 if runner.failed else 0


def _count(runs: int) -> str:
    return f"{runs:,} run{'' if runs == 1 else 's'}"
