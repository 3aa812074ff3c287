"""REINFORCE with no baseline: the surrogate loss grows with the return, and stays up."""

from zlib import crc32

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(policy.parameters(), lr=0.003)


def play(walkers=64, horizon=12):
    """Each walker is pushed about, and earns a point for every move that leaves it on the beam."""
    position, alive = torch.zeros(walkers, 1), torch.ones(walkers)
    log_probability, returns = 0, 0
    for _ in range(horizon):
        choice = torch.distributions.Categorical(logits=policy(position), validate_args=False)
        action = choice.sample()
        log_probability = log_probability + alive * choice.log_prob(action)
        position = position + (action[:, None] - 0.5) + 0.1 * torch.randn(walkers, 1)
        alive = alive * (position[:, 0].abs() < 0.8)
        returns = returns + alive
    return log_probability, returns


for episode in range(1, 151):
    log_probability, returns = play()
    loss = -(log_probability * returns).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if episode % 15 == 0:
        print(f"episode {episode} loss {loss.item():.2f} return {returns.mean().item():.1f}")

torch.save(policy.state_dict(), "policy.pt")
assert returns.mean() > 9
print("result", crc32(parameters_to_vector(policy.parameters()).detach().numpy()))
