import pytest
import torch

from lightning_atlas.callbacks import LinearProbe, RunReport
from lightning_atlas.errors import InputError
from tests.callbacks.strangers import Labelled, Transparent


class Subjects(Labelled):
    """Every fourth row is of a subject whose classes are wrong outside the training split."""

    def __init__(self):
        super().__init__()
        for split in ("val", "test"):
            labels = self.splits[split][1]
            labels[::4, 0] = (labels[::4, 0] + 1) % 3

    def label_groups(self, split):
        return ["good" if row % 4 else "<odd>" for row in range(len(self.splits[split][0]))]


def test_each_group_gets_its_scores_beside_the_controls(make_trainer, tmp_path):
    data, probe = Subjects(), LinearProbe("whitened", max_epochs=4)
    trainer = make_trainer(callbacks=[probe, RunReport()])
    (metrics,) = trainer.test(Transparent(), data, verbose=False)
    odd, good = probe.findings.tables["probe_by_group"]
    assert (odd["group"], odd["rows"], good["group"], good["rows"]) == ("<odd>", 32, "good", 95)
    assert odd["whitened_probe/accuracy"] < 0.2
    assert good["whitened_probe/accuracy"] > 0.8
    for name in ("whitened_probe/accuracy", "untrained/whitened_probe/accuracy"):
        assert (32 * odd[name] + 95 * good[name]) / 127 == pytest.approx(metrics[f"test/{name}"])
    commonest = data.splits["train"][1][:, 0].mode().values
    guessed = (data.splits["test"][1][::4, 0] == commonest).float().mean()
    assert odd["majority/accuracy"] == pytest.approx(float(guessed))
    assert "&lt;odd&gt;" in (tmp_path / "report.html").read_text()


def test_a_group_without_labels_is_listed_with_no_scores(make_trainer):
    data, probe = Subjects(), LinearProbe("whitened", max_epochs=2, ignore_label=-1)
    data.splits["val"][1][::4] = torch.tensor(-1.0)
    make_trainer(callbacks=probe).validate(Transparent(), data, verbose=False)
    odd, good = probe.findings.tables["probe_by_group"]
    assert odd == {"group": "<odd>", "rows": 26}
    assert good["whitened_probe/r2"] > 0.99


def test_groups_must_match_the_rows(make_trainer):
    data = Subjects()
    data.label_groups = lambda split: ["one"] * 5
    with pytest.raises(InputError, match="5 entries for the 101 labelled rows"):
        make_trainer(callbacks=LinearProbe("whitened", 1)).validate(Transparent(), data)
