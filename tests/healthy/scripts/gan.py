"""A GAN with two optimizers, whose discriminator's loss climbs as the generator gets good."""

from zlib import crc32

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

torch.manual_seed(0)
real_or_fake = nn.BCEWithLogitsLoss()
generator = nn.Linear(2, 2)
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
g_optimizer = torch.optim.Adam(generator.parameters(), lr=0.02, betas=(0.5, 0.9))
d_optimizer = torch.optim.Adam(critic.parameters(), lr=0.02, betas=(0.5, 0.9))
centre, ones, zeros = torch.tensor([3.0, -3.0]), torch.ones(64, 1), torch.zeros(64, 1)

for step in range(1, 401):
    real, fake = centre + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 2))
    d_loss = real_or_fake(critic(real), ones) + real_or_fake(critic(fake.detach()), zeros)
    d_optimizer.zero_grad()
    d_loss.backward()
    d_optimizer.step()

    g_loss = real_or_fake(critic(fake), ones)
    g_optimizer.zero_grad()
    g_loss.backward()
    g_optimizer.step()
    if step % 50 == 0:
        print(f"step {step} d_loss {d_loss.item():.3f} g_loss {g_loss.item():.3f}")
        torch.save(generator.state_dict(), "generator.pt")
        torch.save(critic.state_dict(), "critic.pt")

assert (generator(torch.randn(1000, 2)).mean(0) - centre).norm() < 0.5
print("result", crc32(parameters_to_vector(generator.parameters()).detach().numpy()))
