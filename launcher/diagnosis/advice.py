"""The default advice for each class of failure. A signature may give more specific advice."""

from launcher.diagnosis.classes import FailureClass

_ADVICE: dict[FailureClass, str] = {
    "nan_loss": (
        "Resume from a checkpoint from before the loss began to climb, with half the learning rate. If it "
        "came suddenly in fp16, use bf16 or fp32 first."
    ),
    "collapse": (
        "Go back to before the rise with a lower learning rate: launch resume DIR --step N "
        "'apply=[lr_scale:0.5]'. If it returns, clip the gradients or lengthen the warm-up."
    ),
    "ddp_unused_parameters": (
        "Some parameters got no gradient in a step. Pass find_unused_parameters=True to "
        "DistributedDataParallel. Or freeze or remove them: TORCH_DISTRIBUTED_DEBUG=DETAIL prints their "
        "names."
    ),
    "ddp_marked_twice": (
        "A parameter got two gradients in one backward pass. Checkpoint activations with "
        "use_reentrant=False, or pass static_graph=True if gradients do not accumulate."
    ),
    "ddp_graph_changed": (
        "The graph differs between steps. Pass static_graph=False and find_unused_parameters=True to "
        "DistributedDataParallel."
    ),
    "data_parallel": "Switch from nn.DataParallel to DistributedDataParallel. Or use one device.",
    "cuda_oom": (
        "Halve the batch per GPU and double the accumulation. If much memory is reserved but unallocated, "
        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Check that no other process holds the GPU."
    ),
    "host_oom": "Use fewer DataLoader workers. Keep less data in memory, or ask for more.",
    "shared_memory": "Enlarge /dev/shm. Or use fewer DataLoader workers.",
    "attention_kernel": (
        "The fused kernel does not support this GPU, dtype or shape. Upgrade its library. Or use plain "
        "attention, which needs more memory."
    ),
    "device_assert": (
        "A kernel's assertion failed, and the traceback may point at a later call. Run once with "
        "CUDA_LAUNCH_BLOCKING=1, or on a CPU, to find the line."
    ),
    "cuda_error": "Restart once. If it repeats, run with CUDA_LAUNCH_BLOCKING=1 to find the call that fails.",
    "gpu_hardware": "Run on another node, and report this GPU to the administrators (nvidia-smi -q, dmesg).",
    "node_failure": "Requeue the job without that node.",
    "hang": (
        "A rank stopped taking part while the others waited; the ones that time out are rarely at fault. "
        "Look for work that only one rank does, or for uneven numbers of batches. If that work is only "
        "slow, raise the process group's timeout."
    ),
    "desync": (
        "All ranks must issue the same collectives in the same order. Look for uneven batches, a batch that "
        "one rank skips, or a collective under a condition that differs by rank."
    ),
    "network": "Restart from the last checkpoint. If one node keeps appearing, exclude it.",
    "rendezvous": "Check the master address, the port and the number of ranks, then start again.",
    "io_error": "Restart from the last checkpoint; such errors usually pass. Check the storage or server.",
    "native_crash": (
        "Restart once. If it repeats, PYTHONFAULTHANDLER=1 prints the line; check that compiled extensions "
        "were built for this torch."
    ),
    "killed": (
        "SIGKILL leaves no trace of its sender. Most often it is the out-of-memory killer: check dmesg, or "
        "sacct's MaxRSS."
    ),
    "preempted": "Requeue the job and resume from its last checkpoint.",
    "time_limit": (
        "Resume from the last checkpoint, or ask for more time. In a batch script of your own, "
        "`launch slurm.requeue=true` outlasts the limit."
    ),
    "disk_full": (
        "Free some space or quota, then resume. The checkpoint that was being written may be incomplete."
    ),
    "checkpoint_corrupt": "Move the checkpoint aside and resume from the one before, or download it again.",
    "data_error": "A sample could not be loaded. Repair or remove it; num_workers=0 makes it easier to find.",
    "unknown": (
        "The run failed, but this text does not say why. Look for its stderr, or the other ranks' logs."
    ),
    "index_out_of_range": (
        "An index is outside its tensor. Check the labels and token ids against the model's sizes."
    ),
    "user_error": "Fix the code or the setting that the error names.",
    "environment": "Install or repair what the error names.",
    "cancelled": "Nothing failed. Resume the run if the stop was not meant.",
    "none": "Nothing to do. If the job did end early, its stderr may be in another file.",
}

# Used instead when a NaN loss came first, and following the default advice would only hide it.
BEHIND_NAN: dict[FailureClass, str] = {
    "ddp_unused_parameters": (
        "The loss became NaN first, which can make a model skip a branch, so the DDP error is probably a "
        "symptom. find_unused_parameters=True alone would hide it and train on NaN. Also resume from before "
        "the NaN, without fp16 or with a lower learning rate."
    ),
}


def advice(cls: FailureClass) -> str:
    return _ADVICE[cls]
