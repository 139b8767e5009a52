"""The base classes leave everyday private names to their users' subclasses."""

from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.methods import VICReg


class Remembering(RegionsDataModule):
    def setup(self, stage):
        self._stage, self._history = stage, []


class Halves(Measurement):
    def _split(self, rows):
        return rows.chunk(2)

    def measure(self, subject, split):
        pairs = subject.trainer.datamodule.pair_batches(split, 8)[0]
        return {"rows": len(self._split(subject.features(pairs.anchor))[0])}


def test_subclasses_may_use_everyday_names(make_trainer):
    trainer = make_trainer(max_steps=1, val_check_interval=1, limit_val_batches=1)
    trainer.callbacks.append(Halves())
    trainer.fit(VICReg(), Remembering())
    assert trainer.callback_metrics["val/rows"] == 4


def test_each_call_of_control_gets_its_own_result_and_runs_once(make_trainer):
    calls = []

    class Powers(Measurement):
        def measure(self, subject, split):
            def power(n):
                return self.control(subject, split, lambda _: calls.append(n) or 2.0**n)

            return {f"power_{n}": power(n) for n in (1, 2)}

    trainer = make_trainer(max_steps=3, val_check_interval=1, limit_val_batches=1)
    trainer.callbacks.append(Powers())
    trainer.fit(VICReg(), Remembering())
    assert [trainer.callback_metrics[f"val/power_{n}"] for n in (1, 2)] == [2, 4]
    assert calls == [1, 2, 1, 2]  # The last measurement may add costly extras.
