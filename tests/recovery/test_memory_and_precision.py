"""The ladders for device memory and for an fp16 overflow, from the failure to the end of the run."""

import pytest

# A stand-in for CUDA's allocator: it fails when the rows of the activations that are alive exceed a limit.
HUNGRY = """
    import argparse, hashlib
    from torch.multiprocessing.reductions import StorageWeakRef
    parser = argparse.ArgumentParser()
    for name, default in dict(batch_size=8, accum_iter=1, limit=999, since=0, blocks=4, scaled=0).items():
        parser.add_argument("--" + name, type=int, default=default)
    args, step, made = parser.parse_args(), 0, []

    def allocate(tensor):
        made[:] = [each for each in made if not each[0].expired()]
        made.append((StorageWeakRef(tensor.untyped_storage()), len(tensor)))
        if step >= args.since and sum(rows for _, rows in made) > args.limit:
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB of "
                "which 1.00 GiB is free. Of the allocated memory 22.00 GiB is allocated by PyTorch, and "
                "9.00 MiB is reserved by PyTorch but unallocated."
            )
        return tensor

    class Block(torch.nn.Sequential):
        def forward(self, x):
            return x + self[2](allocate(self[1](self[0](x)).tanh()))

    torch.manual_seed(0)
    nn = torch.nn
    middle = lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1)) if args.blocks > 1 else nn.Identity()
    model = nn.Sequential(*(Block(nn.Linear(4, 8), middle(), nn.Linear(8, 4)) for _ in range(args.blocks)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * args.batch_size**args.scaled)
    loader = torch.utils.data.DataLoader(torch.randn(80, 4), args.batch_size)
    for epoch in range(3):
        for index, x in enumerate(loader, 1):
            (model(x).square().mean() / args.accum_iter).backward()
            if index % args.accum_iter == 0:
                optimizer.step(), optimizer.zero_grad()
                step += 1
    state = torch.cat([each.flatten() for each in model.state_dict().values()])
    print("state", hashlib.sha1(state.numpy()).hexdigest(), state.abs().sum().item())
"""


def bare_state(project, *arguments):
    return project.bare(HUNGRY, *arguments).stdout.split()[1:]


def test_recompute_cures_it_with_the_same_weights_across_an_autosave(project):
    project.go(HUNGRY, "autosave.every=10", arguments=["--limit=20", "--since=25"])
    assert (project.classes(), project.origins[-1]) == (["cuda_oom", None], 20)
    assert project.said("state")[0].split() == bare_state(project)
    assert (project.status()["remedies"], project.status()["warnings"]) == (["recompute"], [])


def test_without_blocks_the_batch_is_halved_until_it_fits(project):
    project.go(HUNGRY, "autosave.every=10", arguments=["--blocks=1", "--limit=2", "--since=15"])
    assert project.classes() == ["cuda_oom", "cuda_oom", None]
    assert (project.status()["remedies"], project.status()["warnings"]) == (["micro_batch:0.25"], [])
    size = float(project.said("state")[0].split()[1])
    assert size == pytest.approx(float(bare_state(project, "--blocks=1")[1]), rel=1e-5)


def test_a_rate_that_follows_the_batch_stops_the_run(project):
    result = project.go(HUNGRY, arguments=["--blocks=1", "--limit=4", "--scaled=1"], check=1)
    assert project.classes() == ["cuda_oom", "cuda_oom"] and not project.said("state")
    assert "multiplies its learning rate by 0.5" in result.err


def test_a_count_of_micro_batches_from_a_checkpoint_is_a_doubt(project):
    source = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--batch", type=int, default=4)
        parser.add_argument("--accum", type=int, default=1)
        args, job = parser.parse_args(), Job().resume("out/last.pt")
        for job.step in range(job.step + 1, 41):
            if job.step > 15 and args.batch > 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            (job.model(torch.ones(args.batch, 4)).mean() / args.accum).backward()
            if job.step % args.accum == 0:
                job.optimizer.step(), job.optimizer.zero_grad()
            job.step == 10 and torch.save(job.state(), "out/last.pt")
    """
    project.go(source, "policy.forbid=[expandable_segments]")
    assert "job.step goes on from a count of the larger ones" in "".join(project.status()["warnings"])


def test_an_evaluation_gets_no_remedy_that_is_meant_for_training(project):
    ending = (
        "model.eval()\n    with torch.no_grad(): kept = [allocate(model(x)) for x in loader]\n    state ="
    )
    project.go(HUNGRY.replace("state =", ending), arguments=["--limit=40"], check=1)
    (attempt,) = project.run().attempts
    assert attempt.diagnosis.summary.startswith("In evaluation") and "Halve" not in attempt.diagnosis.advice


OVERFLOWING = """
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 31):
        with torch.autocast("cpu", dtype=torch.float16):
            output = model(torch.randn(8, 4) * (1e6 if step == 20 else 1))
        assert output.dtype != torch.bfloat16, "this kernel has no bf16"
        optimizer.zero_grad(), output.float().sin().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), optimizer.step()
"""


def test_a_script_that_breaks_under_bf16_goes_on_to_fp32(project):
    project.go(OVERFLOWING, "policy.forbid=[drop_bad_updates]")
    assert [attempt.began.remedies for attempt in project.run().attempts] == [
        {},
        {"bf16": True},
        {"fp32": True},
    ]
    assert project.status()["warnings"] == []


def test_an_oom_only_after_a_resume_points_at_the_loaded_checkpoint(project):
    source = """
        job = Job().resume("out/last.pt")
        if job.step:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        for _ in job.run(30):
            torch.save(job.state(), "out/last.pt")
    """
    assert "map_location='cpu'" in project.go(source, faults="kill@25", check=1).err
