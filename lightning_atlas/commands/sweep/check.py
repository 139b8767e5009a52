"""Checking a sweep's arguments with the parser of `fit`, before any run starts."""

from collections.abc import Sequence

from lightning_atlas.commands.parser import make_parser, parse_settings
from lightning_atlas.commands.sweep.plan import PlannedRun
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.reporting.compare.groups import grouped


def check_runs(runs: Sequence[PlannedRun]) -> None:
    """Refuse an unknown setting, a value of the wrong type, or an unknown game."""
    parser = make_parser("fit")
    checked_games = set()
    # Parse one run of each experiment: parsing is slow, and seeds and games cannot make it fail.
    for alike in grouped(runs, lambda run: (run.experiment, run.game is None)):
        try:
            data = parse_settings(parser, CommandLine.parse(alike[0].arguments())).data
            if data and data.class_path.endswith(f".{AtariARIDataModule.__name__}"):
                annotations = data.init_args.annotations
                for game in (run.game or data.init_args.game for run in alike):
                    if (game, str(annotations)) not in checked_games:
                        AtariARIDataModule(game, annotations=annotations)
                        checked_games.add((game, str(annotations)))
        except InputError as error:
            raise InputError(f"No run was started, because of {alike[0].label}: {error}") from None
