"""The structural interface of a meta-architecture."""

import pytest
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from torch import nn

from dgod_d2.modeling.interface import ModelInterface, get_model_interface, is_detector, is_domain_detector
from support.tiny import build_model_config

SMALL_BACKBONE = {"DGOD.TIMM.NAME": "test_resnet"}


class StandaloneClassifier(nn.Module):
    is_detector = False

    @staticmethod
    def build_hooks(cfg):
        return [cfg.SEED]


def test_a_stock_detector_has_the_defaults():
    cfg = build_model_config("small/source.yaml", SMALL_BACKBONE | {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"})
    model = build_model(cfg)
    assert get_model_interface(cfg) == ModelInterface()
    assert get_model_interface(model) == ModelInterface(backbone=model.backbone)
    assert get_model_interface(cfg).build_hooks(cfg) == []


def test_a_class_without_a_base_class_provides_static_methods(monkeypatch):
    monkeypatch.setitem(META_ARCH_REGISTRY._obj_map, "StandaloneClassifier", StandaloneClassifier)
    cfg = build_model_config("small/source.yaml", {"MODEL.META_ARCHITECTURE": "StandaloneClassifier"})
    for interface in map(get_model_interface, (cfg, StandaloneClassifier())):
        assert interface.build_hooks(cfg) == [cfg.SEED]
        assert not interface.is_detector and interface.evaluate is None


def test_a_built_detector_exposes_its_components():
    interface = get_model_interface(build_model(build_model_config("small/msda.yaml", SMALL_BACKBONE)))
    assert tuple(interface.components) == interface.preset == ("MultiscaleAlignment",)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("DomainRCNN", (True, True)), ("GeneralizedRCNN", (True, False)), ("CoCoGAN", (False, False))],
)
def test_detectors_are_distinguished_from_classifiers(name, expected):
    cfg = build_model_config("small/source.yaml", {"MODEL.META_ARCHITECTURE": name})
    assert (is_detector(cfg), is_domain_detector(cfg)) == expected
