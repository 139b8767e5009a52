"""Checking a sweep's arguments with the parser of `fit`, before any run starts."""

from collections.abc import Sequence
from pkgutil import resolve_name

from lightning_atlas.commands.parser import make_parser, parse_settings
from lightning_atlas.commands.sweep.plan import PlannedRun
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.command_line import read_options


def check_runs(runs: Sequence[PlannedRun]) -> None:
    """Refuse an unknown setting, a value of the wrong type, or an unknown game."""
    parser, parsed = make_parser("fit"), {}
    for run in runs:
        try:
            # Parse one run of each experiment: parsing is slow, and seeds cannot make it fail.
            if (alike := (run.configs, run.flags, run.game is None)) not in parsed:
                parsed[alike] = parse_settings(parser, read_options(run.arguments()[1:])).data
            if (data := parsed[alike]) and "game" in data.get("init_args", {}):
                game = run.game or data.init_args.game
                resolve_name(data.class_path)(**vars(data.init_args) | {"game": game})
        except InputError as error:
            raise InputError(f"No run was started, because of {run.label}: {error}") from None
