"""Derivatives of a sample along fixed random directions, so that frameworks can be compared."""

import numpy as np

from tests.table.running import is_tensor, leaves, name_of


def _projected(run, tensors, seed):
    """A real number that depends on every element of the tensors, or None if none can vary."""
    total = None
    for position, tensor in enumerate(tensors):
        if is_tensor(tensor) and tensor.requires_grad:
            rng, shape = np.random.default_rng([seed, position]), tuple(tensor.shape)
            direction = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
            if tensor.dtype.is_complex:
                direction = direction + 1j * rng.uniform(-1, 1, shape)
            # Squaring makes the incoming gradient depend on the inputs, and so tests its path too.
            term = (
                (tensor + tensor * tensor / 8) * run.tensor(direction, name_of(tensor.dtype))
            ).sum()
            term = term.real if term.dtype.is_complex else term
            total = term if total is None else total + term
    return total


def derivatives(run, order, *, result=None):
    """For each order up to `order`, a gradient for each tensor that has one."""
    current = leaves(run()[0] if result is None else result)
    inputs, found = [tensor for tensor in run.tensors if tensor.requires_grad], []
    for step in range(order):
        total = _projected(run, current, step) if inputs else None
        grads = [None] * len(inputs)
        if total is not None:
            grads = run.framework.autograd.grad(
                total, inputs, create_graph=step < order - 1, allow_unused=True
            )
        current = [
            x.detach().new_zeros(x.shape) if grad is None else grad
            for x, grad in zip(inputs, grads, strict=True)
        ]
        found.append(current)
    return found


def by_differences(make_run, order, step=1e-6):
    """A derivative along one direction: by autograd, and from two of the order below."""

    def directions(run):
        varying = [tensor for tensor in run.tensors if tensor.requires_grad]
        rng = np.random.default_rng(7)
        return [(x, run.tensor(rng.uniform(-1, 1, tuple(x.shape)), "float64")) for x in varying]

    def lower(shift):
        run = make_run()
        run.before_call = lambda: [x.data.add_(shift * d) for x, d in directions(run)]
        below = leaves(run()[0]) if order == 1 else derivatives(run, order)[-2]
        total = _projected(run, below, order - 1)
        return 0.0 if total is None else float(total.detach())

    run = make_run()
    pairs = zip(derivatives(run, order)[-1], directions(run), strict=True)
    exact = sum(float((grad * d).sum().real) for grad, (_, d) in pairs)
    return np.array(float(exact)), np.array((lower(step) - lower(-step)) / (2 * step))
