"""What there is to say of the labels that a score was fitted and scored on."""

from collections.abc import Mapping

from torch import Tensor

from lightning_atlas.contracts import HasBenchmark, Split
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.probing.labels import label_doubts, refuse_unlabelled_marks, unseen_share
from lightning_atlas.results import Result


def label_findings(callback: str, labels: Mapping[Split, Tensor], data: Splits) -> Result:
    """`labels` holds "train" first, and the scored split last."""
    refuse_unlabelled_marks(labels, data.variables, data.ignore_label)
    if not (isinstance(data.datamodule, HasBenchmark) and data.datamodule.benchmark().protocol):
        doubts = label_doubts(labels, data.variables, data.ignore_label)
        return Result(warnings=[f"{callback}: {doubt}" for doubt in doubts])
    *_, split = labels
    share = unseen_share(labels["train"], labels[split], data.ignore_label)
    note = (
        f"{callback}: on average, {share:.1%} of {split} rows have a value with no training rows. "
        "They count as wrong, as the benchmark's protocol has it."
    )
    return Result(notes=[note] if share else [])
