"""The kinds of trainer that the soak strikes. Each one's own resume is exact, if it has one."""

from dataclasses import dataclass
from pathlib import Path

from harness import TOY

TRAINERS = Path(__file__).parent / "trainers"


@dataclass(frozen=True)
class Kind:
    name: str
    command: tuple
    ranks: int = 1  # several run under torchrun, and one as plain `python`
    checkpoint: str | None = None  # a glob for the files of {step}, under the output folder
    save_every: int = 10
    nan: str = "--nan={step}"
    slip: str = "--slip"  # makes one early update wrong
    overrides: tuple = ()


KINDS = {
    kind.name: kind
    for kind in [
        Kind(
            "ddp",
            (TOY, "--ballast=250000"),
            ranks=2,
            checkpoint="last.pt",
            save_every=5,
            nan="--fault=nan@{step}:1",
            slip="--warmup=2",
        ),
        Kind("epochs", (TRAINERS / "epochs_job.py",)),
        Kind(
            "lightning",
            (TRAINERS / "lightning_job.py",),
            checkpoint="step={step}.ckpt",
            overrides=("resume_args=['{checkpoint}']",),
        ),
        Kind("transformers", (TRAINERS / "transformers_job.py",), checkpoint="checkpoint-{step}/*"),
        Kind("fsdp2", (TRAINERS / "fsdp2_job.py",), ranks=2, checkpoint="step-*0{step}/*"),
    ]
}
