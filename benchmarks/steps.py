"""One side of a comparison, as a plain PyTorch program. `rillflow run` runs it unchanged.

Each line from a socket is a command, which is answered by a line of JSON. The modes that are named
for a graph need rillflow as `torch`.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import re
import resource
import socket
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from dlrm import DLRM_STEPS
from int8_steps import INT8_STEPS
from networks import NETWORKS, Network
from torch import distributed, nn
from torch.nn import functional as F
from transform_steps import STEPS

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def peak_bytes():
    """The most memory that this process has held. Linux's `ru_maxrss` counts its parent's too."""
    if sys.platform == "linux":
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Workload:
    """The commands. A step is `repeats` calls of `run`, whose result all sides must agree on."""

    repeats = 1
    synchronize = staticmethod(lambda: None)

    def step(self):
        """The seconds that one takes."""
        if RANKS > 1 and distributed.is_initialized():
            distributed.barrier()
        self.synchronize()
        start = time.perf_counter()
        for _ in range(self.repeats):
            self.run()
        self.synchronize()
        return (time.perf_counter() - start) / self.repeats

    def result(self):
        return np.ravel(self.run()).tolist()

    def forget_peak(self):
        Path("/proc/self/clear_refs").write_text("5")

    def facts(self):
        return {
            "framework": torch.__name__,
            "version": torch.__version__,
            "threads": torch.get_num_threads(),
            "peak_bytes": peak_bytes(),
        }


class OneOperator(Workload):
    """A product of four elements that records its gradient."""

    repeats = 20_000

    def __init__(self, network, batch, dtype, device):
        self.a, self.b = (torch.ones(4, requires_grad=True) for _ in range(2))

    def step(self):
        a, b, start = self.a, self.b, time.perf_counter()
        for _ in range(self.repeats):
            a * b
        return (time.perf_counter() - start) / self.repeats

    def run(self):
        return (self.a * self.b).tolist()


class Training(Workload):
    """Weights and data come from NumPy, so that both frameworks start from the same ones."""

    def __init__(self, network: Network, batch, dtype, device):
        rng, self.model, self.repeats = np.random.default_rng(0), network.model(), network.repeats
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if parameter.ndim > 1:
                    scale = (2 / parameter.shape[1:].numel()) ** 0.5
                    values = rng.standard_normal(parameter.shape, np.float32) * scale
                    parameter.copy_(torch.tensor(values))
                elif "bias" in name:
                    parameter.zero_()
            sample = self.draw(rng, network, 1, torch.float32).to(device)
            rows, classes = self.model.eval().to(device)(sample).shape
        for _ in range(RANK + 1):  # Each rank has a batch of its own.
            self.inputs = self.draw(rng, network, batch, dtype).to(device)
            self.labels = torch.tensor(rng.integers(classes, size=rows * batch), device=device)
        self.model.train().to(device, dtype)
        if device == "cuda":
            self.synchronize = torch.cuda.synchronize
        self.prepare(network)

    @staticmethod
    def draw(rng, network, batch, dtype):
        if network.vocabulary:
            return torch.tensor(rng.integers(network.vocabulary, size=(batch, *network.sample)))
        return torch.tensor(rng.standard_normal((batch, *network.sample), np.float32), dtype=dtype)

    def prepare(self, network):
        if RANKS > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = network.optimizer(self.model.parameters())

    def loss_and_gradients(self):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(self.inputs), self.labels)
        loss.backward()
        return loss.item()

    def run(self):
        loss = self.loss_and_gradients()
        self.optimizer.step()
        return loss

    def gradients(self, path):
        """The loss at the initial weights. Their gradients go to a file."""
        loss = self.loss_and_gradients()
        if RANK == 0:
            grads = [p.grad.cpu().numpy().ravel() for p in self.model.parameters()]
            np.save(path, np.concatenate(grads))
        return loss


class Tuned(Training):
    """PyTorch as an expert runs it on images."""

    def prepare(self, network):
        self.model.to(memory_format=torch.channels_last)
        self.inputs = self.inputs.contiguous(memory_format=torch.channels_last)
        self.optimizer = network.optimizer(self.model.parameters(), fused=True)


class Compiled(Training):
    def prepare(self, network):
        super().prepare(network)
        self.model = torch.compile(self.model)


class TunedAndCompiled(Compiled, Tuned):
    pass


class PointwiseChain(Workload):
    """Forty operators on `batch` Mi elements."""

    repeats = 5

    def __init__(self, network, batch, dtype, device):
        values = np.random.default_rng(0).standard_normal((2, batch, 2**20), np.float32)
        self.inputs = [torch.tensor(x, dtype=dtype, device=device) for x in values]
        self.function = torch.compile(self.chain)

    @staticmethod
    def chain(x, y):
        for i in range(4):
            x = torch.sigmoid(x * y + 0.1 * i) * x - y.abs() * 0.5
            x = torch.tanh(x).clamp(min=-0.5) + y
        return x

    def run(self):
        return self.function(*self.inputs)[0, :1000].tolist()


class Transformed(Workload):
    """One of `transform_steps.py`, of size `batch`."""

    def __init__(self, network, batch, dtype, device, make):
        self.run = make(np.random.default_rng(0), batch)
        self.repeats = 100 if make.__name__ in ("ensemble", "hessian") else 1

    def result(self):
        return torch.cat(self.run()).tolist()


class Recommending(Workload):
    """One of `dlrm.py`. Its result is what the first steps have learnt."""

    repeats = 3

    def __init__(self, network, batch, dtype, device, make):
        self.run, self.result = make(batch)


class Embedding(Workload):
    """One of `int8_steps.py`. A turn takes 16 sentences, however they are batched."""

    def __init__(self, network, batch, dtype, device, make):
        self.run, self.result = make(batch)
        self.repeats = max(16 // batch, 1)


def training_graph(model, optimizer, precision=contextlib.nullcontext):
    class Train(nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model
            self.add_optimizer(optimizer)

        def build(self, x, y):
            with precision():
                loss = F.cross_entropy(self.model(x), y)
            loss.backward()
            return loss

    return Train()


class Graph(Training):
    def prepare(self, network):
        self.graph = training_graph(self.model, network.optimizer(self.model.parameters()))

    def run(self):
        return self.graph(self.inputs, self.labels).item()


class OnGpu(Training):
    """A narrower `dtype` is autocast's. A turn queues its steps, and waits once."""

    def __init__(self, network, batch, dtype, device, engine):
        self.precision = functools.partial(torch.autocast, device, dtype, dtype != torch.float32)
        super().__init__(network, batch, torch.float32, device)
        self.repeats = 10
        if engine == "compiled":
            self.model = torch.compile(self.model, mode="reduce-overhead")
        elif engine == "graph":
            graph = training_graph(self.model, self.optimizer, self.precision)
            self.run = lambda: graph(self.inputs, self.labels)

    def run(self):
        self.optimizer.zero_grad()
        with self.precision():
            loss = F.cross_entropy(self.model(self.inputs), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss

    def result(self):
        return self.run().item()

    def facts(self):
        return super().facts() | {"peak_bytes": torch.cuda.max_memory_allocated()}


class Sharded(Graph):
    """Eight layers of 2048 × 2048 under Adam: 128 MiB of parameters, and twice that of state."""

    def __init__(self, network, batch, dtype, device, stage):
        torch.manual_seed(0)
        ranks, sbp = torch.placement.all("cpu"), torch.sbp
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)))
        model.to_global(ranks, sbp.broadcast)
        self.inputs = torch.randn(batch, 2048, placement=ranks, sbp=sbp.split(0))
        self.labels = torch.randint(2048, (batch,), placement=ranks, sbp=sbp.split(0))
        self.graph = training_graph(model, torch.optim.Adam(model.parameters(), 1e-4))
        self.graph.config.enable_zero(bool(stage), stage=stage or 1)


class Inference(Training):
    def __init__(self, *arguments, engine):
        super().__init__(*arguments)
        self.predict = engine(self.model.eval(), self.inputs)

    def prepare(self, network):
        with torch.no_grad():  # Fresh statistics would let the activations explode.
            for _ in range(10):
                self.model(self.inputs[:2])

    def run(self):
        with torch.no_grad():
            return np.asarray(self.predict(self.inputs))


def onnx_runtime(model, images):
    import onnxruntime

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (images,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Between turns only.
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda x: session.run(None, {"x": x.numpy()})[0]


ENGINES = {
    "inference": lambda model, images: model,
    "inference-compiled": lambda model, images: torch.compile(model),
    "inference-graph": lambda model, images: nn.Graph.trace(model),
    "inference-onnxruntime": onnx_runtime,
    "inference-iree": lambda model, images: torch.export.tosa(model, images).compile(),
}
MODES = {
    "eager": Training,
    "tuned": Tuned,
    "compiled": Compiled,
    "tuned-compiled": TunedAndCompiled,
    "chain": PointwiseChain,
    "graph": Graph,
    "one-operator": OneOperator,
    **{name: functools.partial(Transformed, make=make) for name, make in STEPS.items()},
    **{name: functools.partial(Inference, engine=engine) for name, engine in ENGINES.items()},
    **{name: functools.partial(Recommending, make=make) for name, make in DLRM_STEPS.items()},
    **{name: functools.partial(Embedding, make=make) for name, make in INT8_STEPS.items()},
    **{f"gpu-{x}": functools.partial(OnGpu, engine=x) for x in ("eager", "graph", "compiled")},
    **{f"zero-{stage}": functools.partial(Sharded, stage=stage) for stage in range(4)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has the socket, and is where the ranks meet")
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("batch", type=int, help="samples in a step, on each rank")
    parser.add_argument("dtype")
    parser.add_argument("device")
    given = parser.parse_args()
    if RANKS > 1:
        store = (given.folder / "store").as_uri()
        distributed.init_process_group("gloo", store, rank=RANK, world_size=RANKS)
    network, dtype = NETWORKS[given.network], getattr(torch, given.dtype)
    workload = MODES[given.mode](network, given.batch, dtype, given.device)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(given.folder / "socket"))
        for line in connection.makefile():
            command, *details = json.loads(line)
            connection.sendall(json.dumps(getattr(workload, command)(*details)).encode() + b"\n")
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
