"""The unedited lightning-hydra-template through the plugin, on synthetic digits."""

import csv
import re
import struct
import subprocess

import numpy as np
import pytest
from cluster import Job
from harness import wait_for

from launcher.shared.paths import RunFolder

# With Adam, a step is about as long as the rate: 1e37 overflows the weights within a few dozen steps.
RATES = "model.optimizer.lr=0.001,1e37,0.002"


def write_digits(folder, count=1200):
    """MNIST's files, in which a digit is noise with a faint stripe in the row of its class."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for name in ("train", "t10k"):
        labels = random.integers(0, 10, count, dtype=np.uint8)
        images = random.integers(0, 200, (count, 28, 28), dtype=np.uint8)
        images[np.arange(count), labels * 2 + 4] += 55
        header = struct.pack(">4i", 2051, count, 28, 28)
        (folder / f"{name}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())


class Template:
    def __init__(self, trainer, user):
        self.trainer, self.user, self.sweep = trainer, user, user.cwd / "sweep"
        write_digits(user.cwd / "data" / "MNIST" / "raw")

    def start(self, *overrides):
        ours = [f"paths.data_dir={self.user.cwd}/data", f"hydra.sweep.dir={self.sweep}", "logger=csv"]
        ours += ["data.train_val_test_split=[1920,240,240]", "seed=1", "extras.print_config=false"]
        argv = [
            self.trainer.python,
            self.trainer.checkout / "src" / "train.py",
            "-m",
            "hydra/launcher=launch",
        ]
        with self.user.log.open("ab") as log:
            options = {"cwd": self.user.cwd, "env": self.user.env, "stdout": log, "stderr": log}
            return subprocess.Popen([*argv, *ours, *overrides], stdin=subprocess.DEVNULL, **options)

    def folder(self, number):
        return self.sweep / str(number)

    def wait_for_checkpoint(self, number):
        wait_for(lambda: list(self.folder(number).glob("checkpoints/epoch_*.ckpt")))

    def last_logged(self, number, name):
        file = sorted(self.folder(number).glob("csv/version_*/metrics.csv"))[-1]
        with file.open() as stream:
            return [float(row[name]) for row in csv.DictReader(stream) if row.get(name)][-1]

    def assert_all_ended_right(self):
        """Job 0 was preempted. Job 1 diverges, and its swept rate is not to be changed."""
        runs = [self.user.run(self.folder(number)) for number in range(3)]
        assert [run.state for run in runs] == ["succeeded", "failed", "succeeded"]
        assert self.user.classes(self.folder(1))[-1] == "nan_loss"
        assert runs[0].last.from_step and not runs[0].doubts
        for number in (0, 2):
            assert self.last_logged(number, "test/acc") > 0.5
            assert runs[number].last.finished.step == 40 * 15
        assert sorted(path.name for path in self.sweep.iterdir() if path.name.isdigit()) == ["0", "1", "2"]
        assert re.search(r"The run sweep/1 gave up: nan_loss", self.user.log.read_text())


def test_a_local_sweep(upstream, launch):
    """On one machine, a preemption is a signal to the trainer."""
    template = Template(upstream("HYDRA_TEMPLATE"), launch)
    sweep = template.start(RATES, "trainer.max_epochs=40", "hydra.launcher.parallel=2")
    template.wait_for_checkpoint(0)
    marker = f"hydra.launcher.job={template.folder(0)}/"
    for process in launch.processes():
        if any(word.startswith(marker) for word in process.cmdline()):
            process.terminate()

    assert sweep.wait() == 1
    template.assert_all_ended_right()


@pytest.mark.xdist_group("slurm")
def test_a_job_array(upstream, request, tmp_path):
    trainer, cluster = upstream("HYDRA_TEMPLATE"), request.getfixturevalue("cluster")
    with Job(tmp_path, cluster) as job:
        template = Template(trainer, job)
        keys = ["executor=slurm", "slurm.partition=low", "slurm.mem=3G", "parallel=1"]
        sweep = template.start(RATES, "trainer.max_epochs=40", *(f"hydra.launcher.{key}" for key in keys))
        template.wait_for_checkpoint(0)
        cluster("sbatch", "--partition=high", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")

        assert sweep.wait() == 1
        template.assert_all_ended_right()
        assert job.classes(template.folder(0))[0] == "preempted"
        assert len({job.run(template.folder(number)).job_id.partition("_")[0] for number in range(3)}) == 1


def test_an_optuna_search(upstream, launch):
    template = Template(upstream("HYDRA_TEMPLATE"), launch)
    search = template.start("hparams_search=mnist_optuna", "hydra.sweeper.n_trials=3", "trainer.max_epochs=2")

    assert search.wait() == 0
    values = [template.last_logged(number, "val/acc_best") for number in range(3)]
    best = re.search(r"best_value: (.*)", (template.sweep / "optimization_results.yaml").read_text())
    assert float(best[1]) == pytest.approx(max(values))
    assert RunFolder(template.sweep).report.exists()
