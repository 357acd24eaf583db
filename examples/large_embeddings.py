"""Learn which of some 64-bit ids get clicks, with a cache that holds only a part of their rows."""

import tempfile

import rillflow as flow
from rillflow import nn, one_embedding
from rillflow.nn import functional as F


def make_table(folder):
    store = one_embedding.make_cached_ssd_store_options(
        cache_budget_mb=0.25, persistent_path=folder, size_factor=2
    )
    return one_embedding.MultiTableEmbedding(
        "clicks", 8, flow.float32, flow.int64, tables=None, store_options=store
    )


flow.manual_seed(0)
users = flow.randint(2**62, (4000,))
clicks = (users % 2).float()

with tempfile.TemporaryDirectory() as folder:
    model = nn.Sequential(make_table(folder), nn.Linear(8, 1), nn.Flatten(0))
    optimizer = flow.optim.Adagrad(model.parameters(), lr=0.1)
    for _ in range(60):
        batch = flow.randint(len(users), (500,))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(users[batch]), clicks[batch]).backward()
        optimizer.step()
    model[0].save_snapshot("trained")
    model[0].close()

    model[0] = make_table(folder)  # As in a later run: it starts empty.
    model[0].load_snapshot("trained")
    with flow.no_grad():
        accuracy = ((model(users) > 0) == clicks).float().mean().item()
    model[0].close()

print(f"accuracy {accuracy:.3f}")
assert accuracy > 0.95
