"""`lightning-atlas suggest`"""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from textwrap import fill
from typing import Any

import torch
from jsonargparse import Namespace
from lightning import seed_everything
from torch import Tensor

from lightning_atlas.commands.constructor_errors import refusing_bad_arguments
from lightning_atlas.commands.parser import make_parser, parse_settings, settings_to_save
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.contracts import PairData, as_pair
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.limits import require_memory
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.runs.resume import Origin
from lightning_atlas.runs.tracking import check_loggers
from lightning_atlas.sizing.suggestion import Suggestion, as_points

_FEWEST_PAIRS = 500
_WIDTH = 100


def main(arguments: list[str]) -> None:
    options, others = _parser().parse_known_args(arguments[1:])
    require_at_least(_FEWEST_PAIRS, num_pairs=options.num_pairs)
    if not options.config:
        raise InputError("suggest needs data. Name a recipe, as in --config dim_ua.yaml.")
    set_up_process()
    settings, data = _read_recipe([*(f"--config={name}" for name in options.config), *others])
    anchors, positives = _sample(data, options.num_pairs)
    suggestion = Suggestion.of(anchors, positives)

    points = suggestion.dimension.points
    doubts = [*suggestion.doubts(), *_conflicts(settings, suggestion.chart_dim)]
    lines = [
        f"Read {len(anchors):,} training pairs. The dimension is that of {len(points):,} distinct "
        f"inputs, as {points.shape[1]:,} values each.",
        *suggestion.findings(),
        "",
        f"Suggestion: {_flags(suggestion)}",
        *(f"- {reason}" for reason in suggestion.reasons()),
        *(f"Warning: {doubt}" for doubt in doubts),
    ]
    print("\n".join(fill(line, _WIDTH, subsequent_indent="  ") for line in lines))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "lightning-atlas suggest",
        description="Suggest a number of charts and a chart size for DIMUA or SimCLRUA, from a "
        "recipe's training pairs. It trains nothing, and reads no labels.",
        epilog="Flags of fit work too: lightning-atlas suggest --config dim_ua.yaml "
        "--data.game Boxing",
        allow_abbrev=False,
    )
    parser.add_argument("-c", "--config", action="append", help="a recipe, then any overlays")
    parser.add_argument(
        "--num_pairs", type=int, default=20_000, help="how many pairs to read (default: 20000)"
    )
    return parser


def _read_recipe(flags: list[str]) -> tuple[Namespace, Any]:
    """The settings, checked as `fit` checks them, and the DataModule. Nothing else is built."""
    parser = make_parser("fit")
    settings = parse_settings(parser, CommandLine.parse(["fit", *flags]))
    if (seed := settings.seed_everything) is not False:
        settings.seed_everything = seed_everything(None if seed is True else seed, workers=True)
    check_loggers(settings.trainer.logger)
    if settings.ckpt_path is not None:
        origin = Origin.read(Path(settings.ckpt_path))
        origin.require_fit_can_resume(settings_to_save(parser, settings, "fit"))
    if settings.get("data") is None:
        raise InputError("The config names no data. Add --data with a DataModule.")
    with refusing_bad_arguments():
        built = parser.instantiate_classes(Namespace(data=settings.data), instantiate_groups=False)
    return settings, built.data


def _sample(data: Any, num_pairs: int) -> tuple[Tensor, Tensor]:
    """The anchors and the positives, as points, in a random order."""
    batches: list[Tensor] = []
    for pairs in _batches(data, num_pairs):
        if not batches:
            size = 3 * num_pairs * pairs[0].nbytes
            require_memory(size, f"Reading --num_pairs {num_pairs}", "Lower it.")
        batches.append(pairs)
    found = sum(map(len, batches))
    if found < _FEWEST_PAIRS:
        raise InputError(
            f"The training split has {found} pairs, and suggest needs {_FEWEST_PAIRS}. "
            "Give more data."
        )
    order = torch.randperm(found, generator=torch.Generator().manual_seed(0))
    anchors, positives = (torch.cat([pairs[:, i] for pairs in batches])[order] for i in (0, 1))
    return anchors, positives


def _batches(data: Any, num_pairs: int) -> Iterator[Tensor]:
    """Batches of shape `[pairs, 2, values]`, with at most `num_pairs` pairs in all."""
    data.prepare_data()
    data.setup("fit")
    is_ours = isinstance(data, PairData)
    for batch in data.pair_batches("train", num_pairs) if is_ours else data.train_dataloader():
        pairs = torch.stack([as_points(view) for view in as_pair(batch)], dim=1)[:num_pairs]
        yield pairs
        num_pairs -= len(pairs)
        if not num_pairs:
            return


def _conflicts(settings: Namespace, chart_dim: int) -> Iterator[str]:
    """What would make `fit` refuse the suggested size."""
    for callback in settings.get("trainer.callbacks") or ():
        arguments = callback.get("init_args", {})
        wanted = arguments.get("num_components") or 0
        # For an atlas, "auto" is Rayleigh-Ritz. The other solvers read the projection instead.
        is_ritz = arguments.get("solver") in ("auto", "rayleigh_ritz")
        if is_ritz and arguments.get("features") == "representation" and wanted > chart_dim + 1:
            yield (
                f"The recipe measures {wanted} eigenfunctions, which needs {wanted - 1} features. "
                "Use a chart that wide, or add --config per_chart.yaml, which measures none."
            )


def _flags(suggestion: Suggestion) -> str:
    flags = f"--model.num_charts {suggestion.num_charts} --model.chart_dim {suggestion.chart_dim}"
    # Without `specialise`, training would leave all charts but one unused.
    return f"{flags} --model.specialise true" if suggestion.num_charts > 1 else flags
