from lightning_atlas.callbacks import KernelPCA
from tests.docs.examples import checks, run


@checks("reference/shift.md")
def test_the_examples_find_the_shift_and_adapt_to_it(name, monkeypatch):
    monkeypatch.setattr(KernelPCA, "draw", lambda *_: None)
    found = run(name)
    assert found["metrics"]["test/shift/orthonormality_error"] > 0.3
    assert found["functions"].shape == (len(found["top"][0][0]), 8)
