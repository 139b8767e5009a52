"""How well a linear map of the frozen representation predicts each label."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from lightning import LightningModule, Trainer

from lightning_atlas.callbacks.base.fitted import FittedMeasurement
from lightning_atlas.callbacks.base.outcome import Outcome
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import (
    Benchmark,
    HasAtlas,
    HasBenchmark,
    KnownSpectrum,
    LabelledData,
    Split,
)
from lightning_atlas.errors import InputError, require_choice, require_counts, require_positive
from lightning_atlas.evaluation.label_notes import label_findings
from lightning_atlas.evaluation.probes import (
    Centring,
    FittedProbe,
    Inputs,
    owners_to_centre,
    probe_file,
    require_room_for_probe,
)
from lightning_atlas.evaluation.readers import chart_slots, representation
from lightning_atlas.evaluation.saved_fits import Content
from lightning_atlas.evaluation.splits import Splits, Task, labelled_loaders
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.classifiers import BENCHMARK_EPOCHS, Schedule
from lightning_atlas.probing.penalty_path import PATH_EPOCHS
from lightning_atlas.probing.probe import Protocol
from lightning_atlas.probing.scores import Scores, average_scores
from lightning_atlas.results import Row, Score

Probes = dict[str, FittedProbe]
_CONVERGED = Protocol(whiten=False, schedule=None)
# What each probe is, and its place in the closing table.
_KINDS = {
    "probe": ("A linear probe on frozen features.", 10),
    "whitened_probe": ("A linear probe on whitened features.", 12),
    "eigenfunction_probe": ("A linear probe on the leading eigenfunctions alone.", 34),
    "majority": ("Always guessing the commonest class.", 50),
    "mean_predictor": ("Always guessing the mean.", 80),
    "true_eigenfunction_probe": ("A linear probe on the true eigenfunctions.", 60),
}


class LinearProbe(FittedMeasurement[Probes]):
    """Fits linear probes at every validation, and scores them on the test split.

    Probes are fitted on the train split and every choice is made on the validation split. Each
    score is logged beside the untrained model's, a baseline's and the majority class's. The probes
    are saved under `probes/`. On other data the saved ones give the plain metrics, and new ones
    give `refitted/...`. See docs/reference/probes.md.

    Args:
        protocols: One of three is logged as `probe/...`: "converged" is penalised logistic
            regression, solved to its optimum; "benchmark" is AtariARI's probe (Anand et al.,
            2019); "msimclr" is that of the published CIFAR-10 scores. "whitened" is penalised
            logistic regression on whitened features, logged as `whitened_probe/...`. None is
            "converged", or on Atari "benchmark", and "whitened".
        max_epochs: The most epochs of "benchmark", which allows 100, and those of "msimclr".
        whitened_max_epochs: The same for "whitened", which tries one penalty an epoch and uses at
            most 24. None follows `max_epochs`.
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
            the mean variance. None chooses it on the validation split.
        baseline: Score principal components of the inputs too, as `baseline/...`.
        centre_by: Subtract from each group's or recording's features their own mean, without
            labels. That helps a probe on new people, and erases a label that is constant in each.
    """

    def __init__(
        self,
        protocols: Sequence[str] | None = None,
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
        baseline: bool = True,
        centre_by: Centring | None = None,
    ) -> None:
        loaders = labelled_loaders(task, train_loader, val_loader, test_loader)
        super().__init__(name, loaders, task, ignore_label, at_validation, baseline)
        whitened_max_epochs = max_epochs if whitened_max_epochs is None else whitened_max_epochs
        require_counts(1, max_epochs=max_epochs, whitened_max_epochs=whitened_max_epochs)
        require_positive(whitened_ridge=1 if whitened_ridge is None else whitened_ridge)
        require_counts(1, eigenfunctions=1 if eigenfunctions is None else eigenfunctions)
        self.eigenfunctions, self.per_chart = eigenfunctions, per_chart
        if centre_by is not None:
            require_choice("centre_by", centre_by, get_args(Centring))
        self.centre_by = centre_by
        self._known = {
            "converged": _CONVERGED,
            "benchmark": Protocol(False, Schedule(max_epochs)),
            "msimclr": Protocol(False, Schedule.of_msimclr(max_epochs)),
            "whitened": Protocol(True, Schedule(whitened_max_epochs), whitened_ridge),
        }
        self.protocols = [protocols] if isinstance(protocols, str) else protocols
        for choice in self.protocols or ():
            require_choice("protocols", choice, self._known)
        if len(plain := set(self.protocols or ()) - {"whitened"}) > 1:
            raise InputError(
                f"The protocols {' and '.join(sorted(plain))} would log the same metrics. Choose "
                "one, or add a second LinearProbe with a `name`."
            )
        if not self._kinds():
            raise InputError('protocols is empty. Give it "converged", "whitened" or both.')

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'probes': list(map(self._named, self._kinds()))} }"

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        if not (self.loaders or isinstance(self.data.datamodule, LabelledData)):
            raise InputError(
                "LinearProbe found no labelled data. Pass it train_loader, val_loader and "
                "test_loader, or use a DataModule with label_variables and labelled_batches."
            )
        needs = getattr(module, "needs_probe_per_chart", False)
        self.inputs = Inputs(per_chart=needs if self.per_chart is None else self.per_chart)
        if self.inputs.per_chart and not isinstance(module, HasAtlas):
            raise InputError(
                f"per_chart needs a model with charts, and {type(module).__name__} has no "
                "atlas_view. Leave per_chart out."
            )
        self._spectrum = next(iter(callbacks_of(trainer, KernelPCA)), None)
        if self.eigenfunctions is not None and self._spectrum is None:
            raise InputError(
                "LinearProbe(eigenfunctions=...) gets them from KernelPCA. Add KernelPCA to the "
                "trainer's callbacks, or leave `eigenfunctions` out."
            )
        logged = [c._named(kind) for c in callbacks_of(trainer, LinearProbe) for kind in c._kinds()]
        if len(set(logged)) < len(logged):
            raise InputError("Two LinearProbes would log the same metrics. Give one a `name`.")
        data = self.data.datamodule
        self._benchmark = data.benchmark() if isinstance(data, HasBenchmark) else Benchmark("")
        default = self._benchmark.protocol or "converged", "whitened"
        self._chosen = {
            _kind(p): p for p in (default if self.protocols is None else self.protocols)
        }

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.data.check_labels()  # In `setup`, the data lacks a checkpoint's missing_values.
        super().on_fit_start(trainer, pl_module)

    def check(self, view: View) -> None:
        if view.data.variables:
            if self.centre_by:
                owners_to_centre(view, "train", self.centre_by)
            read = chart_slots if self.inputs.per_chart else representation
            width = view.subject.encoder(read)(view.data.example()).shape[1]
            for choice in self._chosen.values():
                require_room_for_probe(len(view.data.labels("train")), width, self._known[choice])

    def assess(self, view: View, split: Split) -> Outcome:
        if not view.data.variables:
            return Outcome(notes=["The data has no labels, so no probe was fitted."])
        return super().assess(view, split)

    def fit(self, view: View) -> Probes:
        def fitted(inputs: Inputs, protocol: Protocol = _CONVERGED) -> FittedProbe:
            return FittedProbe.fit(view, replace(inputs, centre_by=self.centre_by), protocol)

        is_baseline = view.subject.is_baseline
        inputs = Inputs() if is_baseline else self.inputs
        probes = {
            kind: fitted(inputs, replace(self._known[name], shared_scale=is_baseline))
            for kind, name in self._chosen.items()
        }
        if (count := self.eigenfunctions) is None or self._spectrum is None:
            return probes
        if is_baseline:  # As many principal components as functions that vary.
            return probes | {"eigenfunction_probe": fitted(Inputs(count=max(count - 1, 1)))}
        # On the data of DistributionShift or of an earlier call, the functions are of that data.
        pairs = self._spectrum.data if view.data is self.data else view.data
        if pairs.has_pairs:
            basis = self._spectrum.fitted(View(view.subject, pairs))
            probes["eigenfunction_probe"] = fitted(Inputs(basis=basis, count=count))
        if isinstance(view.data.datamodule, KnownSpectrum) and not view.subject.is_control:
            probes["true_eigenfunction_probe"] = fitted(Inputs(is_truth=True, count=count))
        return probes

    def score(self, fit: Probes, view: View, split: Split) -> Outcome:
        variables, found, is_own = view.data.variables, Outcome(), self.is_own(fit, view)
        rows: list[Row] = [
            {"variable": variable.name, "categories": ", ".join(variable.categories)}
            for variable in variables
        ]
        for kind, by_variable in self._scores(fit, view, split).items():
            means = average_scores(by_variable, variables)
            for name, value in means.items():
                score = self._score(kind, name, value, is_own, _delay(name, means, self._benchmark))
                found.scores[self._named(f"{kind}/{name}")] = score
            for row, scores in zip(rows, by_variable, strict=True):
                row |= {self._named(f"{kind}/{name}"): value for name, value in scores.items()}
        for kind, probe in fit.items() if is_own else ():
            for row, readout in zip(rows, probe.probe.readouts, strict=True):
                row |= {self._named(f"{kind}/epochs"): readout.epochs} if readout.epochs else {}
            found.add(self._remarks(kind, probe))
        found.tables[self._named("probe")] = rows
        if by_group := self._group_rows(fit, view, split):
            found.tables[self._named("probe_by_group")] = by_group
        if is_own:
            labels = {part: view.data.labels(part) for part in ("train", "val", split)}
            found.add(label_findings("LinearProbe", labels, view.data))
        return found

    def compare(self, of_run: Probes, own: Probes | None, view: View, split: Split) -> Outcome:
        return Outcome(warnings=list(next(iter(of_run.values())).mismatches(view, split)))

    def digest(self, data: Splits) -> str:
        return data.labelled_digest("train", "val") if data.can_be_probed else ""

    def identity(self, data: Splits) -> str:
        return data.labelled_identity()

    def settings(self) -> Hashable:
        protocols = tuple(self._known[choice] for choice in self._chosen.values())
        spectrum = self.eigenfunctions and self._spectrum
        of_basis = spectrum and (spectrum.settings(), spectrum.digest(spectrum.data))
        reads = self.inputs.per_chart, self.centre_by
        return protocols, reads, self.ignore_label, *self.data.variables, of_basis

    def contents(self, fit: Probes) -> dict[str, Content]:
        kept = (kind for kind in self._kinds() if kind in fit)
        return {probe_file(self._named(kind)): fit[kind].content() for kind in kept}

    def restored(self, contents: Mapping[str, Content]) -> Probes:
        files = {kind: probe_file(self._named(kind)) for kind in self._kinds()}
        return {kind: FittedProbe.of(contents[f]) for kind, f in files.items() if f in contents}

    def _kinds(self) -> list[str]:
        chosen = ("converged", "whitened") if self.protocols is None else self.protocols
        of_functions = ["eigenfunction_probe"] if self.eigenfunctions else []
        return [*dict.fromkeys(map(_kind, chosen)), *of_functions]

    def _scores(
        self, fit: Probes, view: View, split: Split, rows: torch.Tensor | None = None
    ) -> dict[str, list[Scores]]:
        """Each variable's scores under each probe, and under the guesses that need no features."""
        scores = {kind: probe.scores(view, split, rows=rows) for kind, probe in fit.items()}
        if not view.subject.is_control:
            guessed = next(iter(fit.values())).scores(view, split, of_guesses=True, rows=rows)
            for kind, sign in (("majority", "f1"), ("mean_predictor", "r2")):
                scores[kind] = [found if sign in found else {} for found in guessed]
        return scores

    def _score(self, kind: str, name: str, value: float, is_own: bool, delay: int | None) -> Score:
        meaning, place = _KINDS[kind]
        delay = None if kind == "mean_predictor" and "/" in name else delay
        choice = self._chosen.get(kind)
        has_own_rows = self.loaders or self.ignore_label is not None
        is_whole = self._known["benchmark"].schedule == Schedule() and not self.inputs.per_chart
        is_published = f"{kind}/{name}" == self._benchmark.metric and choice == "benchmark"
        if self.centre_by and "probe" in kind:
            meaning += f" Each {self.centre_by}'s features are centred."
        return Score(
            value,
            meaning + f' Its protocol is "{choice}".' * (kind == "probe" and is_own),
            higher_is_better=not name.startswith(("mse", "median_error")),
            headline=None if delay is None else place + delay,
            follows_benchmark=is_published and is_whole and is_own and not has_own_rows,
        )

    def _remarks(self, kind: str, probe: FittedProbe) -> Outcome:
        readouts, name, found = probe.probe.readouts, self._named(kind), Outcome()
        whole = PATH_EPOCHS if kind == "whitened_probe" else BENCHMARK_EPOCHS
        if capped := [r.epochs for r in readouts if r.hit_cap and (r.epochs or whole) < whole]:
            found.notes.append(
                f"{name} was capped at epoch {capped[0]} of {whole}, which cut short "
                f"{len(capped)} of {len(readouts)} variables."
            )
        if readouts[0].width < (wanted := probe.inputs.count or 0):
            found.warnings.append(
                f"{name} had only {readouts[0].width} of the {wanted} eigenfunctions asked for. "
                "Lower LinearProbe's `eigenfunctions`, or compute more components."
            )
        return found

    def _group_rows(self, fit: Probes, view: View, split: Split) -> list[Row]:
        groups, table = np.asarray(view.data.by_row("group", split), dtype=str), []
        for group in np.unique(groups).tolist():
            members = torch.from_numpy(np.flatnonzero(groups == group))
            table.append({"group": group, "rows": len(members)})
            for kind, by_variable in self._scores(fit, view, split, members).items():
                means = average_scores(by_variable, view.data.variables)
                shown = (name for name in ("accuracy_by_trial", "accuracy", "r2") if name in means)
                table[-1] |= {self._named(f"{kind}/{name}"): means[name] for name in shown}
        return table


def _delay(name: str, scores: Scores, benchmark: Benchmark) -> int | None:
    """How far after its probe's place a score comes in the closing table. None is not at all."""
    main = benchmark.metric.rpartition("/")[2] or "accuracy"
    errors = [own for own in scores if own.startswith("median_error/")]
    delays = {main: 0, "r2": 4, "auc": 10} | dict.fromkeys(errors[:1], 5)
    if "accuracy_by_trial" in scores:
        delays |= {"accuracy_by_trial": 0, "accuracy": 1}
    return delays.get(name, 70 if name.startswith("r2/") else None)  # If there is room.


def _kind(protocol: str) -> str:
    return "whitened_probe" if protocol == "whitened" else "probe"
