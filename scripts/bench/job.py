"""The job that the benchmarks run: a DDP trainer that saves, resumes, and crashes where it is told to.

It writes the times of its crashes and first steps to FOLDER/timeline, whoever launched it.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist


def toy():
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    return model, lambda ddp: ddp(torch.randn(16, 32)).square().mean()


def gpt2():
    """With AdamW's state, its checkpoint is 119 MB."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=26000, n_positions=16, n_embd=256, n_layer=4, n_head=4)
    config.bos_token_id = config.eos_token_id = 0
    tokens = torch.randint(config.vocab_size, (1, 16))
    return GPT2LMHeadModel(config), lambda ddp: ddp(input_ids=tokens, labels=tokens).loss


def mark(folder, what):
    with open(folder / "timeline", "a") as file:
        file.write(f"{what} {time.time()}\n")


def crash(folder, step, fault):
    marker = folder / f"crashed-{step}"
    if not marker.exists():
        marker.touch()
        mark(folder, "crash")
        if fault == "raise":
            raise ConnectionResetError(104, "Connection reset by peer")
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["toy", "transformers"], default="toy")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-every", type=int, default=25, help="0 for never")
    parser.add_argument("--pace", type=float, default=0.02, help="seconds that a step lasts at least")
    parser.add_argument("--crashes", type=int, nargs="*", default=[], help="the steps to crash after")
    parser.add_argument("--fault", choices=["kill", "raise"], default="kill")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    torch.manual_seed(rank)
    model, loss = toy() if options.model == "toy" else gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    checkpoint, done = options.folder / "last.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    ddp = torch.nn.parallel.DistributedDataParallel(model)

    if rank == last:
        (options.folder / "pid").write_text(str(os.getpid()))
    for step in range(done + 1, options.steps + 1):
        began = time.monotonic()
        optimizer.zero_grad()
        loss(ddp).backward()
        optimizer.step()
        if rank == 0 and step == done + 1:
            mark(options.folder, "step")
        if rank == 0 and options.save_every and step % options.save_every == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, options.folder / "last.part")  # the peers would not survive a torn file
            os.replace(options.folder / "last.part", checkpoint)
        if rank == last and step in options.crashes:
            crash(options.folder, step, options.fault)
        time.sleep(max(0, began + options.pace - time.monotonic()))  # as a host waits for its GPU
    dist.barrier()
    if rank == 0:
        mark(options.folder, "done")
        (options.folder / "weights").write_text(repr(next(model.parameters())[:64].tolist()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
