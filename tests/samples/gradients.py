from tests.table import T, call, op, tested_apart

op("detach", call(T(2, 3)))
tested_apart(
    "detach_ Tensor.backward Tensor.requires_grad_ Tensor.output_nr", "core/autograd/test_engine.py"
)
tested_apart(
    "Tensor.register_hook Tensor.register_post_accumulate_grad_hook Tensor.retain_grad"
    " Tensor.retains_grad",
    "autograd/test_hooks.py",
)
tested_apart("nn.Module", "nn/test_module.py")
tested_apart(
    "nn.ModuleDict nn.ModuleList nn.ParameterDict nn.ParameterList nn.Sequential",
    "nn/test_containers.py",
)
