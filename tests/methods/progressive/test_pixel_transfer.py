import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle

from dgod_d2 import DGODError, DGODTrainer
from dgod_d2.cli.main import main
from dgod_d2.methods.progressive.composites import Jitter, compose_image, find_background_crops
from dgod_d2.methods.progressive.crops import CropMapper
from dgod_d2.methods.progressive.osgan import OSGAN
from dgod_d2.methods.progressive.radar import simulate_radar_image
from dgod_d2.methods.progressive.ship_masks import append_ship_channel, extract_ship_mask
from support.tiny import build_model_config, build_run_arguments, build_run_config

TINY_GAN = {"DGOD.OSGAN.WIDTH": 4, "DGOD.OSGAN.BLOCKS": 1}


def draw_ship(rng, size=96):
    """Return an image of a bright rotated hull on noisy water, the hull's corners, and its annotation."""
    image = rng.normal((20, 60, 70), 2, (size, size, 3)).astype(np.uint8)
    corners = cv2.boxPoints((rng.uniform(30, size - 30, 2).tolist(), (36, 10), rng.uniform(0, 180))).round()
    mask = cv2.fillConvexPoly(np.zeros((size, size), np.uint8), corners.astype(int), 1)
    image[mask > 0] = 230
    x, y, width, height = cv2.boundingRect(mask)
    return image, corners, {"bbox": [x, y, x + width, y + height], "category_id": 0}


def write_record(path, image, annotations):
    Image.fromarray(image).save(path)
    size = {"height": image.shape[0], "width": image.shape[1]}
    return {"file_name": str(path), "image_id": path.name, "annotations": annotations} | size


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("outline", ["upright", "polygon", "rle"])
def test_pasted_ship_has_tight_box_and_no_source_background(seed, outline):
    rng = np.random.default_rng(seed)
    image, corners, annotation = draw_ship(rng)
    if outline == "polygon":
        annotation["segmentation"] = [(corners + 0.5).ravel().tolist()]
    if outline == "rle":
        annotation["segmentation"] = rle.encode(np.asfortranarray(image[..., 0] > 200).astype(np.uint8))
    background = np.zeros((20, 30, 3), np.uint8)
    composite, (pasted,) = compose_image(image, {"annotations": [annotation]}, background, rng, Jitter(0.2, 90, 1))
    bright = composite[..., 0] > 120
    x, y, width, height = cv2.boundingRect(bright.astype(np.uint8))
    np.testing.assert_allclose(pasted["bbox"], [x, y, x + width, y + height], atol=2)
    assert bright.sum() == pytest.approx((image[..., 0] > 120).sum(), rel=0.15)
    assert not composite[cv2.dilate(bright.astype(np.uint8), np.ones((9, 9))) == 0].any()
    assert pasted["bbox"] != annotation["bbox"]


def test_no_mask_is_extracted_from_cluttered_background():
    rng = np.random.default_rng(0)
    image, _, annotation = draw_ship(rng)
    assert extract_ship_mask(image, annotation) is not None
    assert extract_ship_mask(rng.integers(0, 256, image.shape, dtype=np.uint8), annotation) is None


def test_radar_model_brightens_hulls_and_adds_speckle():
    image, _, annotation = draw_ship(np.random.default_rng(0))
    hull = image[..., 0] > 200
    image[hull] = (110, 10, 10)
    ships = torch.from_numpy(append_ship_channel(image, {"annotations": [annotation]})[..., 3]) / 255
    assert ((ships.numpy() > 0) != hull).sum() < 0.1 * hull.sum()
    background = torch.full((16, 1, 96, 96), 0.05).log()
    assert simulate_radar_image(background, ships.expand_as(background))[:, 0, hull].mean(1).min() > 3 * 0.05
    images = simulate_radar_image(background)
    torch.testing.assert_close(images.mean((1, 2, 3)), torch.full((16,), 0.05), atol=0.002, rtol=0)
    variation = images.std((1, 2, 3)) / 0.05
    assert variation.min() > 0.12 and variation.max() < 0.6  # single-look speckle has 0.52


def test_backgrounds_are_smoothest_box_free_crops_or_user_images(tmp_path):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (64, 64, 3), dtype=np.uint8)  # land
    image[:32, :32] = rng.integers(40, 44, (32, 32, 3))
    image[32:, 32:] = rng.integers(90, 92, (32, 32, 3))  # smoother, but contains a box
    image[:32, 32:] = 0  # nodata
    record = write_record(tmp_path / "coast.png", image, [{"bbox": [50, 50, 55, 55]}])
    (background,) = find_background_crops(build_model_config(), [record])
    assert np.array_equal(background, image[:32, :32])
    covered = record | {"annotations": [{"bbox": [0, 0, 64, 64]}]}
    with pytest.raises(DGODError, match=r"COMPOSITES\.SEA"):
        find_background_crops(build_model_config(), [covered])
    (user_background,) = find_background_crops(
        build_model_config("small/source.yaml", {"DGOD.COMPOSITES.SEA": tmp_path}), [covered]
    )
    assert np.array_equal(user_background, image)


def test_salient_crops_contain_ships_without_labels(tmp_path):
    image = np.full((256, 256, 3), 30, np.uint8)
    image[200:210, 40:50] = 250
    record = write_record(tmp_path / "sea.png", image, [])
    hit_rates = []
    for fraction in (0.0, 1.0):
        np.random.seed(0)
        options = {"CROP_SIZE": 32, "CROPS_PER_IMAGE": 50, "SALIENT_FRACTION": fraction}
        cfg = build_model_config("small/source.yaml", {f"DGOD.OSGAN.{key}": value for key, value in options.items()})
        hit_rates.append((CropMapper(cfg)(record)["crops"].flatten(1).amax(1) > 200).float().mean())
    assert hit_rates[0] < 0.2 and hit_rates[1] == 1


def test_network_architectures_match_paper():
    gan = OSGAN(build_model_config("progressive/vgg16_air_sarship.yaml"))
    generator = gan.generators["target"]
    assert [layer[0].stride[0] for layer in generator.encoder] == [1, 2, 2]
    assert len(generator.blocks) == 8 and generator.decoder[0][0].in_channels == 2 * 256
    plain = OSGAN(build_model_config("progressive/ablations/cyclegan.yaml"))
    assert plain.generators["target"].decoder[0][0].in_channels == 256
    field = 1
    for layer in reversed(list(gan.discriminators["target"].modules())):
        if isinstance(layer, torch.nn.Conv2d):
            field = (field - 1) * layer.stride[0] + layer.kernel_size[0]
    assert field == 70


def test_losses_match_equations():
    gan = OSGAN(build_model_config("progressive/vgg16_air_sarship.yaml", TINY_GAN))
    optical, sar = torch.randint(0, 256, (2, 2, 32, 32, 3), dtype=torch.uint8)
    losses, images = gan.compute_generator_losses({"source": optical, "target": sar})
    optical, sar = (x.permute(0, 3, 1, 2) / 127.5 - 1 for x in (optical, sar))
    to_sar, to_optical, discriminator = gan.generators["target"], gan.generators["source"], gan.discriminators["target"]
    torch.testing.assert_close(losses["fool_target"], ((discriminator(to_sar(optical)) - 1) ** 2).mean())
    torch.testing.assert_close(losses["cycle_source"], 10 * (to_optical(to_sar(optical)) - optical).abs().mean())
    torch.testing.assert_close(losses["cycle_target"], 10 * (to_sar(to_optical(sar)) - sar).abs().mean())
    expected = (((discriminator(sar) - 1) ** 2).mean() + (discriminator(to_sar(optical)) ** 2).mean()) / 2
    torch.testing.assert_close(gan.compute_discriminator_losses(images)["judge_target"], expected)


@pytest.mark.parametrize("name", ["progressive/vgg16_air_sarship.yaml", "small/progressive.yaml"])
def test_translation_preserves_image_size(name):
    image = torch.randint(0, 256, (37, 50, 3), dtype=torch.uint8)
    assert OSGAN(build_model_config(name, TINY_GAN)).translate(image).shape == image.shape


@pytest.mark.slow
def test_translate_command_writes_dataset_that_training_reuses(dataset_overrides, tmp_path):
    main(["translate", *build_run_arguments("small/progressive.yaml", dataset_overrides, tmp_path)])
    stage = tmp_path / "stages/transition"
    source, translated = (
        json.loads(path.read_text()) for path in (dataset_overrides["DATASETS.TRAIN"], stage / "transition.json")
    )
    assert len(translated["images"]) > len(source["images"])
    original_annotations = translated["annotations"][: len(source["annotations"])]
    assert [box["bbox"] for box in original_annotations] == [box["bbox"] for box in source["annotations"]]
    assert Image.open(stage / "sheet.png").height > 700

    modification_time = (stage / "osgan.pth").stat().st_mtime_ns
    trainer = DGODTrainer(build_run_config("small/progressive.yaml", dataset_overrides, tmp_path))
    trainer.train()
    assert (stage / "osgan.pth").stat().st_mtime_ns == modification_time
    assert all(record["file_name"].startswith(str(stage)) for record in trainer.data_loader.streams.source)
    arguments = build_run_arguments("small/progressive.yaml", dataset_overrides, tmp_path, {"DGOD.OSGAN.SKIP": False})
    with pytest.raises(SystemExit, match=r"DGOD\.OSGAN\.SKIP True, not False"):
        main(["translate", *arguments])


def test_from_config_applies_memory_format_to_weights(monkeypatch):
    monkeypatch.setattr("dgod_d2.methods.progressive.osgan.get_memory_format", lambda _cfg: torch.channels_last)
    gan = OSGAN(build_model_config("progressive/vgg16_air_sarship.yaml", TINY_GAN))
    weights = [parameter for parameter in gan.parameters() if parameter.ndim == 4]
    assert weights and all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


def test_crop_size_below_discriminator_minimum_is_rejected():
    with pytest.raises(DGODError, match="CROP_SIZE must be at least 24, not 23"):
        OSGAN(build_model_config("progressive/vgg16_air_sarship.yaml", TINY_GAN | {"DGOD.OSGAN.CROP_SIZE": 23}))
