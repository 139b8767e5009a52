"""The `lightning-atlas` program. Each command is imported only when it runs, so help is instant."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from textwrap import fill
from typing import Any

from lightning_atlas import __version__
from lightning_atlas.errors import (
    AtlasError,
    AtlasWarning,
    InputError,
    cannot_open,
    did_you_mean,
    our_error_behind,
)
from lightning_atlas.recipes.finding import is_recipe, shipped_configs

_TRAINER = "lightning_atlas.commands.train"
# Each module has `main(arguments: list[str])`, whose first argument is the command's name.
_COMMANDS = {
    "fit": (_TRAINER, "Train a recipe, then score the test split"),
    "validate": (_TRAINER, "Score a checkpoint on the validation split"),
    "test": (_TRAINER, "Score a checkpoint on the test split"),
    "predict": (_TRAINER, "Write embeddings, eigenfunction values and chart numbers to .npz"),
    "sweep": ("lightning_atlas.commands.sweep.command", "Run a grid of recipes, games and seeds"),
    "report": ("lightning_atlas.commands.report", "Compare runs, and export tables"),
    "suggest": ("lightning_atlas.commands.suggest", "Size an atlas from a recipe's data"),
    "dashboard": ("lightning_atlas.commands.dashboard", "Save a ready W&B workspace"),
    "check-ddp": (
        "lightning_atlas.commands.check_ddp.command",
        "Check that many processes learn as one does",
    ),
    "benchmark": ("lightning_atlas.benchmark.command", "Time our code against plain code"),
}
_LIGHTNING_REFUSALS = ("Early stopping conditioned on metric", " `val_check_interval` (")
_NO_MEMORY = "can't allocate memory"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output may have no K⁺ or λ.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_help())
        return 0
    if arguments[0] == "--version":
        print(f"lightning-atlas {__version__}")
        return 0
    try:
        if arguments[0] not in _COMMANDS:
            is_fit = arguments[0] in ("train", "run") or arguments[0].endswith(("-config", ".yaml"))
            hint = "To train, use `fit`." if is_fit else did_you_mean(arguments[0], _COMMANDS)
            raise InputError(f"There is no command {arguments[0]!r}. {hint}")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _imported(_COMMANDS[arguments[0]][0]).main(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        ours = our_error_behind(error) or _as_our_error(error)
        if ours is None or os.environ.get("LIGHTNING_ATLAS_TRACEBACK"):
            raise
        print(f"error: {_at_most_two_lines(str(ours))}", file=sys.stderr)
        return 2 if isinstance(ours, InputError) else 1


def _imported(module: str) -> Any:
    """The libraries make a million lasting objects, which the garbage collector can leave alone."""
    if "torch" in sys.modules:  # Another program is calling, and the collector is its own.
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _as_our_error(error: Exception) -> AtlasError | None:
    """Convert library errors that users can fix. Matching by name avoids importing torch."""
    kind, text = type(error).__name__, str(error)
    if kind == "MisconfigurationException" or text.startswith(_LIGHTNING_REFUSALS):
        return InputError(text)
    if isinstance(error, PermissionError) and error.filename:
        return cannot_open(error)
    if isinstance(error, BrokenPipeError):
        return AtlasError("A pipe was closed before the command had ended, as by `| head`.")
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError" or _NO_MEMORY in text:
        return AtlasError("The run is out of memory. Lower data.batch_size, or the model's size.")
    return None


def _at_most_two_lines(text: str) -> str:
    first, _, rest = text.strip().partition("\n")
    return f"{first}\n{' '.join(rest.split())}".strip()


def _show_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    from tqdm import tqdm

    label = "warning" if issubclass(category, AtlasWarning) else category.__name__
    tqdm.write(f"{label}: {message}", file=sys.stderr)  # Above a progress bar, and not in it.


def _help() -> str:
    commands = "\n".join(f"  {name:<11}{text}" for name, (_, text) in _COMMANDS.items())
    configs = shipped_configs()
    recipes = [name for name, path in configs.items() if is_recipe(path)]
    overlays = [name for name in configs if name not in recipes]
    return f"""\
usage: lightning-atlas COMMAND [options]        (COMMAND --help lists the options)

Learn representations from positive pairs, and see what was learned.

commands:
{commands}

examples:
  lightning-atlas fit --config dim_ua.yaml --data.game Breakout
  lightning-atlas fit --config dim_ua.yaml --config paper/atari.yaml
  lightning-atlas test --ckpt_path runs/RUN/checkpoints/last.ckpt
  lightning-atlas fit --config dim_ua.yaml --print_config
  lightning-atlas fit --model.help DIMUA

recipes, for --config:
{_wrapped(recipes)}

overlays, for a further --config after a recipe:
{_wrapped(overlays)}"""


def _wrapped(names: list[str]) -> str:
    return fill("  ".join(names), 96, initial_indent="  ", subsequent_indent="  ")
