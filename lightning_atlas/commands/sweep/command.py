"""`lightning-atlas sweep`"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from math import prod
from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.commands.sweep.file import SET_BY_SWEEP, as_seed, read_grids, shipped_grids
from lightning_atlas.commands.sweep.plan import Flag, PlannedRun, plan_runs
from lightning_atlas.commands.sweep.runner import Runner
from lightning_atlas.errors import InputError, as_command, did_you_mean, nearest
from lightning_atlas.recipes.command_line import split_options
from lightning_atlas.recipes.experiment_keys import GAME, SEED, plain_key
from lightning_atlas.recipes.finding import find_config

_SPELLINGS = {"dry_run": "dry-run", "games": "game", "seeds": "seed", GAME: "game", SEED: "seed"}
_OWN = ("--shard", "--dry-run", "--wandb", "--game", "--seed", "--experiment", "--config", "--help")


def main(arguments: list[str]) -> int:
    own_words, flags = _split(arguments[1:])
    options = _parser().parse_args(own_words)
    if options.wandb and options.shard:
        raise InputError("W&B's agents share the grid among themselves. Leave out --shard.")
    if options.wandb and not any(Path(name).stem == "wandb" for name in options.config):
        options.config = ["wandb.yaml", *options.config]
    runs = _planned(options, flags)
    share = _shard(runs, options.shard) if options.shard else runs
    if options.wandb or any(run.next_step != "skip" for run in share):
        from lightning_atlas.commands.sweep.check import check_runs  # It imports torch.

        check_runs(runs)
    if options.wandb:
        flags = [*(("config", overlay) for overlay in options.config), *flags]
        config = _wandb_sweep(runs, options.file, flags)
        print(yaml.safe_dump(config, sort_keys=False, width=sys.maxsize), end="")
    elif options.dry_run:
        for run in share:
            print(f"# finished: {run.name}" if run.next_step == "skip" else run.command())
        print(f"# {_tally(Counter(f'to {run.next_step}' for run in share))}")
    else:
        return _run(share)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning-atlas sweep",
        usage="%(prog)s FILE [options] [any flag of fit, such as --data.data_dir DIR]",
        description="Run a grid of recipes, games, seeds and overrides, in runs/<FILE's stem>. "
        "It skips finished runs, resumes broken ones, and lists those that failed at the end.",
        epilog=f"shipped grids: {', '.join(shipped_grids())}",
    )
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("file", metavar="FILE", help="a grid: your own, or a shipped one's name")
    parser.add_argument("--dry-run", action="store_true", help="check and print the runs' commands")
    parser.add_argument("--shard", metavar="I/N", help="run only share I of N, from 1/N to N/N")
    parser.add_argument("--wandb", action="store_true", help="print the grid as a W&B sweep config")
    parser.add_argument("--game", **many, help="games, in place of the grid's")
    parser.add_argument("--seed", **many, help="seeds, in place of the grid's")
    parser.add_argument("--experiment", **many, help="only these experiments; * is a wildcard")
    parser.add_argument("--config", action="append", default=[], help="an overlay for every run")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[Flag]]:
    """Separate the arguments of `sweep` from the flags that it passes on to `fit`."""
    own_words, flags = [], []
    for option in split_options(arguments):
        key = plain_key(option.flag)
        if not option.flag.startswith("--"):
            own_words.append(option.flag)
        elif (flag := f"--{_SPELLINGS.get(key, key)}") in _OWN:
            own_words += [flag] if option.value is None else [flag, option.value]
        elif key in SET_BY_SWEEP:
            raise InputError(f"A sweep takes no {flag}. --dry-run shows what each run is given.")
        elif option.value is None:
            raise InputError(f"{flag} needs a value. {nearest(flag, _OWN) or ''}")
        else:
            flags.append((key, option.value))
    return own_words, flags


def _planned(options: argparse.Namespace, flags: list[Flag]) -> list[PlannedRun]:
    shipped = shipped_grids()
    path = find_config(options.file, shipped | {f"sweeps/{key}": shipped[key] for key in shipped})
    grids = read_grids(path)
    if options.game:
        grids = [replace(grid, games=tuple(_items(options.game))) for grid in grids]
    if options.seed:
        grids = [replace(grid, seeds=tuple(map(as_seed, _items(options.seed)))) for grid in grids]
    runs = plan_runs(grids, options.config, flags, Path("runs") / path.stem)
    for pattern in options.experiment:
        if not any(_matches(run, pattern) for run in runs):
            hint = did_you_mean(pattern, dict.fromkeys(run.label for run in runs))
            raise InputError(f"The grid has no experiment {pattern!r}. {hint}")
    return [run for run in runs if any(_matches(run, name) for name in options.experiment or "*")]


def _items(words: Sequence[str]) -> list[str]:
    return [item.strip() for word in words for item in word.strip("[]").split(",")]


def _matches(run: PlannedRun, pattern: str) -> bool:
    literal = pattern.replace("[", "[[]")  # Values hold brackets.
    return fnmatchcase(run.label, literal) or fnmatchcase(run.name, literal)


def _shard(runs: list[PlannedRun], shard: str) -> list[PlannedRun]:
    """Shard 0/N is shard N/N, so that a job array which counts from 0 covers the grid too."""
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(count) >= max(int(index), 1)):
        raise InputError(f"--shard cannot be {shard!r}. Write I/N, as in 1/4 to 4/4.")
    return runs[(int(index) - 1) % int(count) :: int(count)]


def _wandb_sweep(runs: Sequence[PlannedRun], file: str, flags: list[Flag]) -> dict[str, Any]:
    """A W&B grid sweep in which each agent calls this command for one run."""
    axes: dict[str, list[Any]] = {
        "experiment": list(dict.fromkeys(run.label for run in runs)),
        "game": list(dict.fromkeys(run.game for run in runs)),
        "seed": list(dict.fromkeys(run.seed for run in runs)),
    }
    is_product = len(runs) == prod(map(len, axes.values()))
    if not is_product or any(None in values and len(values) > 1 for values in axes.values()):
        axes = {"experiment": [run.name for run in runs]}  # W&B runs every combination of axes.
    words = [f"--{key}={value}" for key, value in flags]
    return {
        "name": Path(file).stem,
        "program": "lightning-atlas",
        "method": "grid",
        "parameters": {key: {"values": values} for key, values in axes.items() if values != [None]},
        "command": ["${env}", "${program}", "sweep", file, *words, "${args}"],
    }


def _run(runs: Sequence[PlannedRun]) -> int:
    runner = Runner()
    runner.run(runs)
    print(f"\n{_tally(runner.outcomes)}", flush=True)
    if roots := sorted({str(run.folder.parent) for run in runs if run.next_step == "skip"}):
        print(f"Compare them with: {as_command('report', *roots)}", flush=True)
    for run, cause in runner.failed:
        print(f"\nFailed: {run.name}\n  {cause}\n  {run.command()}", file=sys.stderr)
    if runner.signal:
        print("\nThe sweep was stopped. The same command goes on from here.", file=sys.stderr)
    return 128 + runner.signal if runner.signal else int(bool(runner.failed))


def _tally(counts: Counter[str]) -> str:
    parts = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    return f"{counts.total():,} run(s): {parts or 'this shard is empty'}."
