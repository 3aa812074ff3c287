"""After a restart, TensorBoard's own loader finds one curve, and what was taken out is kept."""

import os

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from launcher.shared.metric_files import is_renumbered

# One tag counts samples and the other epochs. Neither counts optimizer steps.
SCRIPT = """
    from torch.utils.tensorboard import SummaryWriter
    job = Job().resume("out/last.pt")
    writer = SummaryWriter({folder})
    for step in job.run(40, every=1):
        writer.add_scalar("weight", job.model.weight.sum(), step * 32)
        if step % 5 == 0:
            writer.add_scalar("epoch", step, step // 5)
        writer.flush()
        if step % 10 == 0 and {saves}:
            torch.save(job.state(), "out/last.pt")
    writer.close()
"""
NEW_FOLDER = "f'logs/version_{len(glob.glob(\"logs/*\"))}'"
WHOLE = {"weight": [32 * step for step in range(1, 41)], "epoch": [*range(1, 9)]}


def curves(folder):
    loader = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    return {
        run: {tag: [event.step for event in loader.Tensors(run, tag)] for tag in content["tensors"]}
        for run, content in loader.Runs().items()
    }


def kept_steps(project):
    [aside] = project.run_dir.glob("kept/aside/tensorboard-*")
    values = [(each.summary.value, each.step) for each in LegacyEventFileLoader(str(aside)).Load()]
    return [step // 32 for value, step in values if value and value[0].tag == "weight"]


def test_a_rollback_into_a_new_folder(project):
    project.go(SCRIPT.format(folder=NEW_FOLDER, saves=True), faults="nan@27")
    assert project.origins == [None, 20]
    assert curves(project.cwd) == {"logs/version_1": WHOLE}  # the run's folder is in there too
    assert kept_steps(project)[:6] == [*range(21, 27)]
    page = (project.run_dir / "report.html").read_text()
    assert "kept/aside/tensorboard-001-21" in page and "logs/version_0/events" in page


def test_a_fast_forward_in_the_same_folder(project):
    project.go(SCRIPT.format(folder="'logs'", saves=False), "autosave.every=8", faults="kill@22")
    assert project.origins == [None, 16]
    assert curves(project.cwd) == {"logs": WHOLE} and kept_steps(project) == [*range(17, 22)]


def test_a_second_launch_that_starts_over_leaves_the_first_ones_curve(project):
    script = SCRIPT.format(folder=NEW_FOLDER, saves=False)
    project.go(script, "autosave.every=never", faults="bug@33", check=1)
    before = {path: path.read_bytes() for path in project.cwd.glob("logs/*/*")}
    project.go(script, "autosave.every=never")
    assert before and all(path.read_bytes() == content for path, content in before.items())
    assert not os.path.exists(project.run_dir / "kept" / "aside")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("/logs/version_0", "/logs/version_1", True),
        ("/runs/Jan02_15-30_node1/train", "/runs/Jan02_15-41_node2/train", True),
        ("/runs/1/train", "/runs/2/val", False),
        ("/logs/train", "/logs/val", False),
        ("/logs/1", "/logs/2/more", False),
    ],
)
def test_which_folder_takes_the_place_of_which(old, new, expected):
    assert is_renumbered(old, new) is expected
