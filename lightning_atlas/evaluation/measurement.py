"""What all measuring callbacks share: when they run, their control, and where results go."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lightning import Callback, LightningModule, Trainer

from lightning_atlas.contracts import Split
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.evaluation.cache import Cache
from lightning_atlas.evaluation.ddp_spawn_metrics import fit_metrics_into_pipe
from lightning_atlas.evaluation.frozen_model import Subject, held_still, untrained
from lightning_atlas.reporting.findings import Findings, save_figure
from lightning_atlas.reporting.loggers import log_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metrics = dict[str, float]
T = TypeVar("T")


class Measurement(Callback, ABC):
    """Measures a module at every validation and on the test split. A subclass defines `measure`.

    Every process runs `measure`, and must return the same numbers.
    """

    def __init__(self) -> None:
        self.findings = Findings()
        self.folder: Path | None = None
        """The run's folder, on the one process that writes files. None on the others."""
        self._result_cache = Cache()
        self._warned: set[str] = set()

    @abstractmethod
    def measure(self, subject: Subject, split: Split) -> Metrics:
        """Metrics by name, without the `val/` or `test/` in front."""

    def control(self, subject: Subject, split: Split, measure: Callable[[Subject], Any]) -> Any:
        """`measure(untrained control)`. The control never changes, so it runs once a split."""
        if ("control", split) not in self._result_cache:
            with untrained(subject) as control:
                self._result_cache["control", split] = measure(control)
        return self._result_cache["control", split]

    def warn(self, message: str) -> None:
        """Record a reason to distrust this measurement, and show it once."""
        self.findings.warnings.append(message)
        self._show_once(message, message)

    def draw(self, trainer: Trainer, name: str, make: Callable[[], "Figure"]) -> None:
        """Save `make()` as `figures/<name>.png`. It runs on one process, so use no collectives."""
        if self.folder is not None:
            log_figure(trainer, save_figure(make(), self.folder, name))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        log_dir = trainer.log_dir or trainer.default_root_dir  # A collective: call it on all ranks.
        self.folder = Path(log_dir) if trainer.is_global_zero else None
        self._result_cache.start_stage()
        # Compare names, since `pytorch_lightning` defines a separate LightningModule class.
        step = getattr(pl_module.validation_step, "__qualname__", None)
        if stage == "fit" and step == "LightningModule.validation_step":
            self.warn(
                f"{type(self).__name__} measures at validation, and {type(pl_module).__name__} "
                "has no validation_step. Add an empty one, and pass a validation loader."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        fit_metrics_into_pipe(trainer, stage)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._run(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run(trainer, pl_module, "test")

    def _show_once(self, kind: str, message: str) -> None:
        if self.folder is not None and kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, AtlasWarning, stacklevel=3)

    def _run(self, trainer: Trainer, module: LightningModule, split: Split) -> None:
        self.findings = Findings()
        with held_still(module, trainer) as subject:
            metrics = self.measure(subject, split)
        for name, value in metrics.items():
            # All processes hold the same value. Reduce with max, because a mean would round it.
            module.log(f"{split}/{name}", float(value), sync_dist=True, reduce_fx="max")


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    return [found for found in getattr(trainer, "callbacks", []) if isinstance(found, kind)]


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
