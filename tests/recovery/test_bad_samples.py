"""A training sample that cannot be read is named, and skipped up to a cap. No other is ever skipped."""

import pytest

DATA = """
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
class Files(Dataset):
    def __init__(self, name, bad=()):
        self.name = name
        for index in range(40):
            with open(f"out/{name}{index}.pt", "wb") as file:
                torch.save(torch.full((4,), index / 40), file)
                file.truncate(100 if index in bad else None)
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return torch.load(f"out/{self.name}{index}.pt")
job = Job()
def train(loader):
    for x in loader:
        job.optimizer.zero_grad()
        job.model(x).square().mean().backward()
        job.optimizer.step()
"""


def skipped(project):
    return [(each["index"], each["file"]) for each in project.status()["skipped_samples"]]


def test_a_file_is_named_through_wrappers_and_skipped_in_every_epoch(project):
    source = """
data = Subset(ConcatDataset([Files("a"), Files("b", bad=[7])]), range(20, 60))
for epoch in range(2):
    train(DataLoader(data, batch_size=4))
"""
    result = project.go(DATA + source)
    status, named = project.status(), "sample 7 of Files (out/b7.pt)"
    assert (project.classes(), status["step"], skipped(project)) == (
        ["data_error", None],
        20,
        [(7, "out/b7.pt")],
    )
    assert status["attempts"][0]["sample"]["loader_index"] == 27
    assert f"Cannot read {named}, index 27 for the loader." in result.err
    assert f"Changed:    1 unreadable sample skipped: {named}." in result.err
    assert named in (project.run_dir / "report.html").read_text()


def test_past_the_cap_the_run_stops_and_names_them(project):
    result = project.go(DATA + 'train(DataLoader(Files("a", bad=range(9, 40, 5)), batch_size=4))', check=1)
    assert project.classes() == ["data_error", "data_error"]
    advice = project.run().last.diagnosis.advice
    assert "the cap is 4" in advice and all(f"out/a{index}.pt" in advice for index in (9, 14, 19, 24, 29))
    assert advice in result.err


@pytest.mark.parametrize(
    ("source", "sample"),
    [
        ('train(DataLoader(Files("a"), 4))\nfor x in DataLoader(Files("v", bad=[30]), 4): job.model(x)', 30),
        ('train(DataLoader(Files("a", bad=range(40)), 4))', 0),
    ],
    ids=["in an evaluation", "every sample"],
)
def test_a_sample_that_must_not_be_skipped_is_only_named(project, source, sample):
    project.go(DATA + source, check=1)
    assert [(each["sample"]["index"], each["remedies"]) for each in project.status()["attempts"]] == [
        (sample, [])
    ] * 2
