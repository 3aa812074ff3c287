"""Starts the unedited DINOv2 checkout on PYTHONPATH, and adds from outside what it lacks.

That is: the repairs for today's torch, for other precisions than fp16 and for a missing xformers; a folder of
unlabelled images as the data set; a factor on the learning rate; and an error for a misspelt override.
"""

from __future__ import annotations

import argparse
import logging
from typing import Any

import checkout
import fused_ops
import precision
import sharding
from images import Images
from omegaconf import OmegaConf

FOLDER = "ImageFolder"


def configure(args: argparse.Namespace) -> Any:
    """The config that upstream will use. By itself it would silently ignore a key that it does not know."""
    from dinov2.utils.config import get_cfg_from_args

    base = get_cfg_from_args(argparse.Namespace(**vars(args) | {"opts": []}))
    OmegaConf.set_struct(base, True)
    return OmegaConf.merge(base, OmegaConf.from_cli(args.opts))


def main() -> None:
    xformers, why_not = checkout.find_xformers()
    upstream = checkout.load(xformers)
    parser = upstream.get_args_parser()
    parser.add_argument("--data", required=True, help="a folder of images, or ImageNet's root")
    parser.add_argument(
        "--extra", default="", help="ImageNet's indexes; without them --data is a plain folder"
    )
    parser.add_argument("--lr-scale", type=float, default=1.0)
    args = parser.parse_args()

    dataset = f"ImageNet:split=TRAIN:root={args.data}:extra={args.extra}" if args.extra else FOLDER
    args.opts.insert(0, f"train.dataset_path={dataset}")
    config = configure(args)
    args.opts.append(f"optim.base_lr={config.optim.base_lr * args.lr_scale:.12e}")
    if config.train.dataset_path == FOLDER:
        upstream.make_dataset = lambda *, transform, **_: Images(args.data, transform)

    shard = upstream.SSLMetaArch.prepare_for_distributed_training

    def shard_and_adapt(model: Any) -> None:
        shard(model)  # only now are the device and the precision known
        sharding.repair_unsharded(model)
        precision.record(model)
        precision.repair_weight_norm(model.student.backbone.compute_device)
        if xformers:
            fused_ops.choose(xformers, [model.student.backbone, model.teacher.backbone])
        else:
            logging.getLogger("dinov2").info(f"attention: plain torch, without xformers ({why_not})")

    upstream.SSLMetaArch.prepare_for_distributed_training = shard_and_adapt
    sharding.repair()
    upstream.main(args)


if __name__ == "__main__":
    main()
