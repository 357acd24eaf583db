"""Small models for the tests of saved programs."""

import io

import rillflow as flow
import rillflow.nn.functional as F
from rillflow import jit, nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head, self.classes = nn.Linear(4, 3), 3
        self.register_buffer("shift", flow.arange(3.0), persistent=False)

    def forward(self, x):
        pooled = F.adaptive_avg_pool2d(self.features(x), 1)
        return self.head(pooled.view(x.size(0), -1)) + self.shift


class Mixed(nn.Module):
    """It uses most of the operations whose kernels are generated."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)
        self.lstm, self.up = nn.LSTM(8, 4, batch_first=True), nn.ConvTranspose2d(2, 2, 2, 2)
        self.net, self.groups = Net(), nn.GroupNorm(1, 2)

    def forward(self, tokens, image):
        x = self.norm(self.embedding(tokens))[:, None]
        x = F.scaled_dot_product_attention(x, x, x, tokens[:, None, None] >= 0)[:, 0]
        x = self.lstm(F.gelu(x))[0].softmax(-1).cumsum(1).flip(1).clone()
        x[:, 1:, ::2] = x.transpose(1, 2)[:, :2, :-1].mT * 2
        picked = x.gather(2, tokens[..., None] % 4) + x[:, tokens[0] % 2].amax(-1, keepdim=True)
        image = F.interpolate(F.pad(self.groups(image), [1] * 4, "reflect"), scale_factor=1.5)
        image = F.avg_pool2d(self.up(image), 3, 2, 1)
        return {"text": flow.cat([picked, x @ x.mT], -1).topk(2).values, "image": self.net(image)}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", flow.zeros(()))

    def forward(self, x, mask=None, *, scale=2):
        assert x.dim() == 1
        self.calls.add_(1)
        x = x if x.sum() > 0 else -x
        alias = total = flow.Tensor([1.0, 1.0])
        total += x * scale * self.calls
        return alias if mask is None else alias * mask, self.training

    @jit.export
    def noise(self):
        return F.relu(flow.rand(8))


def mixed_inputs(batch=2, length=3, side=4):
    tokens = flow.arange(batch * length).view(batch, length) % 9
    return tokens, flow.arange(batch * 2.0 * side * side).view(batch, 2, side, side).sin()


def saved(module, **options):
    flow.jit.save(module, file := io.BytesIO(), **options)
    return file.getvalue()


def reloaded(module):
    return flow.jit.load(io.BytesIO(saved(module)))
