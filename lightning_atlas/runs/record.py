"""A run's record: the experiment, its seed, its data, its results and every warning.

`RunReport` fills it, under the command line as under any Trainer. It is stored in `summary.json`
and in each checkpoint, and tables and reports only read it.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_atlas.contracts import Benchmark, Split
from lightning_atlas.plain_values import without_numpy
from lightning_atlas.results import Result, Score
from lightning_atlas.runs.provenance import UNKNOWN_DATA, Stage, Training

RECORD_FORMAT = 2
SUMMARY_NAME, REPORT_NAME = "summary.json", "report.html"
RUN_KEY = "lightning_atlas_run"
"""Where a checkpoint holds the record."""
OWN_METRICS, OWN_HEADLINE = "module", 1000
RUNNING_LOSS = "running_val/loss"


@dataclass
class Budget:
    """What the weights have had. None is unknown."""

    steps: int | None = None
    global_batch_size: int | None = None
    training_seconds: float | None = None
    seconds: float = 0.0


@dataclass
class RunRecord:
    """All that is known about a run."""

    recipe: str = ""
    """The recipe, the name given to `RunReport`, or the module's class."""
    commands: list[str] = field(default_factory=list)
    """Those that trained and scored the weights, in order. Empty under a user's Trainer."""
    overrides: list[str] = field(default_factory=list)
    """The overlays and the `key=value` flags by which the commands changed the experiment."""
    config: dict[str, Any] = field(default_factory=dict)
    """Every setting, laid out as in `config.yaml`."""
    seed: int | None = None
    """The seed of scoring. `training` has that of the weights."""
    method: str = ""
    model: dict[str, Any] = field(default_factory=dict)
    """The module's hyperparameters."""
    weights: str | None = None
    """A digest of the weights that were scored."""
    checkpoint: str | None = None
    """Their file, relative to the run's folder if it is in there."""
    training: Training = field(default_factory=Training)
    budget: Budget = field(default_factory=Budget)
    data_module: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    """What the DataModule's `budget()` gave. Any key may be missing."""
    benchmark: Benchmark | None = None
    scored_on: Stage = field(default_factory=Stage)
    results: dict[Split, dict[str, Result]] = field(default_factory=dict)
    """By split and measurement. What the module itself logged comes last, as `OWN_METRICS`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The last finite value of everything that was logged, under its logged name."""
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    """By step: the `train/` metrics, and validation's headline scores with their controls."""
    run_notes: list[str] = field(default_factory=list)
    run_warnings: list[str] = field(default_factory=list)
    """Those of the data, the module and the Trainer. A measurement's are in its result."""
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    @property
    def split(self) -> Split:
        """The split that a table shows."""
        return "test" if "test" in self.results else "val"

    @property
    def measurements(self) -> dict[str, Result]:
        """The results of `split`."""
        return self.results.get(self.split, {})

    def scores(self, split: Split | None = None) -> dict[str, Score]:
        """Those of all measurements, on the split that a table shows unless one is named."""
        results = self.results.get(split or self.split, {}).values()
        return {name: score for result in results for name, score in result.scores.items()}

    @property
    def notes(self) -> list[str]:
        measured = [text for result in self.measurements.values() for text in result.notes]
        return list(dict.fromkeys(self.run_notes + measured))

    @property
    def warnings(self) -> list[str]:
        """Every warning, those about the validation scores too."""
        results = [result for found in self.results.values() for result in found.values()]
        measured = [text for result in results for text in result.warnings]
        return list(dict.fromkeys(self.run_warnings + measured))

    @property
    def training_seed(self) -> int | None:
        return self.training.seed if self.training.stages else self.seed

    @property
    def trained_on(self) -> str | None:
        """The training data in words, or None if that is just the scored data."""
        return self.training.data_other_than(self.scored_on)

    @property
    def ended_on_other_data(self) -> bool:
        """Whether training is known to have ended on other data than the scored."""
        others = [stage.other_data(self.scored_on) for stage in self.training.stages[-1:]]
        return any(name not in (None, UNKNOWN_DATA) for name in others)

    @property
    def is_transferred(self) -> bool:
        """Whether it was trained on another task or data set, so published scores don't apply."""
        return any(stage.data != self.scored_on.data for stage in self.training.stages)

    def carry_on(self, trains: bool) -> None:
        """Make it that of a new run on these weights. Only training keeps scores and time."""
        if not trains or "test" in self.results:
            self.results, self.metrics = {}, {}
        if trains:
            self.checkpoint = None
        else:
            self.budget.seconds = 0.0

    def stored(self) -> dict[str, Any]:
        """The record as plain data, with the keys that programs read from `summary.json`."""
        errors = {
            f"{split}/{name}": asdict(score.difference)
            for split in self.results
            for name, score in self.scores(split).items()
            if score.difference
        }
        derived = {
            "command": self.commands[-1] if self.commands else "",
            "earlier_commands": self.commands[:-1],
            "notes": self.notes,
            "warnings": self.warnings,
            "tables": {
                k: v for found in self.measurements.values() for k, v in found.tables.items()
            },
            "difference_errors": errors,
        }
        content = without_numpy({"format": RECORD_FORMAT} | asdict(self) | derived)
        text = json.dumps(content, default=str)
        return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity.
