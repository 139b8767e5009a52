from tests.docs.examples import checks, run


@checks("reference/recordings.md")
def test_recordings_from_python_are_split_by_their_groups(name):
    found = run(name)
    budget = found["data"].budget()
    groups = [group for split in ("train", "val", "test") for group in budget[f"{split}_groups"]]
    assert sorted(groups) == ["ann", "bo", "cy"]
    assert found["windows"].shape == (151, 8, 50)
