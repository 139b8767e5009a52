"""Canaries for what the command line assumes of jsonargparse and LightningCLI."""

import sys

import torch
from jsonargparse import ArgumentParser
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_atlas import compat
from lightning_atlas.commands.parser import make_parser


class Sized(BoringModel):
    def __init__(self, width: int = 1):
        super().__init__()


def test_jsonargparse_reads_each_type_from_the_typehint_of_its_actions():
    parser = ArgumentParser(exit_on_error=False)
    for name in ("limit_batches", "rate"):
        parser.add_argument(f"--{name}", type=float | None)
    compat.set_option_types(parser, "limit_", int | float | None)
    parsed = parser.parse_args(["--limit_batches=1", "--rate=1"])
    assert (type(parsed.limit_batches), type(parsed.rate)) == (int, float)


def test_jsonargparse_can_parse_without_a_required_argument():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--needed", required=True)
    parser.add_argument("--rate", type=float)
    assert compat.parse_incomplete(parser, ["--rate=1"]).rate == 1


def test_our_parser_has_the_options_of_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    theirs = LightningCLI(
        run=False,
        args=[f"--model={__name__}.Sized"],
        seed_everything_default=False,
        auto_configure_optimizers=False,
    )
    ours = make_parser("fit").get_defaults()
    assert set(theirs.parser.get_defaults().keys()) <= set(ours.keys())


def test_lightning_cli_takes_no_settings_from_a_checkpoint_unless_it_runs(tmp_path, monkeypatch):
    class WithCheckpoint(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--ckpt_path")

    monkeypatch.setattr(sys, "argv", ["program"])
    torch.save({"hyper_parameters": {"width": 3}}, tmp_path / "last.ckpt")
    flags = ["--model.width=2", f"--ckpt_path={tmp_path / 'last.ckpt'}"]
    cli = WithCheckpoint(Sized, run=False, args=flags, seed_everything_default=False)
    assert cli.config.model.width == 2
