"""Recovering the eigenfunctions of the positive-pair chain from a trained model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, get_args

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_atlas.callbacks.base import Metrics, prefixed
from lightning_atlas.contracts import GridData, KnownSpectrum, Split
from lightning_atlas.errors import InputError, require_at_least, require_choice
from lightning_atlas.evaluation.end_of_run import ConcludingMeasurement
from lightning_atlas.evaluation.fingerprints import Fingerprint, model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject, held_still
from lightning_atlas.evaluation.pairs import PairSupply, Slot
from lightning_atlas.evaluation.spectrum.doubts import spectrum_doubts
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis, Features, basis_file
from lightning_atlas.evaluation.spectrum.fit import Fit, Plan, Solver, fit_spectrum
from lightning_atlas.evaluation.spectrum.plan import automatic_solver, check_contracts, check_sizes
from lightning_atlas.evaluation.spectrum.scores import (
    HeldOut,
    Truth,
    hold_out,
    spectrum_metrics,
    spectrum_table,
    truth_on_grid,
    truth_on_sample,
)
from lightning_atlas.evaluation.spectrum.views import Result, describe, figures
from lightning_atlas.randomness import run_seed, seeded


class KernelPCA(ConcludingMeasurement):
    """Recovers the leading eigenvalues and eigenfunctions of the positive-pair chain.

    They are fitted on the training split, judged on held-out pairs, and saved as an `Eigenbasis`.
    Under `<name>/`, and for the control under `untrained/<name>/`, it logs:

    - `eigenvalue_01` and so on, the constant function first;
    - `held_out_eigenvalue_01` and `standard_error_01` up to `_10` (its table has them all), and
      `held_out_mean`, the mean of all but the constant's;
    - `held_out_difference`, the largest between a fitted eigenvalue and its held-out one;
    - `agreement`, the alignment of two estimates from disjoint data (not for the exact solver);
    - `eigenvalue_error` and `alignment`, where the data knows its true spectrum;
    - the last four again as `top_<d>/...` for each d in `compare_top` and, given 32 components or
      more, as `gap/...` for the d (`gap/cut`) where a third sample's spectrum has its widest gap.

    Args:
        solver: "exact" is PCA of the learned kernel on a listed grid, and "nystrom" on a sample.
            "rayleigh_ritz" needs only features. "auto" takes kernel PCA if the model has a kernel
            with a scale and CCA is off, and otherwise Rayleigh-Ritz.
        num_components: How many functions to keep and judge, the constant included.
        compare_top: Smaller numbers of leading functions to judge as well.
        num_pairs: The most training pairs to fit on.
        num_held_out_pairs: The most validation or test pairs to judge on.
        num_landmarks: The size of Nyström's sample.
        features: What Rayleigh-Ritz reads: `module(x)`, or `module.kernel_embedding(x)`.
        max_features: Rayleigh-Ritz reduces wider features to this many principal components.
        ridge: Rayleigh-Ritz disfavours directions with less than about this share of the features'
            variance, which steadies it. None is 0.001 where features are reduced, and else 0.
        cca: Whether Rayleigh-Ritz gives singular values and functions, for pairs whose views are
            not exchangeable. None follows the data's `symmetric_pairs`.
        name: The prefix of its metrics, figures and files. Each KernelPCA of a run needs its own.
        train_loader: Pairs to fit on, in place of the DataModule's.
        val_loader: Pairs to judge on at validation.
        test_loader: Pairs to judge on at the test.
    """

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
    ) -> None:
        super().__init__(name)
        require_choice("solver", solver, ("auto", *get_args(Solver)))
        require_choice("features", features, get_args(Features))
        require_at_least(2, num_components=num_components, num_held_out_pairs=num_held_out_pairs)
        require_at_least(num_components, num_pairs=num_pairs)
        require_at_least(1, num_landmarks=num_landmarks, max_features=max_features)
        require_at_least(0, ridge=ridge or 0)
        if not all(1 <= top <= num_components for top in compare_top):
            raise InputError(
                f"compare_top is {list(compare_top)}, but each must be from 1 to num_components, "
                f"which is {num_components}."
            )
        if cca and solver in ("exact", "nystrom"):
            raise InputError('A kernel is symmetric, so cca=True needs solver="rayleigh_ritz".')
        self.solver = solver
        self.num_components = num_components
        self.compare_top = tuple(compare_top)
        self.num_pairs = num_pairs
        self.num_held_out_pairs = num_held_out_pairs
        self.num_landmarks = num_landmarks
        self.features = features
        self.max_features = max_features
        self.ridge = ridge
        self.cca = cca
        self.pairs = PairSupply({"train": train_loader, "val": val_loader, "test": test_loader})
        self.history: dict[int, float] = {}
        """The alignment with the truth at each validation, by step. Step 0 is the control."""

        self._first_batch: Tensor | None = None
        # The latest of the model's and of the control's, by `is_control`.
        self._fits: dict[bool, tuple[tuple[Plan, Fingerprint], Fit]] = {}
        self._held_out: dict[tuple[bool, Split], HeldOut] = {}
        self._truths: dict[Split, Truth] = {}
        self._latest: Result | None = None

    # For other callbacks

    def basis_of(self, subject: Subject) -> Eigenbasis:
        """The basis of the subject's present weights. Every process must ask."""
        return Eigenbasis(subject.module, self._fit(subject).spectrum, self.plan.features)

    def held_out(self, subject: Subject, split: Split) -> HeldOut:
        """That basis's values on a split's pairs. Every process must ask."""
        fit, key = self._fit(subject), (subject.is_control, split)
        if key not in self._held_out or self._held_out[key].fit is not fit:
            data = self.pairs.data
            grid = data.grid_inputs()[0] if isinstance(data, GridData) else None
            self._held_out[key] = hold_out(subject, self.plan, fit, self._slots(split), grid)
        return self._held_out[key]

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == TrainerFn.PREDICTING:
            return
        earlier_data = self.pairs.data
        self.pairs.attach(trainer)
        if self.pairs.data is not earlier_data:
            self._fits.clear()
        self._held_out.clear()
        self._truths.clear()
        self._first_batch = None
        self.plan = self._make_plan(pl_module)
        check_contracts(self.plan, pl_module, self.pairs.data)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with held_still(pl_module, trainer) as subject:
            self._example_features(subject)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The last validation may have been some steps ago, or never.
        with held_still(pl_module, trainer) as subject:
            self._save(subject)
        super().on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": list(self.history), "alignments": list(self.history.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = dict(zip(state_dict["steps"], state_dict["alignments"], strict=True))

    # Measuring

    def measure(self, subject: Subject, split: Split) -> Metrics:
        self._save(subject)
        if self.pairs.lacks(split):
            self.warn(f"KernelPCA has no {split} scores. Pass it a {split}_loader.")
            return {}
        learned = self.held_out(subject, split)
        control = self.control(subject, split, lambda model: self.held_out(model, split))
        truth = self._truth(split, len(learned.anchor))
        metrics, untrained = (
            spectrum_metrics(values, truth, self.compare_top) for values in (learned, control)
        )
        if truth is not None and subject.trainer.state.fn == TrainerFn.FITTING:
            step = subject.trainer.global_step
            earlier = {past: value for past, value in self.history.items() if 0 < past < step}
            self.history = {0: untrained["alignment"]} | earlier | {step: metrics["alignment"]}
        self._latest = Result(self.plan, split, learned, control, truth)
        self.findings.tables[self.name] = spectrum_table(learned, control, truth)
        self.findings.notes.append(f"{self.name}: {describe(self._latest)}")
        self.conclude_later(spectrum_doubts(self.plan, learned))
        return prefixed(self.name, metrics) | prefixed(f"untrained/{self.name}", untrained)

    def draw_figures(self, trainer: Trainer) -> None:
        assert self._latest is not None
        slots = self._slots(self._latest.split)
        with seeded(run_seed()):
            for name, make in figures(self._latest, self.history, self.pairs.data, slots).items():
                self.draw(trainer, f"{self.name}_{name}", make)

    def _make_plan(self, module: LightningModule) -> Plan:
        cca = not self.pairs.symmetric if self.cca is None else self.cca
        solver = self.solver
        if solver == "auto":
            solver = automatic_solver(module, self.pairs.data, cca)
        reads_kernel = solver != "rayleigh_ritz"
        return Plan(
            solver=solver,
            features="kernel_embedding" if reads_kernel else self.features,
            cca=cca and not reads_kernel,
            num_components=self.num_components,
            num_pairs=self.num_pairs,
            num_landmarks=self.num_landmarks,
            max_features=self.max_features,
            ridge=self.ridge,
        )

    def _example_features(self, subject: Subject) -> Tensor:
        """The features of a few training inputs. A stage's first call checks the sizes."""
        is_first = self._first_batch is None
        if self._first_batch is None:
            slot = next(self.pairs.training(self.num_pairs), None)
            if slot is None:
                raise InputError("The training split has no pairs. Give KernelPCA more data.")
            self._first_batch = torch.stack(slot.make(), dim=1)
        features = self.plan.encode(subject, self._first_batch[:4].flatten(0, 1).clone())
        if is_first:
            check_sizes(self.plan, subject.module, self.pairs.data, features)
        return features

    def _fit(self, subject: Subject) -> Fit:
        key = self.plan, model_fingerprint(subject, self._example_features(subject))
        if subject.is_control not in self._fits or self._fits[subject.is_control][0] != key:
            assert self._first_batch is not None
            with seeded(run_seed()):  # The same whichever callback asks first.
                fit = fit_spectrum(subject, self.plan, self.pairs, len(self._first_batch))
            self._fits[subject.is_control] = key, fit
        return self._fits[subject.is_control][1]

    def _save(self, subject: Subject) -> None:
        basis = self.basis_of(subject)
        if self.folder is not None:
            basis.save(self.folder / basis_file(self.name))

    def _slots(self, split: Split) -> Iterator[Slot]:
        return self.pairs.held_out(split, self.num_held_out_pairs)

    def _truth(self, split: Split, size: int) -> Truth | None:
        data, count = self.pairs.data, self.num_components
        if isinstance(data, KnownSpectrum) and split not in self._truths:
            if isinstance(data, GridData):
                self._truths[split] = truth_on_grid(data, count)
            else:
                self._truths[split] = truth_on_sample(data, count, self._slots(split), size)
        return self._truths.get(split)


def find_kernel_pca(trainer: Trainer) -> KernelPCA:
    """The trainer's first `KernelPCA`."""
    for callback in getattr(trainer, "callbacks", []):
        if isinstance(callback, KernelPCA):
            return callback
    raise InputError(
        "LinearProbe(eigenfunctions=...) gets them from KernelPCA. Add KernelPCA to the "
        "trainer's callbacks, or leave `eigenfunctions` out."
    )
