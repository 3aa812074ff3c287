"""The unedited DINOv2 at toy size: two ranks and real FSDP, with cpu/xformers for xformers and CUDA."""

import json
import math
import re
from pathlib import Path

import pytest
from cluster import Job

TOY = [
    *("student.arch=vit_toy", "student.patch_size=8", "student.block_chunks=2"),
    "student.layerscale=1.0",  # or all images have the same features in fp16, and KoLeo is infinite
    *("crops.global_crops_size=32", "crops.local_crops_size=16", "crops.local_crops_number=2"),
    *("dino.head_n_prototypes=32", "dino.head_hidden_dim=32", "dino.head_bottleneck_dim=16"),
    *("train.batch_size_per_gpu=8", "train.num_workers=0", "train.OFFICIAL_EPOCH_LENGTH=2"),
    *("teacher.warmup_teacher_temp_epochs=1", "evaluation.eval_period_iterations=0"),
]
# AdamW multiplies the weights by 1 - lr * decay. At the end of the warm-up that is -2.5, so they grow until
# fp16 overflows; at half the rate it is -0.75, and they do not.
UNSTABLE = [
    *("optim.epochs=25", "optim.warmup_epochs=10", "optim.base_lr=0.08"),
    *("optim.weight_decay=350", "optim.weight_decay_end=350", "optim.min_lr=0.005"),
]


@pytest.fixture
def dinov2(upstream, launch, pictures):
    trainer = upstream("DINOV2")
    pictures(launch.cwd / "my images" / "unsorted", count=32)
    return [
        *trainer.keys("dinov2_vitl"),
        *(f"vars.checkout={trainer.checkout}", "vars.data=my images"),
        f"env.PYTHONPATH={{checkout}}:{Path(__file__).with_name('cpu')}",
    ]


def last_loss(launch):
    lines = (launch.run_dir / "out" / "training_metrics.json").read_text().splitlines()
    return json.loads(lines[-1])["total_loss"]


def assert_recovered(launch):
    first, second = launch.run().attempts
    assert first.diagnosis.cls == "nan_loss"
    assert second.began.remedies == {"lr_scale": 0.5}
    assert 0 < second.began.checkpoint.step < first.finished.step
    assert second.finished.resumed
    out = launch.run_dir / "out"
    logs = [(out / "logs" / name).read_text() for name in ("log.txt", "log.txt.rank1")]
    for log in logs:
        assert re.findall(r"Starting training from iteration (\d+)", log)[0] == "0"
        assert re.findall(r"sqrt scaling learning rate; base: ([\d.]+)", log) == ["0.08", "0.04"]
    starts = {re.findall(r"Starting training from iteration (\d+)", log)[1] for log in logs}
    assert len(starts) == 1 and starts != {"0"}
    assert len(list(out.glob("model_final.rank_*.pth"))) == 2
    assert math.isfinite(last_loss(launch))


def test_nan_is_rolled_back_on_every_rank_and_ends_at_a_lower_rate(launch, dinov2):
    launch.train(*dinov2, "executor=local", "nproc=2", command=TOY + UNSTABLE, check=0)
    assert_recovered(launch)


def test_a_nan_before_its_first_checkpoint_goes_back_to_an_autosave(launch, dinov2):
    """It saves every third epoch, and has only two."""
    long_epochs = ["train.OFFICIAL_EPOCH_LENGTH=20", "optim.epochs=2", "optim.warmup_epochs=1"]
    keys = "executor=local", "nproc=2", "autosave.every=4"
    launch.train(*dinov2, *keys, command=TOY + UNSTABLE + long_epochs, check=0)
    first, second = launch.run().attempts
    assert first.diagnosis.cls == "nan_loss" and second.began.checkpoint is None
    assert 0 < second.landed[1].step < first.finished.step
    assert second.finished.step == 40 and math.isfinite(last_loss(launch))


def test_a_rollback_on_two_nodes_of_a_cluster(dinov2, launch, cluster):
    with Job(launch.cwd, cluster) as job:
        job.train(*dinov2, "nodes=2", "nproc=1", "wait=true", command=TOY + UNSTABLE, check=0)
        assert_recovered(job)


def test_fp32_keeps_stochastic_depth_without_the_fp16_only_kernels(launch, dinov2):
    short = ["optim.epochs=3", "optim.warmup_epochs=1"]
    launch.train(*dinov2, "executor=local", "nproc=2", "apply=[fp32]", command=TOY + short, check=0)
    config = (launch.run_dir / "out" / "config.yaml").read_text()
    assert "param_dtype: fp16" not in config
    assert "drop_path_rate: 0.3" in config
    assert math.isfinite(last_loss(launch))


def test_a_misspelt_override_stops_at_once(launch, dinov2):
    result = launch.train(*dinov2, "executor=local", "nproc=1", command=["optim.base_rl=0.1"], check=1)
    assert launch.classes() == ["user_error"]
    assert "base_rl" in result.text
