from tests.docs.examples import checks, run


@checks("reference/recording-formats.md")
def test_python_objects_give_windows_and_labels(name):
    found = run(name)
    for key, channels, label in [("raw", 3, "event"), ("frame", 2, "state"), ("trials", 3, "side")]:
        data = found[f"from_{key}"]
        data.setup("fit")
        windows, labels = next(iter(data.labelled_batches("train")))
        assert windows.shape[1:] == (channels, 32)
        assert [variable.name for variable in data.label_variables()] == [label]
        assert set(labels.unique().tolist()) <= {0, 1}
