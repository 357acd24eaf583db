"""The calls that `compare_operators.py` times. A row is an expression, and is its own name.

`grad(...)` times the forward and the backward pass together.
"""

import functools

import numpy as np

SIDE = 2048


@functools.cache
def _arrays():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    return {
        "x": normal(SIDE, SIDE),
        "y": normal(SIDE, SIDE),
        "p": rng.uniform(0.01, 0.99, (SIDE, SIDE)).astype(np.float32),
        "row": normal(SIDE),
        "column": normal(SIDE, 1),
        "flat": normal(SIDE * SIDE // 4),
        "points": normal(SIDE * SIDE // 4, 4),
        "images": normal(16, 64, 64, 64),
        "scores": normal(8, 21, 160, 160),
        "batch": normal(64, 256, 64),
        "filters": normal(64, 64, 3, 3),
        "mask": rng.random((SIDE, SIDE)) < 0.5,
        "other_mask": rng.random((SIDE, SIDE)) < 0.5,
        "ints": rng.integers(0, SIDE, (SIDE, SIDE)),
        "labels": rng.integers(0, SIDE, SIDE),
        "ids": rng.integers(0, SIDE, SIDE * SIDE // 4),
        "pixel_labels": rng.integers(0, 21, (8, 160, 160)),
        "pixels": rng.integers(0, 256, (32, 224, 224, 3), np.uint8),
    }


def names(framework):
    """What the rows may mention. Each framework gets its own copy of the same numbers."""
    tensors = {name: framework.tensor(array) for name, array in _arrays().items()}
    for name, dtype in ("double", "float64"), ("bf16", "bfloat16"), ("half", "float16"):
        tensors[name] = tensors["x"].to(getattr(framework, dtype))
    seeds = {}

    def grad(function, *inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        if (key := (result.shape, result.dtype)) not in seeds:
            seeds[key] = framework.ones(result.shape, dtype=result.dtype)
        return framework.autograd.grad(result, leaves, seeds[key])

    return tensors | {"torch": framework, "F": framework.nn.functional, "grad": grad}


_TABLE = """
# Pointwise
x + y
x * row
x / column
x + y.T
points * points[0]
y.clone().add_(x, alpha=0.5)
torch.addcmul(x, y, p)
x.exp()
p.log()
p.rsqrt()
x.sin()
x ** 2
p ** 1.7
x % 3
x.clamp(-1, 1)
torch.atan2(x, y)
grad(torch.mul, x, row)
grad(torch.tanh, x)
grad(F.relu, x)
grad(F.gelu, x)
grad(F.silu, x)
grad(F.softplus, x)
# Masks and casts
x > y
x.isnan()
mask & other_mask
torch.where(mask, x, y)
grad(lambda x: x.masked_fill(mask, 0), x)
x * mask
x.long()
x.double()
x.half()
x.bfloat16()
bf16.float()
ints.float()
pixels.permute(0, 3, 1, 2).float() / 255
# Reductions
x.sum()
x.sum(0)
x.sum(1)
points.sum(1)
points.sum(0)
images.mean((2, 3))
images.sum((0, 2, 3))
x.max()
x.amax(0)
x.max(1)
x.min(0)
x.argmax()
x.argmax(1)
scores.argmax(1)
x.prod(1)
x.var(1)
x.std(0)
x.norm()
x.norm(dim=1)
grad(F.normalize, x)
x.logsumexp(1)
x.cumsum(1)
x.cumsum(0)
mask.sum()
mask.any(1)
x.softmax(1)
x.softmax(0)
grad(lambda x: x.log_softmax(1), x)
grad(lambda x: x.softmax(1), scores)
# Movement
torch.zeros(2048, 2048)
torch.arange(2**22)
x.clone()
x.T.contiguous()
images.permute(0, 2, 3, 1).contiguous()
images.transpose(1, 2).contiguous()
x[:, ::2].contiguous()
torch.cat([x, y])
torch.cat([x, y], 1)
torch.stack([x, y], 2)
F.pad(images, (1, 1, 1, 1))
F.pad(images, (1, 1, 1, 1), "reflect")
images.roll((3, 3), (2, 3))
x.flip(1)
x.repeat(2, 1)
x.repeat_interleave(2, 0)
x.tril()
F.pixel_shuffle(images, 2)
F.unfold(images[:4], 3)
# Indexing
x.index_select(0, labels)
x.index_select(1, labels)
flat[ids]
x.gather(1, ints)
x.gather(0, ints)
x.scatter(1, ints, y)
x.scatter_add(1, ints, y)
x.index_add(0, labels, y)
x.index_put((labels,), y)
row.index_put((ids,), flat, accumulate=True)
x[mask]
mask.nonzero()
grad(lambda x: F.embedding(labels, x), x)
F.one_hot(labels, 2048)
ids.bincount()
# Order
x[:512].sort(1)
flat.argsort()
x.topk(5)
flat.topk(100)
x[:512].median(1)
ids.unique()
torch.bucketize(flat, row.sort()[0])
# Images
grad(lambda x: F.interpolate(x, scale_factor=2), images[:4])
grad(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), images[:4])
grad(lambda x: F.max_pool2d(x, 2), images)
grad(lambda x: F.avg_pool2d(x, 2), images)
grad(lambda x: F.adaptive_avg_pool2d(x, 7), images)
grad(F.conv2d, images[:4], filters)
grad(lambda x: F.batch_norm(x, None, None, training=True), images)
grad(lambda x: F.group_norm(x, 8), images)
grad(lambda x: F.layer_norm(x, (2048,)), x)
# Losses
grad(lambda x: F.cross_entropy(x, labels), x)
grad(lambda x: F.cross_entropy(x, pixel_labels), scores)
grad(lambda x: F.mse_loss(x, y), x)
grad(lambda x: F.smooth_l1_loss(x, y), x)
grad(lambda x: F.binary_cross_entropy_with_logits(x, p), x)
F.cosine_similarity(x, y)
# Random draws
grad(F.dropout, x)
torch.rand(2048, 2048)
torch.randn(2048, 2048)
torch.randint(100, (2048, 2048))
torch.randperm(2**20)
p.bernoulli()
p[:512].multinomial(1)
torch.poisson(p[:128] * 20)
torch.distributions.Gamma(p[:128] * 4, 1.0).sample()
# Products
x @ row
row @ x
flat @ flat
torch.outer(row, row)
torch.bmm(batch, batch.mT)
torch.einsum("bij,bik->bjk", batch, batch)
grad(F.scaled_dot_product_attention, batch[None], batch[None], batch[None])
# Other dtypes
ints + ints
ints // 7
ints == 5
ints.sum(1)
ints.max()
ints.cumsum(1)
ints.T.contiguous()
double * double
double.exp()
double.sum(0)
double.softmax(1)
double[:512] @ double[:, :512]
bf16 + bf16
bf16.sum(1)
bf16.softmax(1)
bf16.T.contiguous()
grad(F.gelu, bf16)
F.layer_norm(bf16, (2048,))
bf16[:512] @ bf16[:, :512]
half * half
half.sigmoid()
half.mean(0)
"""

ROWS = [line for line in _TABLE.splitlines() if line and not line.startswith("#")]
