"""What the table cannot say of recurrent layers, and packed sequences."""

import copy
import pickle

import pytest
import torch

import rillflow as flow
from rillflow import nn
from rillflow.nn.utils import rnn
from tests.table.running import assert_clear, assert_close
from tests.twins import assert_alike, gradients, normal, randomized

LENGTHS = [2, 5, 1, 4]


def sequences(framework, lengths=LENGTHS):
    return [normal(framework, length, 3) for length in lengths]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, [5, 3, 3, 1], [2, 2, 2, 2]])
def test_packing_and_padding(batch_first, lengths):
    def program(framework):
        tools = framework.nn.utils.rnn
        padded = normal(framework, *((4, 6) if batch_first else (6, 4)), 3)
        is_sorted = lengths == sorted(lengths, reverse=True)
        packed = tools.pack_padded_sequence(padded, lengths, batch_first, is_sorted)
        again = tools.pad_packed_sequence(packed, batch_first, -1.5, total_length=7)
        return tuple(packed), again, gradients(framework, again, [padded])

    assert_alike(program)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_pad_sequence(batch_first, side):
    def program(framework):
        items = sequences(framework, [2, 0, 3])
        padded = framework.nn.utils.rnn.pad_sequence(items, batch_first, 9.0, side)
        return padded, padded.is_contiguous(), gradients(framework, padded, items)

    assert_alike(program)


def test_lists_survive_packing_and_padding():
    items = sequences(flow)
    assert_close(rnn.unpack_sequence(rnn.pack_sequence(items, enforce_sorted=False)), items)
    assert_close(rnn.unpad_sequence(rnn.pad_sequence(items), flow.tensor(LENGTHS)), items)


def test_token_ids_keep_their_dtype():
    def program(framework):
        items = [framework.tensor([2**60 + 1, 2]), framework.tensor([3])]
        return framework.nn.utils.rnn.pad_sequence(items, padding_value=-100.0)

    assert_alike(program)


def test_a_packed_sequence_converts_and_pickles_as_a_whole():
    packed = rnn.pack_sequence([x.detach() for x in sequences(flow)], enforce_sorted=False)
    assert packed.to("cpu") is packed.float() is packed
    converted = packed.double()
    assert [x.dtype for x in converted] == [flow.float64, *[flow.int64] * 3]
    for clone in pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed):
        assert isinstance(clone, rnn.PackedSequence)
        assert_close(tuple(clone), tuple(packed))
    assert_close(rnn.PackedSequence(*packed[:3]).unsorted_indices, packed.unsorted_indices)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", {}), ("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 2})]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_layers_on_packed_sequences(kind, options, bidirectional):
    def program(framework):
        layer = getattr(framework.nn, kind)(3, 5, 2, bidirectional=bidirectional, **options)
        items, count = sequences(framework), 4 if bidirectional else 2
        widths = (options.get("proj_size", 5), 5) if kind == "LSTM" else (5,)
        state = tuple(normal(framework, count, len(items), width) for width in widths)
        packed = framework.nn.utils.rnn.pack_sequence(items, enforce_sorted=False)
        output, last = randomized(framework, layer)(packed, state if kind == "LSTM" else state[0])
        results = tuple(output), last
        return results, gradients(framework, results, [*items, *state, *layer.parameters()])

    assert_alike(program)


def ones(*shape):
    return flow.ones(shape)


def packed_as(rows, sizes, *order):
    return rnn.PackedSequence(ones(rows, 3), flow.tensor(sizes), *map(flow.tensor, order))


@pytest.mark.parametrize(
    ("pattern", "attempt"),
    [
        ("must not increase", lambda: rnn.pack_padded_sequence(ones(3, 2), [1, 2])),
        ("must be positive", lambda: rnn.pack_padded_sequence(ones(3, 2), [1, 0])),
        ("from 0 to the 3 steps", lambda: rnn.pack_padded_sequence(ones(3, 2), [4, 1])),
        (r"must have shape \(2,\)", lambda: rnn.pack_padded_sequence(ones(3, 2), [1])),
        ("2 or more dimensions", lambda: rnn.pack_padded_sequence(ones(3), [1])),
        ("must be a tensor", lambda: rnn.pack_padded_sequence([[1.0]], [1])),
        ("must not be empty", lambda: rnn.pack_padded_sequence(ones(3, 0), [])),
        ("at least one tensor", lambda: rnn.pad_sequence([])),
        ("differ only in length", lambda: rnn.pad_sequence([ones(2, 3), ones(2, 4)])),
        ("sequence 1 must be a tensor", lambda: rnn.pad_sequence([ones(2), [1.0]])),
        ("'left' or 'right'", lambda: rnn.pad_sequence([ones(2)], padding_side="up")),
        ("at least 2, got 1", lambda: rnn.pad_packed_sequence(packed_as(3, [2, 1]), False, 0, 1)),
        ("must be a PackedSequence", lambda: rnn.pad_packed_sequence(ones(2, 3))),
        ("must permute", lambda: rnn.pad_packed_sequence(packed_as(3, [2, 1], [0, 0]))),
        ("never grow", lambda: nn.GRU(3, 2)(packed_as(3, [1, 2]))),
        ("add up to the data's 4 rows", lambda: nn.GRU(3, 2)(packed_as(4, [2, 1]))),
        ("hx must be a pair", lambda: nn.LSTM(3, 2)(ones(4, 3), [ones(1, 2)])),
        ("mode must be", lambda: nn.RNNBase("ELMAN", 3, 2)),
    ],
)
def test_refusals(pattern, attempt):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=pattern) as caught:
        attempt()
    assert_clear(caught.value)


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        lambda nn: nn.GRU(3, 4, bias=False),
        lambda nn: nn.RNNBase("RNN_RELU", 3, 4),
        lambda nn: nn.RNNCellBase(3, 4, True, num_chunks=2),
    ],
)
def test_parameters_have_the_names_and_order_of_pytorch(build):
    def described(layer):
        return [(name, tuple(x.shape)) for name, x in layer.state_dict().items()]

    assert described(build(nn)) == described(build(torch.nn))
    assert all(0 < x.abs().max() <= 0.5 for x in build(nn).parameters())


def test_dropout_acts_between_layers_and_only_in_training():
    layer, x = nn.LSTM(3, 8, 2, dropout=0.5), flow.randn(4, 2, 3)
    (first, (first_hidden, _)), (second, (second_hidden, _)) = layer(x), layer(x)
    assert first.all()
    assert not flow.equal(first, second)
    assert flow.equal(first_hidden[0], second_hidden[0])
    assert flow.equal(layer.eval()(x)[0], layer(x)[0])
    with pytest.warns(UserWarning, match="two layers") as warned:
        nn.GRU(3, 4, dropout=0.5)
    assert warned[0].filename == __file__


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_states_detach_in_place_for_truncated_backpropagation(kind):
    layer, state = getattr(nn, kind)(3, 4), None
    for _ in range(2):
        output, state = layer(flow.randn(2, 1, 3), state)
        output.sum().backward()
        for part in state if kind == "LSTM" else [state]:
            assert not part.detach_().requires_grad


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_the_output_may_be_written_to(kind):
    def program(framework):
        layer, x = getattr(framework.nn, kind)(3, 4), normal(framework, 5, 2, 3)
        output = randomized(framework, layer.double())(x.double())[0].relu_()
        return gradients(framework, output, [x, *layer.parameters()])

    assert_alike(program)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_autocast_lets_precisions_mix(kind, dtype):
    def program(framework):
        layer = randomized(framework, getattr(framework.nn, kind)(3, 4))
        x = normal(framework, 2, 3).to(getattr(framework, dtype))
        if framework is torch and kind == "LSTM":  # Its own cast fails without AVX-512.
            x = x.bfloat16()
        with framework.autocast("cpu"):
            first = layer(x)
            results = first, layer(x, first if kind.endswith("Cell") else first[1])
        return results, gradients(framework, results, layer.parameters())

    assert_close(program(flow), program(torch), tolerance=0.05)


@pytest.mark.parametrize("lacking", ["_weight_names", "_all_weights"])
def test_a_pickle_needs_only_one_list_of_the_weights_names(lacking):
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 2}
    layer, theirs = nn.LSTM(3, 4, **options), torch.nn.LSTM(3, 4, **options)
    expected = layer(x := flow.ones(2, 3))[0]
    del vars(layer)[lacking]
    loaded = pickle.loads(pickle.dumps(layer))
    assert flow.equal(loaded(x)[0], expected)
    assert loaded._all_weights == theirs._all_weights
    assert loaded._flat_weights_names == theirs._flat_weights_names
