"""`lightning-atlas suggest`"""

from argparse import ArgumentParser
from collections.abc import Iterable
from textwrap import fill
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from lightning import seed_everything
from torch import Tensor

from lightning_atlas.commands.parser import make_parser, parse_settings
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.commands.refusals import explaining_constructors
from lightning_atlas.contracts import PairData, as_pair
from lightning_atlas.data.module import SourceDataModule
from lightning_atlas.data.source import Starts, at_most
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.limits import require_memory
from lightning_atlas.recipes.command_line import read_options
from lightning_atlas.sizing.suggestion import Suggestion, as_points

_FEWEST_PAIRS = 500
_WIDTH = 100


def main(arguments: list[str]) -> None:
    options, others = _parser().parse_known_args(arguments[1:])
    require_at_least(_FEWEST_PAIRS, num_pairs=options.num_pairs)
    set_up_process()
    anchors, positives, times = _sample(_data_module(others), options.num_pairs)
    suggestion = Suggestion.of(anchors, positives, times)

    points = suggestion.dimension.points
    lines = [
        f"Read {len(anchors):,} training pairs. The dimension is that of {len(points):,} distinct "
        f"inputs, as {points.shape[1]:,} values each.",
        *suggestion.findings(),
        "",
        f"Suggestion: {_flags(suggestion)}",
        *(f"- {reason}" for reason in suggestion.reasons()),
        *(f"Warning: {doubt}" for doubt in suggestion.doubts()),
    ]
    print("\n".join(fill(line, _WIDTH, subsequent_indent="  ") for line in lines))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "lightning-atlas suggest",
        description="Suggest a number of charts and a chart size for DIMUA or SimCLRUA, from a "
        "recipe's training pairs. It trains nothing, and reads no labels.",
        usage="%(prog)s --config RECIPE [--num_pairs N] [any flag of fit]",
        allow_abbrev=False,
    )
    parser.add_argument("--num_pairs", type=int, default=20_000, help="default: %(default)s")
    return parser


def _data_module(flags: list[str]) -> Any:
    """The settings are checked as `fit` checks them, but nothing else is built."""
    parser = make_parser("fit")
    settings = parse_settings(parser, read_options(flags))
    if (seed := settings.seed_everything) is not False:
        seed_everything(None if seed is True else seed, workers=True)
    if settings.get("data") is None:
        raise InputError("The config names no data. Add --data with a DataModule.")
    with explaining_constructors(settings):
        built = parser.instantiate_classes(Namespace(data=settings.data), instantiate_groups=False)
    return built.data


def _sample(data: Any, num_pairs: int) -> tuple[Tensor, Tensor, Tensor]:
    """At most `num_pairs` anchors and positives as points, and their times, in a random order."""
    data.prepare_data()
    data.setup("fit")
    (source, times), batches, found = _pairs(data, num_pairs), [], 0
    for batch in source:
        pairs = torch.stack([as_points(view) for view in as_pair(batch)], dim=1)
        size = 3 * num_pairs * pairs[0].nbytes
        require_memory(size, f"Reading --num_pairs {num_pairs}", "Lower it.")
        batches.append(pairs[: num_pairs - found])
        if (found := found + len(batches[-1])) == num_pairs:
            break
    if found < _FEWEST_PAIRS:
        raise InputError(f"The training split has {found} pairs. Give at least {_FEWEST_PAIRS}.")
    order = torch.randperm(found, generator=torch.Generator().manual_seed(0))
    anchors, positives = (torch.cat([pairs[:, i] for pairs in batches])[order] for i in (0, 1))
    return anchors, positives, order if times is None else times[order]


def _pairs(data: Any, num_pairs: int) -> tuple[Iterable[Any], Tensor | None]:
    """Batches of training pairs and, where inputs can overlap, when each starts, in windows."""
    if not isinstance(data, PairData):
        return data.train_dataloader(), None
    stack = getattr(data, "frame_stack", 1)
    if not isinstance(data, SourceDataModule) or (width := data.lengths.window * stack) == 1:
        return data.pair_batches("train", num_pairs), None
    lengths, read = data.lengths, data.input_reader(data.source)
    rows = at_most(Starts(data.blocks("train"), lengths.span, lengths.stride)[:], num_pairs)
    batches = np.array_split(rows, len(rows) // data.measuring_batch_size + 1)
    pairs = ((read(starts), read(starts + lengths.lag)) for starts in batches)
    return pairs, torch.from_numpy(rows / width)


def _flags(suggestion: Suggestion) -> str:
    flags = f"--model.num_charts {suggestion.num_charts} --model.chart_dim {suggestion.chart_dim}"
    # Without `specialise`, training would leave all charts but one unused.
    return f"{flags} --model.specialise true" if suggestion.num_charts > 1 else flags
