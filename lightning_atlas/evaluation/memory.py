"""What a Trainer's callbacks have computed of the model and its rivals, while it still holds."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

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

_ATTRIBUTE = "_atlas_memory"


@dataclass
class Store:
    """One model's results. A lasting one outlives the call: its key identifies the data."""

    passing: dict[Hashable, Any] = field(default_factory=dict)
    lasting: dict[Hashable, Any] = field(default_factory=dict)
    origin: object = None
    """What identifies the weights."""
    example: tuple[Reader, Tensor] | None = None
    outputs: str = ""
    """Those of `example`. They show a change of settings, such as the precision or a flag."""

    @contextmanager
    def following(self, subject: Subject, origin: object) -> Iterator[None]:
        is_same = origin == self.origin and self._outputs(subject) == self.outputs
        if not all(distributed.gather_objects(is_same)):
            self.passing, self.lasting, self.origin, self.example = {}, {}, None, None
        yield
        if self.example is None:
            self.example = subject.example
            self.origin, self.outputs = origin, self._outputs(subject)

    def _outputs(self, subject: Subject) -> str:
        if self.example is None:
            return ""
        read, inputs = self.example
        with seeded(run_seed()):
            return digest_of([subject.call(read(subject.module), inputs.clone())])


class Memory:
    """Shared by all callbacks of a Trainer. A change of the model empties its store."""

    def __init__(self) -> None:
        self.of_model, self.of_control = Store(), Store()
        self.control_weights = ""
        """`STARTING_WEIGHTS` or `RANDOM_WEIGHTS`."""
        self.sought_start = False
        """Whether this call has searched for the starting weights."""
        self._control: nn.Module | None = None
        self._baselines: dict[Hashable, list[Subject]] = {}
        self._of_baselines: dict[str, Store] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()  # A copy of the Trainer has another model.

    def store(self, subject: Subject) -> Store:
        if subject.is_baseline:
            return self._of_baselines.setdefault(str(subject.module.digest), Store())
        return self.of_control if subject.is_control else self.of_model

    def start_call(self) -> None:
        """The control is made anew, since the user may have changed the module's settings."""
        self._baselines, self._control, self.sought_start = {}, None, False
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

    def following(self, subject: Subject) -> AbstractContextManager[None]:
        """Forget what no longer holds for the model, and note afterwards what was measured."""
        if subject.is_control:
            return nullcontext()
        weights = run_seed(), id(subject.module), weights_digest(subject.module)
        return self.of_model.following(subject, weights)

    @contextmanager
    def control_of(self, subject: Subject) -> Iterator[Subject]:
        """The control, on the device. It stays on the CPU between measurements."""
        module = subject.module
        layout = [(name, value.shape, value.dtype) for name, value in module.named_parameters()]
        seeds = run_seed(), getattr(module, "init_seed", None)
        origin = id(module), start_of(module), seeds, layout
        if self._control is None or origin != self.of_control.origin:
            self._control, self.control_weights = make_control(module)
        self._control.to(subject.device).eval()
        control = subject.with_control(self._control)
        try:
            with self.of_control.following(control, origin), seeded(run_seed()):
                yield control
        finally:
            control.module.cpu()


def memory_of(trainer: Trainer) -> Memory:
    """The Trainer holds it. It refers to the Trainer, so a weak dictionary would keep both."""
    return vars(trainer).setdefault(_ATTRIBUTE, Memory())


def forget(trainer: Trainer) -> None:
    vars(trainer).pop(_ATTRIBUTE, None)
