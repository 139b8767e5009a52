"""How a model uses its charts, and how many of its units are dead."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.callbacks.base import Measurement, Metrics, Subject, prefixed
from lightning_atlas.callbacks.run_report import RunReport
from lightning_atlas.contracts import (
    GroupedData,
    HasAtlas,
    LabelledData,
    PairData,
    Split,
    inputs_of,
)
from lightning_atlas.errors import AtlasWarning, InputError, require_at_least, require_choice
from lightning_atlas.evaluation.loaders import check_loader, datamodule_of, undisturbed
from lightning_atlas.evaluation.measurement import require_file_name, require_own_name
from lightning_atlas.evaluation.representations import ChartNumber
from lightning_atlas.evaluation.samples import input_batches
from lightning_atlas.probing.atlas_statistics import (
    ChartTally,
    UnitRanges,
    adjusted_mutual_information,
    adjusted_rand_index,
)
from lightning_atlas.probing.labels import has_label, minus_one_looks_unlabelled
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.reporting.figures.atlas import (
    SAMPLES_PER_CHART,
    chart_usage_figure,
    charts_by_group_figure,
)

_COLLAPSED_USAGE = 0.99


@dataclass(frozen=True)
class _Survey:
    ranges: UnitRanges
    tally: ChartTally | None = None
    samples: tuple[Tensor, ...] = ()
    """The first few inputs that went to each chart."""

    def __add__(self, other: "_Survey") -> "_Survey":
        tally = self.tally + other.tally if self.tally and other.tally else None
        pairs = zip(self.samples, other.samples, strict=True)
        samples = tuple(torch.cat([old, new[: SAMPLES_PER_CHART - len(old)]]) for old, new in pairs)
        return _Survey(self.ranges + other.ranges, tally, samples)


class _Inspection(NamedTuple):
    survey: _Survey
    groups: dict[tuple[Split, str], Tensor]
    """For each group of a split, how many of its rows go to each chart."""
    metrics: Metrics


class AtlasMonitor(Measurement):
    """Logs membership entropy, chart usage, chart similarity and the share of dead units.

    For a model without an atlas it logs the dead units of its features alone. Where the data
    has groups, such as subjects, `atlas/group_information` says how far the charts follow them.
    See docs/reference/probes.md.

    Args:
        num_samples: How many inputs to look at.
        loader: Batches that start with inputs, in place of the DataModule's pairs. It serves
            both validation and test.
        label: A class label of the DataModule. The charts' agreement with it is logged as
            `atlas/adjusted_rand_index`, which is 0 by chance and 1 for the same grouping.
        name: Goes in front of this monitor's metrics and figure, to tell several monitors apart.
        ignore_label: The value of `label` that means "unlabelled". Such rows are left out.
    """

    def __init__(
        self,
        num_samples: int = 1024,
        loader: Iterable[Any] | None = None,
        label: str | None = None,
        name: str | None = None,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__()
        require_at_least(2, num_samples=num_samples)
        check_loader("loader", loader)
        self.num_samples, self.loader, self.label = num_samples, loader, label
        if name is not None:
            require_file_name(name)
        self.name = name
        self.ignore_label = ignore_label
        self._has_told = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "predict":
            return
        require_own_name(self, trainer, AtlasMonitor)
        if self.loader is None and not isinstance(datamodule_of(trainer), PairData):
            raise InputError(
                "AtlasMonitor found no inputs. Pass it a loader, or use a DataModule with "
                "pair_batches."
            )
        if self.label is not None and not isinstance(pl_module, HasAtlas):
            raise InputError(
                f"AtlasMonitor's label needs a model with charts, and {type(pl_module).__name__} "
                "has no atlas_view. Leave label out."
            )
        # Skip the check for unlabelled data, such as the placeholder in the command's trial run.
        if self.label is not None and _class_columns(trainer):
            require_choice("AtlasMonitor's label", self.label, _class_columns(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Warn once of a collapsed atlas, unless a RunReport is there to print the note."""
        super().teardown(trainer, pl_module, stage)
        is_reported = any(isinstance(c, RunReport) for c in getattr(trainer, "callbacks", []))
        if self.findings.notes and trainer.is_global_zero and not (is_reported or self._has_told):
            self._has_told = True
            warnings.warn(" ".join(self.findings.notes), AtlasWarning, stacklevel=2)

    def _measures_the_datamodule(self) -> bool:
        return self.loader is None

    def measure(self, subject: Subject, split: Split) -> Metrics:
        survey, groups, metrics = self._inspect(subject, split)
        inspect = partial(self._inspect, split=split)
        control, untrained_groups, untrained = self.control(subject, split, inspect)
        if survey.ranges.dead_share() == 1 > control.ranges.dead_share():
            self.warn(
                "The model has collapsed: every unit is dead, so all inputs get the same features. "
                "Train again with a lower learning rate, a narrower head or another seed."
            )
        if survey.tally is not None:
            usage, untrained_usage = survey.tally.usage, control.tally.usage
            if not self.has_control(subject, split):
                untrained_usage, untrained_groups = torch.full_like(usage, torch.nan), {}
            self._note_collapse(usage, untrained_usage)
            prefix = f"{self.name}_" if self.name else ""
            if rows := _group_table(groups, untrained_groups):
                self.findings.tables[f"{prefix}charts_by_group"] = rows
            if subject.trainer.state.fn != TrainerFn.FITTING:
                figure = partial(chart_usage_figure, usage, untrained_usage, survey.samples)
                self.draw(subject.trainer, f"{prefix}chart_usage", figure)
                if rows:
                    figure = partial(charts_by_group_figure, rows)
                    self.draw(subject.trainer, f"{prefix}charts_by_group", figure)
        return metrics | prefixed("untrained", untrained)

    def _inspect(self, subject: Subject, split: Split) -> _Inspection:
        survey, charts_of = self._survey(subject, split), cache(partial(_labelled_charts, subject))
        metrics = survey.tally.summary() if survey.tally else {}
        metrics["dead_units"] = survey.ranges.dead_share()
        metrics |= self._agreement(subject, split, charts_of)
        groups: dict[tuple[Split, str], Tensor] = {}
        if survey.tally is not None:
            for part, names in self._groups(subject.trainer, split).items():
                counts = _counts_by_group(charts_of(part)[0], names, len(survey.tally.counts))
                groups |= {(part, name): row for name, row in counts.items()}
                if len(counts) > 1:
                    name = "training_group_information" if part == "train" else "group_information"
                    metrics[name] = adjusted_mutual_information(torch.stack([*counts.values()]))
        return _Inspection(survey, groups, prefixed(self.name, prefixed("atlas", metrics)))

    def _groups(self, trainer: Trainer, split: Split) -> dict[Split, Sequence[str]]:
        """The group of each labelled row: of `split`, and in the end of other training groups."""
        data = datamodule_of(trainer)
        if self.loader is not None or not isinstance(data, GroupedData):
            return {}
        groups = {split: data.label_groups(split)}
        if trainer.state.fn != TrainerFn.FITTING:
            training = data.label_groups("train")
            if set(training) - set(groups[split]):
                groups = {"train": training, **groups}
        return {part: names for part, names in groups.items() if len(names)}

    def _agreement(
        self, subject: Subject, split: Split, charts_of: Callable[[Split], tuple[Tensor, Tensor]]
    ) -> Metrics:
        if self.label is None:
            return {}
        columns = _class_columns(subject.trainer)
        if not columns:
            self.warn("The data has no class labels to compare charts with. Leave label out.")
            return {}
        charts, labels = charts_of(split)
        classes = labels.reshape(len(labels), -1)[:, columns[self.label]]
        if not classes.isfinite().all():
            raise InputError(f"The labels of {self.label} are not all finite. Drop those rows.")
        kept = has_label(classes.long(), self.ignore_label)
        classes = classes[kept].long()
        if len(classes.unique()) < 2:
            if not subject.is_control:
                self.warn(
                    f"AtlasMonitor: the {split} split has fewer than two classes of {self.label}, "
                    "so charts cannot be compared with it. Choose another label."
                )
            return {}
        if minus_one_looks_unlabelled({split: classes}, True) and not subject.is_control:
            self.warn(
                f'AtlasMonitor: the label -1 of {self.label} looks like "unlabelled", but it is '
                "scored as a class. Set ignore_label=-1 to leave those rows out."
            )
        return {"adjusted_rand_index": adjusted_rand_index(charts[kept], classes)}

    def _note_collapse(self, usage: Tensor, untrained_usage: Tensor) -> None:
        if len(usage) > 1 and usage.max() >= _COLLAPSED_USAGE:
            control = f" (the untrained model's busiest chart gets {untrained_usage.max():.1%})"
            control = "" if untrained_usage.isnan().any() else control
            self.findings.notes.append(
                f"The atlas has collapsed to one chart: {usage.max():.1%} of inputs go to chart "
                f"{usage.argmax()} of {len(usage)}{control}."
            )

    def _survey(self, subject: Subject, split: Split) -> _Survey:
        with seeded(run_seed()):
            batches = input_batches(self, subject.trainer, self.loader, split, self.num_samples)
            surveys = (
                _survey_batch(subject, inputs_of(batch)) for batch in distributed.share(batches)
            )
            local_survey = reduce(add, surveys, next(surveys, None))
        parts = [part for part in distributed.gather_objects(local_survey) if part is not None]
        if not parts:
            raise InputError(f"AtlasMonitor got no {split} inputs. Give it at least one sample.")
        return reduce(add, parts)


def _class_columns(trainer: Trainer) -> dict[str, int]:
    """The column of each class label."""
    data = datamodule_of(trainer)
    variables = data.label_variables() if isinstance(data, LabelledData) else []
    return {label.name: i for i, label in enumerate(variables) if label.task == "classification"}


def _labelled_charts(subject: Subject, split: Split) -> tuple[Tensor, Tensor]:
    """The chart of each labelled row, and its labels."""
    chooser = Subject(ChartNumber(subject.module), subject.trainer, subject.is_control)
    with seeded(run_seed()):
        batches = undisturbed(datamodule_of(subject.trainer).labelled_batches(split), split)
        charts, labels = chooser.encode_labelled(batches)
    return charts[:, 0].long(), labels


def _counts_by_group(charts: Tensor, names: Sequence[str], num_charts: int) -> dict[str, Tensor]:
    if len(names) != len(charts):
        raise InputError(
            f"label_groups names {len(names):,} rows, and labelled_batches has {len(charts):,}. "
            "Give one group for each row."
        )
    groups, indices = np.unique(np.asarray(names, dtype=str), return_inverse=True)
    cells = torch.from_numpy(indices) * num_charts + charts
    counts = cells.bincount(minlength=len(groups) * num_charts).view(-1, num_charts)
    return dict(zip(groups.tolist(), counts, strict=True))


def _group_table(
    groups: dict[tuple[Split, str], Tensor], untrained: dict[tuple[Split, str], Tensor]
) -> list[dict[str, Any]]:
    """A row for each group, with the share of its rows that each chart gets."""
    table = []
    for (split, group), counts in groups.items():
        row = {"group": group, "split": split, "rows": (total := int(counts.sum()))}
        for name, found in (
            ("chart", counts),
            ("untrained_chart", untrained.get((split, group), ())),
        ):
            row |= {f"{name}_{chart}": int(count) / total for chart, count in enumerate(found)}
        table.append(row)
    return table


def _survey_batch(subject: Subject, inputs: Tensor) -> _Survey:
    if not isinstance(subject.module, HasAtlas):
        return _Survey(UnitRanges.of(subject.features(inputs)))
    view = subject.call(subject.module.atlas_view, inputs)
    chosen = view.membership.argmax(1).to(inputs.device)
    samples = tuple(
        inputs[(chosen == chart).nonzero()[:SAMPLES_PER_CHART, 0]].cpu()
        for chart in range(view.membership.shape[1])
    )
    return _Survey(UnitRanges.of(view.trunk), ChartTally.of(view), samples)
