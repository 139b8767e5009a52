"""From pairs to eigenfunctions in one scikit-learn transformer."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from numbers import Integral, Real
from threading import RLock
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.copies import copy_of
from lightning_atlas.errors import InputError, require_positive, warn
from lightning_atlas.estimators.basis import NORMAL_95, Fit
from lightning_atlas.estimators.doubts import may_memorise, memory_doubts, spectrum_doubts
from lightning_atlas.estimators.inputs import (
    OneRecordingMixin,
    RecordingListMixin,
    checked_parts,
    checked_rows,
)
from lightning_atlas.estimators.models import linear_model, make_model
from lightning_atlas.estimators.pairs import Pairs, Scaling, SeenPairs, Split, Windows
from lightning_atlas.estimators.training import Training
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.precision import without_autocast
from lightning_atlas.randomness import seeded
from lightning_atlas.reporting.figures.timescales import timescales_figure
from lightning_atlas.reporting.style import Figure
from lightning_atlas.spectral.timescales import (
    implied_timescales,
    timescale_intervals,
    timescale_rows,
)

_ONE_FIT = RLock()
"""A fit seeds the global generators, so threads take turns."""
_MOST_LINEAR_WINDOW_VALUES, _CLEARLY_SLOWER = 512, 0.75
_SMALLEST_INTEGERS = {"n_components": 1, "window": 1, "lag": 1, "max_steps": 0, "batch_size": 2}


class PairEigenfunctions(
    RecordingListMixin, ClassNamePrefixFeaturesOutMixin, OneRecordingMixin, BaseEstimator
):
    """The functions of the data that change least from an anchor to its positive.

    It trains a method on the pairs, and solves for the eigenfunctions within the learned features
    by Rayleigh-Ritz. See docs/reference/estimator.md.

    Args:
        n_components: How many eigenfunctions to find, counting the constant one, which is first.
        window: Rows in one input. With more than 1, the encoder gets `[batch, channels, window]`.
        lag: Rows from the anchor's start to the positive's. None means `window`: no overlap.
        method: The name of a method, or an instance, which is copied. None is the spectral loss.
        encoder: The name of an encoder, or any `nn.Module`, which is copied. None leaves the
            choice to the method.
        cca: Whether time has a direction, or anchor and positive differ in kind. It gives
            singular values and the anchor's singular functions.
        augment: Whether to train on noisy views of a recording, and on lags up to `lag` if its rows
            are mostly noise. None does so where plain training overfits, unless it does worse.
        max_steps: The most training steps. Training ends sooner once validation stops improving.
        batch_size: Pairs in a step.
        learning_rate: The starting rate, unless `method` is an instance. None keeps the method's.
        validation_fraction: The share of the pairs that the network is not trained on.
        sampling_rate: Rows a second, for timescales in seconds and a `FilterBank`'s bands in Hz.
        device: Where to train. The fitted model is on the CPU.
        random_state: Decides the starting weights and the batches. None differs at every fit.
        scale: Whether to centre and scale each channel, and bring images to [0, 1]. None does so,
            but is refused for a `method` that has trained already, on inputs of its own scale.

    Attributes:
        eigenvalues_: `[n_components]`, descending from 1, estimated on all pairs.
        timescales_: The implied timescales −lag / ln λ, in rows or seconds. The first is infinite,
            and an eigenvalue that is not positive has NaN. With windows or `cca`, λ is not from
            `eigenvalues_`: see "Implied timescales" in docs/reference/spectrum.md.
        timescale_intervals_: `[n_components, 2]`: their 95% intervals.
        standard_errors_: The approximate sampling error of `eigenvalues_`.
        validation_eigenvalues_: The eigenvalues, on the validation pairs, of functions that were
            fitted to the training pairs alone.
        untrained_eigenvalues_: `eigenvalues_` of the untrained control.
        untrained_validation_eigenvalues_: `validation_eigenvalues_` of the untrained control.
        validation_scores_: The validation score at each step where it was checked.
        augmented_: Whether the model that was kept trained on noisy views.
        linear_: Whether linear functions of the inputs were kept, as in TICA, because the default
            network was not clearly better on the validation pairs. `model_` then only flattens.
        model_: The trained method. It takes scaled inputs.
    """

    _fit: Fit
    _control: Fit
    augment: bool | None = False  # What a pickle of 0.1.0, which lacks the setting, trained with.
    scale: bool | None = None

    # With metadata routing on, a search or a Pipeline passes `positives` along unasked.
    __metadata_request__fit: ClassVar = {"positives": True}
    __metadata_request__score: ClassVar = {"positives": True}

    def __init__(
        self,
        n_components: int = 4,
        window: int = 1,
        lag: int | None = None,
        *,
        method: str | PairMethod | None = None,
        encoder: str | nn.Module | None = None,
        cca: bool = False,
        augment: bool | None = None,
        max_steps: int = 3000,
        batch_size: int = 256,
        learning_rate: float | None = None,
        validation_fraction: float = 0.15,
        sampling_rate: float | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
        scale: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.window = window
        self.lag = lag
        self.method = method
        self.encoder = encoder
        self.cca = cca
        self.augment = augment
        self.max_steps = max_steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.validation_fraction = validation_fraction
        self.sampling_rate = sampling_rate
        self.device = device
        self.random_state = random_state
        self.scale = scale

    def fit(self, X: Any, y: Any = None, positives: Any = None) -> Self:
        """Learn from one recording, a list of them, or explicit pairs.

        Args:
            X: `[time, channels]` or `[time, channels, height, width]`, or a list of those. With
                `positives`, the anchors.
            y: Ignored.
            positives: The positive of each row of X.
        """
        self._check_settings(positives)
        self.__dict__.pop("eigenvalues_", None)  # A fit that fails leaves no mix of old and new.
        parts = checked_parts(self, X, positives, reset=True)
        if positives is None and getattr(y, "shape", None) == parts[0].shape:
            _warn("y is ignored. If it holds the positives of X, call fit(X, positives=y).")
        self._row_shape, self._has_explicit_pairs = parts[0].shape[1:], positives is not None
        self._window, self._lag = int(self.window), int(self.lag or self.window)
        self._scaling = self._scaling_for(np.concatenate(parts))
        seed = self._seed()
        with _ONE_FIT, torch.inference_mode(False), without_autocast(self.device), seeded(seed):
            pairs = self._pairs(parts, self._has_explicit_pairs)
            split = self._split(pairs, sum(map(len, parts)))
            has_settled = self._learn(split)
        self._seen = SeenPairs(pairs)

        self.model_ = self._fit.model
        self._n_features_out = self.n_components
        self.validation_eigenvalues_ = self._fit.validation.eigenvalues.numpy()
        self.untrained_eigenvalues_ = self._control.spectrum.eigenvalues.numpy()
        self.untrained_validation_eigenvalues_ = self._control.validation.eigenvalues.numpy()
        self.standard_errors_ = self._fit.standard_errors.numpy()
        self.eigenvalues_ = self._fit.spectrum.eigenvalues.numpy().copy()
        lag = self._lag / (self.sampling_rate or 1) if self._lag >= self._window else np.nan
        factors, margins, _ = self._decay_factors(self._fit, split)
        self.timescales_ = implied_timescales(factors, lag)
        self.timescale_intervals_ = timescale_intervals(factors, margins, lag)
        doubts = list(spectrum_doubts(self._fit, self.cca, split.validation, has_settled))
        if not self.cca:
            doubts += memory_doubts(self._fit, pairs)
        for doubt in doubts:
            _warn(doubt)
        return self

    def score(self, X: Any, y: Any = None, positives: Any = None) -> float:
        """The sum of the functions' eigenvalues on new data, of any form that `fit` takes.

        It lies between 1, for functions that are noise, and `n_components`. Higher is better.
        """
        pairs = self._held_out_pairs(X, positives)
        return self._fit.score(pairs)

    def untrained_score(self, X: Any, y: Any = None, positives: Any = None) -> float:
        """`score` of the untrained control: the same solver on the starting or random weights."""
        pairs = self._held_out_pairs(X, positives)
        return self._control.score(pairs)

    def timescales_by_lag(self, X: Any, lags: Iterable[int]) -> pd.DataFrame:
        """The implied timescales of recordings X, solved anew at each lag within the same features.

        `lags` are in rows. The table has a row for each `lag` and `component`, counted from 1 for
        the constant, with the `timescale`, its 95% interval from `low` to `high`, and the
        `held_out_timescale` of the validation pairs. All are in the unit of `timescales_`.
        """
        check_is_fitted(self)
        if self._has_explicit_pairs:
            raise InputError("Explicit pairs have no lag to vary. Fit on recordings instead.")
        parts, rows = checked_parts(self, X, None, reset=False), []
        for lag in sorted(set(lags)):
            check_scalar(lag, "With this window, a lag", Integral, min_val=self._window)
            split = self._split(self._pairs(parts, False, int(lag)), sum(map(len, parts)))
            fit = Fit.of(self.model_, split, self.n_components, self.cca)
            time = lag / (self.sampling_rate or 1)
            factors, margins, held_out = self._decay_factors(fit, split)
            rows += timescale_rows(factors, margins, held_out, time)
        return pd.DataFrame(rows)

    def plot_timescales(self, X: Any, lags: Iterable[int]) -> Figure:
        """`timescales_by_lag` as a matplotlib figure. Trust a timescale where its line is level."""
        if not (rows := self.timescales_by_lag(X, lags).to_dict("records")):
            raise InputError("There is nothing to plot. Give lags, and fit 2 components or more.")
        return timescales_figure(rows, "s" if self.sampling_rate else "rows")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "eigenvalues_")

    def _decay_factors(self, fit: Fit, split: Split) -> tuple[Tensor, ...]:
        """What implies the timescales, the half-widths of its intervals, and its held-out value."""
        if self._window > 1 or (self.cca and not self._has_explicit_pairs):
            return fit.decay_factors(split)  # Windows have a direction, whatever the process.
        margins = NORMAL_95 * fit.standard_errors
        return fit.spectrum.eigenvalues, margins, fit.validation.eigenvalues

    def _learn(self, split: Split) -> bool:
        """Fit the model and its control. Returns whether training ran until it had settled."""
        can_augment = len(self._row_shape) == 1 and not self._has_explicit_pairs
        if self.augment and not can_augment:
            raise InputError("augment needs recordings of [time, channels]. Leave it out.")
        start = make_model(self, split.training.windows.shape)
        training = Training(split, self.n_components, self.cca, int(self.batch_size))
        start.fit_statistics(training.anchors)

        def train(augment: bool) -> tuple[Fit, dict[int, float], bool, bool]:
            variation = split.training.suggested_variation() if augment else None
            model = copy_of(start).to(self.device)
            progress = replace(training, variation=variation).run(model, self.max_steps)
            return Fit.of(model, split, self.n_components, self.cca), *progress, augment

        kept = train(bool(self.augment))
        plain, may_try = kept[0].validation, self.augment is None and can_augment and kept[1]
        if may_try and may_memorise(kept[0], len(split.validation)):
            noisy = train(augment=True)
            # Validation is rough here, so it wins unless clearly worse.
            if noisy[0].validation.score > plain.score - plain.standard_errors.norm():
                kept = noisy
        self._fit, self.validation_scores_, has_settled, self.augmented_ = kept
        control = start if self.validation_scores_ else start.untrained_copy()
        self._control = Fit.of(control.to(self.device), split, self.n_components, self.cca)
        self.linear_ = False
        if linear := self._linear_fit(split):
            self._fit, self.linear_, self.augmented_ = linear, True, False
        return has_settled

    def _linear_fit(self, split: Split) -> Fit | None:
        """Linear functions of the inputs, if they should replace the default network's.

        A network can learn the drift of one recording, which validation within it rewards.
        """
        shape = split.training.windows.shape
        is_default = self.method is None and self.encoder is None and len(shape) < 3
        if not is_default or (self._window > 1 and prod(shape) > _MOST_LINEAR_WINDOW_VALUES):
            return None
        linear = Fit.of(linear_model(shape), split, self.n_components, self.cca)
        # Validation can miss a rare switch, which even random features show on all pairs.
        rates, random_rates = (1 - fit.spectrum.eigenvalues for fit in (linear, self._control))
        misses_one = any(random_rates < _CLEARLY_SLOWER * rates) or any((random_rates < rates)[:2])
        if misses_one or linear.spectrum.num_found < self.n_components:
            return None
        return None if self._fit.validation.beats(linear.validation) else linear

    def _transform_recording(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = self._scaled(checked_rows(self, X, reset=False))
        if len(rows) < self._window:
            raise InputError(f"X has {len(rows)} rows, and one window needs {self._window}.")
        starts = (torch.arange(len(rows)) - self._window // 2).clamp(0, len(rows) - self._window)
        return self._fit.functions(Windows(rows, self._window), starts).numpy()

    def _scaling_for(self, rows: np.ndarray) -> Scaling:
        if rows.ndim == 4 and rows.dtype == np.uint8:
            return Scaling(np.array(0.0), np.array(255.0))
        if self.scale is None and isinstance(self.method, PairMethod) and self.method.has_trained():
            raise InputError(
                "method has trained already, and scaling X would change what it sees. Pass "
                "scale=False if X is as its batches were, or scale=True to standardise X."
            )
        return Scaling.of(rows) if self.scale in (None, True) else Scaling(np.array(0), np.array(1))

    def _scaled(self, rows: np.ndarray) -> torch.Tensor:
        if rows.shape[1:] != self._row_shape:
            raise InputError(
                f"The rows of X have shape {list(rows.shape[1:])}, and those that were fitted had "
                f"{list(self._row_shape)}. Pass rows of that shape."
            )
        return self._scaling(rows)

    def _pairs(self, parts: list[np.ndarray], are_explicit: bool, lag: int | None = None) -> Pairs:
        rows, lengths = self._scaled(np.concatenate(parts)), [len(part) for part in parts]
        if are_explicit:
            return Pairs.of_halves(rows)
        lag = lag or self._lag
        span = self._window + lag
        if max(lengths) < span:
            raise InputError(
                f"A pair needs window + lag = {span} rows, and the longest recording has "
                f"{max(lengths)} sample(s). Rows must be time, and columns channels."
            )
        if too_short := [index for index, length in enumerate(lengths) if length < span]:
            _warn(
                f"{len(too_short)} recording(s), first X[{too_short[0]}], have under {span} rows "
                "and give no pair. Lower window or lag to use them."
            )
        return Pairs.in_recordings(rows, lengths, self._window, lag)

    def _split(self, pairs: Pairs, num_rows: int) -> Split:
        split = pairs.split(self.validation_fraction)
        if len(split.training) < 2 or len(split.validation) < 1:
            raise InputError(
                f"{num_rows} samples give {len(pairs)} pair(s), too few to train and validate on. "
                "Give more data, or lower window or lag."
            )
        return split

    def _held_out_pairs(self, X: Any, positives: Any) -> Pairs:
        check_is_fitted(self)
        if self._has_explicit_pairs and positives is None:
            raise InputError(
                "This estimator was fitted on explicit pairs, so pass `positives` here too. In a "
                "search, first call sklearn.set_config(enable_metadata_routing=True)."
            )
        _require_single_rows(positives, self._window, self._lag)
        pairs = self._pairs(checked_parts(self, X, positives, reset=False), positives is not None)
        if self._seen.are_among(pairs):
            _warn("X has pairs that were fitted, so this score is not held out. Score other data.")
        return pairs

    def _check_settings(self, positives: Any) -> None:
        lag = self.window if self.lag is None else self.lag
        for name, smallest in _SMALLEST_INTEGERS.items():
            value = lag if name == "lag" else getattr(self, name)
            check_scalar(value, name, Integral, min_val=smallest)
        bounds = {"min_val": 0, "max_val": 1, "include_boundaries": "neither"}
        check_scalar(self.validation_fraction, "validation_fraction", Real, **bounds)
        check_scalar(self.cca, "cca", (bool, np.bool_))
        for name in ("augment", "scale"):
            check_scalar(getattr(self, name), name, (bool, np.bool_, type(None)))
        rates = {"learning_rate": self.learning_rate, "sampling_rate": self.sampling_rate}
        require_positive(**{name: rate for name, rate in rates.items() if rate is not None})
        _require_single_rows(positives, self.window, lag)
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"There is no device {self.device!r} here. Use 'cpu'.") from error
        if distributed.world_size() > 1:
            raise InputError(
                "PairEigenfunctions trains in one process, and the methods would exchange batches "
                "with the rest of this process group. Fit it before or after distributed training."
            )
        if lag < self.window:
            _warn(
                f"With lag={self.lag} and window={self.window}, a pair's windows share rows, so "
                "even white noise has high eigenvalues, and no timescale is given. "
                f"Set lag to {self.window} or more."
            )

    def _seed(self) -> int:
        if self.random_state is None:  # scikit-learn would draw from NumPy's global generator.
            return int(np.random.default_rng().integers(2**31))
        return int(check_random_state(self.random_state).randint(2**31))


def _require_single_rows(positives: Any, window: int, lag: int) -> None:
    if positives is not None and (window, lag) != (1, 1):
        raise InputError(
            "window and lag make pairs from a recording, so leave them at 1 with `positives`. "
            "Explicit pairs of windows are [pairs, channels, time]."
        )


def _warn(message: str) -> None:
    warn(SimpleNamespace(), message)  # It is about one call, so the next call warns again.
