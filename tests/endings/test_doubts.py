"""A run that exits 0 is finished, finished with doubts, or failed."""

import json
import re
import sys

import pytest
from harness import PYTHON

RESUMING = """
    job = Job().resume("out/last.pt")
    for step in job.run(40):
        torch.save(job.state(), "out/last.pt")
"""
CAUGHT = """
    import logging, threading, traceback
    job = Job()
    def train():
        list(job.run(6))
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""


def doubts(project):
    return project.status()["warnings"]


def test_a_doubt_is_in_every_headline(project):
    script = CAUGHT + "    try: train()\n    except Exception: logging.exception('failed')"
    result = project.go(script, "hook=[sh,-c,'cat > event.json']")
    status, event = project.status(), json.loads((project.cwd / "event.json").read_text())
    (doubt,) = status["warnings"]
    assert status["state"] == "succeeded" and "CUDA out of memory" in doubt
    assert event["title"].endswith("finished with doubts") and event["warnings"] == [doubt]
    for text in (result.err, event["text"], (project.run_dir / "report.html").read_text()):
        assert "Finished with doubts at step 6" in text and doubt in text
    assert "succeeded with doubts" in project("status", project.run_dir).out


@pytest.mark.parametrize(
    "ending",
    [
        "try: train()\n    except Exception: print(traceback.format_exc())",
        "try: train()\n    except Exception as error: print(error)",
        "try: train()\n    finally: sys.exit(0)",
        "try: train()\n    finally: os._exit(0)",
        "threading.Thread(target=train).start()",
        "try: {}['before the first step']\n    except KeyError: traceback.print_exc()",
    ],
)
def test_an_exit_after_a_caught_error_is_a_doubt(project, ending):
    project.go(f"{CAUGHT}    {ending}")
    assert [doubt.split(": ")[1] for doubt in doubts(project)] in (["RuntimeError"], ["KeyError"])


@pytest.mark.parametrize(
    ("error", "is_doubt"), [("KeyError", True), ("StopIteration", False), ("Enough", False)]
)
def test_a_printed_exception_that_ends_training_is_a_doubt_unless_it_is_a_way_out(project, error, is_doubt):
    script = f"""
        class Enough(RuntimeError): pass
        def train():
            list(Job().run(6))
            raise {error}()
        try: train()
        except Exception: print("stopped")
        try: open("absent.png")
        except OSError: print("no picture")
    """
    project.go(script)
    assert len(doubts(project)) == is_doubt


@pytest.mark.parametrize(("rates", "count"), [((1, 1), 1), ((1, 2), 0)], ids=["folds", "a search"])
def test_a_fold_that_crashes_is_not_forgotten(project, rates, count):
    script = f"""
        for number, rate in enumerate({rates}):
            job = Job(str(number), seed=number)
            job.new_optimizer(rate / 1000)
            try: list(job.run(30))
            except NameError as error: print(error)
    """
    project.go(script, faults="0:bug@20")
    expected = ["One model's training ended at its step 19 on an error: NameError: a typo"]
    assert doubts(project) == expected * count


@pytest.mark.parametrize(("resumes", "count"), [(False, 1), (True, 0)], ids=["seeds", "a retry loop"])
def test_a_crash_that_a_shell_script_passes_over(project, resumes, count):
    one = " ".join(map(str, project.script(RESUMING if resumes else "list(Job().run(40))")))
    project.env["FAULTS"] = "bug@25"
    project.train(command=["sh", "-c", f"{one}; {one}"], check=0)
    assert [doubt.partition(": ")[2] for doubt in doubts(project)] == ["NameError: a typo"] * count


def test_secrets_stay_out_of_doubts(project):
    script = (
        CAUGHT + "    try: raise OSError(os.environ['HF_TOKEN'])\n    except OSError: traceback.print_exc()"
    )
    project.go(script, "env.HF_TOKEN=opensesame")
    assert doubts(project)[0].endswith("OSError: ***")


@pytest.mark.parametrize(("last", "expected"), [(7, ["The script ended at step 7 of 100."]), (100, [])])
def test_an_exit_far_short_of_the_total(project, last, expected):
    recipe = project.cwd / "conf" / "launcher" / "recipe" / "own.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text(r"progress: 'at (?P<step>\d+)/(?P<total>\d+)'")
    project.go(f"for step in Job().run({last}, every=1): print(f'at {{step}}/100')", "+recipe=own")
    assert doubts(project) == expected


SKIPPING = "    os.listdir('out') and sys.exit()" + RESUMING


def test_a_restart_that_skips_a_diverged_experiment_has_failed(project):
    project.go(SKIPPING, faults="nan@25", check=1)
    assert project.classes() == ["nan_loss", "user_error"]
    assert "took no step after attempt 1" in project.run().last.diagnosis.summary


def test_a_restart_that_takes_no_step_is_a_doubt(project):
    project.go(SKIPPING, faults="kill@25")
    assert doubts(project) == ["The script took no step after attempt 1 had ended at step 24 (killed)."]


def test_a_restart_with_no_training_left_is_clean(project):
    project.go(RESUMING + "    once('late') and die()")
    assert (project.classes(), doubts(project)) == (["killed", None], [])


def test_a_remedy_that_did_not_take_effect_is_not_in_force(project):
    result = project.go(RESUMING, "apply=[fp32,find_unused_parameters]")
    status = project.status()
    assert [doubt.partition(": ")[0] for doubt in status["warnings"]] == ["A remedy did not take effect"] * 2
    assert (status["remedies"], status["attempts"][0]["remedies"]) == ([], [])
    assert not status["numerics_changed"] and "Changed:" not in result.err


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(0)", "lambda *_: sys.exit(143)"])
def test_sigterm_to_a_rank_is_a_kill(project, handler):
    script = f"""
        import signal
        signal.signal(signal.SIGTERM, {handler})
        job = Job().resume("out/last.pt")
        for step in job.run(40):
            torch.save(job.state(), "out/last.pt")
            step == 20 and once("term") and os.kill(os.getpid(), signal.SIGTERM)
    """
    project.go(script)
    assert (project.classes(), project.origins, doubts(project)) == (["killed", None], [None, 20], [])


@pytest.mark.parametrize(
    ("first", "second", "classes"),
    [
        ("assert False", "torch.ones(1)", [None]),
        ("torch.ones(1)", "assert False", ["user_error"]),
        ("list(Job().run(3)); assert False", "torch.ones(1)", ["user_error"]),
    ],
    ids=["a check", "the job", "the training"],
)
def test_a_shell_script_may_let_a_check_fail_but_not_the_job(project, first, second, classes):
    one, other = (" ".join(map(str, project.script(*each))) for each in ((first, "a.py"), (second, "b.py")))
    project.train(command=["sh", "-c", f"{one}; {other}; true"], check=int(classes != [None]))
    assert project.classes() == classes


def test_a_daemon_worker_is_ended_by_its_script(launch):
    (launch.cwd / "search.py").write_text(
        "import multiprocessing, time, torch\n"
        "def work(done):\n"
        "    weight = torch.ones(1, requires_grad=True)\n"
        "    weight.sum().backward(), torch.optim.SGD([weight], 0.1).step(), done.set(), time.sleep(600)\n"
        "done = multiprocessing.Event()\n"
        "multiprocessing.Process(target=work, args=(done,), daemon=True).start()\n"
        "done.wait()\n"
    )
    launch.train(command=[PYTHON, "search.py"], check=0)
    assert (launch.classes(), launch.run().doubts) == ([None], [])


COPIES = """
    job = Job(seed={seed})
    for step in job.run({steps}):
        torch.save(job.state(), "out/model.pt")
"""


def test_equal_copies_that_write_one_file_are_a_doubt(project):
    project.env["RANKS"] = "2"
    project.go(COPIES.format(seed=0, steps=20))
    assert doubts(project) == [f"Several processes train on their own, and all write {project.out}/model.pt."]


def test_copies_with_different_weights_that_write_one_file_are_stopped(project):
    one = " ".join(map(str, project.script(COPIES.format(seed=None, steps=50_000))))
    project.train(command=["sh", "-c", f"{one} & {one}; wait"], check=1)
    assert project.classes() == ["user_error"]
    assert "different weights all write" in project.run().last.diagnosis.summary


def test_runs_in_turn_may_overwrite_one_file(project):
    one = " ".join(map(str, project.script(COPIES.format(seed=None, steps=20))))
    project.train(command=["sh", "-c", f"{one}; {one}"], check=0)
    assert doubts(project) == []


def test_one_torchrun_with_a_signalled_rank_and_a_smaller_world(launch):
    (launch.cwd / "train.py").write_text(
        "import os, signal, time, torch\n"
        "if os.environ['RANK'] == '1' and not os.path.exists('struck'):\n"
        "    open('struck', 'w').close(), os.kill(os.getpid(), signal.SIGTERM)\n"
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "weight.sum().backward(), torch.optim.SGD([weight], 0.1).step()\n"
    )
    launch.train("nproc=2", command=["train.py"], check=0)
    assert (launch.classes(), launch.run().attempts[0].diagnosis.rank) == (["killed", None], 1)
    assert launch.run().doubts == ["The script's world size was 1, but nodes × ranks is 2."]


def test_an_interpreter_that_prints_a_line_of_its_own(launch):
    wrapper = launch.cwd / "python"
    wrapper.write_text(f'#!/bin/sh\necho "Loading the environment"\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    (launch.cwd / "train.py").write_text(
        "import os, torch\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "weight.sum().backward(), torch.optim.SGD([weight], 0.1).step()\n"
        "os.path.exists('struck') or open('struck', 'w').close() or os.kill(os.getpid(), 9)\n"
    )
    result = launch.train(f"python={wrapper}", "recipe.needs.modules=[torch]", command=["train.py"], check=0)
    assert launch.classes() == ["killed", None] and not re.search("Traceback.*launcher", result.err)
