"""How well a linear map of the frozen representation predicts each label."""

from collections.abc import Iterable, Sequence
from typing import Any

from lightning import LightningModule, Trainer

from lightning_atlas.callbacks.base import Measurement, Metrics, Subject, prefixed
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.contracts import HasAtlas, KnownSpectrum, LabelledData, Split, Variable
from lightning_atlas.errors import InputError, require_at_least, require_choice, require_positive
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, Task
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.measurement import callbacks_of
from lightning_atlas.evaluation.probe_fits import (
    Outcome,
    ProbeFits,
    report_label_doubts,
    whitening_doubt,
)
from lightning_atlas.evaluation.representations import ChartSlots, Leading
from lightning_atlas.evaluation.shift.probe_scores import (
    guess_scores,
    is_transfer,
    no_shared_labels,
    transfer_doubts,
)
from lightning_atlas.evaluation.shift.saved_fits import SavedFit
from lightning_atlas.evaluation.shift.saved_probe import PROBE_FORMAT, SavedProbe, probe_file
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis
from lightning_atlas.probing.classifiers import BENCHMARK_EPOCHS, Schedule
from lightning_atlas.probing.penalty_path import PATH_EPOCHS
from lightning_atlas.probing.probe import Protocol, constant_guesses
from lightning_atlas.probing.scores import Scores, average_scores
from lightning_atlas.probing.whitening import RIDGE

# A probe on a few eigenfunctions needs larger weights than the benchmark's Adam steps reach.
_TO_OPTIMUM = Protocol(whiten=True, schedule=None)
_SHOWN_BY_GROUP = ("accuracy", "r2")


class LinearProbe(Measurement):
    """Fits linear probes at every validation, and scores them on the test split.

    Probes are fitted on the train split and every choice is made on the validation split. Each
    score is logged beside the untrained model's and the majority class's. The probes are saved
    under `probes/`. On other data, the saved ones are scored too, as `transfer/probe/...`.
    See docs/reference/probes.md.

    Args:
        protocols: "benchmark" is AtariARI's probe (Anand et al., 2019), logged as `probe/...`.
            "whitened" is penalised logistic regression on whitened features, logged as
            `whitened_probe/...`. "msimclr" takes the place of "benchmark": it is the probe of
            the published CIFAR-10 scores, and runs all of `max_epochs`.
        max_epochs: The most epochs for any variable. The benchmark allows 100.
        whitened_max_epochs: The same for the whitened probe, which tries one penalty an epoch and
            uses at most 24. None follows `max_epochs`.
        eigenfunctions: Also probe this many of `KernelPCA`'s leading eigenfunctions, the constant
            included, and as many true ones where the data knows them.
        per_chart: Fit one linear map for each chart of an atlas, as MSimCLR does. None does so
            only for a model whose `needs_probe_per_chart` is true, as MSimCLR's is.
        train_loader: `(inputs, labels)` batches to fit on, in place of the DataModule's.
        val_loader: The validation split that goes with `train_loader`.
        test_loader: The test split that goes with `train_loader`.
        task: What the loaders' labels are. A DataModule states each label's task itself.
        name: Goes in front of this probe's metrics, to tell several probes apart.
        at_validation: False probes only on the test split, for runs that validate often.
        ignore_label: The label that means "unlabelled", such as -1. Such rows are neither fitted
            on nor scored, for each variable separately.
        whitened_ridge: Whitening does not enlarge directions with less than about this many times
            the mean variance. None is 0.01. Try 10 with under ten training rows for each feature.
    """

    def __init__(
        self,
        protocols: Sequence[str] = ("benchmark", "whitened"),
        max_epochs: int = BENCHMARK_EPOCHS,
        whitened_max_epochs: int | None = None,
        eigenfunctions: int | None = None,
        per_chart: bool | None = False,
        train_loader: Iterable[Any] | None = None,
        val_loader: Iterable[Any] | None = None,
        test_loader: Iterable[Any] | None = None,
        task: Task = "classification",
        name: str | None = None,
        at_validation: bool = True,
        ignore_label: int | None = None,
        whitened_ridge: float | None = None,
    ) -> None:
        super().__init__()
        whitened_max_epochs = max_epochs if whitened_max_epochs is None else whitened_max_epochs
        require_at_least(1, max_epochs=max_epochs, whitened_max_epochs=whitened_max_epochs)
        ridge = RIDGE if whitened_ridge is None else whitened_ridge
        require_positive(whitened_ridge=ridge)
        if eigenfunctions is not None:
            require_at_least(1, eigenfunctions=eigenfunctions)
        elif not protocols:
            raise InputError('protocols is empty. Give it "benchmark", "whitened" or both.')
        self.eigenfunctions, self.per_chart, self.name = eigenfunctions, bool(per_chart), name
        self._model_decides_per_chart = per_chart is None
        self.at_validation, self.ignore_label = at_validation, ignore_label
        known = {
            "benchmark": ("probe", Protocol(False, Schedule(max_epochs))),
            "whitened": ("whitened_probe", Protocol(True, Schedule(whitened_max_epochs), ridge)),
            "msimclr": ("probe", Protocol(False, Schedule.of_msimclr(max_epochs))),
        }
        self.protocols_by_name: dict[str, Protocol] = {}
        for choice in [protocols] if isinstance(protocols, str) else protocols:
            require_choice("protocols", choice, known)
            logged_as, protocol = known[choice]
            if self.protocols_by_name.setdefault(self._named(logged_as), protocol) != protocol:
                raise InputError(
                    'The protocols "benchmark" and "msimclr" would log the same metrics. '
                    "Choose one, or add a second LinearProbe with a `name`."
                )
        self._splits = LabelledSplits(train_loader, val_loader, test_loader, task=task)
        self._variables: list[Variable] = []
        self._files = {
            name: SavedFit(self, probe_file(name), PROBE_FORMAT, "probe")
            for name in self._probe_names()
        }

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'probes': self._probe_names()} }"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "predict":
            return
        if not (self._splits.loaders or isinstance(datamodule_of(trainer), LabelledData)):
            raise InputError(
                "LinearProbe found no labelled data. Pass it train_loader, val_loader and "
                "test_loader, or use a DataModule with label_variables and labelled_batches."
            )
        if self._model_decides_per_chart:
            self.per_chart = getattr(pl_module, "needs_probe_per_chart", False)
        if self.per_chart and not isinstance(pl_module, HasAtlas):
            raise InputError(
                f"per_chart needs a model with charts, and {type(pl_module).__name__} has no "
                "atlas_view. Leave per_chart out."
            )
        if self.eigenfunctions is not None and not callbacks_of(trainer, KernelPCA):
            raise InputError(
                "LinearProbe(eigenfunctions=...) gets them from KernelPCA. Add KernelPCA to the "
                "trainer's callbacks, or leave `eigenfunctions` out."
            )
        for other in callbacks_of(trainer, LinearProbe):
            if other is not self and set(other._probe_names()) & set(self._probe_names()):
                raise InputError("Two LinearProbes would log the same metrics. Give one a `name`.")
        self._variables = self._splits.variables(trainer)
        self._fits = ProbeFits(self._splits, self._variables, self._result_cache, self.ignore_label)

    def _measures_the_datamodule(self) -> bool:
        return not self._splits.loaders

    def measure(self, subject: Subject, split: Split) -> Metrics:
        if split == "val" and not self.at_validation:
            return {}
        if not self._variables:
            self.findings.notes.append("The data has no labels, so no probe was fitted.")
            return {}
        if self._splits.lacks(split):
            self.warn("LinearProbe has no test scores. Pass it a test_loader.")
            return {}
        outcomes = self._probe_model(subject, split)
        labels = next(iter(outcomes.values())).labels
        report_label_doubts(
            self, subject.trainer, self._splits, labels, self._variables, self.ignore_label
        )
        control = self.control(subject, split, lambda model: self._probe_model(model, split))
        outcomes |= {f"untrained/{name}": outcome for name, outcome in control.items()}
        data = datamodule_of(subject.trainer)
        if self.eigenfunctions is not None and isinstance(data, KnownSpectrum):
            name = self._named("true_eigenfunction_probe")
            outcomes |= self._probe_leading(
                subject, self._fits, data.true_eigenfunctions, name, split
            )
        self._note_epoch_caps(outcomes)
        self._check_whitening(outcomes, split)
        for doubt in transfer_doubts(outcomes, self._variables, self.ignore_label):
            self.warn(doubt)
        self._report_groups(outcomes, self._splits.groups(subject.trainer, split))
        return self._report(outcomes)

    def _named(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name

    def _probe_names(self) -> list[str]:
        extra = [] if self.eigenfunctions is None else [self._named("eigenfunction_probe")]
        return [*self.protocols_by_name, *extra]

    def _probe_model(self, subject: Subject, split: Split) -> dict[str, Outcome]:
        """Fit and save each probe. If the training run's is of other data, score that as well."""
        basis = self._basis_of(subject)
        outcomes = self._fit_probes(subject, self._fits, basis, split)
        data, earlier = self._fits.fingerprint(subject.trainer), {}
        for name, fitted in self._portable(outcomes, basis).items():
            if content := self._files[name].exchange(subject, data, fitted.content()):
                earlier[f"transfer/{name}"] = SavedProbe.of(content, subject.module, subject.device)
        transferred = self._fits.transferred(subject, earlier, split)
        if len(transferred) < len(earlier) and not subject.is_control:
            self.warn(no_shared_labels(next(iter(earlier.values())).variables))
        return outcomes | transferred

    def _basis_of(self, subject: Subject) -> Eigenbasis | None:
        if self.eigenfunctions is None:
            return None
        return callbacks_of(subject.trainer, KernelPCA)[0].basis_of(subject)

    def _fit_probes(
        self, subject: Subject, fits: ProbeFits, basis: Eigenbasis | None, split: Split
    ) -> dict[str, Outcome]:
        outcomes: dict[str, Outcome] = {}
        if self.protocols_by_name:
            module = ChartSlots(subject.module) if self.per_chart else subject.module
            source = Subject(module, subject.trainer, subject.is_control)
            is_wanted = fits is self._fits and bool(callbacks_of(subject.trainer, KernelPCA))
            keep = is_wanted and not self.per_chart
            outcomes |= fits.outcomes(source, self.protocols_by_name, split, keep)
        if self.eigenfunctions is not None and basis is not None:
            name = self._named("eigenfunction_probe")
            outcomes |= self._probe_leading(subject, fits, basis, name, split)
        return outcomes

    def _portable(
        self, outcomes: dict[str, Outcome], basis: Eigenbasis | None
    ) -> dict[str, SavedProbe]:
        labels = next(iter(outcomes.values())).labels["train"]
        known = self._variables, constant_guesses(labels, self._variables, self.ignore_label)
        return {
            name: SavedProbe(outcome.probe, *known, self.per_chart)
            if name in self.protocols_by_name
            else SavedProbe(outcome.probe, *known, basis=basis)
            for name, outcome in outcomes.items()
        }

    def _probe_leading(
        self, subject: Subject, fits: ProbeFits, functions: Any, name: str, split: Split
    ) -> dict[str, Outcome]:
        assert self.eigenfunctions is not None
        module = Leading(functions, self.eigenfunctions)
        source = Subject(module, subject.trainer, subject.is_control)
        outcomes = fits.outcomes(source, {name: _TO_OPTIMUM}, split)
        found = outcomes[name].probe.readouts[0].weight.shape[1]
        if found < self.eigenfunctions and not subject.is_control:
            self.warn(
                f"{name} had only {found} of the {self.eigenfunctions} eigenfunctions asked for. "
                "Lower LinearProbe's `eigenfunctions`, or compute more components."
            )
        return outcomes

    def _note_epoch_caps(self, outcomes: dict[str, Outcome]) -> None:
        for name, protocol in self.protocols_by_name.items():
            both = (outcomes[name], outcomes[f"untrained/{name}"])
            capped = [sum(readout.hit_cap for readout in fit.probe.readouts) for fit in both]
            cap = protocol.schedule.max_epochs if protocol.schedule else BENCHMARK_EPOCHS
            full = (
                f"its full {PATH_EPOCHS}"
                if protocol.whiten
                else f"the benchmark's {BENCHMARK_EPOCHS}"
            )
            if cap < BENCHMARK_EPOCHS and any(capped):
                self.findings.notes.append(
                    f"{name} was capped at epoch {cap} of {full}, "
                    f"which cut short {capped[0]} of {len(self._variables)} variables "
                    f"({capped[1]} untrained)."
                )

    def _check_whitening(self, outcomes: dict[str, Outcome], split: Split) -> None:
        name, plain = self._named("whitened_probe"), outcomes.get(self._named("probe"))
        if name not in outcomes or self.protocols_by_name[name].ridge >= 1:
            return
        if doubt := whitening_doubt(outcomes[name], plain, self._variables, split):
            self.warn(f"{name} {doubt}")

    def _scores(self, outcomes: dict[str, Outcome]) -> dict[str, list[Scores]]:
        """Each variable's scores under each probe, and under the guesses that need no features."""
        scores = {name: outcome.scores for name, outcome in outcomes.items()}
        saved = next((o for name, o in outcomes.items() if is_transfer(name)), None)
        for prefix, found in (("", next(iter(outcomes.values()))), ("transfer/", saved)):
            if found is not None:
                scores |= {prefix + self._named(k): v for k, v in guess_scores(found).items()}
        return scores

    def _report_groups(self, outcomes: dict[str, Outcome], groups: dict[str, list[int]]) -> None:
        for group, members in sorted(groups.items()):
            row: dict[str, Any] = {"group": group, "rows": len(members)}
            found = {name: o.by_group[group] for name, o in outcomes.items() if group in o.by_group}
            for name, by_variable in (self._scores(found) if found else {}).items():
                means = average_scores(by_variable, self._variables)
                row |= prefixed(name, {k: means[k] for k in _SHOWN_BY_GROUP if k in means})
            self.findings.tables.setdefault(self._named("probe_by_group"), []).append(row)

    def _report(self, outcomes: dict[str, Outcome]) -> Metrics:
        rows: list[dict[str, Any]] = [
            {"variable": variable.name, "categories": ", ".join(variable.categories)}
            for variable in self._variables
        ]
        metrics: Metrics = {}
        for name, by_variable in self._scores(outcomes).items():
            metrics |= prefixed(name, average_scores(by_variable, self._variables))
            for row, variable_scores in zip(rows, by_variable, strict=True):
                row |= prefixed(name, variable_scores)
        for name, outcome in outcomes.items():
            fitted = [] if is_transfer(name) else outcome.probe.readouts
            for row, readout in zip(rows, fitted, strict=False):
                if readout.epochs is not None:
                    row[f"{name}/epochs"] = readout.epochs
        self.findings.tables[self._named("probe")] = rows
        return metrics
