"""Stable-Baselines3, Tianshou and TensorDict."""

from functools import partial

import numpy as np
import torch

from ._inputs import filled, normal


def baselines(name, task, **options):
    import stable_baselines3

    kind = getattr(stable_baselines3, name)
    agent = kind("MlpPolicy", task, seed=0, policy_kwargs={"net_arch": [16]}, **options)
    agent.learn(32).save("agent")
    loaded = kind.load("agent")
    observations = normal(4, *agent.observation_space.shape).numpy()
    return {
        "weights": loaded.policy.parameters_to_vector(),
        "actions": loaded.predict(observations, deterministic=True)[0],
    }


def tianshou_dqn():
    import gymnasium
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    np.random.seed(0)
    tasks = DummyVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 2)
    tasks.seed(0)
    network = Net(state_shape=4, action_shape=2, hidden_sizes=[16])
    policy = DiscreteQLearningPolicy(model=network, action_space=tasks.action_space[0])
    algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=0.01), target_update_freq=2)
    buffer = VectorReplayBuffer(100, 2)
    Collector(algorithm, tasks, buffer).collect(n_step=40, reset_before_collect=True)
    with policy_within_training_step(policy):
        losses = [algorithm.update(buffer=buffer, sample_size=16).loss for _ in range(4)]
    return {"losses": losses, "actions": buffer.act, "values": network(normal(3, 4))[0]}


def tensordict_basics():
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule, TensorDictSequential

    data = TensorDict({"x": normal(4, 3), "next": {"reward": normal(4, 1, seed=1)}}, [4])
    layer = filled(torch.nn.Linear(3, 2))
    model = TensorDictSequential(
        TensorDictModule(layer, ["x"], ["hidden"]),
        TensorDictModule(torch.add, ["hidden", ("next", "reward")], ["y"]),
    )
    stacked = torch.stack([model(data), data * 2], 1)[1:].reshape(-1).to(torch.float64)
    with (TensorDict.from_module(layer).data * 3).to_module(layer):
        tripled = layer(data["x"])
    data.detach().memmap("folder")
    return stacked.flatten_keys().to_dict() | {
        "tripled": tripled,
        "mapped": TensorDict.load_memmap("folder")["next", "reward"],
    }


OFF_POLICY = {"learning_starts": 16, "batch_size": 8, "buffer_size": 64}
SLOW = {
    "baselines_ppo": partial(baselines, "PPO", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=2),
    "baselines_sac": partial(baselines, "SAC", "Pendulum-v1", **OFF_POLICY),
    "baselines_dqn": partial(baselines, "DQN", "CartPole-v1", **OFF_POLICY),
    "tianshou": tianshou_dqn,
    "tensordict": tensordict_basics,
}
