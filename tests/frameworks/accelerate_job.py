"""A plain loop under accelerate. It saves its state to out/step-N and resumes from the last of these."""

from pathlib import Path

import problem
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
torch.manual_seed(0)
features, targets = problem.samples()
model = torch.nn.Sequential(torch.nn.Linear(4, 1))
optimizer = problem.WatchedSGD(model[0], problem.too_high_a_rate(features))
model, optimizer, schedule = accelerator.prepare(model, optimizer, problem.schedule(optimizer))

done = max((int(path.name.removeprefix("step-")) for path in Path("out").glob("step-*")), default=0)
if done:
    accelerator.load_state(f"out/step-{done}")
for step in range(done + 1, problem.STEPS + 1):
    torch.manual_seed(step * accelerator.num_processes + accelerator.process_index)
    batch = torch.randint(len(features), (problem.BATCH,))
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(features[batch]), targets[batch]))
    optimizer.step()
    schedule.step()
    if step % problem.SAVE_EVERY == 0:
        accelerator.save_state(f"out/step-{step}")
accelerator.end_training()
