"""How a model uses its charts, and how many of its units are dead."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lightning_atlas.callbacks.base.measurement import setting_of
from lightning_atlas.callbacks.base.of_views import ViewMeasurement
from lightning_atlas.callbacks.base.outcome import Drawing, Outcome
from lightning_atlas.contracts import HasAtlas, Split, inputs_of
from lightning_atlas.errors import InputError, require_choice, require_counts, warn
from lightning_atlas.evaluation.gathering import gathered
from lightning_atlas.evaluation.loaders import check_loader, datamodule_of
from lightning_atlas.evaluation.readers import chart_number
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.atlas_statistics import (
    adjusted_mutual_information,
    adjusted_rand_index,
    chart_similarity,
    chart_statistics,
    chart_usage,
    dead_share,
)
from lightning_atlas.probing.labels import has_label, refuse_unlabelled_marks
from lightning_atlas.reporting.figures.atlas import (
    SAMPLES_PER_CHART,
    chart_usage_figure,
    charts_by_group_figure,
)
from lightning_atlas.results import Row, Score

# The meaning of a metric, whether higher is better, and its place in the closing table.
_METRICS: dict[str, tuple[str, bool | None, int | None]] = {
    "entropy": ("How unsure an input is of its chart, in nats.", None, None),
    "charts_in_use": ("The effective number of charts. 1 is a collapse.", None, 48),
    "dead_units": ("The share of the trunk's units that never vary.", None, 55),
    "adjusted_rand_index": ("How well charts match a label. 0 is chance, and 1 exact.", True, 28),
    "group_information": ("How far charts follow the groups. 0 is chance, and 1 exact.", None, 44),
}
_USAGE_CAPTION = "Each chart's share of the held-out inputs, and some of those inputs."
_GROUPS_CAPTION = (
    "If charts follow the groups, each row has one dark cell, and rows differ in which. "
    "atlas/group_information is then near 1, and by chance it is 0."
)
_COLLAPSED_USAGE = 0.99


class AtlasMonitor(ViewMeasurement):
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
        check_loader("loader", loader)
        loaders = None if loader is None else dict.fromkeys(("val", "test"), loader)
        super().__init__(name, loaders, ignore_label=ignore_label)  # type: ignore[arg-type]
        require_counts(2, num_samples=num_samples)
        self.num_samples, self.label = num_samples, label

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.data.has_pairs:
            raise InputError(
                "AtlasMonitor found no inputs. Pass it a loader, or use a DataModule with "
                "pair_batches."
            )
        if self.label is None:
            return
        if not isinstance(module, HasAtlas):
            raise InputError(
                f"AtlasMonitor's label needs a model with charts, and {type(module).__name__} "
                "has no atlas_view. Leave label out."
            )
        self._labelled = Splits(datamodule_of(trainer), ignore_label=self.ignore_label)
        classes = [v.name for v in self._labelled.variables if v.task == "classification"]
        if not classes:
            raise InputError("The data has no classes to compare charts with. Leave label out.")
        require_choice("AtlasMonitor's label", self.label, classes)

    def assess(self, view: View, split: Split) -> Outcome:
        batches, found = view.data.inputs(split, self.num_samples), Outcome()
        survey = gathered(batches, lambda batch: _survey(view.subject, inputs_of(batch)))
        if not survey:
            raise InputError(f"AtlasMonitor got no {split} inputs. Give it at least one sample.")
        extremes, *of_atlas = survey
        prefix = f"{self.name}_" if self.name else ""
        metrics = {"dead_units": dead_share(extremes)}
        if metrics["dead_units"] == 1:
            found.warnings.append(
                "The model has collapsed: every unit is dead, so all inputs get the same features. "
                "Train again with a lower learning rate, a narrower head or another seed."
            )
        if of_atlas:
            membership, similarity, samples, their_charts = of_atlas
            usage = chart_usage(membership)
            metrics |= chart_statistics(membership, similarity)
            metrics |= self._agreement(view, split, found)
            found.notes += _collapse(usage)
            by_chart = [samples[their_charts == chart] for chart in range(len(usage))]
            figure = partial(chart_usage_figure, samples=by_chart)
            found.drawings[f"{prefix}chart_usage"] = Drawing(figure, usage, _USAGE_CAPTION)
            if rows := self._group_rows(view, split, len(usage), metrics):
                found.tables[f"{prefix}charts_by_group"] = rows
                drawing = Drawing(charts_by_group_figure, rows, _GROUPS_CAPTION)
                found.drawings[f"{prefix}charts_by_group"] = drawing
        for name, value in metrics.items():
            reading = _METRICS.get(name, ("", None, None))
            found.scores[self._named(f"atlas/{name}")] = Score(value, *reading)
        return found

    def conclude(self, trainer: Trainer) -> None:
        if setting_of(trainer, "record") is None:  # No report will show the note of a collapse.
            for note in self.findings.notes * trainer.is_global_zero:
                warn(self, note)
        super().conclude(trainer)

    def _agreement(self, view: View, split: Split, found: Outcome) -> dict[str, float]:
        if self.label is None:
            return {}
        variables = self._labelled.variables
        column = [variable.name for variable in variables].index(self.label)
        rows = View(view.subject, self._labelled).labelled(split, chart_number).columns([column])
        refuse_unlabelled_marks({split: rows.labels}, [variables[column]], self.ignore_label)
        kept = has_label(rows.labels, self.ignore_label)
        if len(rows.labels[kept].unique()) < 2:
            found.warnings.append(
                f"AtlasMonitor: the {split} split has fewer than two classes of {self.label}, so "
                "charts cannot be compared with it. Choose another label."
            )
            return {}
        index = adjusted_rand_index(rows.features[kept].long(), rows.labels[kept].long())
        return {"adjusted_rand_index": index}

    def _group_rows(
        self, view: View, split: Split, num_charts: int, metrics: dict[str, float]
    ) -> list[Row]:
        """The share of each group's rows that each chart gets. It adds to `metrics`."""
        groups_of = partial(view.data.by_row, "group")
        parts: list[Split] = [split]
        if self.is_last and set(groups_of("train")) - set(groups_of(split)):
            parts = ["train", split]
        table = []
        for part in (part for part in parts if len(groups_of(part))):
            names, owners = np.unique(np.asarray(groups_of(part), str), return_inverse=True)
            charts = view.labelled(part, chart_number).features[:, 0].long()
            cells = torch.from_numpy(owners) * num_charts + charts
            counts = cells.bincount(minlength=len(names) * num_charts).view(-1, num_charts)
            if len(names) > 1:
                name = "training_group_information" if part == "train" else "group_information"
                metrics[name] = adjusted_mutual_information(counts)
            for group, own in zip(names.tolist(), counts.tolist(), strict=True):
                shares = {f"chart_{chart}": count / sum(own) for chart, count in enumerate(own)}
                table.append({"group": group, "split": part, "rows": sum(own)} | shares)
        return table


def _collapse(usage: Tensor) -> list[str]:
    note = (
        f"The atlas has collapsed to one chart: {usage.max():.1%} of inputs go to chart "
        f"{usage.argmax()} of {len(usage)}. The scores hold, and are those of one linear head, so "
        "the charts say nothing about the data. For charts that divide it, set specialise=True."
    )
    return [note] if len(usage) > 1 and usage.max() >= _COLLAPSED_USAGE else []


def _survey(subject: Subject, inputs: Tensor) -> list[Tensor]:
    """Each unit's extremes in a batch.

    An atlas adds the memberships, the charts' similarity, and a few inputs with their charts.
    """
    if not isinstance(subject.module, HasAtlas):
        return [torch.stack(subject.features(inputs).aminmax(dim=0))]
    trunk, membership, charts = subject.call(subject.module.atlas_view, inputs)
    chosen = membership.argmax(1).to(inputs.device)
    shown = torch.cat([(chosen == k).nonzero()[:SAMPLES_PER_CHART, 0] for k in chosen.unique()])
    extremes = torch.stack(trunk.aminmax(dim=0))
    return [extremes, membership, chart_similarity(charts), inputs[shown], chosen[shown]]
