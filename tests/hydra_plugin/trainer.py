"""A Hydra application that trains, alone or under torchrun, and resumes only when given `checkpoint`."""

import os
import time
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    out = Path(HydraConfig.get().runtime.output_dir)
    torch.manual_seed(0)
    model = net = torch.nn.Linear(4, 1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(model)
    rank = int(os.environ.get("RANK", 0))
    optimizer, start = torch.optim.SGD(net.parameters(), lr=cfg.lr), 0
    if cfg.checkpoint:
        state = torch.load(cfg.checkpoint)
        model.load_state_dict(state["model"])
        start = state["step"]
    for step in range(start + 1, cfg.steps + 1):
        if step == cfg.wait_at:
            (out / "waiting").touch()
            while not (out / "go").exists():
                time.sleep(0.05)
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        loss = (net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()
        if step == cfg.nan_at and not (out / f"struck-{rank}").exists():
            (out / f"struck-{rank}").touch()
            loss = loss * float("nan")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and rank == 0:
            torch.save({"model": model.state_dict(), "step": step}, out / f"step={step}.pt")
    world = dist.get_world_size() if dist.is_initialized() else 1
    if dist.is_initialized():
        dist.destroy_process_group()
    return {"loss": loss.detach(), "steps": cfg.steps, "world": world, "rank": rank}


if __name__ == "__main__":
    main()
