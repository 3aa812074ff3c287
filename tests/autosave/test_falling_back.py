"""A script that cannot be replayed, or a damaged autosave, costs an attempt and never the result."""

import pytest
from loops import COMMON, plain

REFUSED = {
    "the next loss is": plain(
        "sums = itertools.accumulate(iter(lambda: untaped(loss), None))  # state in native code",
        loss="loss = loss * (2 + np.sin(next(sums)))",
    ),
    "has changed its shape": plain(
        "extra = nn.Parameter(torch.ones(1))", each_step="extra.data = torch.ones(1 + untaped(loss))"
    ),
    "before the landing": plain(
        "last = None", each_step="sys.exit(0) if last == (last := untaped(model[0].weight)) else None"
    ),
    "it deletes": plain(
        "shutil.rmtree('out'), os.mkdir('out')",
        each_epoch="epoch or torch.save(torch.ones(2**21), 'out/first.pt')",
    ),
    "its fast-forward failed: AssertionError": plain(
        each_step="assert step < 4 or loss.grad_fn.name() and weights_moved()",
        before="""
last = [None]
def weights_moved():
    now, before = model[0].weight.detach().clone(), last[0]
    last[0] = now
    return before is None or not torch.equal(now, before)""",
    ),
    "holds other data": plain("table = torch.zeros(10**6)\ntable[5] = int.from_bytes(os.urandom(3), 'big')"),
    "would have a gap": plain(
        "import gzip\nlog = gzip.open('out/log.gz', 'wb')", each_step="log.write(os.urandom(50_000))"
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_doubtful_landing_falls_back_to_a_plain_restart(project, strike, reason):
    assert strike(REFUSED[reason], "limits.attempts=2", kills="18")
    assert project.classes() == ["killed", "checkpoint_corrupt", None]
    assert reason in project.run().attempts[1].diagnosis.summary
    assert project.origins == [None, None, None] and not project.run().doubts


def test_after_two_refusals_it_is_not_tried_again(project, strike):
    assert strike(REFUSED["holds other data"], kills="13 23 33")
    assert [attempt.is_refused for attempt in project.run().attempts] == [
        False,
        True,
        False,
        True,
        False,
        False,
    ]


def test_a_script_that_starts_processes_is_told_early_and_never_run_dry(project, strike):
    assert strike(plain(each_step="step == 3 and os.system('echo ran >> out/ran')"), kills="18")
    assert "cannot be fast-forwarded past step 3, as it starts other processes" in project.result.err
    assert project.classes() == ["killed", None] and not project.run().last.fast_forwards


def test_a_process_that_only_a_dry_step_would_start_is_not_started(project, strike):
    is_restart = "step == 9 and not once('first') and 'LAUNCHER_ATTEMPT' in os.environ"
    again = f"{is_restart} and os.system('echo $LAUNCHER_ATTEMPT >> out/ran')"
    assert strike(plain(each_step=again), kills="18")
    assert "starts other processes" in project.run().attempts[1].diagnosis.summary
    assert (project.out / "ran").read_text().split() == [str(project.run_dir / "attempts" / "003")]


def test_a_damaged_autosave_gives_way_to_the_one_before(project, make_project):
    source = COMMON + plain(each_step="assert step < 33 or not once('bug')")
    project.go(source, "autosave.every=5", check=1)
    largest = max(
        project.run_dir.glob("autosaves/*step-000030*/" + "?" * 40), key=lambda path: path.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[::-1])
    result = project("resume", project.run_dir, check=0)
    assert "not as it was written" in result.err
    assert project.origins == [None, None, 25]
    assert result.out in make_project("bare").bare(COMMON + plain()).stdout


def test_a_run_that_cannot_afford_autosaves_says_so_and_writes_none(project, strike):
    ballast = "optimizer.add_param_group({'params': nn.Parameter(torch.ones(10**6))})"
    assert strike(plain(ballast), "limits.bytes=5M", kills="18")
    assert "there will be no autosaves, as two autosaves of 4.0 MB do not fit" in project.result.err
    assert project.origins == [None, None]


def test_never_means_never(project, strike):
    assert strike(
        plain(after="print('folders', os.listdir('run') if os.path.isdir('run') else '')"),
        "autosave.every=never",
        kills="18",
    )
    assert project.origins == [None, None] and "autosaves" not in project.said("folders")[0]


def test_a_script_that_will_not_start_over_gets_its_resume_flag(project, strike):
    """The newest autosave is from before its checkpoint, so a fast-forward from step 0 is tried first."""
    before = """import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--resume")
start, path = 0, parser.parse_args().resume
if path:
    saved = torch.load(path)
    model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
    start = saved[2]
elif os.listdir("out"):
    sys.exit(print("the experiment exists"))"""
    save = "torch.save([model.state_dict(), optimizer.state_dict(), epoch + 1], 'out/last.pt')"
    strike(plain(before, each_epoch=save, first_epoch="start"), kills="19")
    assert "does not start over" in project.run().attempts[1].diagnosis.summary
    assert project.origins == [None, None, 18]


def test_counters_that_come_from_a_file_of_the_lost_steps_fall_back_after_the_scripts_own_resume(
    project, strike
):
    before = """import pathlib
start, total, score = 0, 0, pathlib.Path("score.txt")
if os.path.exists("out/last.pt"):
    weights, state, start, total, random_state = torch.load("out/last.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(state), torch.set_rng_state(random_state)
    _counter = itertools.count(6 * start + 1)"""
    each_epoch = """total += int(score.read_text()) if epoch else 0
    score.write_text(str(epoch))
    if epoch == 1:
        state = [model.state_dict(), optimizer.state_dict(), 2, total, torch.get_rng_state()]
        torch.save(state, "out/last.pt")"""
    strike(plain(before, each_epoch=each_epoch, first_epoch="start"), kills="33")
    assert "it reads score.txt, which has changed in training" in project.run().attempts[1].diagnosis.summary
