"""How many runs of a local sweep go at once. The machine is a stand-in: 8 cores, and the GPUs of a test."""

from types import SimpleNamespace

import pytest

from launcher.command import machine, share
from launcher.config.parallelism import schedule

SWEEP = "-m +vars.n=0,1,2,3,4,5"
OWN = "-- train.py --out={run_dir}/out"
ONE_THREAD = "env.OMP_NUM_THREADS=1"


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(share, "cores", lambda: tuple("01234567"))
    monkeypatch.setattr(share, "core_quota", lambda: None)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**12))


@pytest.fixture
def gpus(shell, monkeypatch):
    def install(*models):
        lines = [f"GPU {index}: {model} (UUID: GPU-{index}abc)" for index, model in enumerate(models)]
        monkeypatch.setattr(machine, "_nvidia_listing", lambda: lines)
        monkeypatch.setattr(machine, "_installed_gpus", lambda: len(lines))

    return install


def first_shares(shell, line):
    """The devices of the runs that start at once, and the note."""
    found, held = schedule(shell.launch(f"{SWEEP} {line}").plans), []
    for demand in found.demands:
        if len(held) < found.limit and (taken := demand.take(held)):
            held.append(taken)
    return [",".join(each.devices) for each in held], found.note


@pytest.mark.parametrize(
    ("line", "shares"),
    [
        (f"{ONE_THREAD} {OWN}", list("012345")),
        (f"env.OMP_NUM_THREADS=3 {OWN}", ["0,1,2", "3,4,5"]),
        (f"nproc=4 {OWN}", ["0,1,2,3", "4,5,6,7"]),  # torchrun gives each rank one thread
        ("nproc=4 cwd={run_dir} -- train.py", ["0,1,2,3", "4,5,6,7"]),
        ("nproc=4 env.OUT={run_dir} -- train.py", ["0,1,2,3", "4,5,6,7"]),
        ("nproc=4 run_dir=sweep -- train.py sweep/out-{n}", ["0,1,2,3", "4,5,6,7"]),
        ("parallel=2 -- train.py", ["0,1,2,3", "4,5,6,7"]),
        ("parallel=20 -- train.py", list("012345")),
        (f"parallel=1 {ONE_THREAD} {OWN}", []),
    ],
)
def test_runs_get_cores_of_their_own(shell, line, shares):
    assert first_shares(shell, line)[0] == shares


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (OWN, "order of their sums"),
        (f"{ONE_THREAD} -- train.py --lr {{n}}", "same files"),
        (f"{ONE_THREAD} run_dir=. -- train.py --lr {{n}}", "same files"),
        (f"{ONE_THREAD} run_dir=sweep -- train.py sweep/out", "same files"),
        (f"{ONE_THREAD} -- train.py {{run_dir}}/code/train.yaml", "same files"),  # as a snapshot has it
        (f"{ONE_THREAD} {OWN} --dist-url tcp://localhost:23456", "port 23456"),
        (f"{ONE_THREAD} -- python spawn.py {{run_dir}}", "port 12355"),
        (f"{ONE_THREAD} -- bash train.sh {{run_dir}}", "port 29500"),
        (f"{ONE_THREAD} -- accelerate launch train.py {{run_dir}}", "port 29500"),
    ],
)
def test_auto_goes_in_turn_where_a_result_could_change(shell, line, reason):
    shell.write("spawn.py", "os.environ['MASTER_PORT'] = '12355'")
    shell.write("train.sh", "torchrun --nproc_per_node 2 train.py $1")
    shares, note = first_shares(shell, line)
    assert shares == [] and reason in note and "parallel=6 would" in note


def test_the_note_of_a_hydra_job_names_the_plugins_key(shell):
    note = first_shares(shell, "-- python train.py hydra.launcher.job={run_dir}/job.pickle")[1]
    assert "hydra.launcher.parallel=6 would" in note


def test_a_free_or_swept_port_is_no_obstacle(shell):
    for port in ("{port}", "2950{n}"):
        line = f"{ONE_THREAD} -- accelerate launch --main_process_port {port} train.py {{run_dir}}"
        assert len(first_shares(shell, line)[0]) == 6


def test_auto_stays_within_the_memory_and_a_containers_quota(shell, monkeypatch):
    monkeypatch.setattr(share, "core_quota", lambda: 3)
    assert len(first_shares(shell, f"{ONE_THREAD} {OWN}")[0]) == 3
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5 * 10**9))
    assert len(first_shares(shell, f"{ONE_THREAD} {OWN}")[0]) == 2


@pytest.mark.parametrize(
    ("line", "shares", "said"),
    [
        (f"nproc=1 {OWN}", list("0123"), "1 GPU of its own"),
        (f"nproc=2 {OWN}", ["0,1", "2,3"], "2 GPUs of its own"),
        (f"nproc=1 parallel=3 {OWN}", list("012"), "Up to 3"),
        (f"nproc=1 parallel=6 {OWN}", list("0123"), "too few GPUs"),
        (f"""nproc=1 "env.CUDA_VISIBLE_DEVICES='3,GPU-1abc,-1,0'" {OWN}""", ["3", "GPU-1abc"], "Up to 2"),
        (OWN, [], "With nproc=1"),
        (f"parallel=4 {OWN}", [], "each may use 4 of 4 GPUs"),
        (f"nproc=1 'setup=export CUDA_VISIBLE_DEVICES=2' {OWN}", [], "chooses its own GPUs"),
        (f"nproc=1 {OWN} --device cuda:1", [], "chooses its own GPUs"),
        (f"nproc=1 {OWN} trainer.devices=1", list("0123"), "Up to 4"),
        ("nproc=1 -- spread.py {run_dir}", [], "all the GPUs that it sees"),
        ("parallel=2 -- env CUDA_VISIBLE_DEVICES={n} python train.py", ["", ""], "chooses its own GPUs"),
        (f"env.CUDA_VISIBLE_DEVICES={{n}} {OWN}", list("012345"), "Up to 6"),
    ],
)
def test_runs_get_a_gpu_for_each_rank(shell, gpus, line, shares, said):
    gpus(*["H100"] * 4)
    shell.write("spread.py", "model = nn.DataParallel(model)")
    found, note = first_shares(shell, line)
    assert found == shares and said in note


def test_auto_does_not_mix_models_of_gpu(shell, gpus, monkeypatch):
    gpus("H100", "T400", "H100")
    assert "different models" in first_shares(shell, f"nproc=1 {OWN}")[1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    assert first_shares(shell, f"nproc=1 {OWN}")[0] == ["0", "2"]


def test_amd_gpus_are_counted_within_rocms_own_list(monkeypatch):
    monkeypatch.setattr(machine, "_nvidia_listing", list)
    for name in ("_amd_gpus", "_installed_gpus"):
        monkeypatch.setattr(machine, name, lambda: 8)
    pool = machine.visible_gpus({"ROCR_VISIBLE_DEVICES": "4,5,6"})
    assert pool.devices == ("0", "1", "2") and "HIP_VISIBLE_DEVICES" in pool.variables
    assert machine.visible_gpus({"HIP_VISIBLE_DEVICES": "6,7"}).devices == ("6", "7")


def test_in_an_allocation_only_runs_on_this_node_go_at_once(shell, monkeypatch):
    for name, value in (("SLURM_JOB_ID", "7"), ("SLURMD_NODENAME", "n1")):
        monkeypatch.setenv(name, value)
    assert len(first_shares(shell, f"parallel=2 nproc=1 {OWN}")[0]) == 2
    for keys, reason in (("nodes=2", "step of srun"), ("slurm.requeue=true", "slurm.requeue")):
        shares, note = first_shares(shell, f"parallel=2 nproc=1 {keys} {OWN}")
        assert shares == [] and reason in note


def test_the_key_limits_an_array_unless_slurms_own_is_set(shell):
    def limit(keys):
        return shell.launch(f"{SWEEP} executor=slurm {keys} {OWN}").plans[0].slurm.parallel

    assert [limit(keys) for keys in ("", "parallel=3", "parallel=3 slurm.parallel=2")] == [None, 3, 2]
    assert "cannot be swept" in shell.refusal(f"-m parallel=1,2 {OWN}")
    assert "more than 0" in shell.refusal(f"{SWEEP} parallel=0 {OWN}")
