"""With no recipe, a rollback works however a script writes its checkpoints."""

import pytest

LOOP = """
    import io, tempfile
    import numpy
    job = Job()
    if os.path.exists("out/last"):
        {load}
    for step in job.run(100):
        {save}
"""
LOAD = "job.resume('out/last')"
COUNTER = "json.dump(job.step, open('out/step.json', 'w'))"
COUNTED = "job.step = json.load(open('out/step.json'))"
ARRAYS = "{name: value.numpy() for name, value in job.model.state_dict().items()}"
WEIGHTS = "job.model.load_state_dict({name: torch.tensor(value) for name, value in (%s).items()}); " + COUNTED
WAYS = {
    "path": ("torch.save(job.state(), 'out/last')", LOAD),
    "file object": ("torch.save(job.state(), open('out/last', 'wb'))", LOAD),
    "large file object": ("torch.save(job.state(more=torch.zeros(5_000_000)), open('out/last', 'wb'))", LOAD),
    "rewound file": ("torch.save(job.state(), open('out/last', 'r+b' if step > 10 else 'wb'))", LOAD),
    "rename": ("torch.save(job.state(), 'out/last.tmp'); os.replace('out/last.tmp', 'out/last')", LOAD),
    "temporary file": (
        "f = tempfile.NamedTemporaryFile(delete=False); torch.save(job.state(), f); f.close(); "
        "shutil.move(f.name, 'out/last')",
        LOAD,
    ),
    "descriptor": (
        "fd, name = tempfile.mkstemp(dir='out'); f = os.fdopen(fd, 'wb'); torch.save(job.state(), f); "
        "f.close(); os.replace(name, 'out/last')",
        LOAD,
    ),
    "a counter far away": (
        "torch.save(job.state(), 'out/last'); os.makedirs('logs/a/b', exist_ok=True); "
        "json.dump(step, open('logs/a/b/step.json', 'w'))",
        f"{LOAD}; job.step = json.load(open('logs/a/b/step.json'))",
    ),
    "buffer": (
        "b = io.BytesIO(); torch.save(job.state(), b); Path('out/last').write_bytes(b.getvalue())",
        LOAD,
    ),
    "remove first": ("Path('out/last').unlink(missing_ok=True); torch.save(job.state(), 'out/last')", LOAD),
    "copy": ("torch.save(job.state(), f'out/{step}.pt'); shutil.copy(f'out/{step}.pt', 'out/last')", LOAD),
    "symlink": (
        "torch.save(job.state(), f'out/{step}.pt'); Path('out/last').unlink(missing_ok=True); "
        "os.symlink(f'{step}.pt', 'out/last')",
        LOAD,
    ),
    "pointer": (
        "torch.save(job.state(), f'out/{step}.pt'); Path('out/last').write_text(f'out/{step}.pt')",
        "job.resume(open('out/last').read())",
    ),
    "rotation": (
        "step > 10 and os.replace('out/last', 'out/old'); torch.save(job.state(), 'out/last')",
        LOAD,
    ),
    "renamed folder": (
        "os.mkdir('out/new'); torch.save(job.state(), 'out/new/a.pt'); "
        "shutil.rmtree('out/last', ignore_errors=True); os.rename('out/new', 'out/last')",
        "job.resume('out/last/a.pt')",
    ),
    "child process": (
        "import multiprocessing as m; p = m.Process(target=torch.save, args=(job.state(), 'out/last')); "
        "p.start(); p.join()",
        LOAD,
    ),
    "pickle": (
        "pickle.dump(job.state(), open('out/last', 'wb'))",
        "job.restore(pickle.load(open('out/last', 'rb')))",
    ),
    "npz": (
        f"numpy.savez_compressed(open('out/last', 'wb'), **{ARRAYS}); {COUNTER}",
        WEIGHTS % "numpy.load('out/last')",
    ),
    "npz by name": (
        f"{COUNTER}; numpy.savez('out/last', **{ARRAYS}); open('out/last', 'a').close()",
        WEIGHTS % "numpy.load('out/last.npz')",
    ),
    "safetensors": (
        f"import safetensors.torch as st; st.save_file(job.model.state_dict(), 'out/last'); {COUNTER}",
        f"import safetensors.torch as st; job.model.load_state_dict(st.load_file('out/last')); {COUNTED}",
    ),
    "a format of its own": (
        "json.dump({name: value.tolist() for name, value in job.model.state_dict().items()}, "
        f"open('out/last', 'w')); {COUNTER}",
        WEIGHTS % "json.load(open('out/last'))",
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_kill_moves_nothing_and_a_divergence_goes_back_to_before_it_began(project, way):
    save, load = WAYS[way]
    result = project.go(LOOP.format(save=save, load=load), faults="kill@25 climb@46")
    assert project.classes() == ["killed", "nan_loss", None]
    assert project.said("start") == ["0", "20", "40"]
    assert project.origins == [None, 20, 40]
    assert project.run().attempts[1].began.moved == []
    assert project.said("end") == ["100 after 100 updates"]
    assert "Warning" not in result.err


def test_a_save_in_a_thread_belongs_to_the_step_that_began_it(project):
    script = """
        import copy, threading
        job = Job().resume("out/last.pt")
        for step in job.run(100, every=1):
            if step % 10 == 0:
                saver = threading.Thread(target=torch.save, args=(copy.deepcopy(job.state()), "out/last.pt"))
            elif step % 10 == 3 and step > 10 and "saver" in globals():
                saver.start()
                saver.join()
    """
    project.go(script, faults="kill@25 climb@46")
    assert (project.said("start"), project.origins) == (["0", "20", "40"], [None, 20, 40])


def test_logs_and_data_are_never_rolled_back(project):
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(80, every=5):
            if step % 10:
                torch.save({"features": torch.full((3,), float("nan"))}, f"out/features-{step}.pt")
                continue
            torch.save(job.state(), "out/last.pt")
            print(step, file=open("out/metrics.csv", "a"))
    """
    project.go(script, faults="climb@26")
    assert project.moved == ["last.pt"]
    assert (project.out / "metrics.csv").read_text().split() == [
        "10",
        "20",
        "30",
        "40",
        "50",
        "30",
        "40",
        "50",
        "60",
        "70",
        "80",
    ]


def test_a_note_that_merely_falls_into_a_save_stays(project):
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(80):
            torch.save(job.state(), "out/last.pt")
            Path(f"out/{step}.done").touch()
            if step == 40 and not os.path.exists("out/mailed"):
                print("mail", step)
                Path("out/mailed").write_text("yes")
    """
    project.go(script, faults="climb@31")
    assert (project.said("mail"), project.moved) == (
        ["40"],
        ["30.done", "40.done", "50.done", "60.done", "last.pt"],
    )


def test_a_table_that_other_runs_write_too_keeps_their_entries(project):
    project.out.mkdir()
    (project.out / "table.txt").write_text("earlier ")
    script = """
        job = Job().resume("out/last.pt")
        for step in job.run(60, every=5):
            if step % 10:
                step == 35 and once("other") and os.system("echo live >> out/table.txt")
                continue
            torch.save(job.state(), "out/last.pt")
            Path("out/table.txt").write_text(Path("out/table.txt").read_text() + "ours ")
    """
    project.go(script, faults="nan@9 climb@21")
    assert {"earlier", "live"} <= set((project.out / "table.txt").read_text().split())


def test_a_counter_that_we_could_not_roll_back_is_warned_of(project):
    script = """
        job = Job().resume("out/last.pt")
        job.step = int(os.popen("cat counter 2>/dev/null").read() or 0)
        for step in job.run(80):
            torch.save(job.state(), "out/last.pt")
            os.system(f"echo {step} > counter")
    """
    assert "though its weights are those of step 20" in project.go(script, faults="climb@26").err


def test_a_diverged_file_of_weights_is_not_taken_for_the_only_one_with_an_optimizer(project):
    script = """
        job = Job()
        for path in sorted(glob.glob("out/*.pt"))[-1:]:
            job.model.load_state_dict(torch.load(path))
            job.step = int(job.model.updates)
        for step in job.run(60):
            torch.save(job.model.state_dict(), f"out/{step}.pt")
    """
    project.go(script, faults="nan@39")
    assert project.origins == [None, 30]


def test_a_counter_that_is_written_at_every_step_goes_back_with_the_weights(project):
    script = """
        job = Job().resume("out/last.pt")
        job.step and print("counter", open("out/counter").read())
        for step in job.run(80, every=1):
            Path("out/counter").write_text(str(step))
            step % 10 or torch.save(job.state(), "out/last.pt")
    """
    project.go(script, faults="climb@26")
    assert project.said("counter") == ["20"]
    records = sum(len(path.read_text().splitlines()) for path in project.run_dir.glob("kept/journal/001/*"))
    assert records < 15 * 6, "they grow with the saves, and not with the steps"


def test_saves_are_told_apart_where_the_probe_sees_no_optimizer(project):
    script = """
        model, start = torch.nn.Linear(2, 1), 0
        if handed:
            state = torch.load(handed)
            model.load_state_dict(state["model"])
            start = state["step"]
        print("start", start)
        for step in range(start + 1, 6):
            model(torch.ones(2)).sum().backward()
            model.weight.data -= model.weight.grad
            step == 4 and once("kill") and die()
            torch.save({"step": step, "model": model.state_dict()}, f"out/{step}.pt")
    """
    project.go(script, project.HANDED)
    assert project.said("start") == ["0", "3"]


def test_an_optimizer_whose_state_is_not_finite_makes_a_checkpoint_unhealthy(project):
    script = """
        job = Job().resume(handed)
        for step in job.run(40):
            if step == 30 and once("poison"):
                job.optimizer.state[job.model.bias]["momentum_buffer"].fill_(float("inf"))
                torch.save(job.state(), "out/30.pt")
                die()
            torch.save(job.state(mask=torch.tensor(float("inf"))), f"out/{step}.pt")
    """
    project.go(script, project.HANDED)
    assert project.said("start") == ["0", "20"]


SHARDS = """
    job, pointer = Job(seed=rank), Path(f"{out}/last_checkpoint.rank_{{rank}}")
    os.makedirs("{out}", exist_ok=True)
    if pointer.exists():
        job.resume(pointer.with_name(pointer.read_text()))
    for step in job.run(80):
        name = f"model_{{step:07d}}.rank_{{rank}}.pth"
        {save}(job.state(), f"{out}/{{name}}")
        {point}
"""
# A stand-in for a trainer that writes in native code: the probe sees neither call.
UNSEEN = {
    "save": "torch.save.__wrapped__",
    "point": "os.system(f'printf {name} > {pointer}')",
}


@pytest.mark.parametrize("seen", [True, False], ids=["observed", "declared"])
def test_shards_and_their_pointers_go_back_together(project, seen):
    project.env["RANKS"] = "2"
    recipe = project.recipe(patterns=["model_*.rank_*.pth"], pointers=["last_checkpoint.rank_*"])
    calls = {"save": "torch.save", "point": "pointer.write_text(name)"} if seen else UNSEEN
    project.go(SHARDS.format(out="run/out", **calls), *([] if seen else [recipe]), faults="climb@26")
    assert project.origins == [None, 20]
    assert sorted(project.run_dir.glob("attempts/002/rank-*.out"))[1].read_text().startswith("start 20")


def test_a_recipes_checkpoints_fill_the_placeholder_where_the_probe_never_comes(project):
    recipe = project.recipe(patterns=["iter_*"])
    script = 'echo "got $2"; [ -n "$2" ] && exit; for n in 9 10; do mkdir -p run/out/iter_$n; '
    script += "echo $n > run/out/iter_$n/weights; done; kill -9 $$"
    result = project.train(recipe, project.HANDED, command=["sh", "-c", script, "sh"], check=0)
    assert f"got {project.out}/iter_10\n" in result.out
