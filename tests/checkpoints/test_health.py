"""What makes a checkpoint unhealthy. The probe, and the judge of files on disk, must agree."""

import sys

from launcher.checkpoints.judge import is_torn
from launcher.supervisor.keeper.survey import judge

CASES = """
    import argparse
    from safetensors.torch import save_file
    nan, inf = float("nan"), float("inf")
    train()

    def net(dtype=torch.float32, weight=1.0, **buffers):
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).to(dtype)
        net[0].weight.data[-1, -1] = weight
        for name, value in buffers.items():
            net.register_buffer(name, torch.full((2,), value))
        return net

    def adam(moment):
        return {"state": {0: {"exp_avg_sq": torch.tensor([0, moment])}}, "param_groups": [{"lr": 1}]}

    cases = {
        "good_plain": net().state_dict(),
        "good_large_half": {"model": {"a.weight": torch.full((100,), 60000.0).half()}},
        "good_large_single": net(weight=3e38).state_dict(),
        "good_mask": net(mask=-inf, bias=-inf, unset=nan).state_dict(),
        "good_best_score": {"state_dict": net().state_dict(), "callbacks": {"best": torch.tensor(inf)}},
        "good_loss": {"model": net().state_dict(), "loss": torch.tensor(nan)},
        "good_module": {"model": net(mask=nan), "optimizer": adam(1.0)},
        "good_view": {"model": {"a.weight": torch.tensor([nan, 1, 1, nan])[1:3]}},
        "good_odd_tensors": {"a.weight": torch.empty(0), "b.weight": torch.ones(2, dtype=torch.int8)},
        "bad_moment": {"model": net().state_dict(), "optimizer_states": [adam(inf)]},
        "bad_module": {"model": net(weight=inf)},
        "bad_in_object": argparse.Namespace(model=net(weight=nan).state_dict()),
        "bad_bare": {"w": torch.tensor([nan]), "step": 1},
    }
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        cases[f"bad_{str(dtype)[6:]}"] = net(dtype, weight=nan).state_dict()
    for name, value in cases.items():
        torch.save(value, f"out/{name}.pt")
    save_file(net().state_dict(), "out/good.safetensors")
    save_file(net(torch.bfloat16, weight=nan).state_dict(), "out/bad.safetensors")
"""


def test_parameters_and_optimizer_state_count_but_buffers_and_bookkeeping_do_not(run):
    run.attempt(CASES)
    expected = {str(path): path.name.startswith("good") for path in run.out.iterdir()}
    assert {event["path"]: event["healthy"] for event in run.events if event["kind"] == "saved"} == expected
    verdicts = judge(list(expected), run.plan.python)
    assert {path: verdict.healthy for path, verdict in zip(expected, verdicts, strict=True)} == expected
    for name in ("good_plain.pt", "good.safetensors"):
        path = run.out / name
        data = path.read_bytes()
        assert not is_torn(str(path))
        for length in (0, 2, 9, len(data) // 2, len(data) - 1):
            path.write_bytes(data[:length])
            assert is_torn(str(path)), (name, length)


def test_a_parameter_with_a_name_of_its_own_is_told_from_a_buffer(run):
    review = run.attempt(
        """
        model.token = torch.nn.Parameter(torch.zeros(1))
        optimizer.add_param_group({"params": [model.token]})
        train()
        model.token.data += float("inf")
        torch.save(state(), "out/last.pt")
    """,
        codes="any",
    )
    assert review.newest is None
    assert run.names() == ["last.pt"]


def test_judging_runs_no_pickled_code_and_leaves_other_formats_unjudged(run):
    run.outside("""
        class Marker:
            def __reduce__(self):
                return os.mkdir, (os.path.abspath("ran"),)
        torch.save({**state(), "extra": Marker()}, "out/code.pt")
        torch.save(state(), "out/legacy.pt", _use_new_zipfile_serialization=False)
    """)
    paths = [str(run.out / name) for name in ("code.pt", "legacy.pt")]
    for python in (sys.executable, str(run.cwd / "only-in-the-container")):
        with_code, legacy = judge(paths, python)
        assert with_code.weights and with_code.optimizer and with_code.healthy
        assert legacy is None
    assert not is_torn(paths[1])
    assert not (run.cwd / "ran").exists()
