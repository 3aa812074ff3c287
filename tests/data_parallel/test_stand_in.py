"""The remedy `ddp` on real gloo ranks; the scripts are in cases.py."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

REASONS = {
    "refused_batches": "the ranks' batches differ",
    "refused_targets": "the ranks' targets or losses differ",
    "refused_outputs": "the model's outputs differ",
    "refused_object": "the model returns a SimpleNamespace",
    "refused_gradient_of_its_own": "autograd.grad",
    "refused_path": "rank 0 came to a forward pass, but rank 1 to the end of the script",
    "refused_process_group": "its own process group",
}


def test_scripts_on_several_ranks(tmp_path, subtests):
    script = Path(__file__).with_name("cases.py")
    subprocess.run(
        [sys.executable, script, tmp_path], check=True, env={**os.environ, "TMPDIR": str(tmp_path)}
    )
    results = json.loads((tmp_path / "results.json").read_text())

    def returned(name):
        assert [rank["code"] for rank in results[name]] == [0] * len(results[name])
        return [rank.get("returned") for rank in results[name]]

    compared = [name.removesuffix(" alone") for name in results if name.endswith(" alone")]
    assert len(compared) == 7
    for name in compared:
        with subtests.test(name):
            [alone] = returned(f"{name} alone")
            assert all(weights == pytest.approx(alone, abs=1e-10, rel=0) for weights in returned(name))
            assert all(rank["applied"] == "ddp" for rank in results[name])

    for name, reason in REASONS.items():
        with subtests.test(name):
            assert results[name][0]["code"] == 1
            assert reason in results[name][0]["unavailable"]
            assert "returned" not in results[name][0]

    with subtests.test(
        "each rank and each pass has its own dropout mask, and the script's generator is shared"
    ):
        first, second = returned("dropout")
        assert first == second
        assert len({tuple(mask) for mask in first["masks"]}) == 4

    with subtests.test("a script without seeds draws the same numbers on all ranks"):
        first, second = returned("unseeded")
        assert first == second

    with subtests.test("the first slice's running statistics last"):
        assert returned("batch_norm") == [2.0, 2.0]

    with subtests.test("the script sees a DataParallel in a single process"):
        keys, distributed, rank = returned("appearance")[0]
        assert (keys[0], distributed, rank) == ("module.0.weight", False, None)

    with subtests.test("rank 1 reads back what it wrote, and leaves no trace"):
        listing = [
            "old/data.txt",
            "old/log.txt",
            "old/new.txt",
            "out/best.pt",
            "out/copy.txt",
            "out/latest.pt",
        ]
        assert returned("files")[1] == [1, 2, "log and more", listing]
        cwd = tmp_path / "files/cwd"
        assert sorted(path.name for path in cwd.rglob("*")) == ["data.txt", "log.txt", "old"]
        assert (cwd / "old/log.txt").read_text() == "log"
        assert (tmp_path / "files/1.out").read_text() == ""
        assert not (tmp_path / "files/shadow/1").exists()

    with subtests.test("only rank 0 tracks"):
        assert returned("trackers") == ["online", "disabled"]

    with subtests.test("the run is over when rank 0 is"):
        assert [rank["code"] for rank in results["rank_zero_ends_first"]] == [0, 0]


@pytest.mark.parametrize(
    ("listed", "local_rank", "seen"),
    [("4,5,6", 0, "4,5,6"), ("4, 5, 6", 1, "5,6,4"), (None, 1, "1,2,3,0"), ("", 1, ""), ("7", 1, None)],
)
def test_cuda_0_is_the_ranks_own_gpu(monkeypatch, listed, local_rank, seen):
    """The driver is a stand-in, which reports the variable that CUDA would read."""
    import torch

    from launcher.probe.remedies.data_parallel.devices import put_own_first

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch._C, "_cuda_init", lambda: os.environ["CUDA_VISIBLE_DEVICES"], raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 4, raising=False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 4)
    put_own_first(SimpleNamespace(local_rank=local_rank, local_world=2, give_up=sys.exit))
    if listed is not None:  # as a script does, after it has imported torch
        os.environ["CUDA_VISIBLE_DEVICES"] = listed

    if seen is None:
        with pytest.raises(SystemExit, match="2 ranks would share 1 GPU"):
            torch._C._cuda_init()
    else:
        torch._C._cuda_getDeviceCount()
        assert torch._C._cuda_init() == seen
