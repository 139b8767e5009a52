"""Published probe scores, to stand beside ours.

`published_f1.csv` is Table 1 of the poster for "Unsupervised State Representation Learning in
Atari" (Anand, Racah, Ozair, Bengio, Côté and Hjelm, 2019): F1 under a random policy. The probes'
scores weight episodes equally, and the majority class's weights frames.
"""

import csv
from importlib.resources import files

from lightning_atlas.contracts import Benchmark
from lightning_atlas.data.atari.games import plain_name

_SHOWN = {"st_dim": "ST-DIM", "random_cnn": "random encoder"}
_CHANGED_SINCE_2019 = {
    "pitfall": "Pitfall has gained its clock, which is a whole category",
    "pong": "Pong has gained two x positions",
    "qbert": "Qbert has gained its scores",
    "seaquest": "Seaquest's divers have moved to another category",
    "spaceinvaders": "Space Invaders' lives have moved to another address",
}


def atari_benchmark(game: str, is_comparable: bool) -> Benchmark:
    """The published scores are left out unless the frames were collected as theirs were."""
    published = published_f1(game) if is_comparable else None
    change = _CHANGED_SINCE_2019.get(plain_name(game))
    caution = f"The published scores are of other variables: since 2019, {change}."
    return Benchmark(
        name="AtariARI",
        task=game,
        task_kind="game",
        protocol="benchmark",
        metric="probe/f1_by_episode",
        scores={name: published[key] for key, name in _SHOWN.items()} if published else {},
        source="Anand et al., 2019",
        caution=caution if published and change else "",
        training_pairs=125_000 * 64,
    )


def published_f1(game: str) -> dict[str, float] | None:
    """The F1 of each method (`majority`, `random_cnn`, `st_dim`, ...). None if there is none."""
    return _scores().get(plain_name(game))


def published_games() -> list[str]:
    return list(_scores())


def _scores() -> dict[str, dict[str, float]]:
    table = files(__package__).joinpath("published_f1.csv").read_text(encoding="utf-8")
    (_, *methods), *rows = csv.reader(table.splitlines())
    return {game: dict(zip(methods, map(float, scores), strict=True)) for game, *scores in rows}
