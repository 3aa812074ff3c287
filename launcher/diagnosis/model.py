"""The answer of a diagnosis, and the classes of failure."""

from dataclasses import dataclass, field
from enum import IntEnum

CLASSES = {
    "nan_loss": "non-finite loss or weights",
    "collapse": "a finite loss that rose and stayed up",
    "ddp_unused_parameters": "DDP waited for gradients of parameters that were not used",
    "ddp_marked_twice": "DDP saw a gradient become ready twice",
    "ddp_graph_changed": "DDP's static graph changed",
    "data_parallel": "nn.DataParallel itself failed",
    "cuda_oom": "out of accelerator memory",
    "host_oom": "out of host memory",
    "shared_memory": "out of shared memory or file descriptors",
    "attention_kernel": "a fused attention kernel failed",
    "device_assert": "a device-side assert",
    "cuda_error": "a CUDA, cuDNN or cuBLAS error",
    "gpu_hardware": "a faulty or lost GPU",
    "node_failure": "a node failed",
    "hang": "the run stopped making progress",
    "network": "the connection between ranks failed",
    "rendezvous": "the ranks could not meet",
    "io_error": "a transient storage or download error",
    "native_crash": "a crash in native code",
    "killed": "killed from outside",
    "preempted": "preempted by the scheduler",
    "time_limit": "the job reached its time limit",
    "disk_full": "no space or quota left",
    "checkpoint_corrupt": "a checkpoint that the script cannot resume from",
    "data_error": "a bad sample",
    "unknown": "no evidence of a cause",
    "index_out_of_range": "a label or token out of range",
    "user_error": "a bug or a wrong setting",
    "environment": "a missing module, driver or device",
    "cancelled": "stopped by a person or an outside signal",
    "none": "it did not fail",
}
DIVERGENCES = ("nan_loss", "collapse")


class Tier(IntEnum):
    """How near a piece of evidence is to the root cause. The lowest wins."""

    CAUSE = 0  # an error that is known to have ended a process
    VERDICT = 1  # the word of a scheduler or a person
    LIKELY = 2  # an error that may have been caught
    SYMPTOM = 3  # a time-out or a signal: the answer unless something explains it
    DOUBTFUL = 4  # an error that was probably caught
    ECHO = 5  # what a process says when another one dies
    SIGNAL = 6  # an exit status that names a signal which follows most failures
    STATUS = 7  # a bare exit status
    AFTERMATH = 8  # a verdict on a run that had already failed
    HINT = 9  # a warning, which can only explain something else


@dataclass
class Line:
    text: str
    number: int | None = None
    file: str | None = None


@dataclass
class Diagnosis:
    cls: str
    summary: str = ""  # the error itself, in one line
    rank: int | None = None
    host: str | None = None
    where: str | None = None  # the user's own line: "train.py:84: loss.backward()"
    path: str | None = None  # the file that the error is about, such as a corrupt checkpoint
    related: list[str] = field(default_factory=list)
    evidence: list[Line] = field(default_factory=list)
    echoes: list[str] = field(default_factory=list)
    advice: str = ""
    facts: list[str] = field(default_factory=list)  # what a ladder's `when` can ask about
    time: float | None = None  # when it happened, where the probe saw it
    tier: Tier = Tier.CAUSE
