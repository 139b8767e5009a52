"""Which scores lead, how a score is judged against its rivals, and the columns that show it."""

from collections.abc import Collection, Sequence
from math import copysign, isfinite
from operator import itemgetter

from scipy.special import stdtrit

from lightning_atlas.reporting.tables import Table, cell, number, signed, span
from lightning_atlas.results import BASELINE, CONTROL, Difference, Score
from lightning_atlas.runs.record import RunRecord

Rows = dict[tuple[str, ...], Score]
"""A table's scores, by the words that name each row."""

_MOST_HEADLINES, _MOST_MAIN = 8, 4
_UPPER_TAIL = 0.975
_ROUNDING_ERROR = 1e-6  # Scores are computed in float32.


def headline_scores(record: RunRecord) -> dict[str, Score]:
    """The closing table's rows. Every measurement gets one before any gets a second."""
    offers: list[tuple[int, int, str]] = []
    for result in record.measurements.values():
        own = [(s.headline, name) for name, s in result.scores.items() if s.headline is not None]
        offers += [(turn, *offer) for turn, offer in enumerate(sorted(own, key=itemgetter(0)))]
    chosen = sorted(offers, key=itemgetter(0, 1))[:_MOST_HEADLINES]
    scores = record.scores()
    return {name: scores[name] for _, _, name in sorted(chosen, key=itemgetter(1))}


def main_metrics(record: RunRecord) -> list[str]:
    """Those few of the headline scores by which a run is judged."""
    scores = headline_scores(record)
    directed = [name for name, score in scores.items() if score.higher_is_better is not None]
    return (directed or list(scores))[:_MOST_MAIN]


def published_scores(record: RunRecord) -> dict[str, float]:
    """By method, the published values that this run's score may stand beside."""
    if record.benchmark is None or record.is_transferred or record.split != "test":
        return {}
    ours = record.scores().get(record.benchmark.metric)
    return record.benchmark.scores if ours and ours.follows_benchmark else {}


def margin(difference: Difference | None) -> float | None:
    """Half the width of the difference's 95% interval, by Student's t."""
    if difference is None or difference.error is None or difference.count < 2:
        return None
    return float(stdtrit(difference.count - 1, _UPPER_TAIL)) * difference.error


def verdict(score: Score) -> str:
    """A score is "better" only if it beats its control and its baseline, outside 95% intervals."""
    verdicts = {name: _against(score, *rival) for name, rival in score.rivals().items()}
    if verdicts.get(BASELINE) == "worse" and verdicts.get(CONTROL) != "worse":
        return "below baseline"
    doubts = [own for own in verdicts.values() if own != "better"]
    return "worse" if "worse" in doubts else next(iter(doubts or verdicts.values()), "")


def _against(score: Score, rival: float, difference: Difference | None) -> str:
    if score.higher_is_better is None:
        return ""
    if difference is None:
        return "no interval"
    if (limit := margin(difference)) is None:
        return f"too few {difference.unit}"
    if not isfinite((gain := _gain(score, rival)) + limit):
        return "no interval"
    if abs(gain) <= limit + _ROUNDING_ERROR * max(abs(score.value), abs(rival)):
        return "within noise"
    if copysign(1, gain) * _gain(score, rival + difference.by_chance) <= limit:
        return "within chance" if abs(difference.by_chance) > limit else "within noise"
    return "better" if gain > 0 else "worse"


def _gain(score: Score, rival: float) -> float:
    return (score.value - rival) * (-1 if score.higher_is_better is False else 1)


def score_table(title: str, labels: Sequence[str], rows: Rows, control: str) -> Table:
    """Scores beside their controls. `labels` head the words that name each row."""
    scores = rows.values()
    has_errors = any(score.difference for score in scores)
    columns = {
        "result": [cell(score.value) for score in scores],
        control: ["" if s.control is None else cell(s.control) for s in scores],
        BASELINE: ["" if s.baseline is None else cell(s.baseline) for s in scores],
        "difference": [_difference(score) for score in scores],
        "verdict": [v if has_errors or v == "below baseline" else "" for v in map(verdict, scores)],
        "origin": [score.origin for score in scores],
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    lines = [[*words, *cells] for words, *cells in zip(rows, *shown.values(), strict=True)]
    return Table(title, [*labels, *shown], lines, len(labels))


def control_name(*records: RunRecord) -> str:
    """What these runs' controls have, such as "random weights", if they all have the same."""
    kinds = {result.control for record in records for result in record.measurements.values()} - {""}
    return kinds.pop() if len(kinds) == 1 else "control"


def held_out_note(records: Collection[RunRecord]) -> str:
    """What the splits keep apart, or that the model has seen the scored data."""
    seen = {record.data.get("not_held_out") for record in records} - {None}
    if seen:
        return f"Not held out: scores of a model {' or '.join(sorted(map(str, seen)))}."
    kinds = {str(record.data.get("held_out") or "not stated") for record in records}
    return f"Held out: {' or '.join(sorted(kinds))}."


def interval_note(scores: Collection[Score]) -> str:
    """What the intervals of these scores cover."""
    found = [gap for score in scores for _, gap in score.rivals().values() if gap]
    shown = [each for each in found if margin(each) is not None]
    counts: dict[str, list[int]] = {}
    for each in shown or found:
        counts.setdefault(each.unit, []).append(each.count)
    units = " or ".join(f"{span(own)} {unit}" for unit, own in counts.items())
    if shown:
        return f"± is a 95% interval over {units}, not over seeds."
    if any(score.control is not None for score in scores):
        return f"No interval{f' over {units}' * bool(units)}, so a gain may be noise."
    return ""


def _difference(score: Score) -> str:
    """From the rival that decides the verdict: one that wins, or else the harder one in doubt."""
    limits = [(rival, margin(gap)) for rival, gap in score.rivals().values()]
    known = [(rival, limit) for rival, limit in limits if limit is not None]
    if not known:
        return ""
    beaten_by = [pair for pair in known if _gain(score, pair[0]) < -pair[1]]
    unbeaten = [pair for pair in known if _gain(score, pair[0]) <= pair[1]]
    rival, limit = min(beaten_by or unbeaten or known, key=lambda pair: _gain(score, pair[0]))
    return f"{signed(score.value - rival)} ± {number(limit)}"
