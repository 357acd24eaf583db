"""Libraries that are built on fx: feature extraction, `to_hetero` and e3nn."""

import copy
import pickle
from functools import partial

import torch

from ._inputs import filled, normal, tokens, with_gradients


def torchvision_features(name, nodes, size=32, **options):
    from torchvision import models
    from torchvision.models import feature_extraction

    model = filled(models.get_model(name, num_classes=3, **options))
    training, evaluation = feature_extraction.get_graph_node_names(model)
    extractor = feature_extraction.create_feature_extractor(model, nodes)
    copied = pickle.loads(pickle.dumps(copy.deepcopy(extractor))).train().eval()
    features = copied(normal(2, 3, size, size))
    names = {"training": training, "evaluation": evaluation, "keys": list(extractor.state_dict())}
    return names | features | with_gradients(copied, features[nodes[-1]])


def timm_features(name, size=64, **options):
    import timm
    from timm.models import FeatureGraphNet, get_graph_node_names

    model = filled(timm.create_model(name, **options))
    extractor = FeatureGraphNet(model, out_indices=(0, 1))
    first, second = extractor(normal(2, 3, size, size))
    results = {"names": get_graph_node_names(model)[1], "first": first}
    return results | with_gradients(extractor, second)


def heterogeneous_graphs():
    from torch_geometric.nn import SAGEConv, to_hetero

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = SAGEConv((-1, -1), 6), SAGEConv((-1, -1), 2)

        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index).relu(), edge_index)

    x = {"author": normal(5, 3), "paper": normal(5, 4, seed=1)}
    kinds = [("author", "writes", "paper"), ("paper", "cites", "paper"), ("paper", "by", "author")]
    edges = {kind: (tokens(2, 9) + number) % 5 for number, kind in enumerate(kinds)}
    model = to_hetero(Network(), (list(x), kinds))
    model(x, edges)  # Sizes the lazy layers.
    names = [node.name for node in model.graph.nodes]
    return {"names": names} | with_gradients(model, filled(model)(x, edges)["paper"])


def equivariant_convolution():
    from e3nn import o3
    from e3nn.nn import FullyConnectedNet, Gate

    given, harmonics = o3.Irreps("3x0e + 2x1o"), o3.Irreps.spherical_harmonics(2)
    gate = Gate("2x0e", [torch.tanh], "2x0e", [torch.sigmoid], "1x1o + 1x1e")
    product = o3.FullyConnectedTensorProduct(given, harmonics, gate.irreps_in, shared_weights=False)
    radial = FullyConnectedNet([1, 8, product.weight_numel], torch.relu)
    layers = [product, radial, o3.Linear(gate.irreps_out, "1x0e + 1x1o")]
    product, radial, linear = model = filled(copy.deepcopy(torch.nn.ModuleList(layers)))

    def convolve(x, offsets):
        directions = o3.spherical_harmonics(harmonics, offsets, True, "component")
        return linear(gate(product(x, directions, radial(offsets.norm(dim=1, keepdim=True)))))

    x, offsets = normal(7, given.dim), normal(7, 3, seed=1)
    turn = o3.angles_to_matrix(*torch.tensor([0.3, 1.1, -0.7]))
    output = convolve(x, offsets)
    turned = convolve(x @ given.D_from_matrix(turn).T, offsets @ turn.T)
    expected = output @ linear.irreps_out.D_from_matrix(turn).T
    torch.testing.assert_close(turned, expected, rtol=1e-4, atol=1e-4)
    return {"turned": turned} | with_gradients(model, output)


SLOW = {
    "resnet": partial(torchvision_features, "resnet18", ["layer1.0.bn2", "layer2"]),
    "efficientnet": partial(torchvision_features, "efficientnet_b0", ["features.2"]),
    "convnext": partial(torchvision_features, "convnext_tiny", ["features.1"]),
    "swin": partial(torchvision_features, "swin_t", ["features.1.1.attn", "features.2"]),
    "timm-resnet": partial(timm_features, "test_resnet"),
    "timm-efficientnet": partial(timm_features, "test_efficientnet"),
    "timm-convnext": partial(timm_features, "test_convnext"),
    "timm-nfnet": partial(timm_features, "test_nfnet"),
    "timm-vit": partial(timm_features, "test_vit", img_size=64),
    "to_hetero": heterogeneous_graphs,
    "e3nn": equivariant_convolution,
}
