"""Real Hydra applications under `hydra/launcher=launch`."""

import re
import shlex
import signal
import subprocess
import sys

import pytest
import yaml
from cluster import Job
from harness import wait_for

from launcher.command import share
from launcher.report.wording import command_line


def test_a_job_that_diverges_recovers_in_its_folder_and_returns_rank_0s_value(app):
    app("nan_at=null,25", nproc=2, parallel=1)

    assert (app.classes(0), app.classes(1)) == ([None], ["nan_loss", None])
    assert str(app.run(1).last.began.guess) == "checkpoint={checkpoint}"
    assert app.run(1).last.from_step in (10, 20)
    healthy, recovered = app.returned(0), app.returned(1)
    assert (recovered["world"], recovered["rank"]) == (2, 0) and max(healthy["loss"], recovered["loss"]) < 0.1
    assert sorted(path.name for path in app.sweep.iterdir()) == ["0", "1", "multirun.yaml", "report.html"]
    assert yaml.safe_load((app.sweep / "1" / ".hydra" / "overrides.yaml").read_text()) == ["nan_at=25"]
    assert app.run(1).opened.swept == {"nan_at": "25"}


@pytest.mark.xdist_group("slurm")
def test_an_array_on_two_nodes_is_frozen_and_outlives_a_preemption(cluster, application_of, tmp_path):
    with Job(tmp_path, cluster) as job:
        app = application_of(job)
        keys = {
            "executor": "slurm",
            "nodes": 2,
            "slurm__partition": "low",
            "slurm__mem": "2G",
            "warm": "false",
        }
        resume = "hydra.launcher.resume_args=['checkpoint={checkpoint}']"
        app("wait_at=25,null", resume, wait="false", parallel=1, **keys)
        app.configure("lr: [this is no longer YAML")
        wait_for((app.sweep / "0" / "waiting").exists)
        cluster("sbatch", "--partition=high", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
        wait_for(lambda: app.classes(0)[0])
        (app.sweep / "0" / "go").touch()

        runs = [job.result(app.sweep / name) for name in "01"]
        assert [run.state for run in runs] == ["succeeded"] * 2
        assert [run.job_id.partition("_")[2] for run in runs] == ["0", "1"]
        assert app.classes(0) == ["preempted", None] and runs[0].last.from_step >= 20
        assert app.returned(0) == app.returned(1) and app.returned(0)["world"] == 2


@pytest.mark.xdist_group("slurm")
def test_after_a_requeue_of_the_users_script_only_the_same_jobs_go_on(cluster, application_of, tmp_path):
    with Job(tmp_path, cluster) as job:
        app = application_of(job)
        app.write("""
            @application
            def main(cfg):
                if cfg.lr == 10:
                    open("waiting", "w") and __import__("time").sleep(300)
                return cfg.lr

            main()
        """)
        keys = "hydra/launcher=launch hydra.sweep.dir=sweep hydra.launcher.parallel=1"
        sweep = f"{sys.executable} app.py -m {keys}"
        job_id = job.sbatch("--requeue", script=f"exec {sweep} lr=5,1${{SLURM_RESTART_COUNT:-0}}")
        wait_for((job.cwd / "waiting").exists)
        cluster("scontrol", "requeue", job_id)
        wait_for(lambda: app.run(1).state == "succeeded" or not cluster.queued(job_id))

        assert len(app.run(0).attempts) == 1, job.log.read_text()
        assert (app.returned(0), app.returned(1)) == (5, 11)


def test_optuna_gets_the_values(app):
    app.write("application(lambda cfg: (cfg.decay - 1) ** 2)()")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=2"]

    result = app(*search, "+decay=interval(0,2)", "hydra.sweep.subdir=trial")

    assert result.err.count("hydra.sweeper.max_failure_rate=1") == 1
    rates = [float(app.run(name).opened.swept["decay"]) for name in ("trial", "trial_1", "trial_2")]
    found = yaml.safe_load((app.sweep / "optimization_results.yaml").read_text())
    assert found["best_value"] == pytest.approx(min((rate - 1) ** 2 for rate in rates))
    assert "lr_scale" in app.run("trial").opened.forbidden


def test_a_job_that_gave_up_is_a_failed_job_and_the_others_still_run(app):
    app.write("application(lambda cfg: 1 / cfg.lr)()")

    result = app("lr=0,2", check=1)

    assert "The run sweep/0 gave up: user_error (ZeroDivisionError" in result.err
    assert "hydra_plugin/sweep.py" not in result.text
    assert app.returned(1) == 0.5


def test_a_job_is_the_script_itself_with_its_own_options_classes_and_callbacks(app):
    app.write("""
        import dataclasses, enum
        from hydra.core.config_store import ConfigStore
        from hydra.experimental.callback import Callback

        class Mode(enum.Enum):
            FAST = 1

        @dataclasses.dataclass
        class Config:
            mode: Mode = Mode.FAST
            stamp: str = "${now:%s}"
            double: int = "${double:21}"

        class Note(Callback):
            def on_job_end(self, config, job_return, **_):
                open("ended", "w").write(job_return.status.name)

        @application
        def main(cfg):
            open("stamps", "a").write(cfg.stamp + " ")
            if len(open("stamps").read().split()) == 1:
                __import__("time").sleep(1.1)
                os.kill(os.getpid(), 9)
            return [cfg.mode is Mode.FAST, cfg.double, is_loud, os.environ["COLOUR"] == "red"]

        if __name__ == "__main__":
            is_loud = "--loud" in sys.argv and not sys.argv.remove("--loud")
            sys.argv.append("+hydra.job.env_set.COLOUR=red")
            OmegaConf.register_new_resolver("double", lambda number: 2 * number)
            ConfigStore.instance().store("typed", Config)
            main()
    """)
    callback = "+hydra.callbacks.note._target_=__main__.Note"

    app("hydra.job.chdir=true", callback, program=("-m", "app", "--loud", "--config-name=typed"))

    assert app.classes(0) == ["killed", None] and app.returned(0) == [True, 42, True, True]
    first, second = (app.sweep / "0" / "stamps").read_text().split()
    assert first == second and (app.sweep / "0" / "ended").read_text() == "COMPLETED"


def test_the_command_on_the_report_submits_the_job_again_and_it_runs_anew(app):
    app.write("application(lambda cfg: cfg.steps)()")
    app("lr=1", name="'my job'", env__GREETING="'a, $b'")
    app.configure("lr: 0\nsteps: 7\n")

    python, *words = shlex.split(command_line(app.run(0).opened.arguments))
    again = [sys.executable, *words[:-1], "hydra.sweep.dir=sweep", words[-1]]
    subprocess.run(again, cwd=app.user.cwd, env=app.user.env, check=True)

    assert python == "python" and len(app.run(0).attempts) == 2 and app.returned(0) == 7
    assert '"GREETING": "a, $b"' in (app.sweep / "0" / "plan.json").read_text()


@pytest.mark.parametrize("is_parallel", [False, True])
def test_jobs_run_at_once_only_if_they_work_in_their_own_folders(app, is_parallel):
    if len(share.cores()) < 2:
        pytest.skip("one core has room for one run")
    app.write("application(lambda cfg: 0)()")

    said = app("steps=1,2", f"hydra.job.chdir={is_parallel}", dry_run="true").text

    assert ("runs go at a time" in said, "may write the same files" in said) == (is_parallel, not is_parallel)


def test_a_loop_of_sweeps_runs_each_call_and_the_rest_of_the_script_once(app):
    app.write("""
        os.chdir("home")

        @application
        def main(cfg):
            open("calls", "a").write(f"{fold} ")

        for fold in range(2):
            main()
        open("calls", "a").write("end")
    """)

    app()

    assert (app.user.cwd / "home" / "calls").read_text() == "0 1 end"


def test_a_script_that_skips_the_call_has_not_finished(app):
    app.write("os.path.exists('sweep') or application(lambda cfg: 0)()")

    assert "ended without calling the job's" in app(check=1).err


@pytest.mark.parametrize("kept, status", [([], 0), (["-m"], 1)])
def test_a_script_that_makes_up_its_arguments_does_not_launch_itself_for_ever(app, kept, status):
    app.write(f"""
        sys.argv[1:] = [*{kept}, "hydra.mode=MULTIRUN", "hydra/launcher=launch", "hydra.sweep.dir=sweep"]
        application(lambda cfg: 3)()
    """)

    argv = [sys.executable, "app.py", *kept]
    done = subprocess.run(argv, cwd=app.user.cwd, env=app.user.env, capture_output=True, text=True)

    assert done.returncode == status, done.stderr
    assert "is a job already" in done.stderr if status else app.returned(0) == 3


def test_a_job_that_takes_no_step_in_a_used_folder_is_in_doubt(app):
    app.write("""
        @application
        def main(cfg):
            if not os.path.exists("done"):
                import torch

                weight = torch.ones(1, requires_grad=True)
                weight.sum().backward()
                torch.optim.SGD([weight], lr=cfg.lr).step()
                open("done", "w").close()

        main()
    """)
    app("lr=1", warm="false")
    assert not app.run(0).doubts

    assert "held an earlier job" in app("lr=2").err and app.run(0).doubts


def test_a_job_whose_folder_is_deleted_has_failed(app):
    app.write("application(lambda cfg: cfg.lr == 2 and __import__('shutil').rmtree('sweep/0'))()")

    result = app("lr=1,2", parallel=1, check=1)

    assert "The records of the run sweep/0 have been deleted" in result.err and "Traceback" not in result.err


def test_a_value_that_cannot_be_pickled_does_not_fail_the_run(app):
    app.write("application(lambda cfg: (each for each in 'ab'))()")

    assert "return value cannot be stored" in app().err
    assert app.classes(0) == [None]


@pytest.mark.parametrize("how", ["interrupt", "stop"])
def test_cancelling_a_run_ends_the_search(app, how):
    app.write("application(lambda cfg: open('started', 'w') and __import__('time').sleep(300))()")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweeper.max_failure_rate=1"]
    process = app.start(*search, "lr=interval(0,2)")
    wait_for((app.user.cwd / "started").exists)

    process.send_signal(signal.SIGINT) if how == "interrupt" else app.user("stop", app.sweep, check=0)

    app.finish(process, check=130 if how == "interrupt" else 143)
    assert app.run(0).state == "cancelled" and not (app.sweep / "1").exists()
    wait_for(lambda: not app.user.processes())


@pytest.mark.parametrize(
    "words, message",
    [
        (["hydra.launcher.slurm.partion=a"], "Did you mean slurm.partition?"),
        (["hydra.launcher.run_dir=a"], "Use hydra.sweep.dir"),
        (["lr=1,2", "hydra.sweep.subdir=same"], "2 jobs have the output folder sweep/same"),
        (["hydra/sweeper=optuna", "hydra.launcher.wait=false", "lr=1,2"], "needs the jobs' values"),
    ],
)
def test_a_mistake_is_refused_before_any_job_starts(app, words, message):
    app.write("application(lambda cfg: 0)()")

    result = app(*words, check=2)

    assert message in result.err and "Traceback" not in result.err
    assert not list(app.sweep.rglob("ledger.jsonl"))


def test_other_applications_load_nothing_of_ours_but_the_registration(app):
    app.write("application(lambda cfg: print([name for name in sys.modules if 'launch' in name]))()")

    argv = [sys.executable, "app.py"]
    loaded = subprocess.run(argv, cwd=app.user.cwd, env=app.user.env, capture_output=True, text=True).stdout

    assert "'hydra_plugins.launch'" in loaded and not re.search(r"'launcher\b", loaded)
