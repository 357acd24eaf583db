"""`quantize_dynamic`, against PyTorch's."""

import copy
import pickle

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow import mock_torch, nn
from rillflow.quantization import quantize_dynamic
from tests.twins import normal, randomized

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch:UserWarning")


def network(fw):
    n = fw.nn
    inner = n.Sequential(n.Linear(70, 9, bias=False), n.Tanh(), n.Linear(9, 4))
    return randomized(fw, n.Sequential(n.Linear(33, 70), n.ReLU(), inner))


def converted(model):
    return [name for name, x in model.named_modules() if "Quantized" in x._get_name()]


@pytest.mark.parametrize(
    "spec",
    [
        "None",
        "{nn.Linear}",
        "{'2'}",
        "{'0', '2.2', nn.Conv2d}",
        "set()",
        "{nn.Linear: q.default_dynamic_qconfig, '2.0': None}",
        "{'': q.float16_dynamic_qconfig, '2': None}",
        "{nn.Sequential: q.per_channel_dynamic_qconfig}",
    ],
)
def test_the_same_layers_get_the_same_weights(spec):
    def run(fw):
        model, q = network(fw), fw.ao.quantization
        small = q.quantize_dynamic(model, eval(spec, {"nn": fw.nn, "q": q}))
        assert model.training and not small.training and not converted(model)
        weights = {name: small.get_submodule(name).weight() for name in converted(small)}
        values = {k: (w.dequantize() if w.is_quantized else w).tolist() for k, w in weights.items()}
        x = normal(fw, 5, 33)
        return values, float((small(x) - model(x)).detach().norm() / model(x).detach().norm())

    (ours, our_error), (theirs, their_error) = run(flow), run(torch)
    assert ours == theirs and our_error <= their_error + 1e-5


def test_a_weight_describes_itself_as_pytorchs_does():
    def run(fw):
        q, model = fw.quantization, network(fw)
        spec = {"0": q.default_dynamic_qconfig, "2": q.per_channel_dynamic_qconfig}
        assert q.quantize_dynamic(model, spec, inplace=True) is model
        whole, rows = model[0].weight(), model[2][0].weight()
        assert whole.dtype == fw.qint8 and model[2][0].bias() is None
        assert (whole.qscheme(), rows.qscheme()) == (fw.per_tensor_affine, fw.per_channel_affine)
        with pytest.raises(RuntimeError):
            rows.q_scale()
        tensors = whole.int_repr(), rows.q_per_channel_scales(), rows.q_per_channel_zero_points()
        numbers = whole.q_scale(), whole.q_zero_point(), rows.q_per_channel_axis(), *whole.shape
        return numbers, [x.tolist() for x in (*tensors, model[0].bias())]

    assert run(flow) == run(torch)


@pytest.mark.parametrize(("dtype", "tolerance"), [("qint8", 0.05), ("float16", 2e-3)])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"])
def test_recurrent_layers_are_near_pytorchs(name, dtype, tolerance):
    def run(fw):
        options = {} if "Cell" in name else {"num_layers": 2, "bidirectional": True}
        layer = randomized(fw, getattr(fw.nn, name)(6, 5, **options))
        layer.load_state_dict({key: x / 3 for key, x in layer.state_dict().items()})
        small = fw.quantization.quantize_dynamic(fw.nn.Sequential(layer), dtype=getattr(fw, dtype))
        assert type(small[0]) is getattr(fw.ao.nn.quantized.dynamic, name)
        assert not list(small.parameters())
        y = small(normal(fw, 3, 6) if "Cell" in name else normal(fw, 4, 3, 6))
        return y[0].detach().numpy()

    np.testing.assert_allclose(run(flow), run(torch), atol=tolerance)


def test_embeddings_agree():
    def run(fw):
        model = randomized(fw, fw.nn.Sequential(fw.nn.Embedding(10, 12)))
        small = fw.quantization.quantize_dynamic(model, dtype=fw.quint8)
        assert small[0].weight().dtype == fw.quint8
        return small(fw.tensor([[1, 9], [0, 4]])).numpy(), small[0].weight().dequantize().numpy()

    for ours, theirs in zip(run(flow), run(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("dtype", [flow.qint8, flow.float16])
def test_it_saves_and_loads(dtype):
    def build():
        return quantize_dynamic(nn.Sequential(nn.Linear(5, 6), nn.GRUCell(6, 3)), dtype=dtype)

    small, loaded, x = build(), build(), flow.randn(2, 5)
    loaded.load_state_dict(small.state_dict())
    for other in loaded, copy.deepcopy(small).float(), pickle.loads(pickle.dumps(small)):
        assert flow.equal(other(x), small(x)) and other[0].dtype is dtype


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float64])
def test_float16_weights_take_any_float_input(dtype):
    model, x = nn.Sequential(nn.Linear(5, 6)), flow.randn(2, 5)
    y = quantize_dynamic(model, dtype=flow.float16).to(dtype)(x.to(dtype))
    assert y.dtype is dtype and flow.allclose(y.float(), model(x), atol=0.03)


def test_a_shared_layer_is_found_by_either_path_and_weights_cannot_be_assigned():
    shared = nn.Linear(2, 2)
    small = quantize_dynamic(nn.Sequential(shared, shared, nn.GRUCell(2, 2)), {"1", "2"})
    assert converted(small) == ["0", "2"] and small[0] is small[1]
    for layer, name in (small[0], "weight"), (small[0], "bias"), (small[2], "weight_ih"):
        with pytest.raises(RuntimeError, match="cannot be written"):
            setattr(layer, name, flow.zeros(2, 2))


def test_attention_keeps_its_projection_and_a_mapping_is_honoured():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16).eval(), flow.randn(3, 2, 8)
    small = quantize_dynamic(layer)
    assert converted(small) == ["linear1", "linear2"]
    assert flow.allclose(small(x), layer(x), atol=0.03)

    class Dropped(nn.Identity):
        from_float = classmethod(lambda cls, layer: cls())

    assert type(quantize_dynamic(layer, mapping={nn.Linear: Dropped}).linear1) is Dropped


def test_what_is_not_done_is_said():
    model = nn.Sequential(nn.Linear(2, 2), nn.Embedding(2, 2), nn.EmbeddingBag(2, 2))
    for kind, message, arguments in (
        (NotImplementedError, "'1': its qconfig must be a dynamic one", ({"0", "1"},)),
        (NotImplementedError, "no quantized EmbeddingBag", (None, flow.quint8)),
        (NotImplementedError, "'0': its qconfig", ({"0": "static"},)),
        (ValueError, "dtype must be", (None, flow.int8)),
        (TypeError, "a set or a dict", (nn.Linear,)),
    ):
        with pytest.raises(kind, match=message):
            quantize_dynamic(model, *arguments, inplace=True)
        assert not converted(model) and not hasattr(model[0], "qconfig")
    with pytest.warns(UserWarning, match="no module named 'fc'"):
        quantize_dynamic(model, {"fc"})
    with pytest.warns(UserWarning, match="inside a model"):
        quantize_dynamic(model[0])


def test_pytorchs_paths_lead_here():
    with mock_torch.enable():
        import torch.nn.quantized.dynamic as old
        from torch.ao.quantization.qconfig import default_dynamic_qconfig
        from torch.ao.quantization.quantize import quantize_dynamic as found

        small = found(network(flow), {nn.Linear: default_dynamic_qconfig})
        assert isinstance(pickle.loads(pickle.dumps(small))[0], old.Linear)
