"""Guesses in a process that starts cold, and in real Lightning and transformers trainers."""

from harness import PYTHON, TRAINERS

EARLY = f"""
import argparse, sys
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()
assert "--resume" not in " ".join(sys.argv)
sys.path.append({str(TRAINERS)!r})
import torch
from job import Job
job = Job().resume(args.resume)
for step in job.run(40):
    torch.save(job.state(), f"{{step}}.pt")
"""

FOLDS = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.job = Job(name, seed=ord(name))
        self.model = self.job.model

    def on_train_start(self):
        print("start", self.job.name, self.global_step)

    def training_step(self, batch):
        self.job.step = self.global_step
        self.job.due("kill") and die()
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        return self.job.optimizer

for name in "abc":
    if not os.path.exists(f"done-{name}") or name == "a":
        quiet = {"logger": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=3, default_root_dir=name, **quiet)
        trainer.fit(Model(name), torch.utils.data.DataLoader(torch.ones(10, 4)))
        Path(f"done-{name}").touch()
"""


def test_a_script_may_parse_before_it_imports_torch(launch):
    (launch.cwd / "train.py").write_text(EARLY)
    launch.env["FAULTS"] = "kill@25"
    launch.train("warm=false", command=[PYTHON, "train.py"], check=0)
    assert [attempt.from_step for attempt in launch.run().attempts] == [None, 20]


def test_lightning_gets_the_checkpoint_in_the_fold_that_saved_it(project):
    result = project.go(FOLDS, faults="c:kill@25")
    assert project.said("start") == ["a 0", "b 0", "c 0", "a 0", "c 20"]
    assert "so the launcher did: `Trainer.fit(ckpt_path={checkpoint})`" in result.err


TRANSFORMERS = """
from transformers import Trainer, TrainingArguments

job = Job()

class Regression(Trainer):
    def compute_loss(self, model, inputs, **_):
        job.step = self.state.global_step
        job.due("kill") and die()
        return model(inputs["input"]).square().mean()

arguments = TrainingArguments("out", use_cpu=True, max_steps=30, save_steps=10, disable_tqdm=True)
Regression(job.model, arguments, train_dataset=[{"input": torch.ones(4)}] * 64).train()
"""


def test_transformers_gets_the_checkpoint(project):
    project.go(TRANSFORMERS, faults="kill@25")
    assert project.origins == [None, 20]
