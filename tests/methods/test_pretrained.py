import json
import shutil
import sys
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import FeatureMonitor, LinearProbe
from lightning_atlas.copies import forget_training
from lightning_atlas.data import ImageFolderDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.methods import MSimCLR, Pretrained, SimCLR, SimCLRUA
from lightning_atlas.networks.pretrained.encoder import PretrainedEncoder
from lightning_atlas.networks.pretrained.files import ModelFiles
from tests import tiny
from tests.pretrained_models import (
    IN_TIMM,
    IN_TRANSFORMERS,
    TEXT,
    disturbed,
    save,
    timm,
    transformers,
)

KINDS = [*IN_TRANSFORMERS, *IN_TIMM]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, save(kind, folder)

    return make


@pytest.fixture
def own_copy(saved, tmp_path):
    return lambda kind: shutil.copytree(saved(kind)[0], tmp_path / kind)


@pytest.fixture(scope="module")
def image_folder(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("images"), count=20)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_features_equal_those_of_the_librarys_own_pipeline(kind, saved):
    folder, theirs = saved(kind)
    model = Pretrained(folder).train()
    # To stretch a tall image, Pillow may take the axes in the other order, which rounds otherwise.
    tall = [] if kind == "timm_convnext" else [(3, 90, 45)]
    for shape in [(3, 50, 71), (3, 12, 12), (1, 40, 40), *tall]:
        pixels = noise(1, *shape)
        image = Image.fromarray(pixels[0].movedim(0, -1).squeeze().numpy()).convert("RGB")
        torch.testing.assert_close(model(pixels), theirs(image), atol=2e-3, rtol=2e-3)
        assert model(pixels / 255).equal(model(pixels))


@pytest.mark.parametrize("kind", KINDS)
def test_another_size_has_a_random_control_and_a_checkpoint_that_needs_no_files(
    kind, own_copy, make_trainer, tmp_path
):
    folder, images = own_copy(kind), noise(3, 3, 20, 20)
    model, trainer = Pretrained(folder, image_size=64), make_trainer()
    assert model.encoder.blueprint.preprocessing(images / 255).shape[2:] == (64, 64)
    (features,) = trainer.predict(model, DataLoader(images, 3))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    shutil.rmtree(folder)

    loaded = Pretrained.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    torch.testing.assert_close(loaded(images), features)
    control = loaded.untrained_copy()(images)
    assert control.equal(model.untrained_copy()(images))
    assert (control - features).abs().max() > 0.01
    assert control.std(0).max() > 1e-3 * control.abs().mean()


def test_a_checkpoint_of_other_weights_or_another_size_is_refused(saved, make_trainer, tmp_path):
    trainer, batches = make_trainer(), DataLoader(noise(2, 3, 8, 8))
    trainer.predict(Pretrained(saved("vit")[0]), batches)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    save("vit", tmp_path / "other")
    with pytest.raises(InputError, match="other weights"):
        make_trainer().predict(Pretrained(tmp_path / "other"), batches, ckpt_path=path)
    with pytest.raises(InputError, match="other preprocessing"):
        Pretrained.load_from_checkpoint(path, image_size=64)


def test_callbacks_share_one_encoding_of_each_image(saved, image_folder, make_trainer, monkeypatch):
    def scores():
        callbacks = [LinearProbe(max_epochs=2), FeatureMonitor(num_neighbours=3)]
        data = ImageFolderDataModule(image_folder, num_workers=0)
        return make_trainer(callbacks=callbacks).test(model, data, verbose=False)[0]

    model, counts, forward = Pretrained(saved("dinov2")[0]), [], PretrainedEncoder.forward
    model.build([3, 32, 32])
    monkeypatch.setattr(
        PretrainedEncoder, "forward", lambda self, x: counts.append(len(x)) or forward(self, x)
    )
    shared = scores()
    assert sum(counts) == 2 * 40  # The model and its control.
    monkeypatch.setattr(Pretrained, "_encode_once", lambda self, x, _: self.encode(x))
    assert shared == pytest.approx(scores(), abs=1e-4)


def test_it_cannot_be_fitted_and_takes_only_plain_images(saved, make_trainer):
    model = Pretrained(saved("timm_resnet")[0])
    with pytest.raises(InputError, match="fine-tune"):
        make_trainer().fit(model, [(noise(2, 3, 8, 8),) * 2])
    for shape in [(2, 4, 8, 8), (2, 8, 8, 3), (3, 8, 8), (2, 5)]:
        with pytest.raises(InputError, match=r"\[1 or 3, height, width\]"):
            model(noise(*shape))
    for wrong in (noise(2, 3, 8, 8).float(), torch.randn(2, 3, 8, 8)):
        with pytest.raises(InputError, match="floats from 0 to 1"):
            model(wrong)


@pytest.mark.parametrize("kind", ["vit", "timm_resnet"])
def test_incomplete_damaged_or_pickled_weights_are_refused(kind, own_copy):
    from safetensors.torch import load_file, save_file

    path = own_copy(kind) / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    lost = next(name for name, value in weights.items() if value.ndim == 4)
    save_file({name: weights[name] for name in weights.keys() - {lost}}, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"(?i)missing"):
        Pretrained(path.parent)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="files are whole"):
        Pretrained(path.parent)
    path.unlink()
    torch.save(weights, path.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="pickles"):
        Pretrained(path.parent)


def test_folders_that_hold_no_usable_image_encoder(own_copy, tmp_path):
    transformers.BertConfig(**TEXT).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="bert model, which is no image encoder"):
        Pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="no readable config"):
        Pretrained(tmp_path)
    with pytest.raises(InputError, match="no folder"):
        Pretrained(tmp_path / "absent")
    folder = own_copy("vit")
    with pytest.raises(InputError, match="is a file"):
        Pretrained(folder / "model.safetensors")
    edit(folder / "preprocessor_config.json", rescale_factor=1 / 127.5)
    with pytest.raises(InputError, match="prepares images with more than"):
        Pretrained(folder)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="preprocessing is unknown"):
        Pretrained(folder)
    edit(folder / "config.json", model_type="mine", auto_map={"AutoModel": "mine.Model"})
    with pytest.raises(InputError, match="never run"):
        Pretrained(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_every_layer_of_the_random_control_moves_its_features(kind, saved):
    model, images = Pretrained(saved(kind)[0]), noise(2, 3, 32, 32)
    forget_training(own := deepcopy(model.encoder))
    for control in (model.untrained_copy().encoder, own):
        features = control.eval().requires_grad_()(images / 255)
        (features * torch.randn_like(features)).sum().backward()
        used = [w for w in control.parameters() if w.ndim > 1 and w.grad is not None]
        assert all(weight.grad.any() for weight in used)


def test_the_features_of_a_random_mobilenet_do_not_underflow(tmp_path):
    config = transformers.MobileNetV2Config(depth_multiplier=0.25)
    transformers.MobileNetV2Model(config).save_pretrained(tmp_path)
    transformers.MobileNetV2ImageProcessor().save_pretrained(tmp_path)
    assert Pretrained(tmp_path, 32).untrained_copy()(noise(4, 3, 32, 32)).std(0).max() > 1e-6


def test_the_control_of_your_own_transformer_with_layer_scales_sees_the_image():
    network = timm.models.VisionTransformer(32, 8, embed_dim=12, depth=1, init_values=1e-5)
    forget_training(network)
    first, second = network.eval()(torch.randn(2, 3, 32, 32))
    assert (first - second).norm() > 0.01 * first.norm()


def test_names_on_the_hub(saved, monkeypatch):
    from huggingface_hub import errors

    asked = []

    def download(repository, allow_patterns, **_):
        asked.append(repository)
        assert all(pattern.endswith((".json", ".safetensors")) for pattern in allow_patterns)
        if repository == "timm/resnet18.a1_in1k":
            return saved("timm_resnet")[0]
        if repository == "far/away":
            raise errors.LocalEntryNotFoundError("No connection")
        raise errors.HFValidationError

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for name in ("timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k", "resnet18"):
        assert "timm/resnet18.a1_in1k on the Hugging Face Hub" in Pretrained(name).notes[0]
    assert set(asked) == {"timm/resnet18.a1_in1k"}
    for name in ("timm/resnet18.a1_in1", "resnet18.a1_in1"):
        with pytest.raises(InputError, match=r"Did you mean 'timm/resnet18\.a1_in1k'"):
            Pretrained(name)
    with pytest.raises(InputError, match=r"No connection.*the network"):
        Pretrained("far/away")


def test_a_bare_name_is_what_timm_takes_it_for(own_copy, monkeypatch):
    folder, asked = own_copy("timm_resnet"), []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or folder
    )
    for name in timm.list_pretrained():
        if (defaults := timm.get_pretrained_cfg(name)).hf_hub_id is None:
            with pytest.raises(InputError, match="only as a pickle"):
                ModelFiles(name)
        elif defaults.hf_hub_id != f"timm/{name}":
            config = ModelFiles(name).config()
            assert asked.pop() == defaults.hf_hub_id
            assert config["architecture"] == name.partition(".")[0]
            assert config["pretrained_cfg"]["mean"] == defaults.mean


def test_a_borrowed_repository_gives_weights_and_not_its_architecture(own_copy, monkeypatch):
    """As for timm's QuickGELU models, whose weights lie in the repositories of those with GELU."""
    from safetensors.torch import save_file

    folder, network = own_copy("timm_resnet"), disturbed(timm.create_model("test_resnet"))
    save_file(network.state_dict(), folder / "model.safetensors")
    defaults = replace(timm.get_pretrained_cfg("test_resnet"), hf_hub_id="someone/else")
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: defaults)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    pixels = noise(1, 3, 200, 200)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    network.reset_classifier(0)
    expected = network(transform(Image.fromarray(pixels[0].movedim(0, -1).numpy()))[None])
    torch.testing.assert_close(Pretrained("test_resnet")(pixels), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("kind", "module"), [("vit", "transformers"), ("timm_resnet", "timm")])
def test_a_missing_library_names_the_extra(kind, module, saved, monkeypatch):
    folder = saved(kind)[0]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"lightning-atlas\[pretrained\]"):
        Pretrained(folder)


@pytest.mark.parametrize(
    ("method", "kind"), [(SimCLR, "dinov2"), (SimCLRUA, "timm_resnet"), (MSimCLR, "clip")]
)
def test_fine_tuning_starts_from_the_pretrained_weights_which_stay_its_control(
    method, kind, own_copy, image_folder, make_trainer, tmp_path
):
    folder, images = own_copy(kind), noise(4, 3, 32, 32)
    before, model = Pretrained(folder)(images), method(2, backbone=folder, learning_rate=0.01)
    trainer = make_trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(model, ImageFolderDataModule(image_folder, batch_size=4, num_workers=0))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    shutil.rmtree(folder)

    loaded = method.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True).eval()
    torch.testing.assert_close(loaded(images), model.eval()(images))
    assert not np.allclose(loaded.encode(images).detach(), before, atol=1e-3)
    torch.testing.assert_close(loaded.untrained_copy().encode(images), before)
    loaded.encode(images).sum().backward()  # DDP needs a gradient for every trained weight.
    assert all(w.grad is not None for w in loaded.encoder.parameters() if w.requires_grad)


def test_a_pretrained_backbone_is_never_ignored(saved):
    with pytest.raises(InputError, match="takes images"):
        SimCLR(backbone=saved("vit")[0], input_shape=[5])
    with pytest.raises(InputError, match="for a pretrained backbone"):
        SimCLR(backbone="small", backbone_image_size=64)
