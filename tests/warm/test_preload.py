"""From the cold ranks' notes to a preload."""

from launcher.warm.preload import Step, from_notes, stale_variable


def start(slot):
    env = {"RANK": str(slot), "LAUNCHER_ATTEMPT": "/run/attempts/001"}
    return {"kind": "start", "slot": slot, "env": env, "python": "python", "cwd": "/code"}


def library(slot, name, **changes):
    return {"kind": "library", "slot": slot, "name": name, "changes": changes, "path": ["/code"]}


def test_only_what_every_rank_imports_is_preloaded_each_in_its_own_environment():
    notes = [
        start(0),
        library(0, "torch", CUDA_VISIBLE_DEVICES="0"),
        library(0, "pandas"),
        start(1),
        library(1, "torch", CUDA_VISIBLE_DEVICES="1"),
    ]
    preload = from_notes(notes, 2)
    assert preload.steps[:-1] == [
        Step("torch", [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}], ["/code"])
    ]
    assert preload.envs == [{"RANK": "0"}, {"RANK": "1"}]


def test_nothing_is_preloaded_unless_every_rank_reached_torch():
    assert from_notes([start(0), start(1), library(0, "torch"), library(1, "numpy")], 2) is None
    assert from_notes([start(0), library(0, "torch")], 2) is None


def test_which_changes_of_the_environment_matter():
    assert stale_variable({"MASTER_PORT": "1"}, {"MASTER_PORT": "2"}) is None
    assert stale_variable({"MASTER_PORT": "1"}, {"MASTER_PORT": "2"}, {"MASTER_PORT"}) == "MASTER_PORT"
    assert stale_variable({"TORCH_LOGS": "all"}, {}) == "TORCH_LOGS"
