"""What KernelPCA says of its functions and the labels."""

import json

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline

from lightning_atlas.callbacks import KernelPCA, LinearProbe, RunReport
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.contracts import Variable
from lightning_atlas.data import RegionsDataModule
from lightning_atlas.errors import AtlasWarning
from tests.callbacks.rings import CHAIN, SIZE, VIEWS, KernelTable, Ring, Table, draw_pairs

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")

# Features whose variance lies in other directions than the slow ones.
MIXED = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0)) * 0.9 ** torch.arange(
    36
)


@pytest.fixture(autouse=True)
def _skip_slow_drawing(monkeypatch, request):
    if "report" not in request.node.name:
        monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)


class LabelledRing(Ring):
    """The labels are a view's third of the ring, and the chain's third eigenfunction."""

    names = "third", "f_3"

    def __init__(self):
        super().__init__()
        self.splits = {}
        for seed, (split, count) in enumerate({"train": 1500, "val": 300, "test": 700}.items()):
            generator = torch.Generator().manual_seed(seed)
            views = torch.multinomial(CHAIN.p_a, count, replacement=True, generator=generator)
            labels = torch.stack([views // 12, CHAIN.eigenfunctions[views, 2]], dim=1)
            self.splits[split] = VIEWS[views], labels

    def label_variables(self):
        return [Variable(self.names[0]), Variable(self.names[1], task="regression")]

    def labelled_batches(self, split):
        return list(zip(*(rows.split(256) for rows in self.splits[split]), strict=True))


def spectrum(num_components=6, **options):
    sizes = {"num_pairs": 6000, "num_held_out_pairs": 3000}
    return KernelPCA(num_components=num_components, **sizes | options)


def measure(make_trainer, model, data, *callbacks):
    return make_trainer(callbacks=list(callbacks)).test(model, data, verbose=False)[0]


def test_each_label_is_traced_to_its_function_and_pca_matches_scikit_learn(make_trainer):
    pca, data = spectrum(), LabelledRing()
    metrics = measure(make_trainer, Table(MIXED), data, pca)
    rows = pca.findings.tables["spectrum_labels"]
    explained = {row["component"]: row["explained"] for row in rows if row["label"] == "f_3"}
    assert list(explained) == [2, 3, 4, 5, 6]
    assert explained[2] + explained[3] > 0.95  # Their eigenvalues are nearly equal.
    assert metrics["test/spectrum/curve/eigenfunctions_02/r2"] > 0.99
    assert metrics["test/spectrum/curve/principal_components_02/r2"] < 0.5
    assert metrics["test/spectrum/curve/random_projections_02/r2"] < 0.5

    train, test = (
        (x.flatten(1) @ MIXED, y[:, 0]) for x, y in map(data.splits.get, ("train", "test"))
    )
    curve = [row for row in pca.findings.tables["spectrum_curve"] if row["score"] == "accuracy"]
    assert [row["functions"] for row in curve] == [0, 1, 2, 4, 5]
    assert curve[0]["eigenfunctions"] == pytest.approx(np.mean(test[1].numpy() == 2))
    for row in curve[1:]:
        peer = make_pipeline(PCA(row["functions"]), LinearDiscriminantAnalysis(solver="lsqr"))
        assert row["principal_components"] == pytest.approx(peer.fit(*train).score(*test))
        name = f"untrained/spectrum/curve/eigenfunctions_{row['functions']:02}/accuracy"
        assert metrics[f"test/{name}"] == pytest.approx(row["untrained_eigenfunctions"])


class LabelledRegions(RegionsDataModule):
    """Each cell occurs in proportion to p(a), so a mean over rows is an exact expectation."""

    sizes, epsilon = (1, 2, 4), 0.1

    def label_variables(self):
        return [Variable(f"worst_{d}", task="regression") for d in self.sizes]

    def labelled_batches(self, split):
        inputs, p_a = self.grid_inputs()
        counts = p_a.flatten() / p_a[p_a > 0].min() * 4
        assert counts.allclose(counts.round())
        cells = torch.repeat_interleave(counts.round().long())
        targets = [self.chain.worst_target(d + 1, self.epsilon) for d in self.sizes]
        return [(inputs[cells], torch.stack(targets, dim=1)[cells])]


class ExactKernel(KernelTable):
    """Its kernel is the toy task's K⁺."""

    def forward(self, inputs):
        return self.lookup((inputs[:, :6, None] * inputs[:, None, 6:]).flatten(1))


def test_theorem_4_1_on_the_toy_task(make_trainer, tmp_path):
    rectangles = [
        [0, 2, 0, 4],
        [1, 3, 2, 6],
        [2, 4, 0, 4],
        [3, 5, 3, 7],
        [4, 6, 1, 5],
        [0, 4, 5, 7],
    ]
    layout = tmp_path / "layout.json"
    layout.write_text(json.dumps({"grid_size": [6, 7], "rectangles": rectangles}))
    data, pca = LabelledRegions(layout), spectrum(solver="exact")
    measure(make_trainer, ExactKernel(data.chain.feature_map.nan_to_num()), data, pca)
    curve = {
        (r["label"], r["functions"]): r for r in pca.findings.tables["spectrum_curve_by_label"]
    }
    for d in data.sizes:
        variance = float(data.chain.p_a @ data.chain.worst_target(d + 1, data.epsilon).square())
        error = {
            size: variance * (1 - curve[f"worst_{d}", size]["eigenfunctions"]) for size in (d, 5)
        }
        minimax = data.epsilon / (2 * (1 - float(data.chain.eigenvalues[d + 1])))
        assert error == pytest.approx({d: minimax, 5: 0}, abs=1e-6)
    for row in pca.findings.tables["spectrum_labels"]:  # The worst target is the next function.
        is_next = row["label"] == f"worst_{row['component'] - 2}"
        assert row["explained"] == pytest.approx(float(is_next), abs=1e-6)


def test_only_the_last_measurement_reads_labels_and_each_input_is_encoded_once(make_trainer):
    def encoded(data):
        Table.encoded, model, logged = 0, Table(MIXED), []
        model.on_validation_end = lambda: logged.append(set(trainer.callback_metrics))
        trainer = make_trainer(callbacks=spectrum(), max_epochs=2)
        trainer.fit(model, data)
        metrics = trainer.test(model, data, verbose=False)[0]
        return Table.encoded, logged, metrics

    count, (first, last), metrics = encoded(LabelledRing())
    plain_count, (plain, _), plain_metrics = encoded(Ring())
    assert first == plain
    assert "val/spectrum/curve/eigenfunctions_04/r2" in last
    assert {name: v for name, v in metrics.items() if "/curve/" not in name} == plain_metrics
    fingerprints = 100  # A few inputs tell whether the model has changed.
    assert 0 <= count - plain_count - 2 * (1500 + 300 + 700) < fingerprints


def test_a_probes_features_are_reused_while_the_model_is_the_same(make_trainer):
    def encoded(data, *callbacks):
        Table.encoded = 0
        return measure(make_trainer, Table(MIXED), data, *callbacks), Table.encoded

    def probe():
        return LinearProbe(["whitened"], 1)

    alone, by_spectrum = encoded(LabelledRing(), spectrum(num_pairs=1200))
    by_probe = encoded(LabelledRing(), probe())[1]
    together, by_both = encoded(LabelledRing(), probe(), spectrum(num_pairs=1200))
    assert {name: together[name] for name in alone} == pytest.approx(alone)
    checks = 100  # A few inputs tell whether the model has changed.
    assert by_both == pytest.approx(by_spectrum + by_probe - 2 * (1200 + 700), abs=checks)

    # The spectrum comes first here, so it finds the features of the earlier weights.
    model, data, callbacks = Table(MIXED.flip(0)), LabelledRing(), [spectrum(), probe()]
    measure(make_trainer, model, data, *callbacks)
    model.load_state_dict(Table(MIXED).state_dict())
    metrics = measure(make_trainer, model, data, *callbacks)
    assert metrics["test/spectrum/curve/eigenfunctions_02/r2"] > 0.99


def test_a_probes_loaders_are_sampled_among_their_labelled_rows(make_trainer):
    def run(padding):
        own = {}
        for split, (inputs, labels) in LabelledRing().splits.items():
            inputs = torch.cat([inputs[:1].repeat(padding, 1, 1, 1), inputs])
            classes = torch.cat([torch.full([padding], -1), labels[:, 0].long()])
            own[f"{split}_loader"] = list(zip(inputs.split(100), classes.split(100), strict=True))
        pairs = {"train_loader": draw_pairs(1200, 0), "test_loader": draw_pairs(3000, 1)}
        pca = spectrum(3, num_pairs=1200, **pairs)
        probe = LinearProbe(["whitened"], 1, ignore_label=-1, **own)
        make_trainer(callbacks=[pca, probe]).test(
            Table(MIXED), Ring().test_dataloader(), verbose=False
        )
        return pca.findings

    padded = run(5000)
    assert "1,200 training rows and 700 held-out rows" in " ".join(padded.notes)
    assert padded.tables["spectrum_curve"] == run(0).tables["spectrum_curve"]


@pytest.mark.parametrize(("mark", "message"), [(torch.nan, "not all finite"), (-1, "ignore_label")])
def test_faulty_labels_give_a_warning_and_leave_the_spectrum(make_trainer, mark, message):
    data = LabelledRing()
    data.splits["train"][1][::2, 0] = mark
    with pytest.warns(AtlasWarning, match=message):
        metrics = measure(make_trainer, Table(MIXED), data, spectrum())
    assert metrics["test/spectrum/eigenvalue_01"] == 1


def test_the_report_shows_it_all(make_trainer, tmp_path):
    data = LabelledRing()
    data.names = "<b>third</b>", r"$\f_3$"
    measure(make_trainer, KernelTable(), data, spectrum(num_landmarks=128), RunReport())
    page = (tmp_path / "report.html").read_text()
    section = page[page.index("<h2>KernelPCA") :].partition("</section>")[0]
    assert section.count("<img") == 6
    assert "&lt;b&gt;third" in section
    tables = json.loads((tmp_path / "summary.json").read_text())["tables"]
    assert {"spectrum_labels", "spectrum_curve", "spectrum_curve_by_label"} <= set(tables)
