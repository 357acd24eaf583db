"""Training steps of common models use neither CuPy nor the host, never wait, and follow the CPU."""

import contextlib
import copy

import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow.nn import functional as F
from tests.table.running import assert_close

WIDTH, HEADS, WORDS, LENGTH = 16, 2, 11, 6


def convolution(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def images():
    return flow.randn(2, 3, 8, 8), flow.randint(WORDS, (2,))


def sentences():
    return flow.randint(WORDS, (2, LENGTH)), flow.randint(WORDS, (2, LENGTH))


class ResNet(nn.Module):
    batch = staticmethod(images)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(convolution(3, 8, 3), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.branch, self.shortcut = convolution(8, 8, 3, 2), nn.AvgPool2d(2)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, WORDS))

    def forward(self, x, labels):
        y = self.branch(x := self.stem(x))
        y += self.shortcut(x)
        return F.cross_entropy(self.head(y.relu_()), labels)


class MobileNet(nn.Module):
    batch = staticmethod(images)

    def __init__(self):
        super().__init__()
        depthwise = convolution(8, 8, 3, 2, groups=8)
        self.body = nn.Sequential(
            convolution(3, 8, 1), nn.ReLU6(True), depthwise, nn.Hardswish(True)
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(
            nn.AvgPool2d(4), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, WORDS)
        )

    def forward(self, x, labels):
        x = self.body(x)
        return F.cross_entropy(self.head(x * self.gate(x)), labels, label_smoothing=0.1)


def encoder(**options):
    return nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, 0, "gelu", batch_first=True, **options)


class ViT(nn.Module):
    batch = staticmethod(images)

    def __init__(self):
        super().__init__()
        self.patches, self.layer = nn.Conv2d(3, WIDTH, 4, 4), encoder(norm_first=True)
        self.token, self.places = (nn.Parameter(flow.randn(1, n, WIDTH)) for n in (1, 5))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, x, labels):
        x = flow.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        mixed = F.one_hot(labels, WORDS).float()
        mixed = 0.7 * mixed + 0.3 * mixed.roll(1, 0)
        return F.cross_entropy(self.head(self.layer(x + self.places)[:, 0]), mixed)


class Bert(nn.Module):
    batch = staticmethod(sentences)

    def __init__(self):
        super().__init__()
        self.words, self.types = nn.Embedding(WORDS, WIDTH, 0), nn.Embedding(2, WIDTH)
        self.norm, self.layer, self.head = nn.LayerNorm(WIDTH), encoder(), nn.Linear(WIDTH, WORDS)

    def forward(self, x, labels):
        x, labels = x.clone(), labels.clone()
        x[x == 3], labels[labels > 7] = 1, -100
        y = F.dropout(self.norm(self.words(x) + self.types(flow.zeros_like(x))), 0.1)
        y = self.layer(y, src_key_padding_mask=x == 0)
        loss = F.binary_cross_entropy_with_logits(y[:, 0, 0].tanh(), (x[:, 0] > 5).float())
        return loss + F.cross_entropy(self.head(y).transpose(1, 2), labels)


def split_heads(x):
    return x.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)


class Gpt2(nn.Module):
    batch = staticmethod(sentences)

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.attend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU("tanh"))

    def forward(self, x, labels):
        y = self.words(x) + self.places(flow.arange(LENGTH, device=x.device))
        parts = map(split_heads, self.attend(self.norm(y)).split(WIDTH, 2))
        y = y + F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        logits = F.linear(y + self.mlp(y), self.words.weight)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Llama(nn.Module):
    """With a mixture of experts' routing, and attention written out."""

    batch = staticmethod(sentences)

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), nn.RMSNorm(WIDTH)
        self.attend, self.head = nn.Linear(WIDTH, 2 * WIDTH, False), nn.Linear(WIDTH, WORDS, False)

    def forward(self, x, labels):
        places, half = flow.arange(LENGTH, device=x.device), WIDTH // HEADS // 2
        rates = 100.0 ** -(flow.arange(half, device=x.device) / half)
        angles = flow.outer(places.float(), rates).repeat(1, 2)
        q, k, v = split_heads(self.attend(self.norm(y := self.words(x)))).split([2, 1, 1], 1)
        q, k = (
            t * angles.cos() + flow.cat([-t[..., half:], t[..., :half]], -1) * angles.sin()
            for t in (q, k.repeat_interleave(2, 1))
        )
        future = flow.ones(LENGTH, LENGTH, dtype=flow.bool, device=x.device).triu(1)
        shares = (q @ k.mT / 3).masked_fill(future, -1e4).softmax(-1, dtype=flow.float32)
        y = y + (shares @ v).transpose(1, 2).flatten(2)
        y = y * flow.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        weights, experts = self.words(labels).topk(2)
        y = F.silu(y) * flow.zeros_like(y).scatter(-1, experts, weights.softmax(-1))
        return -self.head(y).log_softmax(-1).gather(-1, labels[..., None]).mean()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, 1, 1, padding_mode="reflect"), nn.GroupNorm(2, 8)
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8, 8, 2, 2), nn.InstanceNorm2d(8), nn.LeakyReLU()
        )
        self.head = nn.Conv2d(24, 3, 1)

    @staticmethod
    def batch():
        return flow.randn(2, 3, 8, 8), flow.randint(3, (2, 8, 8))

    def forward(self, x, labels):
        low = F.max_pool2d(y := F.silu(self.down(x)), 2)
        smooth = F.pad(F.interpolate(low, 7, mode="bilinear"), (0, 1, 0, 1))
        logits = self.head(flow.cat([y + F.interpolate(low, 8), smooth, self.up(low)], 1))
        truth = F.one_hot(labels, 3).permute(0, 3, 1, 2).float()
        warped = F.grid_sample(logits, x[:, :2].permute(0, 2, 3, 1), align_corners=False)
        weight = flow.linspace(1, 2, 3, device=x.device)
        loss = F.binary_cross_entropy(logits.float().sigmoid(), truth) + F.mse_loss(warped, x)
        return loss + F.cross_entropy(logits, labels, weight)


class Lstm(nn.Module):
    batch = staticmethod(sentences)

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 8), nn.Linear(16, WORDS)
        self.lstm = nn.LSTM(8, 8, batch_first=True, bidirectional=True)

    def forward(self, x, labels):
        scores = self.head(self.lstm(self.words(x))[0]).log_softmax(-1)
        return F.nll_loss(scores.flatten(0, 1), labels.flatten())


def trained(model, batch, guard, autocast=False):
    optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    flow.manual_seed(1)
    with guard:
        for _ in range(2):
            optimizer.zero_grad()
            with flow.autocast("cuda", flow.bfloat16) if autocast else contextlib.nullcontext():
                loss = model(*batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    return loss


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", [ResNet, MobileNet, ViT, Bert, Gpt2, Llama, UNet, Lstm])
def test_a_step_stays_on_the_gpu(request, gpu_only, kind, autocast):
    if (kind, autocast) != (ResNet, False):
        request.getfixturevalue("thorough")
    flow.manual_seed(0)
    model, batch = kind(), kind.batch()
    loss = trained(copy.deepcopy(model).cuda(), [x.cuda() for x in batch], gpu_only, autocast)
    expected = trained(model, batch, contextlib.nullcontext())
    assert_close(loss.float(), expected, tolerance=5e-2 if autocast else 5e-3)


@pytest.mark.usefixtures("thorough")
def test_sampling_a_token_stays_on_the_gpu(gpu_only):
    logits = flow.randn(2, 50).cuda()
    with gpu_only:
        kept = logits.clone()
        kept[kept < kept.topk(9).values[:, -1:]] = -flow.inf
        ranked, order = kept.sort(descending=True)
        is_rare = (ranked.softmax(-1).cumsum(-1) > 0.9).roll(1, -1)
        is_rare[:, 0] = False
        shares = kept.masked_fill(is_rare.scatter(1, order, is_rare), -flow.inf).softmax(-1)
        tokens = flow.cat(
            [shares.multinomial(1), shares.multinomial(2), shares.argmax(-1, True)], 1
        )
    assert (logits.gather(1, tokens) >= logits.topk(9).values[:, -1:]).all()
