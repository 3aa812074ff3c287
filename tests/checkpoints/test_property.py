"""For any layout and faults: no foreign or finished file changes, and a retry loop does no better."""

import hashlib
import itertools
import json
import os
import re

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

STEPS = 70
SCRIPT = """
    import hashlib
    layout, name = json.loads(os.environ["LAYOUT"]), os.environ["NAME"]

    def path_of(stage, step):
        return Path("out", layout["name"].format(run=name, stage=stage, step=f"{step:03d}"))

    def save(job):
        path = path_of(job.name, job.step)
        path.parent.mkdir(exist_ok=True)
        counter = path.with_suffix(".json")
        fault = f"{job.name}:torn@{job.step}"
        is_due = fault in os.environ["FAULTS"].split() and once(fault)
        state = job.state(more=Fatal() if is_due else None)
        layout["sidecar"] == "before" and counter.write_text(str(job.step))
        if layout["writer"] == "rename":
            torch.save(state, f"out/{name}.tmp")
            os.replace(f"out/{name}.tmp", path)
        elif layout["writer"] == "pickle":
            with open(path, "wb") as file:
                pickle.dump(state, file)
        else:
            torch.save(state, path if layout["writer"] == "path" else open(path, "wb"))
        layout["sidecar"] == "after" and counter.write_text(str(job.step))
        if layout["ema"]:
            ema = {key: value * 0.5 for key, value in job.model.state_dict().items()}
            torch.save(ema, path.with_name(f"ema-{path.stem}.bin"))
        old = path_of(job.name, job.step - 10 * layout["keep"])
        if old != path and old.exists():
            shutil.rmtree(old.parent) if old.parent != path.parent else old.unlink()

    def load(job):
        pattern = layout["name"].format(run=name, stage=job.name, step="*").partition("/")
        found = sorted(Path("out").glob(pattern[0]))
        path = handed if layout["handed"] else found and found[-1] / pattern[2]
        if path:
            job.restore(pickle.load(open(path, "rb")) if layout["writer"] == "pickle" else torch.load(path))
            if layout["sidecar"]:
                job.step = int(Path(path).with_suffix(".json").read_text())

    def note(pattern):
        for path in filter(Path.is_file, Path("out").rglob("*")):
            if pattern in str(path):
                print("file", path, hashlib.sha256(path.read_bytes()).hexdigest())

    for stage in layout["stages"]:
        if os.path.exists(f"{name}-{stage}.done"):
            continue
        job = Job(stage, seed=hash((ord(stage), len(name))) % 1000)
        load(job)
        for step in job.run(int(os.environ["STEPS"])):
            save(job)
            # Another run, without the launcher, comes by in the meantime.
            if step == 20 and name == "ours" and layout["neighbour"] and once("neighbour"):
                os.system("env -u LAUNCHER_ATTEMPT NAME=other FAULTS= STEPS=90 $SELF > other.log")
        print("finite", bool(job.model.bias.isfinite().all()))
        note(f"{name}_{stage}_")
        open(f"{name}-{stage}.done", "w").close()
"""
NAMES = [
    "{run}_{stage}_last.pt",
    "{run}_{stage}_{step}.pt",
    "{run}_{stage}_{step}/model.pt",
    "{run}_{stage}_best/a.pt",
]

layouts = st.fixed_dictionaries(
    {
        "name": st.sampled_from(NAMES),
        "writer": st.sampled_from(["path", "file", "rename", "pickle"]),
        "keep": st.sampled_from([1, 2, 100]),
        "sidecar": st.sampled_from([None, "before", "after"]),
        "ema": st.booleans(),
        "stages": st.sampled_from(["a", "a", "ab"]),
        "handed": st.booleans(),
        "neighbour": st.booleans(),
    }
)
faults = st.lists(
    st.builds("{}:{}@{}".format, st.sampled_from("aab"), st.just("kill"), st.integers(1, STEPS))
    | st.builds("{}:torn@{}0".format, st.sampled_from("aab"), st.integers(1, STEPS // 10)),
    max_size=3,
    unique=True,
)
divergences = st.none() | st.builds(
    "{}:{}@{}".format, st.sampled_from("aab"), st.sampled_from(["nan", "climb"]), st.integers(5, STEPS - 35)
)
NUMBERS = itertools.count()


def retry_loop(project, faults):
    """The step at which each start begins."""
    output = ""
    for _ in range(6):
        result = project.bare(SCRIPT, faults=faults)
        output += result.stdout
        if result.returncode == 0:
            return re.findall(r"^start (\w)(\d+)", output, re.MULTILINE)
    return None


@settings(
    max_examples=int(os.environ.get("LAUNCHER_TEST_EXAMPLES", 40)),
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(layout=layouts, faults=faults, divergence=divergences)
def test_any_layout_under_any_faults(make_project, layout, faults, divergence):
    project, bare = (make_project(f"{kind}-{next(NUMBERS)}") for kind in ("launched", "bare"))
    for each in (project, bare):
        itself = " ".join(map(str, each.script(SCRIPT)))
        each.env |= {"LAYOUT": json.dumps(layout), "NAME": "ours", "STEPS": str(STEPS), "SELF": itself}
    struck = " ".join([*faults, divergence or ""])
    project.go(SCRIPT, *[project.HANDED] * layout["handed"], faults=struck)

    assert project.said("end") == [f"{stage}{STEPS} after {STEPS} updates" for stage in layout["stages"]]
    assert set(project.said("finite")) == {"True"}
    log = project.cwd / "other.log"
    files = project.said("file") + re.findall(
        "^file (.*)", log.read_text() if log.exists() else "", re.MULTILINE
    )
    for path, digest in map(str.split, files):
        assert hashlib.sha256((project.cwd / path).read_bytes()).hexdigest() == digest, path
    if not any("torn" in fault for fault in faults) and not divergence:
        assert project.moved == []
    if not divergence and (starts := retry_loop(bare, struck)):
        ours = dict(re.findall(r"^start (\w)(\d+)", project.result.out, re.MULTILINE))
        # A retry loop may take a counter that has run ahead of its weights for progress.
        slack = 10 * (layout["sidecar"] == "before" and "torn" in struck)
        assert all(int(ours[stage]) + slack >= int(step) for stage, step in dict(starts).items())
