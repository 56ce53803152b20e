import gzip
import json
import random
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from PIL import Image

from dgod_d2 import DGODError, Predictor, TargetClassifier, model_zoo
from dgod_d2.checkpoint.class_transfer import transfer_classes
from dgod_d2.methods.cocogan import CoCoGAN, hooks
from dgod_d2.methods.cocogan.domains import render_domain
from dgod_d2.methods.cocogan.evaluator import evaluate_classifiers
from dgod_d2.methods.cocogan.image_sets import read_image_set
from dgod_d2.methods.cocogan.networks import to_unit_range
from dgod_d2.workflows.run import evaluate_only, train_model
from support.glyphs import build_cocogan_config, draw_glyphs, encode_idx, write_class_directories, write_idx
from support.tiny import have_equal_weights, load_final_checkpoint

ROOT = Path(model_zoo.get_config_file("cocogan/no_alignment.yaml")).parent
CONFIGS = sorted(f"cocogan/{path.relative_to(ROOT).as_posix()}" for path in ROOT.rglob("*.yaml"))


@pytest.fixture(autouse=True)
def set_datasets_root(digits, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(digits))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_each_config_trains_and_evaluates(name, tmp_path):
    cfg = build_cocogan_config(tmp_path, name=name)
    results = train_model(cfg)
    assert results[cfg.DATASETS.TEST[0]]["classification"].keys() == {"accuracy", "source_only", "oracle"}
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert Image.open(tmp_path / "pairs/0000004.png").size == (16 * 30 + 2, 4 * 30 + 2)


@pytest.mark.slow
def test_target_classifier_learns_from_generated_pairs(tmp_path, monkeypatch):
    """With a perfect generator, the target classifier must succeed on negatives, where the source classifier fails."""
    source = torch.from_numpy(draw_glyphs(64, seed=9, task=0)[0])[:, None]
    pairs = {"source": source, "target": 255 - source}
    monkeypatch.setattr(hooks, "_generate_pairs", lambda *_, **__: [pairs, pairs])
    cfg = build_cocogan_config(
        tmp_path / "run", {"DGOD.COCOGAN.CLASSIFIER_ITER": 30, "DGOD.COCOGAN.TARGET_FROM_SOURCE": False}
    )
    results = train_model(cfg)
    scores = results["mnist"]["classification"]
    assert scores["accuracy"] > 90 and scores["oracle"] > 90 and scores["source_only"] < 70
    assert evaluate_only(cfg) == results

    images, labels = draw_glyphs(6, seed=5, task=0)
    write_class_directories(tmp_path / "new", 255 - images, labels)
    files = sorted((tmp_path / "new").rglob("*.png"))
    classifier = TargetClassifier(tmp_path / "run")
    assert [classifier.class_names[i] for i in classifier(files).argmax(1)] == [file.parent.name for file in files]
    with pytest.raises(DGODError, match="TargetClassifier"):
        Predictor(tmp_path / "run")


def test_training_uses_no_target_image_of_relevant_task(tmp_path, monkeypatch):
    """Records every image that the GAN or a saved classifier trains on."""
    seen = set()

    def record_images(images):
        seen.update(image.numpy().tobytes() for image in images)

    losses, fit = CoCoGAN.compute_generator_losses, hooks.fit_classifier
    monkeypatch.setattr(
        CoCoGAN,
        "compute_generator_losses",
        lambda gan, inputs: ([*map(record_images, inputs.values())], losses(gan, inputs))[1],
    )
    monkeypatch.setattr(hooks, "fit_classifier", lambda cfg, images, y: (record_images(images), fit(cfg, images, y))[1])
    cfg = build_cocogan_config(tmp_path)
    train_model(cfg)

    def was_trained_on(entry, split, domain):
        return any(
            image.numpy().tobytes() in seen
            for image in render_domain(cfg, read_image_set(entry, split).images, domain, 0)
        )

    assert was_trained_on("mnist", "train", "grey") and was_trained_on("fashion_mnist", "train", "negative")
    assert not was_trained_on("mnist", "train", "negative") and not was_trained_on("mnist", "test", "negative")


def test_custom_domains_train_independently_of_test_images(tmp_path):
    write_class_directories(tmp_path / "task", *draw_glyphs(12, seed=1, task=0))
    for name, seed in (("unrelated source", 2), ("unrelated target", 3)):
        write_class_directories(tmp_path / name, draw_glyphs(8, seed, task=1)[0], [""] * 8)
    weights = []
    for seed in (4, 5):
        write_class_directories(tmp_path / f"test{seed}", *draw_glyphs(6, seed, task=0))
        overrides = {
            "DATASETS.TRAIN": tmp_path / "task",
            "DATASETS.UNLABELED": (tmp_path / "unrelated source", tmp_path / "unrelated target"),
            "DATASETS.TEST": tmp_path / f"test{seed}",
            "DGOD.COCOGAN.TARGET_DOMAIN": "own",
        }
        (scores,) = train_model(build_cocogan_config(tmp_path / str(seed), overrides)).values()
        assert scores["classification"].keys() == {"accuracy", "generated_only", "source_only"}
        weights.append(load_final_checkpoint(tmp_path / str(seed))["model"])
    assert have_equal_weights(*weights)


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    cfg = build_cocogan_config(tmp_path, {"SOLVER.CHECKPOINT_PERIOD": 2})
    train_model(cfg)
    reference_run = load_final_checkpoint(tmp_path)
    (tmp_path / "last_checkpoint").write_text("model_0000001.pth")
    (tmp_path / "model_final.pth").unlink()
    with pytest.raises(DGODError, match="before the classifiers were fitted"):
        evaluate_only(cfg)
    train_model(cfg, resume=True)
    assert all(have_equal_weights(load_final_checkpoint(tmp_path)[key], reference_run[key]) for key in ("model", "ema"))


def build_gan_and_batch(alignment):
    torch.manual_seed(0)
    overrides = {"DGOD.COCOGAN.ALIGNMENT": alignment, "DGOD.DATA.CLASSES": ("0", "1"), "DGOD.FAST.BF16": False}
    names = ("task_source", "unrelated_source", "unrelated_target")
    overrides["DGOD.COCOGAN.SPECTRAL_NORM"] = False
    return build_model(build_cocogan_config("unused", overrides)), {
        name: torch.randint(0, 256, (4, 1, 28, 28)) for name in names
    }


def test_each_loss_updates_only_generators_or_discriminators():
    gan, batch = build_gan_and_batch(0.1)
    for name, loss in gan([batch]).items():
        gan.zero_grad()
        loss.backward(retain_graph=True)
        reached = {key.split(".")[0] for key, parameter in gan.named_parameters() if parameter.grad is not None}
        assert reached == {"generators" if "fool" in name else "discriminators"}, name
        if name.endswith("target") and "task" not in name:  # the relevant task has no adversarial loss in the target
            head_gradient = gan.discriminators.judges.weight.grad
            assert head_gradient is None or (head_gradient[0].any() and not head_gradient[1].any())


def test_task_loss_gradient_is_reversed_for_features():
    gan, batch = build_gan_and_batch(0.1)
    conv_weight, classifier = gan.discriminators.shared[0].weight, gan.discriminators.task_classifiers.source
    actual = torch.autograd.grad(gan([batch])["loss_task_source"], [conv_weight, classifier.weight])
    real = to_unit_range(torch.cat([batch["unrelated_source"], batch["task_source"]]), gan.device)
    probability = classifier(gan.discriminators.extract_features({"source": real})["source"]).sigmoid()
    unreversed_loss = -((1 - probability[:4]).log().sum() + probability[4:].log().sum()) / 8
    conv_gradient, classifier_gradient = torch.autograd.grad(unreversed_loss, [conv_weight, classifier.weight])
    torch.testing.assert_close(actual, (-0.1 * conv_gradient, classifier_gradient), atol=1e-7, rtol=1e-3)
    assert not any("task" in name for name in build_gan_and_batch(0)[0]([batch]))


def test_domains_are_rendered_as_in_paper(tmp_path):
    gray = draw_glyphs(5, seed=1, task=0)[0]
    Image.new("RGB", (40, 30), (10, 100, 200)).save(tmp_path / "photo.png")
    cfg = build_cocogan_config(tmp_path, {"DGOD.COCOGAN.PHOTOS": tmp_path})
    expected = {
        "grey": gray[:, None],
        "negative": 255 - gray[:, None],
        "edge": np.stack([cv2.Canny(image, 100, 200) for image in gray])[:, None],
        "colour": np.abs(gray[:, None] - np.array([10, 100, 200])[:, None, None]),
    }
    for domain, images in expected.items():
        assert np.array_equal(render_domain(cfg, gray[..., None].repeat(3, 3), domain, seed=0), images), domain


def test_all_storage_formats_read_identically(tmp_path):
    images, labels = draw_glyphs(9, seed=1, task=0)
    order = np.argsort(labels, kind="stable")
    images, labels = images[order], labels[order]
    write_idx(tmp_path / "gzip", "train", images, labels)
    write_class_directories(tmp_path / "directories é/train", images, labels)
    (tmp_path / "directories é/train/0/._hidden.png").write_bytes(b"not an image")
    shutil.copytree(tmp_path / "gzip", tmp_path / "torchvision/raw")
    for name, suffix in (("plain", "-idx{}-ubyte"), ("dotted", ".idx{}-ubyte"), ("unpacked", "-idx{}-ubyte.gz")):
        (tmp_path / name).mkdir()
        for kind, array in (("images", images), ("labels", labels)):
            (tmp_path / name / f"train-{kind}{suffix.format(array.ndim)}").write_bytes(encode_idx(array))
    for directory in tmp_path.iterdir():
        image_set = read_image_set(str(directory), "train")
        assert np.array_equal(image_set.images[..., 1], images) and image_set.labels == list(map(str, labels)), (
            directory
        )

    write_idx(tmp_path / "emnist", "emnist-letters-train", images.transpose(0, 2, 1), labels + 1)
    write_idx(tmp_path / "emnist", "emnist-digits-train", images[:2], labels[:2])
    image_set = read_image_set(str(tmp_path / "emnist"), "train")
    assert np.array_equal(image_set.images[..., 0], images) and image_set.labels == ["abc"[label] for label in labels]


IMAGES, LABELS = np.random.default_rng(1).integers(0, 256, (4, 28, 28), np.uint8), np.arange(4, dtype=np.uint8)


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("images", encode_idx(IMAGES)[:-5], "truncated"),
        ("images", encode_idx(IMAGES) + b"more", "trailing bytes"),
        ("images", gzip.compress(encode_idx(IMAGES))[:-30], "damaged"),
        ("images", gzip.compress(encode_idx(IMAGES))[:-8] + bytes(8), "damaged"),
        ("images", encode_idx(IMAGES)[:9], "damaged"),
        ("images", encode_idx(LABELS), "not an idx file of images"),
        ("images", b"<html>404</html>", "not an idx file"),
        ("images", b"\0\0\x08\x03" + struct.pack(">3I", 2**31, 28, 28), "2 GiB"),
        ("images", encode_idx(IMAGES[:, :20]), "not 28 x 28"),
        ("labels", encode_idx(LABELS[:3]), "4 images, but .* 3 labels"),
        ("labels", None, "no train-labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_or_mismatched_idx_file_is_rejected(tmp_path, kind, content, message):
    write_idx(tmp_path, "train", IMAGES, LABELS)
    (path,) = tmp_path.glob(f"*{kind}*")
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(DGODError, match=f"train-.*{message}"):
        read_image_set(str(tmp_path), "train")


@pytest.mark.parametrize("seed", range(30))
def test_corrupted_byte_is_rejected_or_has_no_effect(tmp_path, seed):
    write_idx(tmp_path, "train", IMAGES, LABELS)
    rng = random.Random(seed)
    path = rng.choice(sorted(tmp_path.iterdir()))
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= rng.randrange(1, 256)
    path.write_bytes(content)
    try:
        image_set = read_image_set(str(tmp_path), "train")
    except DGODError as error:
        assert path.name in str(error)
    else:
        assert np.array_equal(image_set.images[..., 0], IMAGES) and image_set.labels == list(map(str, LABELS))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"DATASETS.TRAIN": "absent"}, "DETECTRON2_DATASETS"),
        ({"DATASETS.UNLABELED": "mnist"}, "cannot also be the unrelated task"),
        ({"DATASETS.TEST": "emnist"}, "not among the model's"),
        ({"DGOD.COCOGAN.TARGET_DOMAIN": "sepia"}, "not a CoCoGAN domain"),
        ({"DGOD.COCOGAN.TARGET_DOMAIN": "own"}, "its source images and its target images"),
        ({"DGOD.COCOGAN.PAIRS": 0}, "PAIRS"),
        ({"SOLVER.IMS_PER_BATCH": 7}, "multiple of 2"),
    ],
)
def test_invalid_config_fails_before_training(tmp_path, overrides, message):
    with pytest.raises(DGODError, match=message):
        train_model(build_cocogan_config(tmp_path, overrides))
    assert not (tmp_path / "metrics.json").exists()


def test_resume_rejects_changed_training_images(tmp_path):
    write_class_directories(tmp_path / "task", *draw_glyphs(12, seed=1, task=0))
    cfg = build_cocogan_config(tmp_path / "run", {"DATASETS.TRAIN": tmp_path / "task", "SOLVER.CHECKPOINT_PERIOD": 2})
    train_model(cfg)
    (tmp_path / "run/last_checkpoint").write_text("model_0000001.pth")
    (tmp_path / "run/model_final.pth").unlink()
    write_class_directories(tmp_path / "task", *draw_glyphs(12, seed=2, task=0))
    with pytest.raises(DGODError, match=r"DATASETS\.TRAIN entry"):
        train_model(cfg, resume=True)


def test_evaluation_preserves_unrelated_results_file(tmp_path):
    (tmp_path / "results.json").write_text('{"experiment": 1}')
    with pytest.raises(DGODError, match=r"results\.json"):
        evaluate_classifiers(build_cocogan_config(tmp_path), build_gan_and_batch(0)[0])
    assert (tmp_path / "results.json").read_text() == '{"experiment": 1}'


def test_classifiers_follow_reordered_classes():
    cfg = build_cocogan_config("unused", {"DGOD.DATA.CLASSES": ("c", "a", "b")})
    weights = build_model(cfg).state_dict()
    transferred = transfer_classes(cfg, build_model(cfg), weights, ("a", "b", "c"))
    for name in (f"classifiers.{domain}.2.{kind}" for domain in ("source", "target") for kind in ("weight", "bias")):
        assert torch.equal(transferred[name], weights[name][[2, 0, 1]])
