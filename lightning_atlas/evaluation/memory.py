"""What a Trainer's callbacks have computed of the model and its rivals, while it still holds."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from lightning import Trainer
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.evaluation.baseline import baselines_of
from lightning_atlas.evaluation.control import make_control
from lightning_atlas.evaluation.digests import digest_of, weights_digest
from lightning_atlas.evaluation.readers import Reader
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.starts import start_of


@dataclass
class Store:
    """One model's results. A lasting one outlives the call: its key identifies the data."""

    passing: dict[Hashable, Any] = field(default_factory=dict)
    lasting: dict[Hashable, Any] = field(default_factory=dict)


class Memory:
    """Shared by all callbacks of a Trainer. A change of the model empties its store."""

    def __init__(self) -> None:
        self.of_model, self.of_control = Store(), Store()
        self.control_weights = ""
        """`STARTING_WEIGHTS` or `RANDOM_WEIGHTS`."""
        self.sought_start = False
        """Whether this call has searched the Trainer's checkpoints for the starting weights."""
        self._control: nn.Module | None = None
        self._example: tuple[Reader, Tensor] | None = None
        self._weights: object = None
        self._example_outputs = ""
        self._control_origin: object = None
        self._baselines: dict[Hashable, list[Subject]] = {}
        self._of_baselines: dict[str, Store] = {}

    def store(self, subject: Subject) -> Store:
        if subject.is_baseline:
            return self._of_baselines.setdefault(str(subject.module.digest), Store())
        return self.of_control if subject.is_control else self.of_model

    def start_call(self) -> None:
        self._baselines, self.sought_start = {}, False
        for store in (self.of_model, self.of_control, *self._of_baselines.values()):
            store.passing = {}

    def baselines(self, trainer: Trainer, data: Splits) -> list[Subject]:
        """The candidates for this data. They count as controls, and get the inputs as they are."""
        key = data.key, data.ignore_label
        if key not in self._baselines:
            with seeded(run_seed()):
                found = baselines_of(data)
            self._baselines[key] = [Subject(own, trainer, True, Tensor.cpu, True) for own in found]
        return self._baselines[key]

    @contextmanager
    def following(self, subject: Subject) -> Iterator[None]:
        """Forget what no longer holds for `subject`, and note afterwards what was measured."""
        if subject.is_control:
            yield
            return
        weights = run_seed(), id(subject.module), weights_digest(subject.module)
        is_same = weights == self._weights and self._outputs(subject) == self._example_outputs
        if not all(distributed.gather_objects(is_same)):
            self.of_model, self._example, self._weights = Store(), None, None
        yield
        self._example = self._example or subject.example
        self._weights, self._example_outputs = weights, self._outputs(subject)

    @contextmanager
    def control_of(self, subject: Subject) -> Iterator[Subject]:
        """The control, on the device. It stays on the CPU between measurements."""
        module = subject.module
        layout = [(name, value.shape, value.dtype) for name, value in module.named_parameters()]
        seeds = run_seed(), getattr(module, "init_seed", None)
        origin = id(module), start_of(module), seeds, layout
        if self._control is None or origin != self._control_origin:
            self._control, self.control_weights = make_control(module)
            self._control_origin, self.of_control = origin, Store()
        try:
            with seeded(run_seed()):
                control = self._control.to(subject.device).eval()
                yield Subject(control, subject.trainer, True, subject.prepare)
        finally:
            self._control.cpu()

    def _outputs(self, subject: Subject) -> str:
        """They show a change of settings, such as the precision, that the weights do not."""
        if self._example is None:
            return ""
        read, inputs = self._example
        return digest_of([subject.call(read(subject.module), inputs.clone())])


_memories: WeakKeyDictionary[Trainer, Memory] = WeakKeyDictionary()


def memory_of(trainer: Trainer) -> Memory:
    return _memories.setdefault(trainer, Memory())


def forget(trainer: Trainer) -> None:
    _memories.pop(trainer, None)
