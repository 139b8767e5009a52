import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_atlas.commands.predict import predict
from lightning_atlas.commands.prediction_writer import write_predictions
from lightning_atlas.contracts import AtlasView
from lightning_atlas.data.sampling import Batches
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.subject import Subject


class Atlas(nn.Identity):
    def atlas_view(self, inputs):
        return AtlasView(inputs, inputs.softmax(1), inputs[..., None])


@pytest.fixture
def subject(make_trainer):
    return Subject(nn.Identity(), make_trainer())


def test_every_output_is_in_input_order(make_trainer, tmp_path):
    inputs, names = torch.randn(5, 3), ["a", "b", "c", "a/much longer né", "e"]
    batches = [(inputs[:3], names[:3], [7, 8, 9]), (inputs[3:], names[3:], [0, 1])]
    write_predictions(Subject(Atlas(), make_trainer()), batches, tmp_path / "p.npz", nn.Tanh())
    with np.load(tmp_path / "p.npz", allow_pickle=False) as file:
        assert {key: file[key].tolist() for key in file} == {
            "format": 1,
            "embeddings": inputs.tolist(),
            "eigenfunctions": torch.cat([batch[0].tanh() for batch in batches]).tolist(),
            "charts": inputs.argmax(1).tolist(),
            "names": names,
            "rows": [7, 8, 9, 0, 1],
        }
    assert [path.name for path in tmp_path.iterdir()] == ["p.npz"]


def test_memory_does_not_hold_the_result(subject, tmp_path):
    batches = Batches(4000, 50, lambda start, stop: (torch.ones(stop - start, 1000),))
    tracemalloc.start()
    write_predictions(subject, batches, tmp_path / "p.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with np.load(tmp_path / "p.npz") as file:
        assert set(file) == {"format", "embeddings", "rows"}
        assert file["rows"].tolist() == list(range(4000))
        assert peak < file["embeddings"].nbytes / 8


def test_a_failure_keeps_the_earlier_file(subject, tmp_path):
    def batches():
        yield (torch.ones(2, 3),)
        raise KeyboardInterrupt

    (tmp_path / "p.npz").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_predictions(subject, batches(), tmp_path / "p.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_no_inputs_and_too_many_are_refused_at_once(subject, tmp_path):
    with pytest.raises(InputError, match="no inputs"):
        write_predictions(subject, [], tmp_path / "p.npz")
    endless = Batches(10**15, 1, lambda *_: (torch.ones(1, 1000),))
    with pytest.raises(InputError, match=r"Writing p\.npz needs about"):
        write_predictions(subject, endless, tmp_path / "p.npz")


def test_only_the_first_process_writes(tmp_path):
    predict(SimpleNamespace(is_global_zero=False), Atlas(), None, "last.ckpt", tmp_path / "p.npz")
    assert not list(tmp_path.iterdir())
