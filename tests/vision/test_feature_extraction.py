"""The results of a model's inner steps. `tests/ecosystem` has the real torchvision's."""

import copy
import pickle

import pytest

import rillflow as flow
from rillflow import nn
from rillflow.vision import models
from rillflow.vision.models.feature_extraction import create_feature_extractor, get_graph_node_names
from rillflow.vision.models.resnet import BasicBlock


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = BasicBlock(2, 2), nn.Linear(2, 1)

    def forward(self, x):
        x = self.block(x).mean((2, 3))
        return self.head(x * 2 if self.training else x)


def test_names_are_torchvisions():
    with pytest.warns(UserWarning, match="train_return_nodes"):
        training, evaluation = get_graph_node_names(Model())
    block = [f"block.{x}" for x in ["conv1", "bn1", "relu", "conv2", "bn2", "add", "relu_1"]]
    assert evaluation == ["x", *block, "mean", "head"]
    assert training == ["x", *block, "mean", "mul", "head"]


def test_an_extractor_follows_its_mode_and_keeps_only_what_it_needs():
    model, x = Model().eval(), flow.randn(2, 2, 3, 3)
    nodes = {"train_return_nodes": {"mul": "y"}, "eval_return_nodes": {"block": "y"}}
    extractor = create_feature_extractor(model, **nodes, suppress_diff_warning=True)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(extractor)))
    assert not model.training and not hasattr(extractor, "head")
    assert copied(x)["y"].equal(model.block(x))
    assert copied.train()(x)["y"].equal(model.train().block(x).mean((2, 3)) * 2)
    assert not extractor.training


def test_bad_nodes_are_refused():
    with pytest.raises(ValueError, match="no node 'bloc'"):
        create_feature_extractor(Model(), ["bloc"], suppress_diff_warning=True)
    with pytest.raises(ValueError, match="either return_nodes"):
        create_feature_extractor(Model(), train_return_nodes=["head"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.VisionTransformer(32, 16, 1, 2, 8, 8),
        lambda: models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [3, 3]),
        lambda: models.efficientnet_b0(num_classes=2),
    ],
)
def test_models_whose_code_depends_on_sizes_can_be_traced(build):
    with flow.device("meta"):
        model, x = build().train(), flow.ones(2, 3, 32, 32)
    assert flow.fx.symbolic_trace(model)(x).shape == model(x).shape
