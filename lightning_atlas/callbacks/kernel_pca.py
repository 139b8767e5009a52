"""Recovering the eigenfunctions of the positive-pair chain from a trained model."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal, get_args

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_atlas.callbacks.base import Metrics, Subject, prefixed
from lightning_atlas.contracts import KnownSpectrum, Split
from lightning_atlas.errors import InputError, require_at_least, require_choice
from lightning_atlas.evaluation.end_of_run import ConcludingMeasurement
from lightning_atlas.evaluation.fingerprints import digest_of, model_fingerprint
from lightning_atlas.evaluation.frozen_model import held_still, untrained
from lightning_atlas.evaluation.labelled_splits import LabelledSplits
from lightning_atlas.evaluation.measurement import callbacks_of
from lightning_atlas.evaluation.pairs import NUM_PARTS, PairSupply
from lightning_atlas.evaluation.samples import only_the_start
from lightning_atlas.evaluation.shift.saved_basis import transfer_metrics
from lightning_atlas.evaluation.shift.saved_fits import SavedFit
from lightning_atlas.evaluation.spectrum import findings, scores
from lightning_atlas.evaluation.spectrum.eigenbasis import (
    BASIS_FORMAT,
    Eigenbasis,
    Features,
    basis_file,
)
from lightning_atlas.evaluation.spectrum.figures import spectrum_figures
from lightning_atlas.evaluation.spectrum.fit import Fit, fit_spectrum
from lightning_atlas.evaluation.spectrum.labelled_values import Bases, LabelledSample, LabelSource
from lightning_atlas.evaluation.spectrum.meaning import Meaning, MeaningReport
from lightning_atlas.evaluation.spectrum.plan import Plan, Solver, automatic_solver
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.runs.record import is_end_of_training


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

    On other data than the training run's, that run's basis is scored too, as `transfer/<name>/...`
    and `shift/...`, and its file is kept. See docs/reference/shift.md.

    Where there are labels (the first `LinearProbe`'s, or else the DataModule's), the last
    measurement also says what the functions mean: how much of each label each one explains, and a
    probe's score on the first d, as `curve/eigenfunctions_<d>/accuracy` or `/r2`, beside
    `curve/principal_components_<d>/...` and `curve/random_projections_<d>/...`.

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
        max_features: Rayleigh-Ritz reduces wider features to this many principal components.
        ridge: Rayleigh-Ritz disfavours directions with less than about this share of the features'
            variance, which steadies it. None is 0.001 where features are reduced, and else 0.
        cca: Whether Rayleigh-Ritz gives singular values and functions, for pairs whose views are
            not exchangeable. None follows the data's `symmetric_pairs`.
        name: The prefix of its metrics, figures and files. It must be unique within a run.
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
        self.pairs = PairSupply(train_loader, val_loader, test_loader)
        self._file = SavedFit(self, basis_file(name), BASIS_FORMAT, "basis")
        self.history: dict[int, float] = {}
        """The alignment with the truth at each validation, by step. Step 0 is the control."""

    def _measures_the_datamodule(self) -> bool:
        return not self.pairs.loaders

    def measure(self, subject: Subject, split: Split) -> Metrics:
        # Collect the training pairs' features, and solve for their spectrum.
        saved = self._save_basis(subject)
        if self.pairs.lacks(split):
            self.warn(f"KernelPCA has no {split} scores. Pass it a {split}_loader.")
            return {}

        # Score it on held-out pairs, beside the untrained control and the true spectrum.
        learned, transferred = self._judge(subject, split, saved)
        control, control_transferred = self.control(
            subject, split, lambda model: self._judge(model, split, self._save_basis(model))
        )
        truth = self._truth(split, len(learned.anchor))
        metrics = scores.spectrum_metrics(learned, truth, self.compare_top)
        of_control = scores.spectrum_metrics(control, truth, self.compare_top)

        # Report.
        columns = learned.columns() | {"untrained_held_out_eigenvalue": control.eigenvalues}
        if truth is not None:
            columns["true_eigenvalue"] = truth.eigenvalues
        if truth is not None and subject.trainer.state.fn == TrainerFn.FITTING:
            step = subject.trainer.global_step
            earlier = {past: value for past, value in self.history.items() if 0 < past < step}
            self.history = {0: of_control["alignment"]} | earlier | {step: metrics["alignment"]}
        self.findings.tables[self.name] = findings.component_table(columns)
        self.findings.notes.append(f"{self.name}: {findings.spectrum_note(learned, truth)}")
        self.conclude_later(self._doubts_of(learned, split))
        shown = control if self.has_control(subject, split) else None
        self._result_cache["to draw"] = split, learned, shown, truth
        metrics = prefixed(self.name, metrics) | prefixed(f"untrained/{self.name}", of_control)
        metrics |= transferred | prefixed("untrained", control_transferred)
        return metrics | self._explain(subject, split, has_control=shown is not None)

    def basis_of(self, subject: Subject) -> Eigenbasis:
        """The eigenfunctions of the model's current weights. Call it on every process."""
        return Eigenbasis(subject.module, self._fit(subject).spectrum, self.plan.features)

    def held_out(self, subject: Subject, split: Split) -> scores.HeldOut:
        """The values of those eigenfunctions on a split's pairs. Call it on every process."""
        fit, pairs, count = self._fit(subject), self.pairs, self.num_held_out_pairs
        return self._result_cache.fetch(
            ("held out", subject.is_control, split),
            lambda: scores.held_out_values(subject, fit, pairs.held_out(split, count), pairs.data),
            key=fit,
        )

    def draw_figures(self, trainer: Trainer) -> None:
        split, learned, control, truth = self._result_cache["to draw"]
        data, batches = self.pairs.data, self.pairs.held_out(split, self.num_held_out_pairs)
        with seeded(run_seed()):
            figures = spectrum_figures(learned, control, truth, self.history, data, batches)
            for name, make in (figures | self._result_cache["label figures"]).items():
                self.draw(trainer, f"{self.name}_{name}", make)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == TrainerFn.PREDICTING:
            return
        earlier_data = self.pairs.data
        self.pairs.attach(trainer)
        if self.pairs.data is not earlier_data:
            self._result_cache.clear()
        is_symmetric = getattr(self.pairs.data, "symmetric_pairs", True)
        cca = not is_symmetric if self.cca is None else self.cca
        solver = self.solver
        if solver == "auto":
            solver = automatic_solver(pl_module, self.pairs.data, cca)
        reads_kernel = solver != "rayleigh_ritz"
        self.plan = Plan(
            solver=solver,
            features="kernel_embedding" if reads_kernel else self.features,
            cca=cca and not reads_kernel,
            num_components=self.num_components,
            num_pairs=self.num_pairs,
            num_landmarks=self.num_landmarks,
            max_features=self.max_features,
            ridge=self.ridge,
        )
        self.plan.check_contracts(pl_module, self.pairs.data)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with held_still(pl_module, trainer) as subject:
            self._example_features(subject)  # Refuses impossible sizes before any training.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The last validation may have been some steps ago, or never.
        with held_still(pl_module, trainer) as subject:
            self._save_basis(subject)
        self._result_cache["last weights"] = _weights(pl_module, trainer)
        super().on_train_end(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging puts in the weights that are kept when training ends, maybe after us.
        saved = self._result_cache.get("last weights")
        if saved is not None and saved != _weights(pl_module, trainer):
            device = pl_module.device  # Lightning has moved the module to the CPU by now.
            with held_still(pl_module.to(trainer.strategy.root_device), trainer) as subject:
                self._save_basis(subject)
            pl_module.to(device)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": list(self.history), "alignments": list(self.history.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = dict(zip(state_dict["steps"], state_dict["alignments"], strict=True))

    def _doubts_of(self, learned: scores.HeldOut, split: Split) -> dict[str, tuple[Split, str]]:
        doubts = findings.spectrum_doubts(learned, split, self.num_held_out_pairs)
        for cut in sorted(self.pairs.cut_short & {"train", split}):
            argument = "num_pairs" if cut == "train" else "num_held_out_pairs"
            message = only_the_start("KernelPCA", argument, getattr(self, argument))
            doubts[f"start of {cut}"] = cut, message
        return doubts

    def _explain(self, subject: Subject, split: Split, has_control: bool) -> Metrics:
        """Relate the functions to the labels, unless a later measurement will."""
        trainer, self._result_cache["label figures"] = subject.trainer, {}
        ends_with_test = self._command_shows_warnings  # As the command line's `fit` does.
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and (ends_with_test or not is_end_of_training(trainer)):
            return {}
        source, count = self._label_source(trainer), self._fit(subject).spectrum.num_found - 1
        if source is None or not source.variables or source.splits.lacks(split) or count < 1:
            return {}
        limits: dict[Split, int] = {"train": self.num_pairs, split: self.num_held_out_pairs}
        samples = [LabelledSample(source, trainer, *limit) for limit in limits.items()]
        try:
            learned, control = self._meaning(subject, count, *samples), None
            if has_control:
                with untrained(subject) as model:
                    control = self._meaning(model, count, *samples)
        except InputError as error:  # The spectrum needs no labels, so it stands.
            self.warn(f"KernelPCA cannot relate its functions to the labels. {error}")
            return {}
        report = MeaningReport(source, learned, control)
        self.findings.tables |= {f"{self.name}_{k}": rows for k, rows in report.tables().items()}
        self.findings.notes.append(f"{self.name}: {report.note()}")
        self._result_cache["label figures"] = report.figures()
        if report.minus_one_looks_unlabelled() and source.probe is None:
            self.warn(
                'KernelPCA: the label -1 looks like "unlabelled", but it is scored as a real '
                "value. Add LinearProbe(ignore_label=-1) to leave those rows out."
            )
        return report.metrics(self.name)

    def _label_source(self, trainer: Trainer) -> LabelSource | None:
        from lightning_atlas.callbacks.linear_probe import LinearProbe  # It imports this file.

        for probe in callbacks_of(trainer, LinearProbe):
            return LabelSource(probe._splits, probe._variables, probe.ignore_label, probe._fits)
        if self.pairs.loaders:  # The DataModule may hold other data than these pairs.
            return None
        splits = LabelledSplits(None, None, None, task="classification")
        return LabelSource(splits, splits.variables(trainer))

    def _meaning(
        self, subject: Subject, count: int, train: LabelledSample, held_out: LabelledSample
    ) -> Meaning:
        fit, kernel = self._fit(subject), getattr(subject.module, "kernel", None)
        bases = self._result_cache.fetch(
            ("labelled values", subject.is_control),
            lambda: Bases(fit, train.features(subject, fit), kernel),
            key=(fit, train.origin),
            lasting=True,
        )
        values = bases.values(held_out.features(subject, fit), kernel)
        return Meaning.of(bases.train, values, train.source, count)

    def _fit(self, subject: Subject) -> Fit:
        """The spectrum of the training pairs. It is fitted again only if the model has changed."""
        key = self.plan, model_fingerprint(subject, self._example_features(subject))
        batch_size = len(self._result_cache["first batch"])
        fit = partial(fit_spectrum, subject, self.plan, self.pairs, batch_size)
        with seeded(run_seed()):  # The fit must not depend on which callback asks first.
            return self._result_cache.fetch(("fit", subject.is_control), fit, key, lasting=True)

    def _example_features(self, subject: Subject) -> Tensor:
        """The features of a few training inputs. A stage's first call checks the sizes."""
        if is_first := "first batch" not in self._result_cache:
            batch = next(self.pairs.training(self.num_pairs), None)
            if batch is None:
                raise InputError("The training split has no pairs. Give KernelPCA more data.")
            self._result_cache["first batch"] = torch.stack(batch.make(), dim=1)
        inputs = self._result_cache["first batch"][:4].flatten(0, 1).clone()
        features = self.plan.encode(subject, inputs)
        if is_first:
            self.plan.check_sizes(subject.module, self.pairs.data, features)
        return features

    def _save_basis(self, subject: Subject) -> Eigenbasis | None:
        """Returns the training run's basis, if that is of other data."""
        basis = self.basis_of(subject)
        starts = islice(self.pairs.training(self.num_pairs), NUM_PARTS)
        views = (view for batch in starts for view in batch.make())
        data = self._result_cache.fetch("data fingerprint", lambda: digest_of(views))
        content = self._file.exchange(subject, data, basis.content())
        return None if content is None else Eigenbasis.of(content, subject.module)

    def _judge(
        self, subject: Subject, split: Split, saved: Eigenbasis | None
    ) -> tuple[scores.HeldOut, Metrics]:
        """The held-out values of this data's basis, and the metrics of a saved one beside it."""
        held_out = self.held_out(subject, split)
        if saved is None:
            return held_out, {}
        batches = self.pairs.held_out(split, self.num_held_out_pairs)
        return held_out, transfer_metrics(subject, self.name, saved, batches, held_out.anchor)

    def _truth(self, split: Split, num_anchors: int) -> scores.Truth | None:
        if not isinstance(data := self.pairs.data, KnownSpectrum):
            return None
        batches = partial(self.pairs.held_out, split, self.num_held_out_pairs)
        compute = partial(scores.true_spectrum, data, self.num_components, batches, num_anchors)
        return self._result_cache.fetch(("truth", split), compute)


def _weights(module: LightningModule, trainer: Trainer) -> tuple[str, ...]:
    return model_fingerprint(Subject(module, trainer), torch.zeros(1))
