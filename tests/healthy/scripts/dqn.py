"""DQN on a corridor, with a replay buffer and a target network whose every refresh lifts the loss."""

import copy
import random
from collections import deque
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
random.seed(0)
CELLS = 6
cells = torch.eye(CELLS)
online = nn.Sequential(nn.Linear(CELLS, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(online).requires_grad_(False)
optimizer = torch.optim.Adam(online.parameters(), lr=0.02)
replay, cell = deque(maxlen=500), 0

for step in range(1, 601):
    explore = random.random() < max(0.3, 1 - step / 600)
    action = random.randrange(2) if explore else online(cells[cell]).argmax().item()
    following = max(0, cell + 2 * action - 1)
    done = following == CELLS - 1
    replay.append((cell, action, following, done))
    cell = 0 if done else following
    if len(replay) < 100:
        continue

    before, actions, after, ended = torch.tensor(random.sample(replay, 64)).T
    # The reward is noisy, so the error has a floor once the goal has been found.
    reward = ended * (10 + torch.randn(64))
    wanted = reward + 0.8 * (1 - ended) * target(cells[after]).amax(1)
    loss = F.mse_loss(online(cells[before]).gather(1, actions[:, None])[:, 0], wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.4f}")
        target.load_state_dict(online.state_dict())
        torch.save({"online": online.state_dict(), "target": target.state_dict()}, "agent.pt")

assert online(cells[:-1]).argmax(1).all()
print("result", crc32(parameters_to_vector(online.parameters()).detach().numpy()))
