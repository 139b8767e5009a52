"""What a measurement finds. Each score says how to read it, so no table needs to know its name."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from lightning_atlas.contracts import Contract, Split

Row = dict[str, Any]
"""One line of a table, in plain values."""

CONTROL, BASELINE = "untrained", "baseline"
"""What a model's scores are set against. Their metrics and columns start with these names."""
STARTING_WEIGHTS, RANDOM_WEIGHTS = "starting weights", "random weights"


@dataclass(frozen=True)
class Difference:
    """The uncertainty of a score minus its control's, over the held-out data."""

    error: float | None
    """The standard error. None when there are too few units to estimate it."""
    unit: str
    """What was taken as independent, such as "episodes"."""
    count: int
    """How many such units there are. Student's t has one degree of freedom less."""
    by_chance: float = 0.0
    """The difference that is left if both models' guesses are shuffled.

    Without any information, F1 rises as guesses spread over more classes, and accuracy as they
    gather on the commonest. R² rises as their mean happens to be nearer the labels'."""


@dataclass(frozen=True)
class Score:
    """One metric, beside its control and its baseline."""

    value: float
    meaning: str = ""
    """One sentence for a reader who does not know the metric."""
    higher_is_better: bool | None = None
    """None for a description, which gets no verdict."""
    headline: int | None = None
    """Its place in the closing table, lowest first. None leaves it to the report."""
    control: float | None = None
    """The control's value, which is logged as `untrained/<name>`."""
    difference: Difference | None = None
    origin: str = ""
    """On other data than the run trained on: "as saved", "adapted without labels" or "refitted"."""
    follows_benchmark: bool = False
    """Whether it is the data's benchmark metric, uncapped, so it may stand by published ones."""
    baseline: float | None = None
    """The value without any network, which is logged as `baseline/<name>`."""
    baseline_difference: Difference | None = None

    def rivals(self) -> dict[str, tuple[float, Difference | None]]:
        """The control's and the baseline's values, if it has them, each with its `Difference`."""
        both = {
            CONTROL: (self.control, self.difference),
            BASELINE: (self.baseline, self.baseline_difference),
        }
        return {name: (value, gap) for name, (value, gap) in both.items() if value is not None}


@dataclass
class Result:
    """All that one measurement found on one split."""

    scores: dict[str, Score] = field(default_factory=dict)
    """By metric name, without `val/` or `test/` in front."""
    tables: dict[str, list[Row]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Reasons to distrust the scores, each with its cure."""
    captions: dict[str, str] = field(default_factory=dict)
    """How to read each figure, by its name in `figures/`."""
    control: str = ""
    """What the control has: `STARTING_WEIGHTS` or `RANDOM_WEIGHTS`. Empty without a control."""


@runtime_checkable
class HasResults(Protocol, metaclass=Contract):
    """A callback whose results go into the run's record."""

    results: dict[Split, Result]
    """The latest for each split that the Trainer's current call has measured."""
