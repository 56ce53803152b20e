"""SE-COT's modules against loop implementations of their equations."""

import itertools
import math

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn
from torch.nn import functional as F

from dgod_d2.checkpoint.class_transfer import transfer_classes
from dgod_d2.methods.secot import disentangling
from dgod_d2.methods.secot.chains import Chain, embed_chains
from dgod_d2.methods.secot.spaces import CONTROLS, SPACES
from dgod_d2.modeling.backbones.clip_backbone import ImageEncoder, embed_texts, load_clip
from dgod_d2.modeling.batch import Batch, PaddedShape, pack_batch
from dgod_d2.modeling.components import Step
from dgod_d2.ops import valid_area
from support.tiny import build_model_config, build_trainable_model, make_random_input

SIZES = torch.tensor([[3.0, 4.0], [2.0, 3.0]])
VALID = valid_area(SIZES, torch.empty(2, 1, 3, 4))
FLOAT32 = {"DGOD.FAST.BF16": False}
TEXT_HEAD = FLOAT32 | {"DGOD.DATA.CLASSES": ("car", "traffic_light", "bus"), "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4}


def list_valid_locations(image=None):
    return [
        (n, slice(None), y, x)
        for n, (height, width) in enumerate(SIZES.int().tolist())
        for y, x in itertools.product(range(height), range(width))
        if image in (None, n)
    ]


def compute_cosine(first, second):
    return first @ second / (first.norm() * second.norm())


def compute_mean(values):
    return torch.stack(values).mean(0)


def test_losses_match_equations():
    source, style, content, prototypes = torch.randn(4, 2, 5, 3, 4)
    terms = [
        [(compute_cosine(source[location], branch[location]) / 0.5).exp() for branch in (style, content)]
        for location in list_valid_locations()
    ]
    actual = disentangling.compute_disentangling_loss(source, style, content, VALID, 0.5)
    torch.testing.assert_close(actual, compute_mean([-(near / (near + far)).log() for near, far in terms]))

    projection, text = nn.Linear(5, 7), torch.randn(7)
    expected = compute_mean(
        [
            1
            - compute_cosine(projection(compute_mean([style[location] for location in list_valid_locations(n)])), text)
            for n in range(2)
        ]
    )
    torch.testing.assert_close(disentangling.compute_style_loss(style, text, projection, VALID), expected)

    for kind, distance in {"cosine": lambda a, b: 1 - compute_cosine(a, b), "mse": F.mse_loss}.items():
        expected = compute_mean(
            [distance(prototypes[location], content[location]) for location in list_valid_locations()]
        )
        torch.testing.assert_close(disentangling.compute_content_loss(prototypes, content, VALID, kind), expected)


def test_prototype_clustering_matches_equations():
    module, maps = disentangling.PrototypeClustering(5, 3), torch.randn(2, 5, 3, 4)
    actual = module(maps, VALID)
    for image in range(2):
        residuals = torch.zeros(3, 5)
        for location in list_valid_locations(image):
            unit = maps[location] / maps[location].norm()
            for k, weight in enumerate(module.assign(unit).softmax(0)):
                residuals[k] += weight * (unit - module.centres[k])
        flat = torch.cat([row / row.norm() for row in residuals])
        summary = module.project(flat / flat.norm())
        for location in list_valid_locations(image):
            torch.testing.assert_close(actual[location], module.fuse(torch.cat([maps[location], summary])))


def test_adain_interpolates_channel_statistics():
    maps, styles = torch.randn(2, 5, 3, 4) * 3 + 1, torch.rand(2, 10)
    for strength in (1.0, 0.25):
        styled = SPACES["adain"].apply(maps, VALID, styles, torch.full((2, 1), strength))
        for image in range(2):
            before, after = (
                torch.stack([x[location] for location in list_valid_locations(image)]) for x in (maps, styled)
            )
            original_statistics, styled_statistics = (
                torch.cat([x.mean(0), x.std(0, correction=0)]) for x in (before, after)
            )
            torch.testing.assert_close(
                styled_statistics, torch.lerp(original_statistics, styles[image], strength), atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize("space", SPACES)
def test_zero_strength_is_identity(space):
    images = torch.rand(2, 3, 3, 4) * 255
    styles = torch.rand(2, len(SPACES[space].create_initial_style(images)))
    torch.testing.assert_close(SPACES[space].apply(images, VALID, styles, torch.zeros(2, 1)), images, atol=0.05, rtol=0)


def test_each_pixel_control_changes_image_and_ignores_padding():
    image = torch.rand(1, 3, 12, 14) * 200 + 20
    padded = F.pad(image, (0, 5, 0, 7), value=99)
    hazy = torch.tensor([[0.3 * name.startswith("haze_at") for name in CONTROLS]])

    def apply(x, style):
        return SPACES["pixels"].apply(x, valid_area(torch.tensor([[12, 14]]), x), style, torch.ones(1, 1))

    for name, style in zip(CONTROLS, hazy + 0.5 * torch.eye(len(CONTROLS))[:, None], strict=True):
        assert (apply(image, style) - apply(image, hazy)).abs().max() > 1, name
        if name not in ("grain", "mottle"):
            torch.testing.assert_close(apply(padded, style)[..., :12, :14], apply(image, style), atol=1e-3, rtol=0)


def test_chain_embeddings_are_cumulative_sums():
    chain = Chain(("a", "b"), "phrase", "sentence", ("c",), "template", ("sunny", "day"))
    table = {text: F.normalize(torch.randn(6), dim=0) for text in (*chain.get_texts(5), *chain.source)}
    levels = [table["a"] + table["b"]]
    for text in ("phrase", "sentence", "c", "template"):
        levels.append(levels[-1] + table[text])
    for depth, expected in enumerate([table["sentence"], *levels[1:]], 1):
        actual, source = embed_chains([chain], depth, lambda texts: torch.stack([table[text] for text in texts]))
        torch.testing.assert_close(actual[0], expected / expected.norm())
    torch.testing.assert_close(source[0], (table["sunny"] + table["day"]) / (table["sunny"] + table["day"]).norm())


@pytest.mark.parametrize("name", ["secot/ablations/all.yaml", "secot/reference.yaml"])
def test_padding_changes_no_loss_and_no_output(name):
    model = build_trainable_model(build_model_config(name, TEXT_HEAD | {"DGOD.SECOT.RESTYLE_PROB": 1.0}))
    restyling, modules = model.components.values()
    for parameter in modules.parameters():
        nn.init.normal_(parameter, std=0.2)
    maps, results = torch.rand(1, modules.merge.out_channels, 3, 4), []
    for x in (maps, F.pad(maps, (0, 2, 0, 3), value=7)):
        torch.manual_seed(0)
        step = Step(Batch(None, SIZES[:1] * modules.stride, torch.tensor([False]), None))
        restyling.transform_images(None, step)
        for component in (restyling, modules):
            x = component.transform_feature(modules.layer, x, step)
        results.append((x[..., :3, :4], step.losses))
    assert set(step.losses) == {"loss_disentangle", "loss_style", "loss_content"}
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("row", ["all", "chain", "chain_disentangling", "chain_prototypes"])
def test_untrained_modules_are_identity_and_styles_apply_only_in_training(row):
    model = build_trainable_model(build_model_config(f"secot/ablations/{row}.yaml", FLOAT32))
    sample = make_random_input(64, 96, 2)
    batch = pack_batch([sample], PaddedShape(64, 96, 2), model.device, [sample["instances"]])
    expected_features = model.backbone((batch.images - model.pixel_mean) / model.pixel_std)
    torch.testing.assert_close(model.eval().extract_features(Step(batch), 1), expected_features)
    assert not torch.allclose(model.train().extract_features(Step(batch), 1)["p3"], expected_features["p3"], atol=1e-3)


@pytest.mark.parametrize("probability", [0.2, 0.5, 1.0])
def test_source_images_are_restyled_with_configured_probability_and_target_images_never(probability):
    cfg = build_model_config(
        "small/secot.yaml", {"DGOD.SECOT.RESTYLE_PROB": probability, "DGOD.TIMM.NAME": "test_resnet"}
    )
    samples = [make_random_input(8, 8, 0) | {"is_target": index == 2} for index in range(3)] + [make_random_input(8, 8)]
    batch = pack_batch(samples, PaddedShape(8, 8, 1), torch.device("cpu"), [x["instances"] for x in samples[:3]])
    component, images = build_trainable_model(cfg).components["StyleEvolution"], batch.images.float()
    changed = [(component.transform_images(images, Step(batch)) - images).abs().amax((1, 2, 3)) > 1 for _ in range(200)]
    assert torch.stack(changed).float().mean(0).tolist() == pytest.approx([probability, probability, 0, 0], abs=0.1)


def test_image_encoder_matches_open_clip():
    tower = load_clip(build_model_config()).visual
    for name, value in tower.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5, 1) if "running_var" in name else value.normal_(std=0.3)
    images = torch.rand(2, 3, 64, 64) * 255
    pixel_mean, std = (torch.tensor(tower.preprocess_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = F.normalize(tower((images / 255 - pixel_mean) / std))
    encoder = ImageEncoder(tower)
    for stage in (None, "res2", "res4"):
        torch.testing.assert_close(
            encoder(encoder.forward_stages(images, None, stage), stage), expected, atol=1e-4, rtol=1e-3
        )


def test_class_logits_are_scaled_cosines_with_class_name_embeddings(monkeypatch):
    cfg = build_model_config("secot/source_only/weather_r50.yaml", TEXT_HEAD)
    clip = load_clip(cfg)
    monkeypatch.setattr("dgod_d2.methods.secot.text_classifier.load_clip", lambda _: clip)
    classifier = build_model(cfg).roi_heads.box_predictor.cls_score
    texts = embed_texts(cfg, clip, [f"a photo of a {name}" for name in ("car", "traffic light", "bus")])
    region = torch.randn(12)
    expected = [100 * compute_cosine(region, text).item() for text in texts] + [0]
    assert classifier(region[None])[0].tolist() == pytest.approx(expected, abs=1e-3)
    # A checkpoint with only some of the classes: the others are embedded again.
    classifier.load_state_dict({"embeddings": torch.ones(4, 12) * torch.tensor([[1], [0], [1], [0]])})
    assert math.isclose(classifier.embeddings[0, 0], 1) and torch.allclose(classifier.embeddings[1], texts[1])


def test_prototypes_and_text_embeddings_follow_reordered_classes():
    cfg = build_model_config("secot/weather_r50.yaml", TEXT_HEAD)
    model = build_model(cfg)
    weights = {name: torch.rand(tensor.shape) for name, tensor in model.state_dict().items()}
    transferred = transfer_classes(cfg, model, weights, ("traffic_light", "bus", "car"))
    name, order = "roi_heads.box_predictor.cls_score.embeddings", [2, 0, 1]
    assert torch.equal(transferred[name], weights[name][[*order, 3]])
    prefix = "components.StyleContentModules.prototypes."
    for name in (prefix + suffix for suffix in ("centres", "assign.weight", "assign.bias")):
        assert torch.equal(transferred[name], weights[name][order])
    name = prefix + "project.weight"
    assert torch.equal(transferred[name], weights[name].unflatten(1, (3, -1))[:, order].flatten(1))
