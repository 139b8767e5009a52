"""From a command line to checked settings, for `fit`, `validate`, `test` and `predict`."""

import inspect
from argparse import ArgumentError
from typing import Any

import lightning
import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from omegaconf.errors import OmegaConfBaseException

from lightning_atlas import compat
from lightning_atlas.commands.budget import validate_by_epochs, with_one_limit
from lightning_atlas.commands.parse_errors import explain
from lightning_atlas.commands.setting_checks import check_settings
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.recipes.sources import with_lists_replaced

_TRAINER_DEFAULTS = {
    "trainer.default_root_dir": "runs",
    "trainer.num_sanity_val_steps": 0,
    "trainer.enable_model_summary": False,
    "trainer.log_every_n_steps": 10,
    "trainer.devices": 1,  # More devices change the global batch, so users opt in with ddp.yaml.
}


def make_parser(command: str) -> LightningArgumentParser:
    """The options that LightningCLI gives the Trainer's method of this name, and ours."""
    set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
    parser = LightningArgumentParser(
        prog=f"lightning-atlas {command}",
        description=str(inspect.getdoc(getattr(Trainer, command))).partition("\n\n")[0],
        dump_header=[f"lightning.pytorch=={lightning.__version__}"],
        parser_mode="omegaconf+",
        exit_on_error=False,
        allow_abbrev=False,  # Or argparse would take a misspelt flag for the start of another.
    )
    parser.add_argument("-c", "--config", action="config", help="A recipe or an overlay, in YAML.")
    parser.add_argument(
        "--seed_everything", type=bool | int, default=0, help="The seed, or true for a random one."
    )
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults(_TRAINER_DEFAULTS)
    # typing's cache can reorder this union to float first, and 1 batch would become 1.0, or all.
    compat.set_option_types(parser, "trainer.limit_", int | float | None)
    compat.set_option_types(parser, "trainer.overfit_batches", int | float)
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    parser.add_argument(
        "--checkpoint_every_n_steps",
        type=int,
        default=1000,
        help="How often fit rewrites checkpoints/last.ckpt. It also does before a validation.",
    )
    parser.add_argument(
        "--run_name",
        type=str | None,
        help="The run's folder under trainer.default_root_dir. Default: recipe and time.",
    )
    parser.add_argument(
        "--figure_format",
        type=str | None,
        help="pdf or svg: also save every figure in this format, beside its PNG.",
    )
    parser.add_method_arguments(Trainer, command, skip={*LightningCLI.subcommands()[command]})
    if command == "predict":
        parser.add_argument("--output", default="predictions.npz", help="The file to write.")
    return parser


def parse_settings(parser: LightningArgumentParser, line: CommandLine) -> Namespace:
    """Parse and check the settings, or raise InputError. No model, data or Trainer is built."""
    try:
        settings = parser.parse_args(with_lists_replaced(with_one_limit(line)).for_parser()[1:])
    except (ArgumentError, OmegaConfBaseException) as error:
        raise explain(error, line, [*parser.get_defaults().keys(), "print_config"]) from None
    validate_by_epochs(settings.trainer)
    check_settings(settings)
    return settings


def settings_to_save(
    parser: LightningArgumentParser, settings: Namespace, command: str
) -> dict[str, Any]:
    """The contents of `config.yaml`. A `fit` from that file trains anew, in a new folder."""
    dropped = {"run_name", "verbose"} | ({"ckpt_path"} if command == "fit" else set())
    plain = yaml.safe_load(parser.dump(settings, skip_none=False))
    return {key: value for key, value in plain.items() if value is not None and key not in dropped}
