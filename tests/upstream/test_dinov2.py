"""The unedited DINOv2 with real FSDP: its own ViT-S, shrunk by its own keys, and cpu/ in place of CUDA."""

import json
import math
import os
import re
import signal
from pathlib import Path

import pytest
from cluster import Job
from omegaconf import OmegaConf

TWO_NODES = "nodes=2", "nproc=1", "slurm.mem=4G", "wait=true"
SMALL = [
    *(
        "student.arch=vit_small",
        "student.ffn_layer=identity",
        "student.patch_size=8",
        "student.block_chunks=2",
    ),
    "student.layerscale=0.1",  # or all images have the same features in fp16, and KoLeo is infinite
    *("crops.global_crops_size=32", "crops.local_crops_size=16", "crops.local_crops_number=2"),
    *("dino.head_n_prototypes=32", "dino.head_hidden_dim=32", "dino.head_bottleneck_dim=16"),
    *("train.batch_size_per_gpu=4", "train.num_workers=0", "train.OFFICIAL_EPOCH_LENGTH=2"),
    *("teacher.warmup_teacher_temp_epochs=1", "evaluation.eval_period_iterations=0"),
]
# AdamW multiplies the weights by 1 - lr * decay. At the end of the warm-up that is -2.9, so they grow until
# fp16 overflows; at half the rate it is -0.95, and they do not.
RATE_TOO_HIGH = [
    *("optim.epochs=15", "optim.warmup_epochs=6", "optim.base_lr=0.1", "optim.min_lr=0.0044"),
    *("optim.weight_decay=440", "optim.weight_decay_end=440"),
]
# With a momentum above 1 the teacher moves away from the student by that factor at each step, whatever the
# rate. Its activations leave the range of fp16, but not that of bf16.
TEACHER_OVERFLOWS = [
    *("optim.epochs=13", "optim.warmup_epochs=1"),
    *("teacher.momentum_teacher=2.4", "teacher.final_momentum_teacher=2.4"),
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


def logged(launch, pattern):
    """What upstream's log says in each attempt. Both ranks must agree."""
    folder = launch.run_dir / "out" / "logs"
    first, second = (
        re.findall(pattern, (folder / name).read_text()) for name in ("log.txt", "log.txt.rank1")
    )
    assert first == second
    return first


def assert_finished_from_a_checkpoint(launch):
    first, *_, last = launch.run().attempts
    assert set(launch.classes()[:-1]) == {"nan_loss"}
    assert last.began.checkpoint.step > 0 and last.finished.resumed
    starts = logged(launch, r"Starting training from iteration (\d+)")
    assert (starts[0], starts[-1]) == ("0", str(last.began.checkpoint.step))
    assert len(list((launch.run_dir / "out").glob("model_final.rank_*.pth"))) == 2
    assert math.isfinite(last_loss(launch))


def assert_switched(launch, precision):
    last = launch.run().attempts[-1]
    assert last.began.remedies[precision] and not {"bf16", "fp32"} - {precision} & last.began.remedies.keys()
    for part in ("student backbone", "teacher dino_head"):
        *before, now = logged(launch, rf"{part} computes in (\w+)")
        assert (set(before), now) == ({"fp16"}, precision)
    config = OmegaConf.load(launch.run_dir / "out" / "config.yaml")
    assert config.compute_precision.teacher.backbone.mixed_precision.param_dtype == precision
    assert config.student.drop_path_rate == 0.3
    (status,) = map(json.loads, launch("status", "--json", launch.run_dir, check=0).out.splitlines())
    assert not [warning for warning in status["warnings"] if precision in warning]


def last_loss(launch):
    lines = (launch.run_dir / "out" / "training_metrics.json").read_text().splitlines()
    return json.loads(lines[-1])["total_loss"]


def test_two_nodes_recover_by_the_rate(dinov2, launch, cluster):
    with Job(launch.cwd, cluster) as job:
        job.train(*dinov2, *TWO_NODES, command=SMALL + RATE_TOO_HIGH, check=0)
        assert_finished_from_a_checkpoint(job)
        assert [attempt.began.remedies for attempt in job.run().attempts] == [{}, {"lr_scale": 0.5}]
        assert logged(job, r"sqrt scaling learning rate; base: ([\d.]+)") == ["0.1", "0.05"]


@pytest.mark.parametrize(("capability", "precision"), [(8, "bf16"), (7, "fp32")])
def test_two_nodes_recover_by_precision(dinov2, launch, cluster, capability, precision):
    keys = *TWO_NODES, f"env.STAND_IN_CAPABILITY={capability}"
    with Job(launch.cwd, cluster) as job:
        job.train(*dinov2, *keys, command=SMALL + TEACHER_OVERFLOWS, check=0)
        assert_finished_from_a_checkpoint(job)
        assert_switched(job, precision)


def test_precision_is_switched_at_an_autosave_before_the_first_checkpoint(launch, dinov2):
    """It saves every third epoch, and has only two. Its xformers has stochastic depth for fp16 only."""
    launch.env["PYTHONPATH"] = str(Path(__file__).with_name("kernels"))
    command = [*SMALL, *TEACHER_OVERFLOWS, "train.OFFICIAL_EPOCH_LENGTH=13", "optim.epochs=2"]
    launch.train(*dinov2, "executor=local", "nproc=2", "autosave.every=4", command=command, check=0)
    first, *_, last = launch.run().attempts
    assert first.diagnosis.cls == "nan_loss" and last.began.checkpoint is None
    assert 0 < last.landed[1].step < first.finished.step
    assert last.finished.step == 26 and math.isfinite(last_loss(launch))
    assert_switched(launch, "bf16")
    assert set(logged(launch, r"\] attention: (\w+)")) == {"xformers"}
    *before, now = logged(launch, r"stochastic depth: (\w+)")
    assert (set(before), now) == ({"xformers"}, "plain")


def test_one_rank_of_the_vitl14_config_evaluates_and_resumes(launch, dinov2):
    """FSDP does not shard for one rank. This config has SwiGLU, Sinkhorn centring and a second head."""
    keys = "executor=local", "nproc=1", "vars.config=dinov2/configs/train/vitl14.yaml", "autosave.every=4"
    command = [
        *SMALL,
        "student.ffn_layer=swiglufused",
        "ibot.head_n_prototypes=32",
        "ibot.head_hidden_dim=32",
    ]
    command += ["optim.epochs=7", "optim.warmup_epochs=1", "evaluation.eval_period_iterations=5"]
    process = launch.start(*dinov2, *keys, command=[*command, "train.num_workers=1"])
    launch.wait_for((launch.run_dir / "out" / "eval" / "training_9").exists)
    events = launch.run_dir / "attempts" / "001" / "rank-0.events"
    os.kill(json.loads(events.read_text().splitlines()[0])["pid"], signal.SIGKILL)
    assert process.wait() == 0, launch.log.read_text()[-6000:]
    assert launch.classes() == ["killed", None]
    second = launch.run().attempts[1]
    assert second.began.checkpoint.step >= 6 and second.finished.resumed and second.finished.step == 14
    assert not second.is_refused
    assert (launch.run_dir / "out" / "eval" / "training_9" / "teacher_checkpoint.pth").exists()


def test_a_misspelt_override_stops_at_once(launch, dinov2):
    result = launch.train(*dinov2, "executor=local", "nproc=1", command=["optim.base_rl=0.1"], check=1)
    assert launch.classes() == ["user_error"]
    assert "base_rl" in result.text
