"""The calls that `compare_small_calls.py` times. A row is a statement, and is its own name.

Every row runs with no gradients, and those in `DIFFERENTIABLE` also while recording them.
"""

import numpy as np


def _arrays():
    rng = np.random.default_rng(0)
    shapes = {
        "x": (8, 16), "y": (8, 16), "v": (16,), "u": (16,), "column": (8, 1), "s": (),
        "w": (16, 16), "wide": (32, 64), "square": (64, 64), "seq": (2, 8, 16),
        "heads": (2, 2, 8, 16), "image": (2, 3, 8, 8), "filters": (4, 3, 3, 3),
        "signal": (2, 3, 16), "taps": (4, 3, 3),
    }  # fmt: skip
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {
        "p": rng.uniform(0.1, 0.9, (8, 16)).astype(np.float32),
        "d": rng.standard_normal((8, 16)),
        "mask": rng.random((8, 16)) < 0.5,
        "done": rng.random(8) < 0.5,
        "ints": rng.integers(0, 16, (8, 16)),
        "labels": rng.integers(0, 16, 8),
        "picks": rng.integers(0, 16, (8, 1)),
        "rows": rng.integers(0, 8, 8),
    }


def names(framework, gradients):
    """What the rows may mention. Each framework gets its own copy of the same numbers."""
    nn, arrays = framework.nn, _arrays()
    tensors = {
        name: framework.tensor(array, requires_grad=gradients and array.dtype.kind == "f")
        for name, array in arrays.items()
    }
    layers = {
        "linear": nn.Linear(16, 16),
        "mlp": nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)),
        "embedding": nn.Embedding(16, 16),
        "layer_norm": nn.LayerNorm(16),
        "batch_norm": nn.BatchNorm1d(16),
        "frozen_norm": nn.BatchNorm2d(3).eval(),
        "conv": nn.Conv2d(3, 4, 3, padding=1),
        "dropout": nn.Dropout(0.1),
        "gru_cell": nn.GRUCell(16, 16),
        "lstm_cell": nn.LSTMCell(16, 16),
        "lstm": nn.LSTM(16, 16),
        "attention": nn.MultiheadAttention(16, 2, batch_first=True),
    }
    return {
        **tensors,
        **{name: layer.requires_grad_(gradients) for name, layer in layers.items()},
        "out": framework.zeros(8, 16),
        "counts": framework.zeros(8, dtype=framework.int64),
        "ones": framework.ones(8, 16),
        "array": arrays["v"],
        "torch": framework,
        "F": nn.functional,
    }


def _rows(table):
    lines = (line for line in table.splitlines() if line and not line.startswith("#"))
    return [row for line in lines for row in line.split("; ")]


DIFFERENTIABLE = _rows("""
# Pointwise
x + y; x - y; x * y; x / p; x + v; x * column; x * s; x + 1; 1 - x; x * 0.5; x / 3; 1 / p; -x
x ** 2; p ** 0.5; x.abs(); x.exp(); p.log(); p.log1p(); p.sqrt(); p.rsqrt(); x.sin(); x.tanh()
x.sigmoid(); x.relu(); F.gelu(x); F.silu(x); F.leaky_relu(x); F.elu(x); F.softplus(x)
x.clamp(-1, 1); x.clamp(min=0); torch.maximum(x, y); torch.where(mask, x, y); x.lerp(y, 0.1)
x.masked_fill(mask, -1e9); torch.addcmul(x, y, p, value=0.1); x * mask; d + d; d * 0.5; d.exp()
# Views and copies
x.view(-1); x.reshape(4, 32); x.t(); seq.transpose(1, 2); heads.permute(0, 2, 1, 3); x.flatten()
x.unsqueeze(0); column.squeeze(-1); v.expand(8, 16); x.detach(); x.clone(); x.t().contiguous()
x.repeat(2, 1); x.flip(0); x.roll(1, 0); w.tril(); F.pad(x, (1, 1)); x.double(); d.float()
torch.cat([x, y]); torch.cat([x, y], -1); torch.stack([x, y]); x.chunk(2, 1); x.split(4)
seq.unbind(0)
# Indexing
x[0]; x[2, 3]; x[:, 1:5]; seq[:, -1]; x[..., None]; x[rows]; x[rows, labels]; x[mask]; x[done]
x[[0, 2]]; x.gather(1, picks); x.index_select(0, rows); x.scatter(1, picks, 1.0)
x.scatter_add(1, ints, y); x.index_add(0, rows, y); F.embedding(labels, w)
# Reductions
x.sum(); x.sum(0); x.sum(-1); x.mean(); x.mean(-1, keepdim=True); x.max(); x.max(1); x.amax(-1)
x.std(); x.var(-1); x.norm(); x.norm(dim=-1); x.logsumexp(-1); x.cumsum(-1); x.topk(3); x.sort()
d.sum(); wide.sum(-1)
# Products
x @ w; x @ w.t(); wide @ square; w @ v; v @ u; seq @ w; seq.bmm(seq.transpose(1, 2))
F.linear(x, w, v); F.linear(v, w, u); torch.addmm(v, x, w); torch.outer(v, u)
torch.einsum("bik,bjk->bij", seq, seq)
# Layers and losses
x.softmax(-1); x.log_softmax(-1); wide.softmax(-1); F.normalize(x); F.cosine_similarity(x, y)
F.layer_norm(x, (16,), v, u); F.rms_norm(x, (16,), v); F.group_norm(image, 3); F.dropout(x, 0.1)
F.conv1d(signal, taps); F.conv2d(image, filters); F.max_pool2d(image, 2); F.avg_pool2d(image, 2)
F.adaptive_avg_pool2d(image, 1); F.interpolate(image, scale_factor=2)
F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
F.cross_entropy(x, labels); F.nll_loss(x, labels); F.mse_loss(x, y); F.l1_loss(x, y)
F.smooth_l1_loss(x, y); F.binary_cross_entropy(p, ones); F.binary_cross_entropy_with_logits(x, ones)
linear(x); mlp(x); embedding(labels); layer_norm(x); batch_norm(x); frozen_norm(image); conv(image)
dropout(x); gru_cell(x, y); lstm_cell(x, (x, y)); lstm(seq); attention(seq, seq, seq)
""")

PLAIN = _rows("""
# Comparisons, integers and masks
x > 0; x == y; x.isnan(); x.sign(); x.floor(); ints + 1; ints * ints; ints // 2; ints % 3
ints == 3; ints.clamp(0, 7); mask & mask; ~mask; mask.any(); mask.all(); mask.sum(); ints.sum()
ints.max(); mask.float(); ints.float(); x.long(); x.half(); x.to("cpu"); x.contiguous()
x.argmax(); x.argmax(-1); x.argsort(); mask.nonzero(); F.one_hot(labels, 16); torch.equal(x, y)
torch.cat([labels, labels]); labels[rows]
# Writes
out.add_(x); out.add_(x, alpha=0.1); out.mul_(0.5); out.addcmul_(x, y); out.lerp_(x, 0.1)
out.clamp_(-1, 1); out.relu_(); out.zero_(); out.fill_(1.0); out.copy_(x); counts.add_(1)
out.masked_fill_(mask, 0); out[0] = v; out[1, 2] = 1.0; out[:, :4] = 0; out[mask] = 0
out[rows] = x; out.scatter_(1, picks, 1.0); out.index_add_(0, rows, x)
# Factories and random draws
torch.zeros(8, 16); torch.ones(8); torch.empty(8, 16); torch.full((8,), 2.0); torch.arange(8)
torch.eye(4); torch.linspace(0, 1, 8); torch.zeros_like(x); x.new_zeros(8); torch.tensor(1.0)
torch.tensor([1.0, 2.0, 3.0]); torch.tensor([[1, 2], [3, 4]]); torch.from_numpy(array)
torch.as_tensor(array); torch.rand(8, 16); torch.randn(8, 16); torch.randn_like(x)
torch.randint(0, 10, (8,)); torch.randperm(16); torch.bernoulli(p); torch.multinomial(p, 1)
out.normal_(); out.uniform_()
# Reading
s.item(); float(s); bool(s > 0); v.tolist(); x.numpy()
""")

BACKWARD = [
    f"{loss}.backward()"
    for loss in _rows("""
(x * y).sum(); (x + v).tanh().mean(); x.relu().sum(); (x @ w).sum(); x[:, :4].sum(); x[rows].sum()
torch.cat([x, y]).sum(); x.gather(1, picks).sum(); x.max(1).values.sum(); x.softmax(-1)[0, 0]
F.mse_loss(x, y); F.cross_entropy(x, labels); linear(x).sum(); mlp(x).sum(); layer_norm(x).sum()
batch_norm(x).sum(); embedding(labels).sum(); conv(image).sum(); F.max_pool2d(image, 2).sum()
F.scaled_dot_product_attention(heads, heads, heads).sum()
""")
]

ROWS = [(row, False) for row in DIFFERENTIABLE + PLAIN]
ROWS += [(row, True) for row in DIFFERENTIABLE + BACKWARD]
"""Each statement, and whether its tensors require gradients."""
