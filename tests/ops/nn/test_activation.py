"""What the table cannot say of the activations."""

from tests.scenarios import agrees


@agrees
def test_prelu_has_its_weight_as_slope_at_zero(fw):
    x, weight = (fw.tensor(values, requires_grad=True) for values in ([-1.0, 0.0, 1.0], [0.25]))
    return fw.autograd.grad(fw.nn.functional.prelu(x, weight).sum(), [x, weight])
