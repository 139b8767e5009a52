"""A LightningCLI that refuses bad input before any long work, and leaves nothing behind."""

import re
import traceback
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf.errors import OmegaConfBaseException
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_atlas.commands.parse_errors import explain
from lightning_atlas.commands.rehearsal import rehearse
from lightning_atlas.commands.setting_checks import check_settings
from lightning_atlas.errors import InputError, causes, our_error_behind
from lightning_atlas.limits import BYTES_PER_WEIGHT, require_memory
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.recipes.walker import walk


class CheckedCLI(LightningCLI):
    """A subclass sets `command_line` first, and names `folder` while it makes the Trainer."""

    command_line: CommandLine
    folder: Path

    @property
    def settings(self) -> Any:
        return self.config[self.config.subcommand]

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        # Or argparse would take a misspelt flag for the start of another.
        return super().init_parser(allow_abbrev=False, **kwargs)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        words = self.command_line.for_parser()
        try:
            self.config = parser.parse_args(words)
        except (ArgumentError, OmegaConfBaseException) as error:
            options = self._parser(words[0])._option_string_actions
            flags = [flag[2:] for flag in options if re.fullmatch(r"--[\w.]+(?<!help)", flag)]
            raise explain(error, self.command_line, flags) from None
        check_settings(self.settings)

    def instantiate_classes(self) -> None:
        with refusing_bad_arguments(), self._refusing_huge_layers():
            super().instantiate_classes()
            if self.subcommand != "predict":
                rehearse(self.trainer, self.model, self.datamodule, self.subcommand == "fit")

    def _run_subcommand(self, subcommand: str) -> None:
        new = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        try:
            super()._run_subcommand(subcommand)
        except Exception:
            if new and self.trainer.is_global_zero:
                _remove_if_unused(*new)
            raise

    @contextmanager
    def _refusing_huge_layers(self) -> Iterator[None]:
        """A new weight takes no memory until it is initialised, and it is registered before."""
        sizes = [(s.value, s.key) for s in walk(self.settings.model, path=("model",))]
        size, key = max((own for own in sizes if type(own[0]) is int), default=(None, None))
        job, cure = (f"A model with {key}={size}", "Lower it.") if key else ("The model", "")

        def check(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
            if weight is not None and not nn.parameter.is_lazy(weight):
                require_memory(BYTES_PER_WEIGHT * weight.numel(), job, cure)

        try:
            with register_module_parameter_registration_hook(check):
                yield
        except (RuntimeError, ValueError) as error:
            if asked := re.search(r"tried to allocate (\d+) bytes", str(error)):
                require_memory(BYTES_PER_WEIGHT // 4 * int(asked[1]), job, cure)
            raise


@contextmanager
def refusing_bad_arguments() -> Iterator[None]:
    """Other people's constructors refuse an argument with an error of any kind."""
    try:
        yield
    except (
        MisconfigurationException,
        ArgumentError,
        ValueError,
        TypeError,
        RuntimeError,
        ImportError,
    ) as error:
        if our_error_behind(error):
            raise
        *_, cause = causes(error)
        raise InputError(f"Cannot set up {_class_being_made(cause)}: {cause}") from error


def _class_being_made(error: BaseException) -> str:
    """The outermost object whose constructor was running."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "__init__" and "self" in frame.f_locals:
            return type(frame.f_locals["self"]).__name__
    return "the run"


def _remove_if_unused(folder: Path, *new_parents: Path) -> None:
    """A folder that holds only the config is no record of anything."""
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == ["config.yaml"]:
            (folder / "config.yaml").unlink()
    for path in (folder, *new_parents):
        with suppress(OSError):
            path.rmdir()
