"""Training loops on small tensors. Each takes a framework, and returns the function of one step."""

import numpy as np


def _learn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def tiny_mlp(torch):
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    x, labels = torch.randn(16, 16), torch.randint(0, 4, (16,))
    return lambda: _learn(optimizer, nn.functional.cross_entropy(model(x), labels))


def _recurrent(torch, cell, parameters):
    optimizer = torch.optim.Adam(parameters)
    sequence, target = torch.randn(20, 8, 16), torch.randn(8, 32)

    def step():
        hidden = torch.zeros(8, 32)
        for x in sequence:
            hidden = cell(x, hidden)
        _learn(optimizer, torch.nn.functional.mse_loss(hidden, target))

    return step


def gru_in_operators(torch):
    from_input, from_hidden = torch.nn.Linear(16, 96), torch.nn.Linear(32, 96)

    def cell(x, hidden):
        xr, xz, xn = from_input(x).chunk(3, 1)
        hr, hz, hn = from_hidden(hidden).chunk(3, 1)
        reset, update = torch.sigmoid(xr + hr), torch.sigmoid(xz + hz)
        return (1 - update) * torch.tanh(xn + reset * hn) + update * hidden

    return _recurrent(torch, cell, [*from_input.parameters(), *from_hidden.parameters()])


def gru_cell(torch):
    cell = torch.nn.GRUCell(16, 32)
    return _recurrent(torch, cell, cell.parameters())


def policy_gradient(torch):
    """An episode of 20 actions, in a world that NumPy simulates, and then one update."""
    nn = torch.nn
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2), nn.Softmax(-1))
    optimizer = torch.optim.Adam(policy.parameters())

    def step():
        state, log_probs, rewards = np.full(4, 0.1), [], []
        for _ in range(20):
            choice = torch.distributions.Categorical(policy(torch.from_numpy(state).float()[None]))
            action = choice.sample()
            log_probs.append(choice.log_prob(action))
            state = 0.9 * state + action.item() - 0.5
            rewards.append(-abs(float(state[0])))
        returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
        returns = (returns - returns.mean()) / (returns.std() + 1e-8)
        _learn(optimizer, -(torch.cat(log_probs) * returns).sum())

    return step


PROGRAMS = tiny_mlp, gru_in_operators, gru_cell, policy_gradient
