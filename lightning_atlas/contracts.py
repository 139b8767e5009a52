"""How methods, data and callbacks meet without importing one another.

A callback requires only that `module(x)` returns `[batch, features]`. Everything below is an
optional extra that any class can offer by having the right methods, with no base class of ours.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from typing_extensions import get_protocol_members, is_protocol

from lightning_atlas.errors import InputError

if TYPE_CHECKING:  # `report` reads records, and starts in an instant without torch.
    from torch import Tensor, nn

Split = Literal["train", "val", "test"]

CHECKPOINT_KEY = "lightning_atlas"
"""Where a method keeps its own record in a checkpoint."""
CHECKPOINT_FORMAT = 1


class Contract(type(Protocol)):  # type: ignore[misc]
    """Makes `isinstance` find members that an object gives through `__getattr__`.

    Python does not from 3.12 on, and so misses a module's buffers and layers, and all of a wrapper.
    """

    def __instancecheck__(cls, value: object) -> bool:
        if super().__instancecheck__(value):
            return True
        return is_protocol(cls) and all(
            getattr(value, name, None) is not None for name in get_protocol_members(cls)
        )


class PairBatch(NamedTuple):
    """Row i of `anchor` and row i of `positive` are a positive pair. In time, anchor is earlier."""

    anchor: Tensor
    positive: Tensor


def as_pair(batch: Any) -> PairBatch:
    """Read `(x1, x2)` or `((x1, x2), labels, ...)` as a pair."""
    from torch import Tensor

    views = batch
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], tuple | list):
        views = batch[0]
    if isinstance(views, tuple | list) and len(views) == 2:
        anchor, positive = views
        both_tensors = isinstance(anchor, Tensor) and isinstance(positive, Tensor)
        if both_tensors and anchor.shape == positive.shape:
            return PairBatch(anchor, positive)
    raise InputError(
        "A batch must hold two views of equal shape, as (x1, x2) or ((x1, x2), labels). "
        "Make your data set return a pair of views."
    )


def inputs_of(batch: Any) -> Tensor:
    """The first view of `x`, `(x, ...)` or `((x1, x2), ...)`."""
    from torch import Tensor

    while isinstance(batch, tuple | list) and batch:
        batch = batch[0]
    if not isinstance(batch, Tensor):
        raise InputError(
            f"A batch must start with a tensor of inputs, but it holds a {type(batch).__name__}. "
            "Make the loader yield (inputs, labels)."
        )
    return batch


def is_ours(kind: type) -> bool:
    """Whether a class is this package's own. A user's subclass is not."""
    return kind.__module__.startswith("lightning_atlas.")


def require_global_batch(size: int, num_pairs: int, split: Split) -> None:
    """The batch of all processes together needs negatives, and must fit in the split."""
    if size < 2:
        raise InputError("A global batch of 1 has no negatives. Set batch_size to 2 or more.")
    if size > num_pairs:
        raise InputError(
            f"The global batch is {size:,}, and the {split} split has at most {num_pairs:,} pairs. "
            "Lower batch_size, or give more data."
        )


def require_same_global_batch(before: int, batch_size: int, processes: int) -> None:
    """A run resumes exactly on any number of processes, as long as their joint batch is kept."""
    if before != batch_size * processes:
        cure = f"Set batch_size to {before // processes}."
        if before % processes:
            cure = f"Use a number of processes that divides {before}."
        raise InputError(
            f"The checkpoint was trained with a global batch of {before}, and this run has "
            f"{batch_size * processes} ({processes} × batch_size {batch_size}). {cure}"
        )


@dataclass(frozen=True)
class Variable:
    """One labelled quantity. Scores are averaged within each category, then over categories."""

    name: str
    categories: tuple[str, ...] = ()
    task: Literal["classification", "regression"] = "classification"
    classes: tuple[str, ...] = field(default=(), compare=False)
    """The names of the labels 0, 1, ..., if each data set numbers its own classes."""
    is_signed: bool = field(default=False, compare=False)
    """Whether -1 and -100 are real values, as for rewards, and never stand for "unlabelled"."""


@runtime_checkable
class LabelledData(Protocol, metaclass=Contract):
    """Data that a probe can be fitted on."""

    def label_variables(self) -> Sequence[Variable]:
        """One entry for each label column. Empty when the data has no labels."""

    def labelled_batches(self, split: Split) -> Iterable[tuple[Tensor, Tensor]]:
        """`(inputs, labels [batch, variables])` for the whole split, the same on every process."""


@runtime_checkable
class GroupedData(Protocol, metaclass=Contract):
    """Labelled data whose rows belong to groups, such as subjects."""

    def label_groups(self, split: Split) -> Sequence[str]:
        """The group of each row of `labelled_batches(split)`. Empty when there are no groups."""


@runtime_checkable
class RecordedData(Protocol, metaclass=Contract):
    """Labelled data whose rows come from separate recordings."""

    def label_recordings(self, split: Split) -> Sequence[str]:
        """The recording of each row of `labelled_batches(split)`."""


@runtime_checkable
class EpisodicData(Protocol, metaclass=Contract):
    """Labelled data whose rows are the steps of episodes."""

    def label_episodes(self, split: Split) -> Sequence[int]:
        """A number for the episode of each row of `labelled_batches(split)`."""


@runtime_checkable
class TrialData(Protocol, metaclass=Contract):
    """Labelled data in which several rows can show one trial."""

    def label_trials(self, split: Split) -> Sequence[int]:
        """The trial of each row of `labelled_batches(split)`, or -1. Empty without trials."""


@runtime_checkable
class HasUnits(Protocol, metaclass=Contract):
    """Labelled data that says which of its rows depend on one another, for standard errors."""

    def label_units(self, split: Split) -> tuple[str, Sequence[int] | Sequence[str]]:
        """What an independent unit is, such as "patients", and the unit of each labelled row."""


@runtime_checkable
class TakesRawInputs(Protocol, metaclass=Contract):
    """Data that can prepare new inputs as it prepared those of training."""

    def raw_batches(self, raw: Any) -> Iterable[Tensor]:
        """The model's inputs for `raw`, in the order in which `predict` would give them.

        After `load_state_dict`, it needs no `setup` and none of the training files.
        """


@runtime_checkable
class PairData(Protocol, metaclass=Contract):
    """Data that gives positive pairs for measuring."""

    symmetric_pairs: bool
    """Whether the two views are exchangeable. Consecutive frames are not."""

    def pair_batches(
        self, split: Split, num_pairs: int, part: tuple[int, int] = (0, 1)
    ) -> Iterable[PairBatch]:
        """Up to `num_pairs` pairs, the same on every process and at every call.

        `part=(i, n)` draws from the i-th of n disjoint parts of the split.
        """


@runtime_checkable
class LaggedData(Protocol, metaclass=Contract):
    """Data whose pairs lie a set time apart, so that its eigenvalues imply timescales."""

    def lag_with_unit(self) -> tuple[float, str]: ...

    def lags_in_window(self) -> float:
        """Pairs that lie fewer lags apart share rows, and so imply no timescale."""

    def at_lag_multiple(self, multiple: int) -> PairData | None:
        """The same splits with pairs so many lags apart. None if a split is too short for that."""


@runtime_checkable
class KnownSpectrum(Protocol, metaclass=Contract):
    """Data whose positive-pair chain has a known spectrum. All in float64, the constant first."""

    def true_eigenvalues(self) -> Tensor:
        """`[components]`, descending."""

    def true_eigenfunctions(self, inputs: Tensor) -> Tensor:
        """`[batch, components]`: each f_i, with unit norm under p(a), at `inputs`."""


@runtime_checkable
class GridData(Protocol, metaclass=Contract):
    """Data whose views are the cells of a grid that is small enough to list."""

    def grid_inputs(self) -> tuple[Tensor, Tensor]:
        """`(inputs [rows * columns, ...], p(a) [rows, columns])`, row by row. p(a) may be 0."""


@runtime_checkable
class HasKernel(Protocol, metaclass=Contract):
    """A module that has learned an estimate of the positive-pair kernel."""

    @property
    def kernel_has_scale(self) -> bool:
        """False when the loss fixes the kernel only up to a factor, as NT-Xent does."""

    def kernel_embedding(self, inputs: Tensor) -> Tensor:
        """`[batch, width]`: all that the kernel needs to know about each input."""

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        """`[n, m]` kernel values between two sets of embeddings, computed in their dtype."""


@runtime_checkable
class HasLinearHead(Protocol, metaclass=Contract):
    """A module whose last layer is linear, so that a projection of its output can be cheap."""

    def projected(self, directions: Tensor) -> Callable[[Tensor], Tensor] | None:
        """A function that gives `module(x) @ directions`, or None if it cannot be sure to."""


class AtlasView(NamedTuple):
    trunk: Tensor
    """`[batch, features]`: what the charts are computed from."""
    membership: Tensor
    """`[batch, charts]`: rows sum to 1."""
    charts: Tensor
    """`[batch, charts, chart_dim]`"""


@runtime_checkable
class HasAtlas(Protocol, metaclass=Contract):
    """A module whose representation is made of charts."""

    def atlas_view(self, inputs: Tensor) -> AtlasView: ...


@runtime_checkable
class HasSamplingRate(Protocol, metaclass=Contract):
    """Data whose inputs are windows of a signal."""

    def samples_per_second(self) -> float | None:
        """None when the data does not say."""


@runtime_checkable
class AdaptsToData(Protocol, metaclass=Contract):
    """An encoder that can leave its sizes to the data, so that one recipe suits any."""

    def adapt(self, input_shape: Sequence[int], sampling_rate: float | None) -> None:
        """Make the layers, unless they are made. Methods call it before every stage."""


@runtime_checkable
class FitsStatistics(Protocol, metaclass=Contract):
    """A first layer that our methods fit once to a sample of their inputs, before training."""

    is_fitted: Tensor
    num_fitted_inputs: int

    def fit(self, inputs: Tensor) -> None: ...


class Filters(NamedTuple):
    centres: Tensor
    """`[bands]`: each band's frequency."""
    widths: Tensor
    """`[bands]`: the standard deviation of each band's Gaussian."""
    spatial: Tensor
    """`[bands, filters, channels]`"""
    importance: Tensor
    """`[bands, filters]`: how much the features depend on each filter. Never negative."""
    unit: str
    """That of `centres` and `widths`, such as "Hz"."""


@runtime_checkable
class HasFilters(Protocol, metaclass=Contract):
    """A layer that filters a signal by frequency band, and each band by channel."""

    def filters(self) -> Filters: ...

    def band_covariances(self, inputs: Tensor) -> Tensor:
        """`[batch, bands, channels, channels]` for inputs of the layer's `forward`."""


@runtime_checkable
class HasUntrainedCopy(Protocol, metaclass=Contract):
    """A module that can make its own control."""

    def untrained_copy(self) -> nn.Module:
        """The same model as it was before training."""


@runtime_checkable
class RemembersData(Protocol, metaclass=Contract):
    """A module that carries the record and scaling of its training data, for our DataModules."""

    data_history: list[dict[str, Any]] | None
    """Start it empty, and save and load it with the weights. None if a checkpoint lacked it."""


PREPARATION_KEY = "preparation"
"""In an entry of that record: the state of the DataModule, by the name of its class."""


@runtime_checkable
class CarriesPreparation(Protocol, metaclass=Contract):
    """Our DataModules of stored data, which put their scaling into a model's `data_history`."""

    def state_in(self, history: Sequence[dict[str, Any]] | None) -> dict[str, Any]: ...

    def prepare_as(self, state: dict[str, Any]) -> None: ...


def merged_history(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each data set, in the order of their last mention."""
    merged: dict[str, dict[str, Any]] = {}
    for entry in entries:
        merged[entry["id"]] = merged.pop(entry["id"], {}) | entry
    return list(merged.values())


@runtime_checkable
class HasBudget(Protocol, metaclass=Contract):
    """Data that can say how much of it a run used."""

    def budget(self) -> dict[str, Any]:
        """Plain values for `summary.json`, such as the number of frames.

        Three keys have a meaning: "title" names the data, "held_out" says what the splits keep
        apart, such as "people", and "fingerprint" is equal for equal data.
        """


@dataclass(frozen=True)
class Benchmark:
    """The published protocol and scores that a data set belongs to."""

    name: str
    """Such as "AtariARI"."""
    task: str = ""
    """Which of its tasks this is, such as a game. `report` averages over tasks."""
    protocol: str | None = None
    """The `LinearProbe` protocol that gives `probe/...` on this data by default."""
    metric: str = ""
    """The metric that compares with `scores`, when that protocol is not capped."""
    scores: dict[str, float] = field(default_factory=dict)
    """Published values, by the method's name in words, the most telling first."""
    source: str = ""
    caution: str = ""
    """Why the published values may not compare, in a sentence."""
    training_pairs: int | None = None
    """How many pairs the paper trained on."""
    task_kind: str = "task"
    """What tables call a task, such as "game"."""


@runtime_checkable
class HasBenchmark(Protocol, metaclass=Contract):
    """Data that papers report scores on."""

    def benchmark(self) -> Benchmark: ...
