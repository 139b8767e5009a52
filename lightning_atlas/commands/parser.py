"""From a command line to checked settings, for `fit`, `validate`, `test` and `predict`."""

import inspect
import json
from argparse import ArgumentError
from functools import reduce
from importlib import import_module
from itertools import chain
from operator import getitem
from pathlib import Path
from typing import Any

import lightning
import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from omegaconf.errors import OmegaConfBaseException

from lightning_atlas import compat
from lightning_atlas.commands.budget import validate_by_epochs, with_one_limit
from lightning_atlas.commands.refusals import parser_refusal
from lightning_atlas.commands.setting_checks import check_settings
from lightning_atlas.errors import InputError, did_you_mean
from lightning_atlas.recipes.command_line import Option
from lightning_atlas.recipes.experiment_keys import plain_key
from lightning_atlas.recipes.walker import walk
from lightning_atlas.reporting.style import FigureFormat
from lightning_atlas.runs.checkpoints import EVERY_SECONDS
from lightning_atlas.runs.migrations import with_current_classes

_TRAINER_DEFAULTS = {
    "trainer.default_root_dir": "runs",
    "trainer.num_sanity_val_steps": 0,
    "trainer.enable_model_summary": False,
    "trainer.log_every_n_steps": 10,
    "trainer.devices": 1,  # More devices change the global batch, so users opt in with ddp.yaml.
}
_OUR_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "--seed_everything": (bool | int, 0, "The seed of the weights and the batches."),
    "--checkpoint_every_seconds": (float, EVERY_SECONDS, "How often fit rewrites last.ckpt."),
    "--checkpoint_every_n_steps": (int | None, None, "Also rewrite it every so many steps."),
    "--run_name": (str | None, None, "The run's folder. Default: the recipe and the time."),
    "--paper_model": (dict[str, Any] | None, None, "In a recipe: the paper's model arguments."),
    "--use_paper_model": (bool, False, "Put paper_model in place of the recipe's own arguments."),
    "--figure_format": (FigureFormat | None, None, "Also save every figure in this format."),
}
_CALLBACKS = "trainer.callbacks"


def make_parser(command: str) -> LightningArgumentParser:
    """The options that LightningCLI gives the Trainer's method of this name, and ours."""
    for package in ("callbacks", "data", "gpu", "methods"):  # A short name needs its class loaded.
        import_module(f"lightning_atlas.{package}")
    set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
    parser = LightningArgumentParser(
        prog=f"lightning-atlas {command}",
        description=str(inspect.getdoc(getattr(Trainer, command))).partition("\n\n")[0],
        epilog=f"To reach one callback, name it: --{_CALLBACKS}.KernelPCA.num_pairs 6000",
        dump_header=[f"lightning.pytorch=={lightning.__version__}"],
        parser_mode="omegaconf+",
        exit_on_error=False,
        allow_abbrev=False,  # Or argparse would take a misspelt flag for the start of another.
    )
    parser.add_argument("-c", "--config", action="config", help="A recipe or an overlay, in YAML.")
    for flag, (kind, default, text) in _OUR_OPTIONS.items():
        parser.add_argument(flag, type=kind, default=default, help=text)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults(_TRAINER_DEFAULTS)
    # typing's cache can reorder this union to float first, and 1 batch would become 1.0, or all.
    compat.set_option_types(parser, "trainer.limit_", int | float | None)
    compat.set_option_types(parser, "trainer.overfit_batches", int | float)
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    parser.add_method_arguments(Trainer, command, skip={*LightningCLI.subcommands()[command]})
    if command == "predict":
        parser.add_argument("--output", type=str | None, help="Default: a new predictions.npz.")
    return parser


def parse_settings(parser: LightningArgumentParser, options: list[Option]) -> Namespace:
    """Parse and check the settings, or raise InputError. No model, data or Trainer is built."""
    options = with_one_limit(_with_paper_model(options))
    try:
        settings = parser.parse_args(_words(_with_callbacks_named(parser, options)))
    except (ArgumentError, OmegaConfBaseException) as error:
        if any({"model", "model.help"} & option.settings.keys() for option in options):
            flags = [*parser.get_defaults().keys(), "print_config"]
            raise parser_refusal(str(error), options, flags) from None
        for path in (option.value for option in options if option.flag == "--ckpt_path"):
            if path and not Path(path).expanduser().exists():
                raise InputError(f"There is no checkpoint {path}. Check --ckpt_path.") from None
        raise InputError(
            "No config names a model. Start with a recipe, as in --config dim_ua.yaml, or with a "
            "run, as in --ckpt_path RUN/checkpoints/last.ckpt."
        ) from None
    _drop_garbled_defaults(settings)
    validate_by_epochs(settings.trainer)
    check_settings(settings, options)
    return settings


def settings_to_save(
    parser: LightningArgumentParser, settings: Namespace, command: str
) -> dict[str, Any]:
    """The contents of `config.yaml`. A `fit` from that file trains anew, in a new folder."""
    dropped = {"run_name", "verbose", "paper_model", "use_paper_model"}
    dropped |= {"ckpt_path"} if command == "fit" else set()
    plain = yaml.safe_load(parser.dump(settings, skip_none=False))
    return {key: value for key, value in plain.items() if value is not None and key not in dropped}


def _drop_garbled_defaults(settings: Any) -> None:
    """OmegaConf's pass turns a default that is an object into text. Leave it to its class."""
    for path, value in walk(settings):
        if isinstance(value, str) and value.startswith("Unable to serialize instance"):
            reduce(getitem, path[:-1], settings).pop(path[-1])


def _words(options: list[Option]) -> list[str]:
    return [with_current_classes(word) for option in options for word in option.for_parser()]


def _with_paper_model(options: list[Option]) -> list[Option]:
    """Put the paper's arguments right after their recipe, so that the user's flags still win."""
    is_wanted = False
    for option in options:
        flag = option.value in ("true", "True") if option.flag == "--use_paper_model" else is_wanted
        is_wanted = option.content.get("use_paper_model", flag)
    if not is_wanted:
        return options
    expanded = []
    for option in options:
        arguments = option.content.get("paper_model") or {}
        expanded += [option, *(Option(f"--model.{k}", json.dumps(v)) for k, v in arguments.items())]
    return expanded


def _with_callbacks_named(parser: LightningArgumentParser, options: list[Option]) -> list[Option]:
    """Turn each `--trainer.callbacks.NAME.argument` into a list that changes only those items.

    jsonargparse's own flag reaches only the last callback, but it merges lists of equal length.
    """
    named = [option for option in options if option.value and _names_callback(option.flag)]
    if not named:
        return options
    others = [option for option in options if option not in named]
    silent = [option for option in others if option.flag != "--print_config"]
    given = compat.parse_incomplete(parser, _words(silent)).trainer.callbacks or []
    names = [
        (callback.class_path.rpartition(".")[2], callback.get("init_args.name"), str(place))
        for place, callback in enumerate(given if isinstance(given, list) else [given])
    ]
    for option in named:
        _, _, name, argument = plain_key(option.flag).split(".", 3)
        if not any(name in own for own in names):
            known = dict.fromkeys(filter(None, chain(*names)))
            hint = did_you_mean(name, known) if known else f"Add it with --{_CALLBACKS}+={name}."
            raise InputError(f"{option.flag}: the run has no callback {name!r}. {hint}")
        items = [{"init_args": {argument: option.value}} if name in own else {} for own in names]
        others.append(Option(f"--{_CALLBACKS}", json.dumps(items)))
    return others


def _names_callback(flag: str) -> bool:
    key = plain_key(flag)
    return key.startswith(f"{_CALLBACKS}.") and key.count(".") > 2 and "dict_kwargs" not in key
