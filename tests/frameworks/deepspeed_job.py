"""A DeepSpeed job with ZeRO stage 2. It loads what `latest` names in the folder that it is given."""

import argparse

import deepspeed
import sharded
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--resume", default="out")
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, so that nothing is compiled
deepspeed.init_distributed(dist_backend="gloo")
model = sharded.network()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    },
)
engine.load_checkpoint(parser.parse_args().resume)
sharded.say(f"start {engine.global_steps}")
while engine.global_steps < sharded.STEPS:
    engine.backward(sharded.loss(engine(sharded.batch(engine.global_steps)), engine.global_steps))
    engine.step()
    if engine.global_steps % 10 == 0:
        engine.save_checkpoint("out")
    sharded.kill_if(engine.global_steps == 15, "step")
    if engine.global_steps == 58 and sharded.once("nan"):
        raise FloatingPointError("Loss became infinite or NaN at iteration=58!")
sharded.say("end")
