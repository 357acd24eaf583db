"""A sample as a function of its tensors alone, which a transformation can take."""

import warnings

from tests.table.running import Run, is_inexact, is_tensor, leaves, mapped_sample


class Functional:
    """Calling it gives the tensors among the results, and then those that it may have changed.

    `tensors` are the sample's arguments and a layer's state. `varying` are the positions of those
    that have derivatives.
    """

    def __init__(self, framework, row, sample, dtype="float64", seed=0):
        self.run = run = Run(framework, row, sample, dtype, grad=True, seed=seed)
        with warnings.catch_warnings(action="ignore"):
            self.layer = run._layer() if row.is_layer else None
            if row.is_layer and any("Uninit" in type(x).__name__ for x in run.tensors):
                self.layer(*run.sample.inputs[0], **run.sample.inputs[1])
        self.state = (
            dict(sorted(self.layer.state_dict(keep_vars=True).items())) if row.is_layer else {}
        )
        self.originals = [*run.arguments, *self.state.values()]
        self.varying = [i for i, x in enumerate(self.originals) if x.requires_grad]
        self.tensors = [x.detach() for x in self.originals]

    def __call__(self, *tensors):
        run, copies = self.run, [x.clone() for x in tensors]
        by_id = {id(old): new for old, new in zip(self.originals, copies, strict=True)}
        sample = mapped_sample(lambda x: by_id.get(id(x), x), run.sample)
        with warnings.catch_warnings(action="ignore"):
            if self.layer is None:
                result = run._function(run.row.name)(*sample.args, **sample.kwargs)
            else:
                state = {name: by_id[id(x)] for name, x in self.state.items()}
                result = run.framework.func.functional_call(self.layer, state, *sample.inputs)
        result = run.row.then(result) if run.row.then else result
        return [x for x in leaves(result) if is_tensor(x)] + copies

    def of_varying(self, *values, others=None):
        """The results that can have derivatives, as a function of the arguments that can."""
        given = dict(zip(self.varying, values, strict=True))
        tensors = [given.get(i, x) for i, x in enumerate(others or self.tensors)]
        return tuple(filter(is_inexact, self(*tensors)))

    def loss(self, *values, others=None):
        """A real number that depends on every finite element of the results."""
        total = 0
        for y in self.of_varying(*values, others=others):
            if y.is_floating_point():  # One infinity would leave no derivative to compare.
                y = y.masked_fill(y.isinf(), 0)
            weights = self.run.framework.arange(y.numel()).view(y.shape).add(1).sin()
            term = ((y + y * y / 8) * weights).sum()
            total = total + (term.real + term.imag / 2 if term.is_complex() else term)
        return total
