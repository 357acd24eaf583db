"""A job of three workers, for PyTorch and for rillflow. The first writes what it saw to a pickle.

Its arguments are a folder and a rank. The first two workers also form a group for DDP.
"""

import gc
import pickle
import sys
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

CASES, ALIVE = [], weakref.WeakSet()


def case(function):
    CASES.append(function)
    return function


def numbers(*shape, grad=False, phase=0):
    values = torch.arange(torch.Size(shape).numel()).mul(1.7).add(phase).sin()
    return values.reshape(shape).clone().requires_grad_(grad)


def filled(cls, *args, **kwargs):
    module = cls(*args, **kwargs)
    with torch.no_grad():
        for phase, parameter in enumerate(module.parameters()):
            parameter.copy_(numbers(*parameter.shape, phase=phase))
    return module


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().double().numpy()
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def refusal(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        kinds = RuntimeError, TypeError, ValueError, Exception
        return next(x.__name__ for x in kinds if isinstance(error, x))
    return None


def same(x):
    return x


def fail(text):
    raise IndexError(text)


def fetch(rref):
    return rref.to_here()


def relay(to, function, *args):
    return rpc.rpc_sync(to, function, args)


@rpc.functions.async_execution
def later(to, x):
    return rpc.rpc_async(to, torch.mul, (x, x)).then(lambda done: done.wait() + 1)


class Counter:
    def __init__(self, count):
        self.count = count
        ALIVE.add(self)

    def add(self, more=1):
        self.count += more
        return self.count

    @rpc.functions.async_execution
    def squared(self, x):
        return later("c", x)


def count_alive():
    gc.collect()
    return len(ALIVE)


@case
def calls():
    x, info = numbers(2, 3), rpc.get_worker_info("c")
    return [
        (info.name, info.id, repr(info), info == rpc.get_worker_info("c"), rpc.get_rpc_timeout()),
        [rpc.rpc_sync(to, torch.add, (x, 1), {"alpha": 2}) for to in ("a", 1, info)],
        rpc.rpc_sync("b", rpc.get_worker_info).name,
        rpc.rpc_sync("b", relay, ("c", relay, "a", torch.neg, x)),
        rpc.rpc_sync("b", later, ("c", x)),
        rpc.remote("b", later, ("c", x)).to_here(),
        torch.futures.wait_all([rpc.rpc_async("b", pow, (i, 2)) for i in range(40)]),
    ]


@case
def what_arrives():
    x = numbers(2, 3, grad=True)
    sent = x, x * 2, x.detach().t(), x.detach().bfloat16(), nn.Parameter(x), numbers(0), x > 0
    got = rpc.rpc_sync("b", same, (sent,))
    twice = rpc.rpc_sync("b", same, ((x, x),))
    traits = [(type(x).__name__, str(x.dtype), x.requires_grad, x.is_leaf) for x in got]
    module = rpc.rpc_sync("b", filled, (nn.Linear, 3, 2))
    return got, traits, got[2].stride(), twice[0] is twice[1], module(x)


@case
def errors():
    try:
        rpc.rpc_sync("b", fail, ("no such row",))
    except RuntimeError as error:
        text = [part in str(error) for part in ("no such row", "name=b", "in fail")]
    made, slow = rpc.remote("b", fail, ("x",)), rpc.remote("b", time.sleep, (0.5,))
    return [
        text,
        refusal(rpc.remote("b", int, ("x",)).to_here),
        refusal(rpc.rpc_sync, "c", fetch, (made,)),
        refusal(slow.to_here, 0.05),
        refusal(slow.local_value),
        refusal(rpc.rpc_sync, "b", time.sleep, (0.5,), timeout=0.05),
        refusal(rpc.rpc_sync, "nobody", same, (1,)),
        refusal(rpc.rpc_sync, 1.5, same, (1,)),
        refusal(rpc.rpc_sync, "b", 3),
        refusal(rpc.rpc_sync, "b", same),
        refusal(rpc.rpc_sync, "b", relay, ("c", fail, "x")),
        refusal(pickle.dumps, slow),
    ]


@case
def references():
    counter, own = rpc.remote("b", Counter, (1,)), rpc.RRef(value := Counter(5))
    seen = [
        (counter.is_owner(), counter.owner().name, counter.owner_name(), own.is_owner()),
        (own.local_value() is value, own.to_here() is value, own.confirmed_by_owner()),
        counter.rpc_sync().add(2),
        counter.rpc_async().add(more=3).wait(),
        counter.remote().add().to_here(),
        counter.rpc_sync().squared(numbers(2)),
        rpc.rpc_sync("c", fetch, (own,)).count,
        rpc.rpc_sync("c", same, (own,)).local_value() is value,
        rpc.rpc_sync("c", fetch, (rpc.remote("b", numbers, (2,)),)),
        rpc.remote("a", numbers, (2,)).local_value(),
        rpc.remote("c", rpc.remote, ("b", numbers, (2,))).to_here().to_here(),
        rpc.rpc_sync("b", count_alive),
    ]
    del counter
    gc.collect()
    deadline = time.monotonic() + 20
    while rpc.rpc_sync("b", count_alive) and time.monotonic() < deadline:
        time.sleep(0.01)
    return seen, rpc.rpc_sync("b", count_alive)


def gradients_of(context_id, rrefs):
    found = autograd.get_gradients(context_id)
    return [(found.get(x.local_value()), x.local_value().grad) for x in rrefs]


@case
def backward():
    x, y = numbers(2, 3, grad=True), numbers(3, grad=True, phase=1)
    far, hooked = rpc.remote("b", numbers, (2, 3), {"grad": True}), []
    with autograd.context() as id:
        hidden = x * y
        hidden.register_hook(lambda grad: hooked.append(grad.clone()))
        for _ in range(3):
            hidden = hidden + rpc.rpc_sync("b", relay, ("c", torch.mul, hidden, y)).tanh()
        hidden = hidden * far.to_here() + rpc.rpc_sync("b", later, ("c", x))
        hidden = hidden + rpc.remote("c", torch.sin, (hidden,)).to_here()
        loss = rpc.rpc_sync("a", torch.mean, (hidden[:, 1:],))
        seen = []
        for retains in True, False:
            autograd.backward(id, [loss, y.sum()], retain_graph=retains)
            found = autograd.get_gradients(id)
            far_grads = rpc.rpc_sync("b", gradients_of, (id, [far]))
            seen.append([len(found), found[x].clone(), found[y].clone(), x.grad, far_grads])
        seen.append(refusal(autograd.backward, id, [loss]))
    return seen, hooked[:2], refusal(autograd.get_gradients, id)


@case
def backward_refusals():
    x = numbers(2, grad=True)
    with autograd.context() as id:
        seen = [refusal(autograd.backward, id, roots) for roots in ([], [x], [numbers(1)])]
        seen.append(refusal(autograd.context().__enter__))
        with torch.no_grad():
            untracked = rpc.rpc_sync("b", torch.sum, (x,))
        seen.append(untracked.requires_grad)
    with autograd.context() as id:
        rpc.remote("b", torch.sum, (x,)).backward(id)
        return seen, autograd.get_gradients(id)[x], refusal(autograd.backward, id + 1, [x.sum()])


@case
def parameters_arrive_as_leaves():
    x = nn.Parameter(numbers(2))
    with autograd.context() as id:
        autograd.backward(id, [rpc.rpc_sync("b", same, (x,)).sum()])
        reached = any(leaf is x for leaf in autograd.get_gradients(id))
    with autograd.context() as id:
        autograd.backward(id, [rpc.rpc_sync("b", same, (x.clone(),)).sum()])
        return reached, autograd.get_gradients(id)[x]


@case
def builtin_operators_take_parameters():
    x = nn.Parameter(numbers(2))
    with autograd.context() as id:
        autograd.backward(id, [rpc.rpc_sync("b", torch.mul, (x, 3)).sum()])
        return autograd.get_gradients(id).get(x)


@case
def training():
    seen = {}
    for cls, options in (
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
        (torch.optim.AdamW, {"lr": 0.05, "weight_decay": 0.1}),
        (torch.optim.NAdam, {"lr": 0.05}),
    ):
        table = RemoteModule("b", filled, (nn.Embedding, 5, 3))
        head, middle = (
            RemoteModule("rank:2/cpu", filled, (nn.Linear, 4, 2)),
            filled(nn.Linear, 3, 4),
        )
        rrefs = [*table.remote_parameters(), *head.remote_parameters()]
        rrefs += [*map(rpc.RRef, middle.parameters()), rpc.RRef(numbers(2, grad=True))]
        optimizer = DistributedOptimizer(cls, rrefs, **options)
        for step in range(3):
            with autograd.context() as id:
                rows = table.forward_async(torch.tensor([0, step, 4])).wait()
                autograd.backward(id, [head(middle(rows).tanh()).square().mean()])
                optimizer.step(id)
        seen[cls.__name__] = [x.to_here() for x in rrefs]
    return seen, refusal(head.parameters)


def train_beside(table):
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(filled(nn.Linear, 3, 2))
    optimizer = DistributedOptimizer(torch.optim.SGD, list(map(rpc.RRef, model.parameters())), 0.1)
    seen = []
    for step in range(3):
        with autograd.context() as id:
            loss = model(table.forward(torch.tensor([rank, 2 + step]))).square().sum()
            autograd.backward(id, [loss])
            far = rpc.rpc_sync("c", gradients_of, (id, table.remote_parameters()))
            seen.append([autograd.get_gradients(id)[x].clone() for x in model.parameters()] + far)
            optimizer.step(id)
    return seen, list(model.parameters())


@case
def with_ddp():
    table = RemoteModule("c", filled, (nn.Embedding, 5, 3))
    return torch.futures.wait_all([rpc.rpc_async(to, train_beside, (table,)) for to in "ab"])


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    if rank < 2:
        dist.init_process_group("gloo", f"file://{folder}/group", world_size=2, rank=rank)
    options = rpc.TensorPipeRpcBackendOptions(  # PyTorch's default transport spins.
        init_method=f"file://{folder}/rpc", rpc_timeout=120, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc("abc"[rank], rank=rank, world_size=3, rpc_backend_options=options)
    try:
        if rank == 0:
            (folder / "seen").write_bytes(pickle.dumps({x.__name__: plain(x()) for x in CASES}))
    finally:
        rpc.shutdown()
