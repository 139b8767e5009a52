from tests.docs.examples import checks, run
from tests.pretrained_models import save


@checks("reference/pretrained.md")
def test_the_example_gives_features(name):
    save("timm_resnet", "timm/resnet18.a1_in1k")  # A folder of that name comes before the Hub.
    assert run(name)["features"].shape == (8, 16)
