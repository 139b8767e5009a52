import base64
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.colors import to_hex

from lightning_atlas.cli import main
from lightning_atlas.reporting.breakdowns import breakdowns
from lightning_atlas.reporting.figures import curves
from lightning_atlas.reporting.report import write_plain_report, write_report
from lightning_atlas.reporting.style import CONTROL, LEARNED, new_figure, png_bytes
from lightning_atlas.results import RANDOM_WEIGHTS, Difference, Result, Score
from lightning_atlas.runs.record import RunRecord
from lightning_atlas.runs.record_files import load_record
from tests import tiny
from tests.reporting.stored_runs import BENCHMARK, HOSTILE, PONG_RUN, Page, record_of


def report_of(record, folder):
    write_report(record, folder)
    return Page(folder / "report.html")


def embedded(page):
    prefix = "data:image/png;base64,"
    return [
        base64.b64decode(a.removeprefix(prefix)) for a in page.addresses if a.startswith(prefix)
    ]


def test_a_released_run_has_each_score_beside_its_control(tmp_path):
    page = report_of(load_record(PONG_RUN), tmp_path)
    assert page.row("probe/f1")[1:] == ["0.666", "0.404"]
    assert page.row("agent") == ["agent", "0.284", "0.017"]
    assert page.row("ball_x") == ["ball_x", "small_object", "0.684", "0.307"]
    assert "800 steps at batch size 64" in page.text
    assert "capped at epoch 12" in page.text
    assert "ST-DIM" not in page.text, "Its probe was capped."
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert not page.tags & {"script", "link", "iframe"}


def test_every_warning_and_every_figure_is_on_the_page(tmp_path):
    (tmp_path / "figures").mkdir()
    png = png_bytes(new_figure(size=(1, 1))[0])
    for name in ("usage", "of_a_stranger"):
        (tmp_path / "figures" / f"{name}.png").write_bytes(png + name.encode())
    results = {
        "val": {"Monitor": Result(warnings=["On validation."])},
        "test": {"Monitor": Result(warnings=["On test."], captions={"usage": "How to read it."})},
    }
    record = record_of({}, results=results, run_warnings=["Of the data."])
    page = report_of(record, tmp_path)
    assert page.headings == ["Warnings", "Result", "Monitor", "More figures", "Reproduce"]
    assert sorted(embedded(page)) == sorted(p.read_bytes() for p in tmp_path.glob("figures/*"))
    assert "How to read it." in page.text
    write_plain_report(record, tmp_path)
    for text in (page.text, Page(tmp_path / "report.html").text):
        assert all(message in text for message in ("On validation.", "On test.", "Of the data."))


def test_a_score_says_what_it_means_and_where_it_comes_from(tmp_path):
    scores = {"probe/f1": Score(0.9, "A probe.", True, 0, 0.5, origin="refitted")}
    page = report_of(record_of(scores, trained_on="boxing", control=RANDOM_WEIGHTS), tmp_path)
    assert page.rows[:2] == [
        ["score", "result", "random weights", "origin"],
        ["probe/f1A probe.", "0.900", "0.500", "refitted"],
    ]
    assert "Trained on boxing. Scored on pong. Held out: episodes." in page.text


def test_published_scores_come_with_their_caution(tmp_path):
    scores = {"probe/f1": Score(0.9, headline=0, follows_benchmark=True)}
    page = report_of(record_of(scores, benchmark=replace(BENCHMARK, caution="Mind!")), tmp_path)
    assert [page.row("This run"), page.row("ST-DIM")] == [["This run", "0.900"], ["ST-DIM", "0.81"]]
    assert "Anand et al., 2019. Mind!" in page.text


def test_variables_and_groups_are_judged_by_their_own_intervals():
    row = {"mse": 0.2, "untrained/mse": 0.5, "mse_difference_error": 0.1}
    tables = {
        "probe": [{"variable": "x"} | row, {"variable": "y"} | row | {"mse_difference_error": 0.2}],
        "groups": [{"group": "ann", "rows": 9} | row | {"mse_difference_count": 3}],
    }
    whole = Score(0.2, "", False, 0, 0.5, Difference(0.01, "episodes", 100))
    by_variable, by_group = (part.table() for part in breakdowns(Result({"mse": whole}, tables)))
    assert [row[-2:] for row in by_variable.rows + by_group.rows] == [
        ["-0.300 ± 0.198", "better"],  # Student's t is 1.984 for 100 units, and 4.303 for 3.
        ["-0.300 ± 0.397", "within noise"],
        ["-0.300 ± 0.430", "within noise"],
    ]


@pytest.mark.filterwarnings("error")
def test_a_users_text_stays_text(tmp_path):
    rows = [
        {"variable": HOSTILE + name, HOSTILE: 0.5, f"untrained/{HOSTILE}": 0.25} for name in "xy"
    ]
    score = Score(0.5, HOSTILE, True, 0, 0.25, Difference(None, HOSTILE, 1))
    result = Result({HOSTILE: score}, {HOSTILE: rows}, [HOSTILE], [HOSTILE], control=HOSTILE)
    words = dict.fromkeys(["title", "held_out", "path"], HOSTILE + "\udcff")  # Not UTF-8.
    command = shlex.join(["lightning-atlas", "fit", "--data.path", HOSTILE])
    record = record_of({}, recipe=HOSTILE, method=HOSTILE, data=words, commands=[command])
    record.results, record.config = {"test": {HOSTILE: result}}, {HOSTILE: HOSTILE}
    page = report_of(record, tmp_path / "<i>")
    assert not page.tags & {"script", "i"}
    assert page.row(HOSTILE + "x")[1:] == ["0.500", "0.250"]
    assert shlex.split(page.code[0])[-1] == HOSTILE
    assert len(embedded(page)) == 1


def test_an_empty_record_and_a_broken_figure_still_give_a_page(tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures" / "chart_usage.png").touch()
    assert report_of(RunRecord(), tmp_path).headings == ["Result", "Reproduce"]


def test_a_long_curve_is_drawn_as_the_means_of_its_stretches():
    (axes,) = curves.loss_figure({"train/loss": {s: 2.0 * s for s in range(1, 100_001)}}).axes
    steps, values = axes.lines[0].get_data()
    assert len(steps) == 500
    assert (steps[0], steps[-1]) == (100.5, 99_900.5)
    assert list(values) == [2 * step for step in steps]


def test_the_bars_are_the_summarys_numbers():
    record = load_record(PONG_RUN)
    parts = (part for result in record.measurements.values() for part in breakdowns(result))
    (part,) = (part for part in parts if part.title == "probe/f1 by category")
    for colour, prefix in ((LEARNED, "test"), (CONTROL, "test/untrained")):
        bars = [
            b for b in part.figure().axes[0].patches if to_hex(b.get_facecolor()) == colour.lower()
        ]
        names = [f"{prefix}/probe/f1/{category}" for (category,) in part.rows]
        assert len(bars) == 4
        assert [bar.get_width() for bar in bars] == [record.metrics[name] for name in names]


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_real_runs_are_reported_reproduced_and_compared(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("small.json").write_text('{"grid_size": [3, 3], "rectangles": [[0,2,0,3], [1,3,0,3]]}')
    spectrum = {"class_path": "lightning_atlas.callbacks.KernelPCA"}
    spectrum["init_args"] = {"num_components": 2, "num_held_out_pairs": 200}
    flags = [*tiny.FEW_STEPS, "--data.layout=small.json", "--trainer.val_check_interval=2"]
    flags.append(f"--trainer.callbacks={json.dumps([spectrum])}")
    assert main(["fit", "--config=regions_spectral.yaml", *flags, "--run_name=first"]) == 0
    page = Page(Path("runs/first/report.html"))
    assert {"Curves", "KernelPCA"} <= set(page.headings)
    assert "More figures" not in page.headings, "A figure has no caption."
    assert len(embedded(page)) == len(list(Path("runs/first/figures").iterdir()))

    assert main(shlex.split(page.code[0].replace("=first", "=again"))[1:]) == 0
    assert load_record(Path("runs/again")).metrics == load_record(Path("runs/first")).metrics

    assert main(["validate", "--ckpt_path=runs/first/checkpoints/last.ckpt", "--run_name=v"]) == 0
    validated = Page(Path("runs/v/report.html"))
    assert "Scores on the val split" in validated.text
    assert validated.code[0] == page.code[0]

    capsys.readouterr()
    assert main(["report", "runs", "--csv", "-"]) == 0
    _, *rows = capsys.readouterr().out.splitlines()
    assert [row.partition(",")[0] for row in rows] == ["regions_spectral"] * 2  # Test and val.
