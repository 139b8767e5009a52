"""How the probes and the basis of one data set fare on another."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, cast, get_args

from lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor

from lightning_atlas.callbacks.base.fitted import AS_SAVED, FittedMeasurement, refitted
from lightning_atlas.callbacks.base.of_views import ViewMeasurement
from lightning_atlas.callbacks.base.outcome import Outcome
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.callbacks.linear_probe import LinearProbe
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import Split, as_pair, inputs_of
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.evaluation.eigenbasis import kernel_of
from lightning_atlas.evaluation.loaders import datamodule_of, inputs_and_labels, one_pass
from lightning_atlas.evaluation.probes import FittedProbe
from lightning_atlas.evaluation.readers import READERS
from lightning_atlas.evaluation.spectrum.fit import Basis
from lightning_atlas.evaluation.splits import NUM_PARTS, Splits, loaders_by_split
from lightning_atlas.evaluation.view import View
from lightning_atlas.spectral.adaptation import Align, adapted


class DistributionShift(ViewMeasurement):
    """Scores the trainer's `LinearProbe`s and `KernelPCA`s, as they were fitted, on other data.

    It logs whatever the other data allows, each beside its control and its baseline:

    - from any inputs, `shift/orthonormality_error` of the basis;
    - from pairs, their correlations as `transfer/spectrum/held_out_mean` and so on, and
      `shift/alignment` with a basis that is refitted on them (`refitted/spectrum/...`);
    - from labels, `transfer/probe/...`, and `refitted/probe/...` given all three splits;
    - from both, `adapted/eigenfunction_probe/...`: that probe on `Eigenbasis.adapt`'s functions.

    See docs/reference/shift.md.

    Args:
        train_loader: The other data to refit and adapt on. All the loaders yield `x`,
            `(x, labels)`, `(x1, x2)` or `((x1, x2), labels)`, with the original class numbers.
        val_loader: Its split for tuning refitted probes, which is also scored at validation.
        test_loader: Its split that is scored at the test. It is enough on its own.
        data: A DataModule with pairs or labelled splits, in place of the loaders. If it is of the
            trainer's DataModule's class, it takes over that one's scaling.
        align: How `Eigenbasis.adapt` matches the new functions to the old.
        name: Goes in front of the metrics, to tell several data sets apart.
        at_validation: False measures only at the test.
    """

    def __init__(
        self,
        train_loader: Iterable[Any] | None = None,
        val_loader: Iterable[Any] | None = None,
        test_loader: Iterable[Any] | None = None,
        data: LightningDataModule | None = None,
        align: Align = "rotation",
        name: str | None = None,
        at_validation: bool = True,
    ) -> None:
        loaders = loaders_by_split(train_loader, val_loader, test_loader)
        at_validation = at_validation and (not loaders or "val" in loaders)
        super().__init__(name, loaders, at_validation=at_validation)
        require_choice("align", align, get_args(Align))
        if not (loaders.keys() - {"train"} if data is None else not loaders):
            raise InputError(
                "DistributionShift needs the other data: either `data`, or a test_loader with a "
                "train_loader and a val_loader if you have them."
            )
        self.other, self.align = data, align

    def splits(self, trainer: Trainer) -> Splits:
        self._has_scaling = getattr(self.other, "state_is_data", False)  # Then it keeps its own.
        if self.other is not None:
            if trainer.local_rank == 0:
                self.other.prepare_data()
            trainer.strategy.barrier()
            self.other.setup("fit")  # Refits read its training split.
            self.other.setup("test")
            splits = Splits(self.other)
            self._has_labels = bool(splits.variables)
            return splits
        kinds = {_kind(loader, split) for split, loader in self.loaders.items()}
        if len(kinds) > 1:
            raise InputError(
                "DistributionShift's loaders yield different kinds of batch. Make them all yield "
                "(x, labels), (x1, x2) or ((x1, x2), labels), or use two callbacks."
            )
        has_pairs, self._has_labels = kinds.pop()
        return Splits(None, self.loaders, loaders_have_pairs=has_pairs)

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        has_inputs = self.loaders or self.data.has_pairs
        self._spectra = callbacks_of(trainer, KernelPCA) if has_inputs else []
        self._probes = callbacks_of(trainer, LinearProbe) if self._has_labels else []
        if not (self._probes or self._spectra):
            raise InputError(
                "DistributionShift scores what other callbacks fit on the original data. Add "
                "KernelPCA to the trainer's callbacks, or LinearProbe if there are labels."
            )
        self.baseline = all(source.baseline for source in self._probes or self._spectra)

    def baseline_data(self) -> Splits:
        return (self._probes or self._spectra)[0].data

    def check(self, view: View) -> None:
        super().check(view)
        self._require_one_set_of_labels()

    def _require_one_set_of_labels(self) -> None:
        """A loader's labels have no names, by which each probe could find its own."""
        probed = (probe.data for probe in self._probes if self.loaders and probe.data.variables)
        if not all(one.has_labels_of(other) for one, other in combinations(probed, 2)):
            raise InputError(
                "The LinearProbes have different labelled data, and DistributionShift's loaders "
                "can hold the labels of only one. Give one probe a column for each label, or test "
                "with one probe at a time."
            )

    def assess(self, view: View, split: Split) -> Outcome:
        self._require_one_set_of_labels()
        original = datamodule_of(view.subject.trainer)
        if self.other is not None and type(original) is type(self.other) and not self._has_scaling:
            # With the scaling comes the record of what may not be held out.
            load = getattr(self.other, "load_for_scoring", self.other.load_state_dict)
            load(original.state_dict())
            self._has_scaling = True
        found = Outcome()
        for spectrum in self._spectra:
            found.add(self._of_basis(spectrum, view, split))
        for probe in (probe for probe in self._probes if probe.data.variables):
            found.add(self._of_probes(probe, view, split))
        found.drawings, found.notes = {}, []
        found.warnings = [f"On {self.name or 'the shifted data'}: {w}" for w in found.warnings]
        return Outcome().add(found, self.name)

    def _of_basis(self, source: KernelPCA, view: View, split: Split) -> Outcome:
        if (basis := source.of_run(view.subject)) is None:
            return Outcome()
        if not view.data.has_pairs:
            return source.compare(basis, None, view, split)
        if view.data.has("train"):
            return _as_saved_and_refitted(source, basis, source.fitted(view), view, split)
        # A basis of the scored pairs can show the alignment, but its own scores are not held out.
        stand_in = Splits(None, {"train": self.loaders[split]})
        found = _as_saved_and_refitted(source, basis, None, view, split)
        own = source.fit(View(view.subject, stand_in))
        return found.add(source.compare(basis, own, view, split))

    def _of_probes(self, source: LinearProbe, view: View, split: Split) -> Outcome:
        if (probes := source.of_run(view.subject)) is None:
            return Outcome()
        probes = {kind: probe for kind, probe in probes.items() if not probe.inputs.is_truth}
        there = View(view.subject, view.data.labelled_like(source.data))
        own = source.fitted(there) if there.data.has("train", "val") else None
        found = _as_saved_and_refitted(source, probes, own, there, split)
        has_basis = "eigenfunction_probe" in probes and not view.subject.is_baseline
        if has_basis and view.data.has_pairs and view.data.has("train"):
            moved = {"eigenfunction_probe": self._adapted(probes["eigenfunction_probe"], view)}
            found.add(source.score(moved, there, split), "adapted", "adapted without labels")
        return found

    def _adapted(self, probe: FittedProbe, view: View) -> FittedProbe:
        basis = cast(Basis, probe.inputs.basis)
        count, read = self._spectra[0].num_pairs, READERS[basis.features]
        anchor, positive, _ = (
            x.to(view.maths_device) for x in view.pairs("train", count, NUM_PARTS, read)
        )
        has_kernel = basis.spectrum.landmarks is not None
        kernel = kernel_of(view.module, view.subject.device) if has_kernel else None
        new = Basis(adapted(basis.spectrum, anchor, positive, kernel, self.align), basis.features)
        return replace(probe, inputs=replace(probe.inputs, basis=new))


def _as_saved_and_refitted(
    source: FittedMeasurement[Any], fit: Any, own: Any, view: View, split: Split
) -> Outcome:
    found = Outcome().add(source.score(fit, view, split), "transfer", AS_SAVED)
    found.add(source.compare(fit, own, view, split), origin=AS_SAVED)
    return found if own is None else found.add(refitted(source.score(own, view, split)))


def _kind(loader: Iterable[Any], split: Split) -> tuple[bool, bool]:
    """Whether the batches hold pairs, and whether they hold labels."""
    batch, has_pairs = next(one_pass(loader, split), None), False
    if batch is None:
        raise InputError(f"DistributionShift's {split}_loader is empty. Give it some batches.")
    inputs_of(batch)  # Refuses any other kind.
    with suppress(InputError):
        has_pairs = bool(as_pair(batch))
    if isinstance(batch, Tensor) or len(batch) == 1 or (has_pairs and isinstance(batch[0], Tensor)):
        return has_pairs, False
    inputs_and_labels(batch)
    return has_pairs, True
