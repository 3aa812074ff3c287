"""Each call of `wandb.init` has a run of its own. The real package runs, offline."""

import pytest

from launcher.probe.trackers.wandb_runs import next_number


def test_two_calls_get_two_runs_and_each_continues_its_own(project):
    project.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    script = """
        import wandb
        for fold in "ab":
            if os.path.exists(f"out/{fold}.done"):
                continue
            with wandb.init(config={"fold": fold, "pid": os.getpid()}) as run:
                print("run", fold, run.id, wandb.init().id)
                job = Job(fold, seed=ord(fold)).resume(f"out/{fold}.pt")
                for step in job.run(20):
                    torch.save(job.state(), f"out/{fold}.pt")
            Path(f"out/{fold}.done").touch()
        with wandb.init(id="mine") as run:
            print("own", run.id)
    """
    project.go(script, faults="b:kill@15")
    first, second, restarted = map(str.split, project.said("run"))
    assert first == ["a", first[1], first[1]] and second == restarted == ["b", *[f"{first[1]}-2"] * 2]
    assert project.said("own") == ["mine"]


@pytest.mark.parametrize(
    ("traits", "taken", "expected"),
    [([], 0, 1), ([], 1, 2), ([9, 2], 0, 2), ([9, 1], 0, 1), ([9, 1], 2, 3)],
)
def test_a_call_takes_the_likest_number_that_is_left(traits, taken, expected):
    assert next_number(traits, {1: [9, 1], 2: [9, 2]}, taken) == expected
