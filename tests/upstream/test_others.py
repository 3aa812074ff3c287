"""YOLOv9, super-gradients, VISSL and ODISE, unedited, at toy size on a CPU."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cluster import Job
from harness import wait_for
from PIL import ImageFont

from launcher.command import render
from launcher.command.attempt_spec import AttemptSpec
from launcher.config.compose import compose
from launcher.policy import remedies

STAND_IN = Path(__file__).with_name("cpu")
TWO_NODES = "nodes=2", "nproc=1", "slurm.mem=4G"
VISSL_ON_CPU = [
    *("config.MACHINE.DEVICE=cpu", "config.DISTRIBUTED.BACKEND=gloo"),
    *("config.DATA.TRAIN.BATCHSIZE_PER_REPLICA=2", "config.DATA.NUM_DATALOADER_WORKERS=0"),
]


def kill_the_trainer_after_a_checkpoint(launch, process):
    """Returns the two attempts of the finished run."""
    events = launch.run_dir / "attempts" / "001" / "rank-0.events"
    wait_for(lambda: process.poll() is not None or (events.exists() and '"saved"' in events.read_text()))
    assert process.poll() is None, launch.log.read_text()[-6000:]
    os.kill(json.loads(events.read_text().splitlines()[0])["pid"], signal.SIGKILL)
    assert process.wait() == 0, launch.log.read_text()[-6000:]
    first, second = launch.run().attempts
    assert first.diagnosis.cls == "killed"
    assert second.finished.resumed
    return first, second


@pytest.fixture
def yolov9(upstream, launch, pictures):
    trainer = upstream("YOLOV9")
    labels = launch.cwd / "data" / "labels"
    labels.mkdir(parents=True)
    for path in pictures(launch.cwd / "data" / "images", count=4):
        (labels / f"{path.stem}.txt").write_text("0 .25 .25 .75 .25 .75 .75 .25 .75\n")
    data = {"path": str(labels.parent), "train": "images", "val": "images", "names": ["square"]}
    (launch.cwd / "data.yaml").write_text(json.dumps(data))
    (launch.cwd / "Arial.ttf").write_bytes(ImageFont.load_default().font_bytes)  # or it is downloaded
    return [
        *trainer.keys("yolov9_seg"),
        *(f"vars.checkout={trainer.checkout}", "vars.data=data.yaml"),
        *(f"env.YOLOV5_CONFIG_DIR={launch.cwd}", "env.NO_ALBUMENTATIONS_UPDATE=1"),
    ]


@pytest.mark.parametrize(
    ("keys", "flags"),
    [(["vars.start=python"], ["--device=cpu"]), (["nproc=2", f"env.PYTHONPATH={STAND_IN}"], [])],
    ids=["alone", "torchrun"],
)
def test_yolov9_trains_and_resumes(launch, yolov9, keys, flags):
    small = ["--imgsz=64", "--batch-size=4", "--workers=0", "--epochs=4"]
    process = launch.start(*yolov9, *keys, command=[*flags, *small])
    _, second = kill_the_trainer_after_a_checkpoint(launch, process)
    assert f"Resuming training from {second.began.checkpoint.path}" in launch.log.read_text()
    rows = (launch.run_dir / "out" / "results.csv").read_text().splitlines()[1:]
    epochs = [float(row.split(",")[0]) for row in rows]
    assert epochs.count(0) == 1 and 3 in epochs
    assert "with doubts" not in launch.log.read_text()


def test_super_gradients_trains_and_resumes_with_a_smaller_micro_batch(upstream, launch, pictures):
    trainer = upstream("SUPER_GRADIENTS")
    data = launch.cwd / "data"
    (data / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        paths = pictures(data / "images" / split)
        box = {"category_id": 1, "bbox": [16, 16, 32, 32], "area": 1024, "iscrowd": 0}
        coco = {
            "images": [
                {"id": n, "file_name": p.name, "width": 64, "height": 64} for n, p in enumerate(paths)
            ],
            "annotations": [box | {"id": n, "image_id": n} for n in range(len(paths))],
            "categories": [{"id": n + 1, "name": f"class {n}"} for n in range(80)],
        }
        (data / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))
    process = launch.start(
        *trainer.keys("yolo_nas"),
        *(
            "vars.data=data",
            "vars.start=python",
            "vars.batch=8",
            "apply=[micro_batch:0.5,fp32]",
            "warm=false",
        ),
        *(f"env.PYTHONPATH={trainer.checkout}/src", "env.NO_ALBUMENTATIONS_UPDATE=1"),
        command=[
            *("epochs=3", "num_workers=0", "val_batch_size=8"),
            "dataset_params.train_dataset_params.input_dim=[128,128]",
            "dataset_params.val_dataset_params.input_dim=[128,128]",
            "dataset_params.val_dataset_params.transforms.1.DetectionPadToSize.output_size=[128,128]",
            "training_hyperparams.valid_metrics_list.0.DetectionMetrics.post_prediction_callback.nms_top_k=10",
        ],
    )
    kill_the_trainer_after_a_checkpoint(launch, process)
    log = "".join(path.read_text() for path in (launch.run_dir / "attempts" / "002").glob("node-0.*"))
    assert "Train epoch 2" in log and "Train epoch 0" not in log
    assert re.search(r"Batch size per GPU: +4 .*\n.*Batch Accumulate: +2 ", log)


@pytest.fixture
def vissl(upstream, launch, pictures):
    trainer = upstream("VISSL")
    np.save(launch.cwd / "images.npy", [str(path) for path in pictures(launch.cwd / "images")])
    np.save(launch.cwd / "labels.npy", np.arange(8))
    paths = f"vars.checkout={trainer.checkout}", "vars.images=images.npy", "vars.labels=labels.npy"
    return [*trainer.keys("vissl_clusterfit"), *paths]


def test_vissl_resumes_on_two_nodes(vissl, launch, cluster):
    with Job(launch.cwd, cluster) as job:
        short = ["config.OPTIMIZER.num_epochs=12", "config.CHECKPOINT.CHECKPOINT_FREQUENCY=1"]
        # Upstream's broadcast of a checkpoint takes eight times its size, and a minute for ResNet-50.
        short += ["config.MODEL.TRUNK.RESNETS.DEPTH=18", "config.MODEL.HEAD.PARAMS.0.1.dims=[512,8]"]
        rates = "config.OPTIMIZER.param_schedulers.lr.schedulers.1"
        short += [f"{rates}.milestones=[2]", f"{rates}.values=[0.1,0.01]"]
        job.train(*vissl, *TWO_NODES, "wait=false", command=VISSL_ON_CPU + short, check=0)
        events = job.run_dir / "attempts" / "001" / "rank-0.events"
        job.until(lambda: (job.run_dir / "out" / "checkpoint.torch").exists())
        pid = json.loads(events.read_text().splitlines()[0])["pid"]
        cluster.manage("exec", job.run().started.hosts[0], "kill", "-KILL", str(pid))
        first, second = job.result().attempts
        assert first.diagnosis.cls == "killed" and second.finished.resumed
        assert second.finished.step == 24 and list((job.run_dir / "out").glob("model_final*"))


def test_vissl_stops_on_labels_that_its_head_cannot_hold(vissl, launch):
    np.save(launch.cwd / "labels.npy", np.arange(8) + 16000)
    result = launch.train(*vissl, "nproc=2", command=VISSL_ON_CPU, check=1)
    assert launch.classes() == ["index_out_of_range"]
    assert "three stages" in " ".join(result.text.replace("[launch]", "").split())


def test_odise_accepts_its_command_with_each_remedy(upstream, tmp_path):
    trainer = upstream("ODISE")
    keys = [f"vars.checkout={trainer.checkout}", f"vars.data={tmp_path}", f"run_dir={tmp_path}"]
    (plan,) = compose([*trainer.keys("odise"), *keys, "nodes=2", "nproc=4", "--", "optimizer.lr=0.003"]).plans
    kinds = {bool: "", float: ":0.5", str: ":1-2"}
    words = [name + kinds[remedy.kind] for name, remedy in remedies.CATALOGUE.items() if name != "ddp"]
    invocations = [render(plan, AttemptSpec(1, "head", 1234, remedies.parse([word])), 1) for word in words]
    arguments = json.dumps([invocation.argv[2:] for invocation in invocations])
    printed = subprocess.run(
        [plan.python, Path(__file__).with_name("odise_config.py"), arguments],
        cwd=plan.cwd,
        env=os.environ | {"PYTHONPATH": invocations[0].env["PYTHONPATH"]},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    configs = [json.loads(line) for line in printed.splitlines() if line.startswith(b"{")]
    for word, config in zip(words, configs, strict=True):
        assert config == {
            **{"amp": True, "out": f"{tmp_path}/out", "resume": True, "lr": 0.003},
            **{"find_unused": word == "find_unused_parameters", "world": [2, 1, 4, "tcp://head:1234"]},
        }
