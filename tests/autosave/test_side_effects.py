"""Dry steps leave no trace, and the script's files end as after an undisturbed run."""

from loops import COMMON, plain


def numbers(path):
    return [int(line.split()[0]) for line in path.read_text().splitlines()]


def test_logs_and_output_get_no_dry_step(project, strike):
    before = "emptied, appended = open('out/emptied', 'w'), open('out/appended', 'a')"
    files = "emptied, appended, open('out/reopened', 'a')"
    each = f"[print(step, loss.item(), file=file) for file in ({files})]; print('step', step)"
    assert strike(plain(before, each_step=each, after="emptied.close(), appended.close()"), kills="18")
    bare = (project.cwd.parent / "bare" / "out" / "emptied").read_text()
    assert (project.out / "emptied").read_text() == bare
    # The first attempt's last line is lost with its buffer, or is written again.
    again = [*range(1, 18), *range(16, 49)]
    assert numbers(project.out / "appended") == [*range(1, 49)]
    assert numbers(project.out / "reopened") == list(map(int, project.said("step"))) == again


def test_dry_steps_do_not_touch_checkpoints_and_pruning_goes_on(project, strike):
    save = "torch.save(model.state_dict(), f'out/{epoch}.pt'); epoch and os.remove(f'out/{epoch - 1}.pt')"
    times = "print('found', [(name, os.stat('out/' + name).st_mtime_ns) for name in os.listdir('out')])"
    # The autosave is at step 20, and step 24 has pruned the file of step 18 since.
    assert strike(
        plain(times, each_step=f"step == 22 and {times}", each_epoch=save), "autosave.every=10", kills="27"
    )
    _, _, at_restart, after_landing = project.said("found")
    assert at_restart == after_landing and "3.pt" in at_restart
    assert project.origins == [None, 20] and project.names() == ["7.pt"]


def test_a_new_output_folder_gets_the_best_checkpoint_of_the_old_one(project, strike):
    before = "folder = f'out/run-{len(os.listdir(\"out\"))}'; os.mkdir(folder)"
    save = "epoch == 1 and torch.save(model.state_dict(), f'{folder}/best.pt')"
    after = "os.path.exists(f'{folder}/best.pt') and model.load_state_dict(torch.load(f'{folder}/best.pt'))"
    assert strike(plain(before, each_epoch=save, after=after))
    assert project.origins == [None, 15, 30]


def test_a_tracker_gets_no_dry_step(project, strike, make_project):
    """The module `wandb` here is a stand-in, which binds `log` to its run as the real one does."""
    tracker = """
class Run:
    def log(self, values):
        print(values["step"], file=self.file, flush=True)
def init():
    global run, log
    import os
    run = Run()
    run.file = os.fdopen(os.dup(pipe()), "w")
    log = run.log
    return run
def pipe():
    import subprocess
    global collector
    collector = subprocess.Popen("cat >> tracked", shell=True, stdin=subprocess.PIPE)
    return collector.stdin.fileno()
"""
    for each in (project, make_project("bare")):
        (each.cwd / "wandb.py").write_text(tracker)
    before = "sys.path.insert(0, '.'); import wandb; run = wandb.init()"
    each_step = "(wandb if step % 2 else run).log({'step': step})"
    assert strike(
        plain(before, each_step=each_step, after="run.file.close(); wandb.collector.communicate()"),
        kills="18",
    )
    assert project.origins == [None, 15]
    assert [step for step in numbers(project.cwd / "tracked") if step < 16] == [*range(1, 16)]


def test_secrets_stay_out_of_an_autosave(project):
    project.env["SOME_TOKEN"] = "hunter2-hunter2"
    each_step = "headers = {'key': os.environ['SOME_TOKEN']}; assert step < 13"
    project.go(
        COMMON + plain("password = 'in the ' + 'script'", each_step=each_step), "autosave.every=5", check=1
    )
    stored = b"".join(path.read_bytes() for path in project.run_dir.glob("autosaves/*/*"))
    assert b"headers" in stored and b"hunter2" not in stored and b"in the script" not in stored


def test_what_the_scripts_start_clears_comes_back(project, strike):
    before = "shutil.rmtree('out'), os.mkdir('out'), Path('out/log').write_text('0 header')"
    each_step = "step == 1 and os.mkdir('out/samples')"
    each_epoch = "print(f'\\n{step}', end='', file=open('out/log', 'a')), np.save(f'out/samples/{epoch}', 0)"
    assert strike(plain(before, each_step=each_step, each_epoch=each_epoch))
    assert project.origins == [None, 15, 30]
    assert numbers(project.out / "log") == [*range(0, 49, 6)] and len(project.names("samples")) == 8


def test_a_file_that_lost_steps_have_rewritten_is_read_as_it_was(project, strike):
    reload = "step == 23 and model.load_state_dict(torch.load('out/best.pt'))"
    save = "epoch in (1, 3) and torch.save(model.state_dict(), 'out/best.pt')"
    assert strike(plain(each_step=reload, each_epoch=save), "autosave.every=10", kills="27")
    assert project.origins == [None, 20] and len(project.shelf("aside")) == 1
