"""Two real gloo ranks, and whether their events show that the weights came apart."""

import pytest

from launcher.shared import jsonlines
from launcher.shared.events import decode_all
from launcher.supervisor.cross_rank import differing_ranks

SCRIPT = """
    def main():
        rank = join()
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        model = nn.parallel.DistributedDataParallel(plain) if {wraps} else plain
        optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        torch.manual_seed(rank)
        for step in range(1, 15):
            optimizer.zero_grad()
            (plain if {bypasses} else model)(torch.randn(8, 4)).square().mean().backward()
            for parameter in plain.parameters() if {reduces} else ():
                dist.all_reduce(parameter.grad)
            {skips} or optimizer.step()
        {after}
        meet()
    main()
"""
AVERAGE = "[dist.all_reduce(p.data) for p in plain.parameters()]"
LOAD_BEST = "rank or plain.load_state_dict({k: v * 0 for k, v in plain.state_dict().items()})"


@pytest.mark.parametrize(
    ("changes", "differ"),
    [
        ({}, False),
        ({"bypasses": True}, True),
        ({"skips": "(rank, step) == (1, 12)"}, True),
        ({"wraps": False}, True),
        ({"wraps": False, "reduces": True}, False),
        ({"bypasses": True, "after": AVERAGE}, False),
        ({"after": LOAD_BEST}, False),
    ],
    ids=["DDP", "past DDP", "a late slip", "no DDP", "by hand", "averaged at the end", "one loads its best"],
)
def test_replicas(probed, changes, differ):
    plain = {"wraps": True, "bypasses": False, "reduces": False, "skips": False, "after": ""}
    attempt = probed(SCRIPT.format(**plain | changes), world=2)
    events = decode_all(
        line for rank in range(2) for line in jsonlines.read(attempt.folder.rank(rank, "events"))
    )
    assert differing_ranks(events) == ((0, 1) if differ else None)
