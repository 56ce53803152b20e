"""The names and calls that the first release documented, on which users' programs depend."""

import inspect
import pkgutil

import pytest

import dgod_d2

# Each name with the number of positional arguments and the keyword arguments of its documented calls.
DOCUMENTED_CALLS = [
    ("dgod_d2:Component", 2, ""),
    ("dgod_d2:Component.add_losses", 2, ""),
    ("dgod_d2:Component.build_hooks", 0, "cfg"),
    ("dgod_d2:Component.enabled", 0, "cfg"),
    ("dgod_d2:Component.transform_batch", 1, "batch step"),
    ("dgod_d2:Component.transform_feature", 1, "name feature step"),
    ("dgod_d2:Component.transform_images", 1, "images step"),
    ("dgod_d2:COMPONENT_REGISTRY.register", 0, ""),
    ("dgod_d2:DGODTrainer", 0, "cfg"),
    ("dgod_d2:DomainEvaluator", 2, ""),
    ("dgod_d2:Predictor", 1, ""),
    ("dgod_d2:Predictor", 2, ""),
    ("dgod_d2:Predictor.__call__", 1, "image"),
    ("dgod_d2:Predictor.detect", 1, "records"),
    ("dgod_d2:Predictor.predict", 1, "images"),
    ("dgod_d2:Predictor.video", 1, "path"),
    ("dgod_d2:TargetClassifier", 1, ""),
    ("dgod_d2:TargetClassifier.__call__", 2, ""),
    ("dgod_d2:add_dgod_config", 0, "cfg"),
    ("dgod_d2:build_method_hooks", 0, "cfg"),
    ("dgod_d2:build_optimizer", 2, ""),
    ("dgod_d2:build_train_loader", 1, ""),
    ("dgod_d2:build_train_loader", 0, "cfg mapper"),
    ("dgod_d2:config_section", 1, ""),
    ("dgod_d2:load_config", 0, "overrides"),
    ("dgod_d2:load_config", 0, "path overrides"),
    ("dgod_d2:model_zoo.get", 1, "device overrides"),
    ("dgod_d2:model_zoo.get_config", 1, "overrides"),
    ("dgod_d2:model_zoo.get_config_file", 1, ""),
    ("dgod_d2:setup_datasets", 0, "cfg"),
    ("dgod_d2.cli.main:main", 0, ""),
    ("dgod_d2.cli.main:main", 1, ""),
    ("dgod_d2.config:batch_size", 2, ""),
    ("dgod_d2.config:config_section", 1, ""),
    ("dgod_d2.config:flatten", 1, ""),
    ("dgod_d2.config:scales_with_ranks", 1, "RAMP_ITERS"),
    ("dgod_d2.config:step_count", 2, ""),
    ("dgod_d2.config:step_decay", 2, ""),
    ("dgod_d2.data.catalog:labelled_records", 2, ""),
    ("dgod_d2.data.generated:write_scenes", 2, "night seed"),
    ("dgod_d2.evaluation:evaluate", 0, "cfg model"),
    ("dgod_d2.inference.export:export_run", 3, "overwrite"),
    ("dgod_d2.modeling.components:DetectorShapes.feature", 1, "name"),
    ("dgod_d2.modeling.rcnn:assemble_rcnn", 0, "settings backbone proposal_generator roi_heads pixel_mean pixel_std"),
    ("dgod_d2.ops:masked_mean", 3, ""),
    ("dgod_d2.ops:valid_area", 3, ""),
    ("dgod_d2.report:write_report", 2, ""),
]
DOCUMENTED_ATTRIBUTES = {
    "dgod_d2": "DGODError",
    "dgod_d2:Component": "aligns_domains uses_target_features target_features uses_target_regions start_key "
    "fixed_shape",
    "dgod_d2.modeling.batch:Batch": "images sizes is_target targets",
    "dgod_d2.modeling.components:DetectorShapes": "trunk",
    "dgod_d2.modeling.components:Regions": "boxes features logits",
    "dgod_d2.modeling.components:Step": "batch features regions losses metrics",
    "dgod_d2.modeling.rcnn": "DomainROIHeads FixedShapeRPN",
}


@pytest.mark.parametrize(("name", "positional_count", "keywords"), DOCUMENTED_CALLS)
def test_a_documented_call_matches_the_signature(name, positional_count, keywords):
    inspect.signature(pkgutil.resolve_name(name)).bind(*range(positional_count), **dict.fromkeys(keywords.split()))


@pytest.mark.parametrize(("name", "attributes"), DOCUMENTED_ATTRIBUTES.items())
def test_a_documented_attribute_exists(name, attributes):
    owner = pkgutil.resolve_name(name)
    fields = getattr(owner, "__dataclass_fields__", {})
    assert [key for key in attributes.split() if key not in fields and not hasattr(owner, key)] == []


def test_a_star_import_provides_every_documented_name_of_the_root_package():
    names = {name.partition(":")[2].partition(".")[0] for name, *_ in DOCUMENTED_CALLS if name.startswith("dgod_d2:")}
    assert names | {"DGODError"} <= set(dgod_d2.__all__)
