from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.results import RANDOM_WEIGHTS, Difference, Result, Score
from lightning_atlas.runs.record import RunRecord
from tests.reporting.stored_runs import BENCHMARK, record_of

F1 = Score(0.6, "", True, 0, 0.25, Difference(0.1, "episodes", 10), follows_benchmark=True)
SCORES = {
    "loss": Score(2.5, headline=9),
    "probe/f1": F1,
    "probe/f1/agent": Score(0.7, control=0.1),
    "spectrum/held_out_mean": Score(0.9, "", True, 1, 0.8),
}


def parts(record, report=Path("runs/a/report.html")):
    table, _, lines = closing_table(record, report).partition("\n\n")
    return [" ".join(row.split()) for row in table.splitlines()], lines.splitlines()


def test_headline_scores_stand_in_their_order_beside_their_controls():
    rows, lines = parts(record_of(SCORES))
    assert rows == [
        "DIMUA on pong, test split result starting weights difference verdict",
        "probe/f1 0.600 0.250 +0.350 ± 0.226 better",
        "spectrum/held_out_mean 0.900 0.800 no interval",
        "loss 2.500",
    ]
    assert lines == [
        "Held out: episodes. ± is a 95% interval over 10 episodes, not over seeds.",
        "Published probe/f1: ST-DIM 0.81, random encoder 0.17 (Anand et al., 2019).",
        "Budget: 625 steps at batch size 128 (1.00% of the paper's); seed 3; 61 s in all.",
        f"Report: {Path('runs/a/report.html')}",
    ]


def test_a_table_without_scores_says_how_to_get_some():
    assert parts(record_of({}))[1][0].startswith("No scores yet. Call trainer.test(")


def test_the_intervals_are_not_said_to_cover_units_that_were_too_few():
    scores = SCORES | {"probe/accuracy": replace(F1, difference=Difference(None, "groups", 1))}
    assert "interval over 10 episodes, not" in parts(record_of(scores))[1][0]


def test_units_of_one_kind_are_named_once_so_that_the_line_fits():
    units = {"probe": ("images", 10_000), "knn": ("images", 2000), "spectrum": ("blocks", 10)}
    scores = {name: replace(F1, difference=Difference(0.1, *own)) for name, own in units.items()}
    assert "over 2,000–10,000 images or 10 blocks, not over" in parts(record_of(scores))[1][0]


def test_a_run_without_a_benchmark_or_a_test_split_reports_its_validation():
    results = {
        "val": {"Probe": Result({"f1": replace(F1, difference=None)}, control=RANDOM_WEIGHTS)}
    }
    rows, lines = parts(record_of({}, results=results, benchmark=None, data={}))
    assert rows == ["DIMUA on pong, val split result random weights", "f1 0.600 0.250"]
    assert lines[0] == "Held out: not stated. No interval, so a gain may be noise."
    assert "paper" not in "".join(lines)
    assert parts(RunRecord())[1][-1].startswith("Report: ")


@pytest.mark.parametrize(
    "record",
    [
        record_of({"probe/f1": replace(F1, follows_benchmark=False)}),
        record_of({"probe/f1": F1}, trained_on="boxing"),
    ],
    ids=["capped", "transferred"],
)
def test_published_scores_are_left_out_where_they_do_not_compare(record):
    assert "ST-DIM" not in closing_table(record)


def test_a_caution_a_refit_and_seen_data_are_in_view():
    assert "caution" in closing_table(record_of(SCORES, benchmark=replace(BENCHMARK, caution="!")))
    refit = {"probe/f1": replace(F1, origin="refitted")}
    rows, lines = parts(
        record_of(refit, trained_on="boxing", data={"not_held_out": "that saw all"})
    )
    assert rows[1].endswith("better refitted")
    assert lines[0].startswith("Not held out: scores of a model that saw all.")
    assert lines[1] == "Trained on boxing. Scored on pong."


def test_each_measurement_gets_a_row_before_any_gets_many():
    def result(name, first, count):
        return Result({f"{name}/{i}": Score(0.5, headline=first + i) for i in range(count)})

    results = {"a": result("a", 0, 20), "mine": result("mine", 30, 2), "c": result("c", 50, 1)}
    rows, _ = parts(record_of({}, results={"test": results}))
    names = [row.split()[0] for row in rows[1:]]
    assert names == ["a/0", "a/1", "a/2", "a/3", "a/4", "mine/0", "mine/1", "c/0"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    warnings=st.lists(st.text("ab \n", min_size=1, max_size=400).map("w{}".format), unique=True),
    name=st.text("ab\n", min_size=1, max_size=300),
    is_transferred=st.booleans(),
)
def test_five_short_lines_at_most_and_no_warning_is_lost(warnings, name, is_transferred):
    trained_on = f"{name}!" if is_transferred else None
    record = record_of(SCORES, name, trained_on, run_warnings=warnings, data={"held_out": name})
    rows, lines = parts(record, Path(name, "report.html"))
    assert len(rows) == 4
    assert len(lines) <= 5
    assert max(map(len, lines[:-1])) <= 100
    assert lines[-1].endswith("report.html")
    letters = "".join("".join(lines).split())
    is_whole = all("".join(message.split()) in letters for message in warnings)
    assert is_whole or f"{len(warnings)}warning" in letters
