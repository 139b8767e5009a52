"""How a model uses its charts, and how many of its units are dead."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.callbacks.base import Measurement, Metrics, Subject, prefixed
from lightning_atlas.callbacks.run_report import RunReport
from lightning_atlas.contracts import HasAtlas, LabelledData, PairData, Split, inputs_of
from lightning_atlas.errors import AtlasWarning, InputError, require_at_least, require_choice
from lightning_atlas.evaluation.loaders import check_loader, datamodule_of, undisturbed
from lightning_atlas.evaluation.measurement import require_file_name, require_own_name
from lightning_atlas.evaluation.representations import ChartNumber
from lightning_atlas.evaluation.samples import Sample, only_the_start
from lightning_atlas.probing.atlas_statistics import ChartTally, UnitRanges, adjusted_rand_index
from lightning_atlas.probing.labels import has_label, minus_one_looks_unlabelled
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.reporting.figures.atlas import SAMPLES_PER_CHART, chart_usage_figure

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


class AtlasMonitor(Measurement):
    """Logs membership entropy, chart usage, chart similarity and the share of dead units.

    For a model without an atlas it logs the dead units of its features alone.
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
        survey, metrics = self._inspect(subject, split)
        control, untrained = self.control(subject, split, partial(self._inspect, split=split))
        if survey.ranges.dead_share() == 1 > control.ranges.dead_share():
            self.warn(
                "The model has collapsed: every unit is dead, so all inputs get the same features. "
                "Train again with a lower learning rate, a narrower head or another seed."
            )
        if survey.tally is not None:
            usage, untrained_usage = survey.tally.usage, control.tally.usage
            if not self.has_control(subject, split):
                untrained_usage = torch.full_like(usage, torch.nan)
            self._note_collapse(usage, untrained_usage)
            if subject.trainer.state.fn != TrainerFn.FITTING:
                figure = partial(chart_usage_figure, usage, untrained_usage, survey.samples)
                prefix = f"{self.name}_" if self.name else ""
                self.draw(subject.trainer, f"{prefix}chart_usage", figure)
        return metrics | prefixed("untrained", untrained)

    def _inspect(self, subject: Subject, split: Split) -> tuple[_Survey, Metrics]:
        survey = self._survey(subject, split)
        charts = survey.tally.summary() if survey.tally else {}
        dead_units = {"dead_units": survey.ranges.dead_share()}
        metrics = prefixed("atlas", charts | dead_units | self._agreement(subject, split))
        return survey, prefixed(self.name, metrics)

    def _agreement(self, subject: Subject, split: Split) -> Metrics:
        if self.label is None:
            return {}
        columns = _class_columns(subject.trainer)
        if not columns:
            self.warn("The data has no class labels to compare charts with. Leave label out.")
            return {}
        chooser = Subject(ChartNumber(subject.module), subject.trainer, subject.is_control)
        with seeded(run_seed()):
            batches = undisturbed(datamodule_of(subject.trainer).labelled_batches(split), split)
            charts, labels = chooser.encode_labelled(batches)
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
        return {"adjusted_rand_index": adjusted_rand_index(charts[kept, 0], classes)}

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
            batches = distributed.share(self._batches(subject.trainer, split))
            surveys = (_survey_batch(subject, inputs_of(batch)) for batch in batches)
            local_survey = reduce(add, surveys, next(surveys, None))
        parts = [part for part in distributed.gather_objects(local_survey) if part is not None]
        if not parts:
            raise InputError(f"AtlasMonitor got no {split} inputs. Give it at least one sample.")
        return reduce(add, parts)

    def _batches(self, trainer: Trainer, split: Split) -> Iterable[Any]:
        if self.loader is not None:
            count = self.num_samples
            warn = partial(self.warn, only_the_start("AtlasMonitor", "num_samples", count))
            sample = Sample(self.loader, "val", count, lambda batch: (inputs_of(batch),), warn)
            return (rows for _, rows in sample)
        return undisturbed(datamodule_of(trainer).pair_batches(split, self.num_samples), split)


def _class_columns(trainer: Trainer) -> dict[str, int]:
    """The column of each class label."""
    data = datamodule_of(trainer)
    variables = data.label_variables() if isinstance(data, LabelledData) else []
    return {label.name: i for i, label in enumerate(variables) if label.task == "classification"}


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
