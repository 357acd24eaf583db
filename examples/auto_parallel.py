"""A training graph that chooses how to spread itself over the ranks.

python -m rillflow.distributed.launch --nproc_per_node 2 examples/auto_parallel.py
"""

import rillflow as flow
from rillflow import nn
from rillflow.sbp import broadcast, split


class Train(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
        self.config.enable_auto_parallel()

    def build(self, x, y):
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()
        return loss


flow.manual_seed(0)
ranks = flow.placement.all("cpu")
model = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 10))
step = Train(model.to_global(ranks, broadcast))
x = flow.randn(32, 256, placement=ranks, sbp=broadcast)
y = flow.randint(10, (32,), placement=ranks, sbp=broadcast)

losses = [step(x, y).item() for _ in range(10)]
assert losses[-1] < losses[0] / 2
assert model[0].weight.sbp == (split(0),)  # The layers are wide and the batch is small.
if flow.env.get_rank() == 0:
    print(step.sharding_plan)
