"""How the probes and the basis of one data set fare on another."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor

from lightning_atlas.callbacks.base import Measurement, Metrics, Subject, prefixed
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.callbacks.linear_probe import LinearProbe
from lightning_atlas.contracts import GridData, Split
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.evaluation.cache import Cache
from lightning_atlas.evaluation.measurement import callbacks_of, require_file_name, require_own_name
from lightning_atlas.evaluation.pairs import LazyBatch, collect
from lightning_atlas.evaluation.probe_fits import ProbeFits
from lightning_atlas.evaluation.samples import only_the_start
from lightning_atlas.evaluation.shift.other_data import OtherData
from lightning_atlas.evaluation.shift.probe_scores import (
    guess_scores,
    label_mismatches,
    no_shared_labels,
)
from lightning_atlas.evaluation.shift.saved_basis import (
    correlation_metrics,
    pair_values,
    shift_metrics,
)
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis
from lightning_atlas.evaluation.spectrum.fit import fit_spectrum
from lightning_atlas.probing.labels import label_doubts
from lightning_atlas.probing.scores import average_scores
from lightning_atlas.spectral.adaptation import Align


class DistributionShift(Measurement):
    """Scores the trainer's `LinearProbe`s and `KernelPCA`s, as they were fitted, on other data.

    It logs whatever the other data allows, each beside its `untrained/` control:

    - from any inputs, `shift/orthonormality_error` of the basis;
    - from pairs, their correlations as `transfer/spectrum/held_out_mean` and so on, and
      `shift/alignment` with a basis that is refitted on them (`refitted/spectrum/...`);
    - from labels, `transfer/probe/...`, and `refitted/probe/...` given all three splits;
    - from both, `adapted/eigenfunction_probe/...`: that probe on `Eigenbasis.adapt`'s functions.

    See docs/reference/shift.md.

    Args:
        train_loader: The other data to refit and adapt on. All the loaders yield `x`,
            `(x, labels)`, `(x1, x2)` or `((x1, x2), labels)`, with the original class numbers.
        val_loader: Its split for tuning refitted probes, which is also scored at validation.
        test_loader: Its split that is scored at the test. It is enough on its own.
        data: A DataModule with pairs or labelled splits, in place of the loaders. If it is of the
            trainer's DataModule's class, it takes over that one's scaling.
        align: How `Eigenbasis.adapt` matches the new functions to the old.
        name: Goes in front of the metrics, to tell several data sets apart.
        at_validation: False measures only at the test.
    """

    def __init__(
        self,
        train_loader: Iterable[Any] | None = None,
        val_loader: Iterable[Any] | None = None,
        test_loader: Iterable[Any] | None = None,
        data: LightningDataModule | None = None,
        align: Align = "rotation",
        name: str | None = None,
        at_validation: bool = True,
    ) -> None:
        super().__init__()
        require_choice("align", align, get_args(Align))
        if name is not None:
            require_file_name(name)
        self.align, self.name, self.at_validation = align, name, at_validation
        self._other = OtherData(data, train_loader, val_loader, test_loader)

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'name': self.name} }"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "predict":
            return
        require_own_name(self, trainer, DistributionShift)
        self._other.set_up(trainer)
        self._probes = callbacks_of(trainer, LinearProbe) if self._other.has_labels else []
        has_inputs = self._other.has_pairs or self._other.loaders
        self._spectra = callbacks_of(trainer, KernelPCA) if has_inputs else []
        if not (self._probes or self._spectra):
            raise InputError(
                "DistributionShift scores what other callbacks fit on the original data. Add "
                "KernelPCA to the trainer's callbacks, or LinearProbe if there are labels."
            )

    def measure(self, subject: Subject, split: Split) -> Metrics:
        if split == "val" and not (self.at_validation and self._other.has("val")):
            return {}
        if not self._other.has(split):
            self.warn("DistributionShift has no test scores. Pass it a test_loader.")
            return {}
        self._result_cache.fetch("followed", lambda: self._other.follow(subject.trainer))
        learned = self._measure_model(subject, split)
        control = self.control(subject, split, lambda model: self._measure_model(model, split))
        start = f"{self.name}/" if self.name else ""
        self.findings.notes.append(
            f"{start}transfer/, {start}adapted/, {start}refitted/ and {start}shift/ scores are on "
            "DistributionShift's other data. transfer/ is as it was fitted on the original data."
        )
        return prefixed(self.name, learned) | prefixed("untrained", prefixed(self.name, control))

    def _measure_model(self, subject: Subject, split: Split) -> Metrics:
        metrics: Metrics = {}
        refitted = []
        for source in self._spectra:
            refitted.append(self._refit(subject, source, split))
            metrics |= self._judge_basis(subject, source, refitted[-1], split)
        # A probe reads the first KernelPCA's functions, and must not be fitted on scored inputs.
        basis = refitted[0] if refitted and self._other.has("train") else None
        for probe in self._probes:
            metrics |= self._judge_probe(subject, probe, basis, split)
        return metrics

    def _refit(self, subject: Subject, source: KernelPCA, split: Split) -> Eigenbasis | None:
        if not self._other.has_pairs:
            return None
        plan, pairs = source.plan, self._other.pairs(split)
        if plan.solver == "exact" and not isinstance(pairs.data, GridData):
            plan = replace(plan, solver="nystrom")
        first = next(pairs.training(plan.num_pairs), None)
        if first is None:
            raise InputError("The other data has no training pairs. Give DistributionShift more.")
        fit = fit_spectrum(subject, plan, pairs, len(first.make().anchor))
        if pairs.cut_short:
            self.warn(only_the_start("KernelPCA", "num_pairs", plan.num_pairs))
        return Eigenbasis(subject.module, fit.spectrum, plan.features)

    def _judge_basis(
        self, subject: Subject, source: KernelPCA, refitted: Eigenbasis | None, split: Split
    ) -> Metrics:
        saved, name, count = source.basis_of(subject), source.name, source.num_held_out_pairs
        pairs = self._other.pairs(split)
        anchor, positive = pair_values(subject, saved, pairs.held_out(split, count))
        if pairs.cut_short:
            self.warn(only_the_start("KernelPCA", "num_held_out_pairs", count))
        if refitted is None:
            return shift_metrics(name, saved, anchor, None)
        new = pair_values(subject, refitted, pairs.held_out(split, count))
        metrics = shift_metrics(name, saved, anchor, new[0])
        if self._other.has("train"):  # Otherwise it was refitted on these very pairs.
            metrics |= correlation_metrics(f"refitted/{name}", *new)
        return metrics | correlation_metrics(f"transfer/{name}", anchor, positive)

    def _judge_probe(
        self, subject: Subject, probe: LinearProbe, refitted: Eigenbasis | None, split: Split
    ) -> Metrics:
        if not probe._variables:
            self.warn("DistributionShift has no probe to score: the original data has no labels.")
            return {}
        basis = probe._basis_of(subject)
        saved = probe._portable(probe._fit_probes(subject, probe._fits, basis, "val"), basis)
        carried = {f"transfer/{name}": fitted for name, fitted in saved.items()}
        for name, fitted in saved.items():
            if fitted.basis is not None and refitted is not None:
                adapted = self._adapt(subject, fitted.basis, split)
                carried[f"adapted/{name}"] = replace(fitted, basis=adapted)

        splits, variables = self._other.labelled(probe._variables)
        cache = self._result_cache.setdefault(("fits", probe.state_key), Cache())
        fits = ProbeFits(splits, variables, cache, probe.ignore_label)
        outcomes = fits.transferred(subject, carried, split)
        if first := next(iter(outcomes.values()), None):
            scores = {f"transfer/{probe._named(k)}": v for k, v in guess_scores(first).items()}
            doubts = list(label_mismatches(first, variables, probe.ignore_label))
        else:
            scores, doubts = {}, [no_shared_labels(probe._variables)]
        if self._other.has("train", "val"):
            new = probe._fit_probes(subject, fits, refitted, split)
            outcomes |= {f"refitted/{name}": outcome for name, outcome in new.items()}
            if first := next(iter(new.values()), None):
                scores |= {f"refitted/{probe._named(k)}": v for k, v in guess_scores(first).items()}
                doubts += label_doubts(first.labels, variables, probe.ignore_label)
        for doubt in doubts:
            self.warn(f"DistributionShift: {doubt}")

        scores = {} if subject.is_control else scores  # A guess is the same for any model.
        metrics: Metrics = {}
        for name, by_variable in (scores | {n: o.scores for n, o in outcomes.items()}).items():
            metrics |= prefixed(name, average_scores(by_variable, variables))
        return metrics

    def _adapt(self, subject: Subject, basis: Eigenbasis, split: Split) -> Eigenbasis:
        def encode(batch: LazyBatch) -> dict[str, Tensor]:
            views = batch.make()._asdict()
            return {name: subject.call(basis.encode, view) for name, view in views.items()}

        found = collect(self._other.pairs(split).training(self._spectra[0].num_pairs), encode)
        anchor, positive = (found[view].to(subject.device) for view in ("anchor", "positive"))
        return basis.adapt_to_features(anchor, positive, self.align)
