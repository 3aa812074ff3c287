"""Each signature against a message in its library's words. Those of GPUs and schedulers are stand-ins."""

from typing import get_args

import pytest
from logs import OOM, SITE, diagnose, of_rank, torchrun_report, traceback

from launcher.diagnosis import catalogue
from launcher.diagnosis.advice import advice
from launcher.diagnosis.classes import CLASSES, FailureClass
from launcher.util.errors import UsageError

# class | the line, raised if it starts with "!" | optionally the innermost frame's file and function
MESSAGES = """
time_limit | submitit WARNING - Caught signal SIGUSR2 on n1: this job is timed-out.
time_limit | =>> PBS: job killed: walltime 3630 exceeded limit 3600
node_failure | slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO NODE FAILURE ***
preempted | submitit WARNING - Caught signal SIGUSR2 on n1: this job is preempted.
host_oom | Memory cgroup out of memory: Killed process 12 (python)
host_oom | !numpy.core._exceptions._ArrayMemoryError: Unable to allocate 8.00 GiB for an array
host_oom | !RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed.
cancelled | !KeyboardInterrupt
cancelled | Detected KeyboardInterrupt, attempting graceful shutdown ...
cancelled | !torch.distributed.elastic.multiprocessing.api.SignalException: Process 5 got signal: 1
cancelled | ['python', 'a.py'] exits with return code = -15
gpu_hardware | !RuntimeError: CUDA error: uncorrectable ECC error encountered
gpu_hardware | NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.
shared_memory | !RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)
shared_memory | !RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error.
shared_memory | !OSError: [Errno 28] No space left on device | multiprocessing/synchronize.py __init__
shared_memory | !OSError: [Errno 24] Too many open files
cuda_oom | !torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB
cuda_oom | !RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`
shared_memory | !RuntimeError: unable to resize file </torch_1_2_0> to the right size: Invalid argument (22)
shared_memory | !DistBackendError: failed to create shared memory file /dev/shm/nccl-a, error Denied (13)
disk_full | !OSError: [Errno 122] Disk quota exceeded
disk_full | !RuntimeError: [enforce fail at inline_container.cc:595] . unexpected pos 64 vs 0
io_error | !OSError: [Errno 116] Stale file handle
io_error | !requests.exceptions.HTTPError: 503 Server Error: Service Unavailable for url
io_error | !huggingface_hub.errors.HfHubHTTPError: Server error '503 Service Unavailable' for url 'a'
io_error | !httpx.HTTPStatusError: Client error '429 Too Many Requests' for url 'a'
io_error | !httpx2.ReadTimeout: The read operation timed out
io_error | !httpcore2.ReadError: [Errno 9] Bad file descriptor
index_out_of_range | a.cu:1: f: block: [0,0,0], thread: [0,0,0] Assertion `t >= 0 && t < n_classes` failed.
index_out_of_range | a.cu:1: f: thread: [0,0,0] Assertion `idx_dim >= 0 && "index out of bounds"` failed.
index_out_of_range | !AssertionError: pred.shape[1]=10 and target.max().item()=12
index_out_of_range | !RuntimeError: Index 1 of input takes value 9 which is not in the valid range [0, 5)
index_out_of_range | !RuntimeError: embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx
device_assert | a.cu:1: f: thread: [0,0,0] Assertion `input_val >= zero && input_val <= one` failed.
device_assert | !RuntimeError: CUDA error: device-side assert triggered
nan_loss | !Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.
nan_loss | !ZeroDivisionError: float division by zero | apex/amp/scaler.py unscale
nan_loss | !FloatingPointError: Loss became infinite or NaN at iteration=20!
nan_loss | !ValueError: matrix contains invalid numeric entries
nan_loss | !RuntimeError: the loss is nan at step 4
nan_loss | [launch] rank 1 stops at step 7: the weights are not finite.
cuda_oom | [launch] rank 1 stops at step 7: smaller micro-batches would change the experiment
nan_loss | Loss is inf, stopping training
none | No NaNs found in the weights
user_error | !AssertionError: the output must lie in (0, inf)
user_error | !KeyError: 'nan_loss'
user_error | !TypeError: loss() got an unexpected keyword argument 'nan'
user_error | !IndexError: list index out of range
user_error | !AttributeError: 'DataParallel' object has no attribute 'config'
user_error | !torch.distributed.DistBackendError: NCCL error in: a.cpp:1, invalid usage, NCCL version 2.21
user_error | train.py: error: unrecognized arguments: --local-rank=0
user_error | !OSError: x is not a local folder and is not a valid model identifier listed on
user_error | !DistBackendError: NCCL error. Last error: Multiple Ranks are using the same GPU/Partition.
ddp_graph_changed | !RuntimeError: Your training graph has changed in this iteration
data_parallel | !StopIteration | torch/nn/parallel/parallel_apply.py _worker
data_parallel | !RuntimeError: chunk expects a tensor | torch/nn/parallel/data_parallel.py scatter
data_parallel | DDP cannot stand in for DataParallel: the ranks' batches differ
attention_kernel | !RuntimeError: FlashAttention only supports Ampere GPUs or newer.
attention_kernel | !RuntimeError: No available kernel. Aborting execution.
attention_kernel | !RuntimeError: CUDA error: invalid argument | xformers/ops/fmha/cutlass.py apply
attention_kernel | !RuntimeError: CUDA error: misaligned address | flash_attn/flash_attn_interface.py forward
cuda_oom | !RuntimeError: CUDA error: out of memory | xformers/ops/fmha/cutlass.py apply
environment | !RuntimeError: CUDA error: no kernel image is available for execution on the device
environment | !RuntimeError: Found no NVIDIA driver on your system.
environment | !ModuleNotFoundError: No module named 'flash_attn'
environment | !OSError: libcudart.so.11.0: cannot open shared object file: No such file or directory
environment | !RuntimeError: PassManager::run failed
environment | job.sh: line 9: torchrun: command not found
checkpoint_corrupt | !safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge
checkpoint_corrupt | !KeyError: "filename 'storages' not found" | tarfile.py getmember
checkpoint_corrupt | !RuntimeError: Cannot use weights_only with files saved in the legacy .tar format.
checkpoint_corrupt | !UnpicklingError: Weights only load failed. Unpickler error: Unsupported operand 118
user_error | !UnpicklingError: Weights only load failed. Unpickler error: Unsupported operand 149
data_error | !EOFError: Ran out of input
data_error | !OSError: image file is truncated (9 bytes not processed)
data_error | !FileNotFoundError: [Errno 2] No such file or directory: 'data/1.jpg'
user_error | !FileNotFoundError: [Errno 2] No such file or directory: 'config.yaml'
cuda_error | !RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED
cuda_error | Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2.
cuda_error | !RuntimeError: NCCL error in: a.cpp:1, unhandled cuda error, NCCL version 2.7.8
rendezvous | !DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.
rendezvous | !RuntimeError: Socket Timeout | torch/distributed/distributed_c10d.py init_process_group
rendezvous | !RuntimeError | torch/distributed/rendezvous.py _create_c10d_store
hang | !RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation
hang | what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 128 vs 4
hang | !RuntimeError: DataLoader timed out after 60 seconds
hang | [PG ID 0 Rank 6] Received a dump signal due to a collective timeout from rank 7 and we will try
hang | !RuntimeError: Rank 0 timed out in monitoredBarrier after 100 ms.
hang | !RuntimeError: Operation timed out!
hang | !torch.distributed.DistBackendError: NCCL timeout in: a.cpp:1
rendezvous | !RuntimeError: [gloo/transport/tcp/pair.cc:799] Connect timeout [none]
network | !RuntimeError: NET/IB: Got CQE with error (devIndex=0, wr_id=1, qp_num=2)
network | ncclSystemError: System call (e.g. socket, malloc) or external library call failed
network | !RuntimeError: NCCL Error 2: unhandled system error (run with NCCL_DEBUG=INFO for details)
native_crash | Fatal Python error: Segmentation fault
native_crash | !torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGSEGV
native_crash | job.sh: line 3: 12 Aborted (core dumped) python train.py
killed | job.sh: line 3: 12 Killed                  python train.py
killed | srun: error: n1: task 0: Killed
unknown | error: *** STEP 4.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TASK FAILURE ***
unknown | error: *** STEP 4.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Killed ***
unknown | error: *** STEP 4.0 ON n1 FAILED (non-zero exit code or other failure mode) ***
cuda_oom | !RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":9
nan_loss | c10d/NanCheck.cu:2: checkForNaN: block: [0,0,0], thread: [0,0,0] Assertion `!isnan(v)` failed.
hang | !torch.distributed.DistBackendError: [Rank 1] Work WorkNCCL(SeqNum=2) timed out in blocking wait.
hang | !OutOfMemoryError: Tried to allocate more than 1EB memory. | distributed_c10d.py all_gather_object
cuda_error | !RuntimeError: !handles_.at(i) INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":3
cuda_error | !torch.AcceleratorError: CUDA error: unspecified launch failure
environment | !torch.AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable
environment | !RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable
environment | !RuntimeError: `fused=True` needs apex, which is not installed | trainer/optim.py build
environment | !RuntimeError: Failed to import a.b because of this error: No module named 'c' | a/lazy.py get
environment | !ValueError: To read audio, please install soundfile | audio/io.py read
environment | !OSError: /env/lib/libcodec.so.2: file too short
killed | !RuntimeError: DataLoader worker (pid 5) is killed by signal: Terminated.
killed | !RuntimeError: DataLoader worker (pid 5) is killed by signal: User defined signal 2.
cancelled | !RuntimeError: DataLoader worker (pid 5) is killed by signal: Interrupt.
native_crash | !RuntimeError: DataLoader worker (pid 5) is killed by signal: Segmentation fault.
native_crash | !RuntimeError: DataLoader worker (pid 5) is killed by signal: Aborted.
network | !RuntimeError: [gloo/transport/tcp/device.cc:1] epoll_ctl: Bad file descriptor | torch/a.py wait
network | !RuntimeError: [gloo/transport/tcp/pair.cc:1] getpeername: Transport endpoint is not connected
attention_kernel | !RuntimeError: /te/common/fused_attn/f16.cu:4 in function run: cuDNN Error: No plans.
attention_kernel | !RuntimeError: CUDA error at /src/flash-attention/hopper/launch.h:9: invalid argument
cuda_error | Error invalid configuration argument at line 12 in file /src/csrc/ops.cu
data_error | !RuntimeError: [01:02:03] /workspace/src/video/video_reader.cc:4: Error reading a.mp4
io_error | !TimeoutError: [Errno 110] Connection timed out: '/mnt/shared/shard-1.tar'
io_error | !BlockingIOError: [Errno 11] Resource temporarily unavailable: '/mnt/shared/shard-1.tar'
io_error | !ConnectionAbortedError: [Errno 103] Software caused connection abort: '/mnt/bucket/a.npy'
io_error | !OSError: [Errno 37] No locks available
io_error | !OSError: [Errno 521] Unknown error 521: '/mnt/shared/last.pt'
network | [1.0] [n1:4:0] ib_md.c:3 UCX  ERROR cannot register a region: Input/output error
none | [1.0] [n1:4:0] ib_md.c:3 UCX  DEBUG cannot register a region: Input/output error
data_error | !EOFError | torch/multiprocessing/reductions.py rebuild | multiprocessing/connection.py _recv
unknown | !EOFError | multiprocessing/connection.py _recv
user_error | !ValueError: Invalid learning rate: -1 | torch/optim/sgd.py __init__
user_error | !AssertionError: the batch must be a multiple of the world size | engine/config.py check
user_error | !omegaconf.errors.MissingMandatoryValue: Missing mandatory value: lr | omegaconf/base.py get
user_error | !torch._dynamo.exc.Unsupported: Data-dependent branching | torch/_dynamo/exc.py unimplemented
unknown | !RuntimeError: the pool is in a bad state | engine/pool.py get
unknown | !engine.errors.LeaseLost: lease 4 | engine/pool.py get
unknown | !OSError: [Errno 9] Bad file descriptor
unknown | !TimeoutError: no answer | engine/pool.py get
unknown | !AssertionError | engine/pool.py get
unknown | !AssertionError: node has no users | torch/_inductor/scheduler.py fuse
unknown | !ValueError: I/O operation on closed file.
unknown | !FileExistsError: [Errno 17] File exists: 'out'
unknown | !FileNotFoundError: [Errno 2] No such file or directory: 'tmp-step-5' -> 'step-5'
cuda_error | !RuntimeError: CUDA error: hardware stack error
cuda_error | HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang
host_oom | slurmstepd: error: StepId=1.0 exceeded virtual memory limit (9 > 8), being killed
environment | Unable to load any of {libcudnn_ops.so.9, libcudnn_ops.so}
index_out_of_range | !IndexError: out of range: tried to access index 8 on a tensor of 6 elements.
unknown | !_pickle.UnpicklingError: pickle data was truncated | multiprocessing/spawn.py _main
environment | !RuntimeError: Not compiled with CUDA support | torch/_ops.py __call__
unknown | !RuntimeError: ok INTERNAL ASSERT FAILED at "a.cpp":1, please report a bug. The tensor must be held
none | !SystemExit: 0
none | !AssertionError: can only test a child process | torch/utils/data/dataloader.py __del__
none | CommandNotFoundError: Your shell has not been properly configured
"""


@pytest.mark.parametrize("row", MESSAGES.strip().splitlines())
def test_message(row):
    wanted, line, *frame = row.split(" | ")
    frames = [(f"{SITE}/{place.split()[0]}", place.split()[1], "call()") for place in frame]
    assert diagnose(traceback(line[1:], *frames) if line[0] == "!" else line).cls == wanted


SYSTEM = "unhandled system error (run with NCCL_DEBUG=INFO for details)"
USAGE = "invalid usage (run with NCCL_DEBUG=WARN for details)"


@pytest.mark.parametrize(
    ("wanted", "result", "last"),
    [
        ("network", SYSTEM, "socketPollConnect: connect to 10.0.0.2<4000> failed : No route to host"),
        ("network", "internal error - please report this issue to the NCCL developers", ""),
        ("network", "remote process exited or there was a network error", ""),
        ("cuda_oom", "unhandled cuda error", "Cuda failure 2 'out of memory'"),
        ("shared_memory", SYSTEM, "Error while creating shared memory segment /dev/shm/nccl-a (size 8)"),
        ("hang", USAGE, "NET/IB : req 0/1 tag 0 peer 10.0.0.2<4000> collective mismatch error, local size 8"),
        ("hang", USAGE, "NET/Socket : peer 10.0.0.2<40> message truncated : receiving 8 bytes instead of 4"),
        ("user_error", USAGE, ""),
        ("cuda_oom", SYSTEM, "Failed to CUDA calloc 6291456 bytes"),
        ("host_oom", SYSTEM, "Failed to malloc 4096 bytes"),
        ("environment", SYSTEM, "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"),
        ("gpu_hardware", SYSTEM, "nvmlDeviceGetHandleByIndex(3) failed: Unknown Error"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, {}, NCCL version 2.21\nLast error:\n{}",
        "RuntimeError: NCCL Async Error: {} \nNCCL Last Error: {}",
    ],
    ids=["until torch 2.14", "from torch 2.15"],
)
def test_nccls_results_in_the_words_of_both_backends(form, wanted, result, last):
    answer = diagnose(traceback(form.format(result, last)) + torchrun_report(0))
    assert answer.cls == wanted
    assert wanted != "user_error" or "NCCL rejected" in answer.advice


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        ("hang", "timeout - timeout watchdog detected operation timeout"),
        ("hang", "timeout - collective operation timed out"),
        ("network", f"error - nccl hit async error: {SYSTEM}"),
        ("network", "error - nccl hit async error: remote process exited or there was a network error"),
    ],
)
def test_an_abort_by_the_newer_nccl_backend_is_no_crash(wanted, reason):
    log = f"Aborting process on rank 0 due to {reason}\n" + torchrun_report(0, code=-6)
    assert diagnose(log).cls == wanted


@pytest.mark.parametrize(
    ("wanted", "warning"),
    [
        ("cuda_oom", "Cuda failure 2 'out of memory'"),
        ("environment", "Call to ibv_create_cq failed with error Cannot allocate memory"),
        ("gpu_hardware", "nvmlDeviceGetHandleByIndex(3) failed: Unknown Error"),
    ],
)
def test_nccls_own_warning_explains_its_transport_error(wanted, warning):
    log = f"n1:4:5 [0] alloc.h:1 NCCL WARN {warning}\n" + traceback(f"RuntimeError: NCCL Error 2: {SYSTEM}")
    assert diagnose(log).cls == wanted


@pytest.mark.parametrize(
    ("error", "facts"),
    [
        ("RuntimeError: Timed out waiting 1000ms for recv operation", ["timed_out"]),
        ("TimeoutError: The client socket has timed out after 60s", ["timed_out"]),
        ("RuntimeError: DataLoader timed out after 60 seconds", []),
        ("RuntimeError: Detected mismatch between collectives on ranks.", ["mismatch"]),
        ("RuntimeError: No CUDA GPUs are available", ["no_device"]),
        ("RuntimeError: CUDA unknown error - this may be due to the environment", ["no_device"]),
        ("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", ["no_device"]),
        ("RuntimeError: Unable to find a valid cuDNN algorithm to run convolution", ["cudnn"]),
        ("ModuleNotFoundError: No module named 'cudnn'", []),
    ],
)
def test_facts(error, facts):
    assert diagnose(traceback(error)).facts == facts


@pytest.mark.parametrize(
    ("path", "error", "wanted"),
    [
        ("/code/model.py", "RuntimeError", "user_error"),
        ("/code/model.py", "TimeoutError", "unknown"),
        (f"{SITE}/engine/pool.py", "RuntimeError", "unknown"),
    ],
)
def test_a_raise_is_evidence_only_in_the_users_code(path, error, wanted):
    assert diagnose(traceback(f"{error}: odd", (path, "check", f'raise {error}("odd")'))).cls == wanted


def test_an_unknown_exception_keeps_its_summary_rank_and_line():
    answer = diagnose(of_rank(1, traceback("RuntimeError: odd")) + torchrun_report(0))
    assert (answer.cls, answer.summary, answer.rank) == ("unknown", "RuntimeError: odd", 1)
    assert answer.where == "train.py:11: step(batch)" and "Restart once" in answer.advice


def test_the_advice_on_a_change_in_place_names_ddps_buffers():
    answer = diagnose(traceback("RuntimeError: a variable has been modified by an inplace operation"))
    assert answer.cls == "user_error" and "broadcast_buffers=False" in answer.advice


def test_the_type_and_the_table_of_classes_agree():
    assert get_args(FailureClass) == tuple(CLASSES)
    assert all(map(advice, CLASSES))


def test_built_in_signatures_are_whole():
    signatures = catalogue.load().signatures
    names = [signature.name for signature in signatures]
    assert len(set(names)) == len(names)
    assert {signature.cls for signature in signatures} == set(CLASSES) - {"collapse", "desync"}  # live only
    for signature in signatures:
        assert signature.library and (signature.advice or advice(signature.cls))
        assert set(signature.explains) <= {*CLASSES, *names}
    # Loaded as a user's, they go through every check of their patterns.
    assert len(catalogue.load([catalogue.BUILT_IN]).signatures) == 2 * len(signatures)


def test_a_users_signature_comes_first(tmp_path):
    own = "- {name: quota, class: io_error, match: 'CUDA out of (memory|luck)', advice: Ask the lab.}\r\n"
    (tmp_path / "site.yaml").write_text(own, encoding="utf-8-sig")
    answer = diagnose(traceback(OOM), [tmp_path])
    assert (answer.cls, answer.advice) == ("io_error", "Ask the lab.")


def test_a_users_pattern_cannot_backtrack(tmp_path):
    (tmp_path / "site.yaml").write_text("- {name: slow, class: hang, match: '(a+)+b'}")
    assert diagnose("a" * 5000, [tmp_path]).cls == "none"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("- {name: a, class: cuda_om, match: x}", "Did you mean cuda_oom"),
        ("- {name: a, class: hang, mach: x}", "Did you mean match"),
        ("- {name: a, class: hang, match: [x]}", "must be text"),
        ("- {name: a, class: hang, match: '(?<=a)b'}", "not an RE2 pattern"),
        ("- {name: a, class: hang, match: 'x*'}", "matches every line"),
        ("- {name: a, class: hang}", "needs one of"),
        ("- {name: a, match: x}", "needs a class"),
        ("- {name: a, class: hang, match: x, facts: y}", "facts must be a list"),
        ("name: a", "not a list"),
    ],
)
def test_a_wrong_signature_is_explained(tmp_path, content, words):
    (tmp_path / "site.yaml").write_text(content)
    with pytest.raises(UsageError, match=f"site.yaml.*{words}"):
        catalogue.load([tmp_path])
