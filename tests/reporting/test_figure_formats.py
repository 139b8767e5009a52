from xml.etree import ElementTree

import pytest

from lightning_atlas.callbacks import RunReport
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.cli import main
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.experiment_keys import is_incidental
from lightning_atlas.reporting.style import new_figure
from tests.callbacks.strangers import Stranger, pairs


class Draws(Measurement):
    def measure(self, subject, split):
        figure, axes = new_figure(size=(2, 1))
        axes.set_title("a <title>")
        self.draw(subject.trainer, "drawn", lambda: figure)
        return {}


def test_a_callbacks_svg_keeps_its_text(make_trainer, tmp_path):
    trainer = make_trainer(callbacks=[Draws(), RunReport(figure_format="svg")])
    trainer.test(Stranger(), pairs(), verbose=False)
    assert {path.name for path in tmp_path.glob("figures/*")} == {"drawn.png", "drawn.svg"}
    texts = ElementTree.parse(tmp_path / "figures" / "drawn.svg").findall(".//{*}text")
    assert "a <title>" in [element.text for element in texts]
    with pytest.raises(InputError, match="figure_format cannot be 'eps'"):
        RunReport(figure_format="eps")


def test_the_command_saves_a_pdf_of_every_figure(tmp_path):
    flags = "--config regions_spectral.yaml --figure_format pdf --trainer.max_steps 10"
    callbacks = f"--trainer.callbacks=[{{class_path: {__name__}.Draws}}]"
    folder = [f"--trainer.default_root_dir={tmp_path}", "--run_name=run"]
    assert main(["fit", *flags.split(), callbacks, *folder]) == 0
    pictures = list(tmp_path.glob("run/figures/*.png"))
    assert {path.stem for path in pictures} >= {"drawn", "curve_loss"}
    for path in pictures:
        pdf = path.with_suffix(".pdf").read_bytes()
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
    assert is_incidental("figure_format")
