"""Several ranks, with real process groups."""

import pytest
from probe.bench import Attempt


def test_the_failing_rank_is_first_on_record_under_finally(probed):
    attempt = probed(
        """
        rank = join()
        try:
            meet()
            if rank == 1:
                {}["label"]
            dist.barrier()
        finally:
            dist.destroy_process_group()
        """,
        world=2,
        code=1,
    )
    echo, cause = (attempt.events("exception", rank) for rank in (0, 1))
    assert [(event["type"], event["fatal"]) for event in cause] == [("KeyError", False), ("KeyError", True)]
    assert cause[0]["time"] == cause[1]["time"] < echo[0]["time"]


def test_a_rank_stuck_in_destroy_process_group_has_failed(probed):
    attempt = probed(
        """
        from _launcher.probe import endings, install
        endings._PATIENCE = 0
        join()
        def stuck(*args):
            while '"fatal": true' not in install.probe.folder.rank(0, "events").read_text():
                time.sleep(0.05)
            os.kill(os.getpid(), 9)
        dist.distributed_c10d._update_default_pg = stuck
        try:
            {}["label"]
        finally:
            dist.destroy_process_group()
        """,
        code=-9,
    )
    assert [event["fatal"] for event in attempt.events("exception")] == [False, True]


def test_workers_that_the_script_starts_become_ranks(probed):
    attempt = probed(
        """
        def work(rank):
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
            print("I am", rank)
            train(torch.optim.SGD([weight()], lr=1.0), 3)
            meet()
            if rank == 1:
                {}["label"]
        workers = [torch.multiprocessing.get_context("fork").Process(target=work, args=(r,)) for r in (0, 1)]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
        """
    )
    for rank in (0, 1):
        assert attempt.folder.rank(rank, "out").read_text().endswith(f"I am {rank}\n")
        assert [event["world"] for event in attempt.events("start", rank)] == [2]
        assert attempt.beat(rank).step == 3
    assert [(event["type"], event["fatal"]) for event in attempt.events("exception", 1)] == [
        ("KeyError", True)
    ]


def test_a_lone_script_that_fails_before_its_first_step_still_tells_its_facts(probed):
    attempt = probed("torch.autocast('cpu'); 1 / 0", code=1)
    assert attempt.names("fact") == {"half_precision"}
    assert attempt.events("exception")[0]["type"] == "ZeroDivisionError"


@pytest.mark.parametrize(
    ("source", "ranks"),
    [("1 / 0", 1), ("sys.exit(1)", 0), ("import torch.distributed.run; 1 / 0", 0)],
    ids=["a trainer", "a check in a shell script", "torchrun"],
)
def test_who_counts_as_a_rank_when_it_fails_early(probed, source, ranks):
    assert len(probed(source, code=1).events("start")) == ranks


def test_a_healthy_run_has_the_same_bits_and_random_state(tmp_path):
    """Cold, with and without the probe, through TorchScript, autocast, checkpointing and DDP."""
    source = """
        import random
        from torch.utils.checkpoint import checkpoint
        torch.manual_seed(0), random.seed(0)

        @torch.jit.script
        def scripted(x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                y = x.tanh()
            return y

        class Net(nn.Sequential):
            def forward(self, x):
                return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)

        join()
        model = nn.parallel.DistributedDataParallel(Net(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
        optimizer = torch.optim.AdamW(model.parameters())
        for x in torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                y = model(x)
            scripted(y.float()).square().mean().backward()
            optimizer.step()
        answer([[p.tolist() for p in model.parameters()], torch.rand(1).item(), random.random()])
        os._exit(0)
    """
    watched = Attempt(tmp_path / "watched", source).run(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1").ended(0)
    bare = Attempt(tmp_path / "bare", source).run(PYTHONPATH="").ended(0)
    assert watched.answer == bare.answer
    assert (watched.beat().step, bare.beat()) == (10, None)
    assert watched.names("fact") == {"half_precision", "checkpointing"}
