"""The remedy `skip_bad_samples` inside a rank: what stands in for a sample, and where nothing may."""

import textwrap

import pytest
from probe.bench import Attempt

DATA = """
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler
class Numbers(Dataset):
    def __init__(self, *bad, error=OSError):
        self.bad, self.error, self.samples = bad, error, [(f"{n}.png", 0) for n in range(20)]
    def __len__(self):
        return 20
    def __getitem__(self, index):
        if index in self.bad:
            raise self.error("image file is truncated")
        return torch.tensor([float(index)])
class Batched(Numbers):
    def __getitems__(self, indexes):
        return torch.stack([Numbers.__getitem__(self, index) for index in indexes])
model, seen = nn.Linear(1, 1), []
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
def fit(loader):
    for x in loader:
        seen.extend(x.int().flatten().tolist())
        model(x).sum().backward()
        optimizer.step()
    answer(seen)
"""


def run(probed, source, code=0):
    attempt = probed(DATA + textwrap.dedent(source), code=None, skip_bad_samples=True)
    assert attempt.codes == [code], attempt.stderr
    assert not [event for event in attempt.events("warning") if "traceback" in event]
    return attempt


def skipped(attempt):
    return [(each["sample"]["index"], each["sample"]["file"]) for each in attempt.events("sample_skipped")]


@pytest.mark.parametrize(
    ("loader", "stand_ins"),
    [
        ("Numbers(0, 13), 4", {0: 1, 13: 12}),
        ("Batched(0, 13), 4, num_workers=2, collate_fn=torch.clone", {0: 1, 13: 12}),
        ("Numbers(0, 13), None", {0: 1, 13: 14}),
    ],
    ids=["in the rank", "batched, in workers", "with no batches"],
)
def test_a_neighbour_stands_in(probed, loader, stand_ins):
    attempt = run(probed, f"fit(DataLoader({loader}))")
    assert attempt.answer == [stand_ins.get(index, index) for index in range(20)]
    assert skipped(attempt) == [(0, "0.png"), (13, "13.png")]


def test_a_spawned_worker_skips_too(tmp_path):
    loader = "DataLoader(Numbers(9), 4, num_workers=1, multiprocessing_context='spawn')"
    main = f"if __name__ == '__main__': fit({loader})"
    attempt = Attempt(tmp_path, DATA + main, {"skip_bad_samples": True}).run()
    assert (attempt.codes, skipped(attempt)) == ([0], [(9, "9.png")]), attempt.stderr


@pytest.mark.parametrize(
    "source",
    [
        "fit(DataLoader(Numbers(9, error=KeyError), 4))",
        "fit(DataLoader(Numbers(9, error=lambda text: OSError(5, text)), 4))",
        "fit(DataLoader(Numbers(9), 1, sampler=SubsetRandomSampler(range(10))))",
        "with torch.no_grad(): list(DataLoader(Numbers(1), 4))",
        "for x in DataLoader(Numbers(9), 4): model.eval()(x).sum().backward()",
        "cache = list(DataLoader(Numbers(1), 4))",
        "fixed = next(iter(DataLoader(Numbers(1), 4))); fit(DataLoader(Numbers(), 4))",
        """
        held_out = iter(DataLoader(Numbers(9), 4))
        for x in DataLoader(Numbers(), 4):
            fit([x])
            batch = next(held_out)
            with torch.no_grad():
                model(batch)
        """,
    ],
    ids=[
        "a bug",
        "the storage",
        "a split",
        "no_grad",
        "an attack",
        "a cache",
        "a fixed batch",
        "between steps",
    ],
)
def test_any_other_error_is_raised(probed, source):
    attempt = run(probed, source, code=1)
    assert skipped(attempt) == [] and "image file is truncated" in attempt.events("exception")[-1]["message"]


def test_looking_for_the_sample_draws_no_random_number(probed):
    source = """
        class Noisy(Numbers):
            own = None
            def __getitem__(self, index):
                return super().__getitem__(index) + torch.rand(1) + torch.rand(1, generator=self.own)
        def draws(read):
            torch.manual_seed(0)
            data = Noisy(2)
            data.own = torch.Generator().manual_seed(0)
            batches = iter(DataLoader(data, 4))
            try:
                read(batches, data)
            except OSError:
                return data[0].item()
        answer([draws(lambda batches, _: next(batches)), draws(lambda _, data: [data[i] for i in range(4)])])
    """
    attempt = probed(DATA + textwrap.dedent(source))
    assert attempt.answer[0] == attempt.answer[1] is not None
