"""A measurement that fits something on the training split, and scores it on any data."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from lightning import LightningModule, Trainer

from lightning_atlas import distributed
from lightning_atlas.callbacks.base.outcome import Outcome
from lightning_atlas.callbacks.base.training_data import RememberingMeasurement
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.saved_fits import Content, Saved, save_fits, saved_fits
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.evaluation.view import View
from lightning_atlas.runs.folder import folder_of_weights, folders_that_scored, results_folder
from lightning_atlas.starts import start_of
from lightning_atlas.storage import run_folder_of

Fit = TypeVar("Fit")
AS_SAVED, REFITTED = "as saved", "refitted"


class Fits(NamedTuple, Generic[Fit]):
    own: Fit
    """Fitted on the data that is being scored."""
    is_other_data: bool = False
    """Whether the run trained on other data, so that `own` is a refit."""
    of_run: Fit | None = None
    """On other data, the training run's, if it can be had."""

    def scored(self, score: Callable[[Fit], Outcome]) -> Outcome:
        """The plain metrics are always those of the run's own fit."""
        if not self.is_other_data:
            return score(self.own)
        found = Outcome() if self.of_run is None else score(self.of_run)
        return Outcome().add(found, origin=AS_SAVED).add(refitted(score(self.own)))


def refitted(outcome: Outcome) -> Outcome:
    named = Outcome().add(outcome, "refitted", REFITTED)
    for name, score in named.scores.items():
        named.scores[name] = replace(score, headline=score.headline and score.headline + 1)
    return named


class FittedMeasurement(RememberingMeasurement, Generic[Fit]):
    """A subclass defines `fit` and `score`, and how its fit is stored."""

    _training: Splits | None = None
    _is_other_data = _is_training_data = False
    _tests: Sequence[Path] = ()

    @abstractmethod
    def fit(self, view: View) -> Fit:
        """Fit on the training split, and make every choice on the validation split."""

    @abstractmethod
    def score(self, fit: Fit, view: View, split: Split) -> Outcome:
        """`fit` may be of other data than the view's."""

    @abstractmethod
    def digest(self, data: Splits) -> str:
        """Identifies what `fit` reads of the data."""

    def identity(self, data: Splits) -> str:
        """Unlike `digest`, it may ignore the order of rows."""
        return self.digest(data)

    @abstractmethod
    def settings(self) -> Hashable:
        """All else that decides a fit."""

    @abstractmethod
    def contents(self, fit: Fit) -> dict[str, Content]:
        """The fit as tensors and plain values, by its files within a run's folder."""

    @abstractmethod
    def restored(self, contents: Mapping[str, Content]) -> Fit:
        """The fit that some of those files hold."""

    def compare(self, of_run: Fit, own: Fit | None, view: View, split: Split) -> Outcome:
        """What there is to say of a fit on other data, beyond its scores."""
        return Outcome()

    def fitted(self, view: View) -> Fit:
        """The first process's fit, since rounding could give the others different ones."""

        def fit() -> Fit:
            found = self.fit(view)
            return distributed.gather_objects(None if distributed.rank() else found)[0]  # type: ignore[return-value]

        return view.once(self._key(view), fit, lasting=True)

    def is_own(self, fit: Fit, view: View) -> bool:
        """Whether `fit` was made on the view's data."""
        return view.data.has("train") and view.known(self._key(view)) is fit

    def fits(self, view: View) -> Fits[Fit]:
        """Fit on the view's data and save that. On other data, get the training run's too."""
        return view.once((self, "fits"), lambda: self._fit_and_save(view))

    def of_run(self, subject: Subject) -> Fit | None:
        """The training run's fit, whatever data is being scored."""
        fits = self.fits(View(subject, self.data))
        return fits.of_run if fits.is_other_data else fits.own

    def assess(self, view: View, split: Split) -> Outcome:
        fits = self.fits(view)
        found = fits.scored(lambda fit: self.score(fit, view, split))
        if fits.of_run is not None:
            found.add(self.compare(fits.of_run, fits.own, view, split), origin=AS_SAVED)
        elif fits.is_other_data:
            found.warnings.append(
                f"{type(self).__name__} has only refitted/ scores: this is other data than the "
                "run trained on, and the run saved no fit of these weights. To score a fit "
                "of the training data on this data, use the DistributionShift callback."
            )
        return found

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._training = self.data

    def _key(self, view: View) -> Hashable:
        return self, self.settings(), self.digest(view.data)

    def _fit_and_save(self, view: View) -> Fits[Fit]:
        subject, own, digest = view.subject, self.fitted(view), self.identity(view.data)
        if subject.is_baseline:  # It is of the scored data, so on other data it is a refit.
            return Fits(own, self._is_other_data)
        is_fitting, contents = subject.trainer.state.fn == "fit", self.contents(own)
        saved = Saved({}, digest) if is_fitting else self._saved(view, list(contents))
        trained_on = self.training_identity(subject.trainer)
        training = self._training if trained_on == self._identity else None
        if not subject.is_control:
            trained_on = trained_on or saved.data  # In this order, since a folder can be shared.
            self._is_training_data = trained_on == digest
            self._is_other_data = self.is_other_data(view, trained_on)
        if subject.trainer.is_global_zero:
            folder = results_folder(subject.trainer)
            save_fits(contents, folder, subject, digest, self._is_training_data)
            if is_fitting and (start := start_of(subject.module)):
                start.folder = str(folder.absolute())
        if not self._is_other_data:
            return Fits(own)
        if saved.contents:
            return Fits(own, True, self.restored(saved.contents))
        if training is None or training.key == view.data.key:
            return Fits(own, True)
        return Fits(own, True, self.fitted(View(subject, training)))

    def _saved(self, view: View, files: list[str]) -> Saved:
        trainer, found = view.subject.trainer, Saved({}, None)
        if trainer.is_global_zero:
            runs = [run_folder_of(trainer.ckpt_path)] if trainer.ckpt_path else []
            start = start_of(trainer.lightning_module)
            first = [Path(start.folder)] if start and start.folder else []
            others = filter(None, [*first, folder_of_weights(trainer), results_folder(trainer)])
            try:
                found = saved_fits(files, runs, others, view.subject)
                # An earlier checkpoint's fits are those of its test, and so are its control's.
                if not view.subject.is_control:
                    places = runs + first if found.data and not found.contents else []
                    self._tests = folders_that_scored(trainer.lightning_module, places)
                tested = saved_fits(files, [], self._tests, view.subject)
                found = tested if tested.contents and tested.data == found.data else found
            except InputError as error:
                found = error  # type: ignore[assignment]
        if isinstance(found := distributed.first_value(found), InputError):
            raise found
        return found
