"""Scripts that cannot resume go on from an autosave, to the weights of an undisturbed run."""

import re

import pytest
from loops import COMMON, EXACT, plain


def landings(project):
    return [
        (each.step, each.difference) for attempt in project.run().attempts for each in attempt.landed.values()
    ]


@pytest.mark.parametrize("shape", EXACT)
def test_a_loop_that_is_killed_twice_ends_bit_for_bit(project, strike, shape):
    assert strike(EXACT[shape], kills="19 34")
    assert project.classes() == ["killed", "killed", None]
    assert all(10 <= step <= 33 or "folds" in shape for step in project.origins[1:])
    assert len(landings(project)) >= 2 and not any(difference for _, difference in landings(project))
    assert not project.run().doubts and not (project.run_dir / "autosaves").exists()


def test_the_result_says_where_it_landed_and_how_exactly(project, strike):
    assert strike(plain())
    assert "Fast-forwarding from step 0 to the autosave of step 15." in project.result.err
    attempts = project.status()["attempts"]
    assert [each["from_step"] for each in attempts] == [None, 15, 30]
    assert attempts[2]["autosave"] == {"step": 30, "exact": True, "difference": None}
    assert "attempt 3 from the autosave of step 30, exactly" in (project.run_dir / "report.html").read_text()


def test_a_script_without_a_seed_keeps_its_data(project):
    project.env |= {"UNSEEDED": "1", "KILLS": "18"}
    before = "print('split', random.random(), np.random.rand(), loader.dataset.tensors[0].sum().item())"
    project.go(COMMON + plain(before), "autosave.every=5")
    assert len(project.said("split")) == 2 and len(set(project.said("split"))) == 1
    assert landings(project) == [(15, None)]


def test_the_autosave_covers_the_steps_since_the_scripts_own_checkpoint(project, strike):
    """The script does not save its random state, and counts its steps from where it has resumed."""
    load = """loader = DataLoader(loader.dataset, 8, shuffle=True, num_workers=1, persistent_workers=True)
held_out = DataLoader(loader.dataset, 44, num_workers=1, persistent_workers=True)
start = 0
if os.path.exists("out/last.pt"):
    saved = torch.load("out/last.pt")
    model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
    start, _counter = saved["epoch"], itertools.count(6 * saved["epoch"] + 1)"""
    state = "dict(model=model.state_dict(), optimizer=optimizer.state_dict(), epoch=epoch + 1)"
    save = f"list(held_out); torch.save({state}, 'out/last.pt')"
    after = "del loader, held_out; print('steps', 6 * start + step)"
    assert strike(plain(load, each_epoch=save, after=after, first_epoch="start"), kills="17 42")
    assert [
        (each.origin, each.target) for a in project.run().attempts for each in a.fast_forwards.values()
    ] == [
        (12, 15),
        (36, 40),
    ]
    assert project.said("steps") == ["48"]


def test_a_resume_in_mid_epoch_that_resets_the_samplers_epoch_keeps_its_order(project, strike):
    """So does transformers' Trainer with accelerate 1.10."""
    source = """
        class Rest:
            def __init__(self, batch_sampler, done):
                self.batch_sampler, self.done = batch_sampler, done
            def __iter__(self):
                yield from list(self.batch_sampler)[self.done :]
        model, samples, step = network(), data(160), 0
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        sampler = torch.utils.data.DistributedSampler(samples, 1, 0)
        if os.path.exists("out/last.pt"):
            saved = torch.load("out/last.pt")
            model.load_state_dict(saved["model"]), optimizer.load_state_dict(saved["optimizer"])
            step, _counter = saved["step"], itertools.count(saved["step"] + 1)
        for epoch in range(step // 20, 3):
            sampler.set_epoch(0 if step % 20 else epoch)
            batches = Rest(torch.utils.data.BatchSampler(sampler, 8, False), step % 20)
            for x, y in DataLoader(samples, batch_sampler=batches):
                update(optimizer, (model(x) - y).square().mean())
                if (step := step + 1) == 22:
                    state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step)
                    torch.save(state, "out/last.pt")
        result(model)
    """
    assert strike(source, kills="32 37")
    assert landings(project) == [(30, None), (35, None)]


def test_augmentations_in_workers_make_a_resume_that_is_not_exact(project, strike):
    noisy = (
        "lambda batch: [each + 0.01 * torch.randn(()) for each in torch.utils.data.default_collate(batch)]"
    )
    assert not strike(
        plain(f"loader = DataLoader(data(400), 8, num_workers=1, collate_fn={noisy})"), kills="38"
    )
    assert landings(project) == [(35, "its loader gives other batches or augmentations from here on")]
    assert "not exactly" in project.result.err


def test_a_nan_before_any_checkpoint_goes_back_to_an_autosave_with_its_remedy(project):
    nan = "loss = loss * (float('nan') if step == 27 and once('nan') else 1)"
    project.go(COMMON + plain(loss=nan), "autosave.every=5", "policy.forbid=[drop_bad_updates]")
    assert project.classes() == ["nan_loss", None]
    assert project.run().last.finished.applied == ["lr_scale"]
    assert landings(project) == [(25, "a new remedy changes the steps from here on")]


def test_a_budget_of_time_is_not_granted_twice(project):
    budget = "began = time.monotonic()", "time.sleep(0.05); spent = time.monotonic() - began"
    project.env["KILLS"] = "43"
    project.go(
        COMMON + plain(budget[0], each_step=budget[1], after="print('spent', spent)"), "autosave.every=5"
    )
    assert landings(project) == [(40, None)]
    assert float(project.said("spent")[0]) >= 48 * 0.05


def test_resume_goes_back_to_an_autosave_on_request(project):
    project.go(COMMON + plain(each_step="assert step < 33 or not once('bug')"), "autosave.every=5", check=1)
    assert "Autosave:   step 30" in project.result.err
    project("resume", project.run_dir, "--step", "22", check=0)
    assert project.origins == [None, 20]


def test_what_only_the_dry_steps_have_changed_is_put_back(project, strike):
    """The tape does not see how the script judges its weights, and in dry steps those never change."""
    each_step = """
        seen, last = last, untaped(model[0].weight)
        if seen == last:
            weight, optimizer.param_groups[0]["lr"] = 0.5, 0.001
            stalls.append(step)"""
    source = plain(
        "weight, last, stalls = 1.0, None, []",
        "loss = loss * weight",
        each_step,
        after="print('stalls', stalls)",
    )
    assert strike(source)
    assert project.origins == [None, 15, 30] and project.said("stalls") == ["[]"]


def test_a_large_array_is_on_the_tape_and_a_huge_one_makes_the_resume_inexact(project, strike):
    read = "model[0].bias[:1].detach().expand({}).numpy().mean()"
    assert strike(plain(each_step=read.format(9000), each_epoch=f"epoch == 3 and {read.format(10**7)}"))
    assert landings(project) == [(15, None), (30, "it has read arrays that were too large for the tape")]


# A setting before and after an edit.
EDITS = [
    ("torch.float16", "torch.bfloat16"),
    ("Mode.SUM", "Mode.MEAN"),
    ("np.float32(0.5)", "np.float32(2)"),
    ("torch.tensor([0.4, 0.6])", "torch.tensor([0.3, 0.7])"),
    ("np.array([1, 2])", "np.array([1, 2, 3])"),
    ("torch.ones(3)", "torch.zeros(3)"),
    ("torch.ones(3)", "torch.ones(3)"),
    ("[nn.Tanh(), nn.Sigmoid()]", "[nn.Tanh()]"),
    ("[nn.Tanh(), 0.5]", "[nn.Tanh()]"),
]


@pytest.mark.parametrize("number", ["float", "np.float64"])
def test_a_mended_script_goes_on_and_keeps_its_new_settings(project, number):
    def script(rate, settings, each_step=""):
        before = f"""import enum
Mode, group = enum.Enum("Mode", "SUM MEAN"), optimizer.param_groups[0]
group["lr"], make = {number}({rate}), lambda: [{", ".join(settings)}]
settings = make()"""
        after = "print('rate', group['lr']); print('kept', repr(settings) == repr(make()), settings)"
        decay = "if epoch == 1: group['lr'] /= 2"
        return COMMON + plain(before, each_step=each_step, each_epoch=decay, after=after)

    old, new = zip(*EDITS, strict=True)
    project.go(script(0.01, old, "assert step < 34"), "autosave.every=32", check=1)
    project.script(script(0.02, new))
    out = project("resume", project.run_dir, check=0).out
    assert "rate 0.01\nkept True" in out, out
    assert landings(project) == [(32, "the command or the code has changed")]


def test_a_mended_script_keeps_what_its_new_code_computes_and_gets_back_what_its_model_counts(project):
    source = """
import json
class Counting(nn.Identity):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return x
model, loader = nn.Sequential(network(), Counting()), DataLoader(data(), 8)
rate, late, step, best, best_epoch = json.load(open("settings.json"))["rate"], 0.0, 0, 9e9, None
optimizer = torch.optim.Adam(model.parameters(), torch.tensor(rate), betas=(0.9, 0.111))
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0)
def train():
    global step
    weights = {"main": 0.111}
    for x, y in loader:
        update(optimizer, (model(x) - y).square().mean())
        optimizer.param_groups[0]["betas"] = (0.9 - step / 1000, optimizer.param_groups[0]["betas"][1])
        step += 1
        assert step < 34
    return weights
for epoch in range(6):
    weights, rate = train(), rate / 2
    if epoch == 1:
        late = 0.111
    score = torch.tensor(6.0 - model[1].calls / 6).item()
    plateau.step(score)
    if score < best:
        best, best_epoch = score, epoch
group = optimizer.param_groups[0]
print("state", round(float(group["lr"]), 4), group["betas"][1], rate * 64, late, weights, best_epoch)
print("calls", model[1].calls)
"""
    (project.cwd / "settings.json").write_text('{"rate": 0.01}')
    project.go(COMMON + source, "autosave.every=32", check=1)
    (project.cwd / "settings.json").write_text('{"rate": 0.02}')
    project.script(COMMON + source.replace("        assert step < 34\n", "").replace("0.111", "0.222"))
    out = project("resume", project.run_dir, check=0).out
    assert "state 0.02 0.222 0.02 0.222 {'main': 0.222} 5\ncalls 36\n" in out
    assert [step for step, _ in landings(project)] == [32]


def test_an_edit_to_a_file_of_settings_alone_stays_in_force(project):
    before = (
        "import json; settings = json.load(open('settings.json')); optimizer.param_groups[0].update(settings)"
    )
    source = plain(
        before,
        each_step="assert step < settings['bug']",
        each_epoch="optimizer.param_groups[0]['lr'] /= 2",
        after="print('rate', optimizer.param_groups[0]['lr'] * 256)",
    )
    (project.cwd / "settings.json").write_text('{"lr": 0.01, "bug": 34}')
    project.go(COMMON + source, "autosave.every=32", check=1)
    (project.cwd / "settings.json").write_text('{"lr": 0.02, "bug": 99}')
    assert "rate 0.02\n" in project("resume", project.run_dir, check=0).out
    assert landings(project) == [(32, "the command or the code has changed")]


def test_an_edit_that_computes_from_a_new_read_falls_back(project):
    def script(each_step, score):
        each_epoch = f"best = min(best, ({score}, epoch)); best_epoch = best[1]"
        return COMMON + plain("best = (9e9, 0)", each_step=each_step, each_epoch=each_epoch)

    project.go(script("assert step < 34", "loss.item()"), "autosave.every=32", check=1)
    project.script(script("", "loss.abs().item()"))
    assert (
        "numbers from tensors that it did not read before" in project("resume", project.run_dir, check=0).err
    )
    assert not landings(project)


def test_enums_and_combined_flags_are_put_back(project, strike):
    before = """import enum, re
class Seen(enum.Flag):
    ODD, EVEN = 1, 2
options, seen, last = re.I | re.M, Seen(0), []"""
    each_step = "seen |= Seen(1 + step % 2); last.append(Seen(untaped(model[0].weight) % 4))"
    assert strike(plain(before, each_step=each_step, after="model = [options, seen, last]"))
    assert landings(project) == [(15, None), (30, None)]


def test_the_tape_leaves_warnings_at_the_scripts_own_line(project):
    project.go(COMMON + plain(each_step="step == 3 and float(loss)"), "autosave.every=5")
    assert re.search(r"train.py:\d+: UserWarning: Converting a tensor", project.result.err)
