"""Recovering the eigenfunctions of the positive-pair chain from a trained model."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from lightning import LightningModule, Trainer

from lightning_atlas import distributed
from lightning_atlas.callbacks.base.fitted import FittedMeasurement
from lightning_atlas.callbacks.base.measurement import Metrics
from lightning_atlas.callbacks.base.outcome import Outcome
from lightning_atlas.callbacks.drawings.spectrum import (
    embedding_drawings,
    meaning_drawings,
    spectrum_drawings,
    timescale_drawings,
)
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import LaggedData, Split
from lightning_atlas.errors import InputError, require_at_least, require_choice, require_counts
from lightning_atlas.evaluation.digests import weights_digest
from lightning_atlas.evaluation.eigenbasis import Eigenbasis, Features, basis_file
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.memory import memory_of
from lightning_atlas.evaluation.saved_fits import Content
from lightning_atlas.evaluation.spectrum.doubts import note_on_other_groups, spectrum_doubts
from lightning_atlas.evaluation.spectrum.fit import Basis, fit_basis
from lightning_atlas.evaluation.spectrum.meaning import meaning_of
from lightning_atlas.evaluation.spectrum.plan import Plan, Solver, automatic_solver
from lightning_atlas.evaluation.spectrum.scores import (
    HeldOut,
    Truth,
    component_table,
    spectrum_scores,
    true_spectrum,
)
from lightning_atlas.evaluation.spectrum.timescales import timescales_by_lag
from lightning_atlas.evaluation.splits import Splits, loaders_by_split
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.results import Score
from lightning_atlas.spectral.comparison import alignment, orthonormality_error


class KernelPCA(FittedMeasurement[Basis]):
    """Recovers the leading eigenvalues and eigenfunctions of the positive-pair chain.

    They are fitted on the training split, judged on held-out pairs, and saved as an `Eigenbasis`.
    Where there are labels (the first `LinearProbe`'s, or else the DataModule's), the last
    measurement also says what the functions mean. On other data the saved basis gives the plain
    metrics, and a new one gives `refitted/...`. See docs/reference/spectrum.md for the metrics.

    Args:
        solver: "exact" is PCA of the learned kernel on a listed grid, and "nystrom" on a sample.
            "rayleigh_ritz" needs only features. "auto" takes kernel PCA if the model has a kernel
            with a scale and CCA is off, and otherwise Rayleigh-Ritz.
        num_components: How many functions to keep and judge, the constant included.
        compare_top: Smaller numbers of leading functions to judge as well.
        num_pairs: The most training pairs to fit on, and the most labelled training rows.
        num_held_out_pairs: The most validation or test pairs to judge on, and labelled rows.
        num_landmarks: The size of Nyström's sample.
        features: What Rayleigh-Ritz reads: `module(x)`, or `module.kernel_embedding(x)`.
        max_features: Rayleigh-Ritz uses at most this many principal components of the features.
            It chooses how many on the validation split. Raise it to keep a very faint feature.
        ridge: Rayleigh-Ritz disfavours directions with less than about this share of the features'
            variance, which steadies it. None chooses it on the validation split.
        cca: Whether Rayleigh-Ritz gives singular values and functions, for pairs whose views are
            not exchangeable. None follows the data's `symmetric_pairs`.
        name: The prefix of its metrics, figures and files. It must be unique within a run.
        train_loader: Pairs to fit on, in place of the DataModule's.
        val_loader: Pairs to choose by, and to judge on at validation.
        test_loader: Pairs to judge on at the test.
        lag_multiples: For recordings, also solve at these multiples of the data's lag, and draw
            the implied timescales against the lag.
        baseline: Score principal components of the inputs too, as `baseline/...`.
    """

    name: str

    def __init__(
        self,
        solver: Literal["auto", "exact", "nystrom", "rayleigh_ritz"] = "auto",
        num_components: int = 8,
        compare_top: Sequence[int] = (),
        num_pairs: int = 20_000,
        num_held_out_pairs: int = 10_000,
        num_landmarks: int = 512,
        features: Features = "representation",
        max_features: int = 256,
        ridge: float | None = None,
        cca: bool | None = None,
        name: str = "spectrum",
        train_loader: Iterable[Any] | None = None,
        val_loader: Iterable[Any] | None = None,
        test_loader: Iterable[Any] | None = None,
        lag_multiples: Sequence[int] = (),
        baseline: bool = True,
    ) -> None:
        loaders = loaders_by_split(train_loader, val_loader, test_loader)
        super().__init__(name, loaders, baseline=baseline)
        require_counts(1, lag_multiples=min(lag_multiples, default=1))
        require_choice("solver", solver, ("auto", *get_args(Solver)))
        require_choice("features", features, get_args(Features))
        require_counts(2, num_components=num_components, num_held_out_pairs=num_held_out_pairs)
        require_counts(num_components, num_pairs=num_pairs)
        require_counts(1, num_landmarks=num_landmarks, max_features=max_features)
        require_at_least(0, ridge=0 if ridge is None else ridge)
        if not all(1 <= top <= num_components for top in compare_top):
            raise InputError(
                f"compare_top is {list(compare_top)}, but each must be from 1 to num_components, "
                f"which is {num_components}."
            )
        if cca and solver in ("exact", "nystrom"):
            raise InputError('A kernel is symmetric, so cca=True needs solver="rayleigh_ritz".')
        if self.loaders and "train" not in self.loaders:
            raise InputError("KernelPCA fits on train_loader. Pass it too, or no loader at all.")
        self.solver, self.features, self.cca = solver, features, cca
        self.num_components, self.compare_top = num_components, tuple(compare_top)
        self.num_pairs, self.num_held_out_pairs = num_pairs, num_held_out_pairs
        self.num_landmarks, self.max_features, self.ridge = num_landmarks, max_features, ridge
        self.lag_multiples = tuple(lag_multiples)
        self.history: dict[int, float] = {}
        """The alignment with the truth at each validation, by step. Step 0 is the control."""
        self._saved_weights: str | None = None

    def fit(self, view: View) -> Basis:
        if view.subject.is_baseline:  # It has no kernel.
            plan = replace(self.plan, solver="rayleigh_ritz", features="representation")
            return fit_basis(view, plan)
        self.check(view)
        return fit_basis(view, self.plan.for_data(view.data.datamodule))

    def check(self, view: View) -> None:
        self.plan.for_data(view.data.datamodule).check_sizes(view)

    def score(self, fit: Basis, view: View, split: Split) -> Outcome:
        held_out, count = self.held_out(fit, view, split), self.num_held_out_pairs
        if (key := (view.data.key, split)) not in self._truths:
            self._truths[key] = true_spectrum(view.data, split, self.num_components, count)
        truth = self._truths[key]
        columns = held_out.columns()
        if truth is not None and not view.subject.is_control:
            columns["true_eigenvalue"] = truth.eigenvalues
        found = Outcome(spectrum_scores(held_out, truth, self.compare_top))
        found.drawings = spectrum_drawings(held_out, truth, self.history, view.data, split, count)
        if self.is_own(fit, view) and not view.subject.is_baseline:
            found.notes.append(f"{fit.method}; {len(held_out.anchor):,} held-out pairs.")
            found.warnings += spectrum_doubts(held_out, self.plan, view.data.holds_out_groups)
            found.notes += note_on_other_groups(held_out) * view.data.holds_out_groups
            found.add(self._meaning(fit, view, split)).add(self._timescales(fit, view, split))
        return Outcome(
            scores={f"{self.name}/{name}": score for name, score in found.scores.items()},
            tables={self.name: component_table(columns)}
            | {f"{self.name}_{name}": rows for name, rows in found.tables.items()},
            notes=[f"{self.name}: {note}" for note in found.notes],
            warnings=[f"{self.name}: {message}" for message in found.warnings],
            drawings={f"{self.name}_{name}": drawing for name, drawing in found.drawings.items()},
        )

    def compare(self, of_run: Basis, own: Basis | None, view: View, split: Split) -> Outcome:
        prefix = "shift" if self.name == "spectrum" else f"shift/{self.name}"
        values = self.held_out(of_run, view, split).anchor[:, : max(of_run.spectrum.num_found, 1)]
        meaning = "How far the functions are from orthonormal on this data. 0 is no shift."
        scores = {"orthonormality_error": Score(orthonormality_error(values), meaning, None, 42)}
        if own is not None:
            new = self.held_out(own, view, split).anchor[:, : values.shape[1]]
            meaning = "The overlap with a basis that is refitted there. 1 is the same span."
            overlap = alignment(values[:, : new.shape[1]], new)
            scores["alignment"] = Score(overlap, meaning, None, 46)
        return Outcome({f"{prefix}/{name}": score for name, score in scores.items()})

    def held_out(self, basis: Basis, view: View, split: Split) -> HeldOut:
        """The values of a basis on a split's pairs."""
        count = self.num_held_out_pairs
        return view.once((basis, split), lambda: HeldOut.of(basis, view, split, count))

    def basis_of(self, subject: Subject) -> Eigenbasis:
        """The eigenfunctions of the model's current weights. Call it on every process."""
        with memory_of(subject.trainer).following(subject):
            basis = self.fitted(View(subject, self.data))
        return Eigenbasis(subject.module, basis.spectrum, self.plan.features)

    def digest(self, data: Splits) -> str:
        return data.pairs_digest(self.num_pairs)

    def settings(self) -> Hashable:
        return self.plan

    def contents(self, fit: Basis) -> dict[str, Content]:
        return {basis_file(self.name): fit.content()}

    def restored(self, contents: Mapping[str, Content]) -> Basis:
        return Basis.of(contents[basis_file(self.name)])

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.data.has_pairs:
            raise InputError(
                "KernelPCA found no pairs. Pass it train_loader, val_loader and test_loader, or "
                "use a DataModule with pair_batches and symmetric_pairs."
            )
        data, self._truths = self.data.datamodule, dict[Hashable, Truth | None]()
        is_symmetric = getattr(datamodule_of(trainer), "symmetric_pairs", True)
        cca = not is_symmetric if self.cca is None else self.cca
        solver = automatic_solver(module, data, cca) if self.solver == "auto" else self.solver
        reads_kernel = solver != "rayleigh_ritz"
        self.plan = Plan(
            solver=solver,
            features="kernel_embedding" if reads_kernel else self.features,
            cca=cca and not reads_kernel,
            num_components=self.num_components,
            num_pairs=self.num_pairs,
            num_held_out_pairs=self.num_held_out_pairs,
            num_landmarks=self.num_landmarks,
            max_features=self.max_features,
            ridge=self.ridge,
        )
        self.plan.check_contracts(module, data)

    def measure(self, subject: Subject, split: Split) -> Metrics:
        self.fits(View(subject, self.data))  # It is saved even without pairs to judge it on.
        metrics: Mapping[str, Any] = super().measure(subject, split)
        name, step = f"{self.name}/alignment", subject.trainer.global_step
        if name in metrics and subject.trainer.state.fn == "fit":
            first = metrics.get(f"untrained/{name}", Score(math.nan)).value
            earlier = {past: value for past, value in self.history.items() if 0 < past < step}
            self.history.clear()  # In place, since the figure holds it.
            self.history |= {0: first} | earlier | {step: metrics[name].value}
        return metrics

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_basis(trainer, pl_module)  # The last validation was some steps ago, or never.
        super().on_train_end(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging puts in the weights that are kept when training ends, maybe after us.
        has_changed = self._saved_weights not in (None, weights_digest(pl_module))
        if any(distributed.gather_objects(has_changed)):
            device = pl_module.device  # Lightning has moved the module to the CPU by now.
            self._save_basis(trainer, pl_module.to(trainer.strategy.root_device))
            pl_module.to(device)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": list(self.history), "alignments": list(self.history.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = dict(zip(state_dict["steps"], state_dict["alignments"], strict=True))

    def _save_basis(self, trainer: Trainer, module: LightningModule) -> None:
        with self.measuring(trainer, module) as subject:
            self.fits(View(subject, self.data))
        self._saved_weights = weights_digest(module)

    def _meaning(self, basis: Basis, view: View, split: Split) -> Outcome:
        """Relate the functions to the labels, unless a later measurement will."""
        if not (self.is_last and view.data is self.data and basis.spectrum.num_found > 1):
            return Outcome()
        others = callbacks_of(view.subject.trainer, object)
        probes = (other for other in others if isinstance(other, FittedMeasurement) and other.task)
        labels = next(probes, self).data
        if not (labels.variables and labels.has(split)):
            unlabelled = self.held_out(basis, view, split).anchor[:, : basis.spectrum.num_found]
            embedded = Labelled(unlabelled[:, 1:], unlabelled)
            return Outcome(drawings=embedding_drawings(embedded, None))
        try:
            meaning, embedded = meaning_of(basis, View(view.subject, labels), split, self.plan)
        except InputError as error:  # The spectrum needs no labels, so it stands.
            return Outcome(warnings=[f"The functions cannot be related to the labels. {error}"])
        drawings = embedding_drawings(embedded, labels) | meaning_drawings(meaning.tables)
        return Outcome(drawings=drawings).add(meaning)

    def _timescales(self, basis: Basis, view: View, split: Split) -> Outcome:
        if not isinstance(view.data.datamodule, LaggedData):
            return Outcome()
        scans = self.is_last and view.data is self.data and not view.subject.is_control
        rows = timescales_by_lag(basis, view, split, self.plan, self.lag_multiples * scans)
        table = [row for row in rows if not view.subject.is_control]
        drawings = timescale_drawings(rows) if rows and scans and self.lag_multiples else {}
        found = Outcome(tables={"timescales": table}, drawings=drawings)
        for row in rows:
            if row["multiple"] == 1 and math.isfinite(row["timescale"]):
                meaning = (
                    f"The implied timescale of the training pairs in {row['unit']}, with a 95% "
                    f"interval from {row['low']:.3g} to {row['high']:.3g}."
                )
                place = 47 if row["component"] == 2 else None
                score = Score(row["timescale"], meaning, None, place)
                found.scores[f"timescale_{row['component']:02}"] = score
        return found
