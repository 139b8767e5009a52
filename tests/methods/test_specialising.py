import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks import AtlasMonitor
from lightning_atlas.cli import main
from lightning_atlas.commands.check_ddp.cases import CASES, INPUT_SHAPE
from lightning_atlas.data import ManifoldsDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import SimCLR, SimCLRUA
from lightning_atlas.methods.base.atlas_options import pieces_term
from lightning_atlas.networks.atlas import SpecialisedAtlasHead
from lightning_atlas.probing.atlas_statistics import adjusted_rand_index
from lightning_atlas.runs.record import RUN_KEY
from lightning_atlas.runs.resume import Origin
from lightning_atlas.storage import load_tensors

pytestmark = pytest.mark.usefixtures("unsaved_figures")


def labelled(data, split="test"):
    return map(torch.cat, zip(*data.labelled_batches(split), strict=True))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2)), min_size=1, max_size=30))
def test_the_rand_index_is_scikit_learns(groups):
    left, right = torch.tensor(groups).T
    assert adjusted_rand_index(left, right) == pytest.approx(adjusted_rand_score(left, right))


def test_the_recipe_finds_pieces_that_k_means_does_not(tmp_path):
    flags = ["--trainer.accelerator=cpu", f"--trainer.default_root_dir={tmp_path}"]
    assert main(["fit", "--config=manifolds.yaml", *flags, "--run_name=run"]) == 0
    metrics = json.loads((tmp_path / "run/summary.json").read_text())["metrics"]
    inputs, labels = labelled(ManifoldsDataModule(seed=0))
    model = SimCLRUA.load_from_checkpoint(tmp_path / "run/checkpoints/last.ckpt").cpu()
    found = adjusted_rand_score(model.atlas_view(inputs).membership.argmax(1), labels[:, 0])
    assert metrics["test/atlas/adjusted_rand_index"] == pytest.approx(found)
    assert found >= 0.9
    assert metrics["test/untrained/atlas/adjusted_rand_index"] < 0.3
    assert adjusted_rand_score(KMeans(4, random_state=0).fit_predict(inputs), labels[:, 0]) < 0.3


def test_the_pieces_term_is_least_at_the_indicators():
    """Unequal pieces too: K⁺ is 1/p within a piece of share p, and the minimum is −n."""
    shares = torch.tensor([0.5, 0.3, 0.2])
    pieces = torch.eye(3).repeat_interleave((1000 * shares).round().long(), dim=0)
    head = SpecialisedAtlasHead(3, 3, 1)
    optimizer = torch.optim.Adam(head.gate.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        pieces_term(head, pieces, pieces).backward()
        optimizer.step()
    assert pieces_term(head, pieces, pieces).item() == pytest.approx(-3, abs=0.02)
    gates = head.gate(torch.eye(3)).detach()
    torch.testing.assert_close(gates @ gates.T, torch.diag(1 / shares), atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["DIMUA, specialised", "SimCLRUA, specialised"])
def test_a_chart_learns_from_its_own_inputs_alone(name, make_trainer):
    model = CASES[name]()
    with torch.no_grad():  # The largest square, and not the largest value.
        model.head.gate.bias.copy_(torch.tensor([0, -5, 0]))
        model.head.gate.weight.zero_()
    views = torch.rand(2, 8, *INPUT_SHAPE)
    view, before = model.atlas_view(views[0]), model.head.weight.detach().clone()
    assert view.membership[:, 1].min() > 0.99
    torch.testing.assert_close(model(views[0]), view.charts[:, 1])
    make_trainer(max_steps=1, limit_val_batches=0).fit(model, DataLoader(TensorDataset(*views), 8))
    assert (model.head.weight != before).flatten(1).any(1).tolist() == [False, True, False]


def test_a_checkpoint_from_before_the_option_is_not_taken_for_a_specialised_one(tmp_path):
    def config(**arguments):
        return {"model": {"class_path": "lightning_atlas.methods.DIMUA", "init_args": arguments}}

    checkpoint = load_tensors(
        Path(__file__).parents[1] / "formats/format_1/run/checkpoints/last.ckpt"
    )
    checkpoint[RUN_KEY]["settings"] = config()
    torch.save(checkpoint, tmp_path / "old.ckpt")
    origin = Origin(tmp_path / "old.ckpt")
    assert origin.require_same_model(config(specialise=False)) == []
    with pytest.raises(InputError, match=r"model\.specialise = false, not true"):
        origin.require_same_model(config(specialise=True))


@pytest.mark.parametrize(
    ("kind", "label", "message"),
    [(SimCLRUA, "peice", "Did you mean 'piece'"), (SimCLR, "piece", "needs a model with charts")],
)
def test_a_label_that_cannot_be_compared_is_refused(kind, label, message, make_trainer):
    trainer = make_trainer(max_steps=1, callbacks=AtlasMonitor(label=label))
    with pytest.raises(InputError, match=message):
        trainer.fit(kind(input_shape=[32]), ManifoldsDataModule())
