"""Giving a sweep's arguments to `fit`'s own parser, before any run starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from jsonargparse import set_parsing_settings

from lightning_atlas.commands.sweep.plan import PlannedRun
from lightning_atlas.commands.train import TrainerCLI
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.reporting.compare.groups import grouped
from lightning_atlas.runs.signals import StopSignals


def check_runs(runs: Sequence[PlannedRun]) -> None:
    """Refuse a setting that a run would not know, a value of the wrong type, or an unknown game."""
    set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
    if runs:
        with suppress(_Checked):
            _Checker(runs)


class _Checked(Exception):
    """Ends LightningCLI's constructor, which would go on to train."""


class _Checker(TrainerCLI):
    def __init__(self, runs: Sequence[PlannedRun]) -> None:
        self.runs = runs
        super().__init__(runs[0].arguments(), StopSignals())

    def parse_arguments(self, parser: Any, args: Any) -> None:
        checked_games = set()
        # Parsing is slow, and a seed or a game cannot change its outcome.
        for alike in grouped(self.runs, lambda run: (run.experiment, run.game is None)):
            with _blaming(alike[0]):
                self.command_line = CommandLine.parse(alike[0].arguments())
                super().parse_arguments(parser, args)
                data = self.settings.data
                if data and data.class_path.endswith(f".{AtariARIDataModule.__name__}"):
                    annotations = data.init_args.annotations
                    for game in dict.fromkeys(run.game or data.init_args.game for run in alike):
                        if (game, str(annotations)) not in checked_games:
                            AtariARIDataModule(game, annotations=annotations)
                            checked_games.add((game, str(annotations)))
        raise _Checked


@contextmanager
def _blaming(run: PlannedRun) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"No run was started, because of {run.label}: {error}") from None
