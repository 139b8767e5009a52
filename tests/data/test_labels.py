import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lightning_atlas.data import ImageFolderDataModule, SequenceDataModule, TrajectoryDataModule
from lightning_atlas.data.labels import encode_labels
from lightning_atlas.errors import InputError
from lightning_atlas.probing.labels import NO_LABEL


def encoded(cells, task=None, **options):
    labels = encode_labels(
        pd.DataFrame({"y": cells}), len(cells), {"y": task} if task else {}, **options
    )
    return labels.variables[0], labels.of_rows(np.arange(len(cells)))[:, 0].tolist()


@given(st.lists(st.none() | st.integers(-100, 255), min_size=1, max_size=32).filter(any))
def test_whole_numbers_keep_their_values_so_that_ignore_label_finds_them(cells):
    variable, values = encoded(cells, name_numbers=True)
    assert values == [NO_LABEL if cell is None else cell for cell in cells]
    assert all(variable.classes[value] == str(value) for value in values if value >= 0)


def test_text_is_numbered_in_natural_order_and_minus_one_stays():
    variable, values = encoded(["N10", "-1", "N2", None, 3.0, "3"])
    assert (variable.classes, values) == (("3", "N2", "N10"), [2, -1, 1, NO_LABEL, 0, 0])


def test_a_recording_keeps_its_minus_one():
    cue = np.tile([-1, 0, 3, -1], 100)
    data = SequenceDataModule.from_arrays(np.sin(np.arange(400)), {"cue": cue}, window=1)
    assert data.labelled_batches("train")[0][1][:8, 0].tolist() == cue[:8].tolist()
    assert data.budget()["label_classes"] == {"cue": ["-1", "0", "3"]}


@pytest.mark.parametrize(
    ("cells", "task", "message"),
    [
        ([f"n{row}" for row in range(30_000)], None, "30,000 classes"),
        (np.arange(30_000), "classification", "30,000 classes"),
        ([*map(str, np.arange(50) / 4), "1.2.3"], None, "'1.2.3' is none"),
        ([f"1,{row:03}.5" for row in range(50)], None, "'1,000.5' is none"),
        ([f"{row / 4} cm" for row in range(50)], None, "'0.0 cm' is none"),
        (["a", "b"], "regression", "'a' is none"),
        ([0.5, np.inf], None, "inf is none"),
        ([None, None], None, "empty in every row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_no_probe_could_use_are_refused(cells, task, message):
    with pytest.raises(InputError, match=message):
        encoded(cells, task)


@pytest.mark.parametrize("kind", ["recordings", "episodes", "images"])
@pytest.mark.parametrize(
    "names", [("Rest", "rest"), ("left hand", "left_hand"), ("go", "ｇｏ."), ("True", "1")]
)
def test_classes_that_are_spelt_alike_are_refused_unless_they_are_meant(kind, names, tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 60, 2))
    labels = {"class": [np.full(60, names[index % 2]) for index in range(4)]}  # One in each file.
    for index in range(12 * (kind == "images")):
        (folder := tmp_path / names[index % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), index).save(folder / f"{index}.png")
    if kind == "images" and len(list(tmp_path.iterdir())) == 1:
        pytest.skip("This file system ignores case.")

    def classes(**options):
        return (
            {
                "recordings": lambda: SequenceDataModule.from_arrays([*values], labels, **options),
                "episodes": lambda: TrajectoryDataModule.from_episodes(
                    [*values], labels, **options
                ),
                "images": lambda: ImageFolderDataModule(tmp_path, **options),
            }[kind]()
            .label_table.variables[0]
            .classes
        )

    with pytest.raises(InputError, match=r"spell them alike.*label_tasks"):
        classes()
    assert set(classes(label_tasks={"class": "classification"})) == set(names)
