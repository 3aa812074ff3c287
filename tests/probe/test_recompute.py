"""`recompute` must hold fewer activations, and change no bit of the result, whatever the blocks do."""

import os
import textwrap

import pytest

# `BLOCK` is the body of the block's class. The answer has a hash of all state, and the most activations that
# were alive at the end of a forward pass, by weak references to their storage.
SCRIPT = """
import copy, hashlib, pickle, random
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0); random.seed(0)
notes, calls, own_generator, made = [], 0, torch.Generator().manual_seed(1), []

class Cache:
    def __init__(self):
        self.keys = []

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)
        self.count = 0
    def body(self, x):
        wide = torch.tanh(self.norm(self.up(x)))
        made.append(StorageWeakRef(wide.untyped_storage()))
        return self.down(F.dropout(wide, 0.2))
    def forward(self, x, cache=None):
        return x + self.body(x)

class Block(Base):
{block}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(8, 8), nn.ModuleList(Block() for _ in range(3))
    def forward(self, x):
        x, cache = self.stem(x).float(), Cache()
        for block in self.blocks:
            {call}
        return x.float().square().mean()

model = run = Net()
{setup}
optimizer, alive = torch.optim.AdamW(model.parameters(), 0.01), 0
for step in range(4):
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled={autocast}):
        loss = run(torch.randn(2100, 8))
    alive = max(alive, sum(not each.expired() for each in made))
    {backward}
    optimizer.step()
whole = lambda each: each.full_tensor() if hasattr(each, "full_tensor") else each
state = {{name: whole(each).tolist() for name, each in model.state_dict().items()}}
rest = len(notes), calls, model.blocks[0].count, len(made), random.random(), torch.rand(1).item()
answer([hashlib.sha1(repr((state, rest)).encode()).hexdigest(), alive])
{end}
"""


def script(block="pass", call="x = block(x, cache=cache)", backward="loss.backward()", **parts):
    block = textwrap.indent(textwrap.dedent(block).strip(), "    ")
    parts = {"setup": "", "end": "", "autocast": False, **parts}
    return SCRIPT.format(block=block, call=call, backward=backward, **parts)


SIDE_EFFECTS = """
    def forward(self, x, cache):
        global calls
        calls, self.count = calls + 1, self.count + 1
        notes.append(self.count)
        cache.keys.append(self.body(x.relu_()))
        noise = torch.rand(8, generator=own_generator) * random.random()
        return torch.stack(cache.keys).sin().mean(0) * noise / calls
"""
SHARD = """
from torch.distributed.fsdp import fully_shard
join()
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
for each in (*model.blocks, model):
    fully_shard(each, mesh=mesh)
"""
WRAP = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, wrap
join()
policy = wrap.ModuleWrapPolicy({Block})
model = run = FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)
"""
CURED = {
    "side effects": script(SIDE_EFFECTS, end="pickle.dumps(copy.deepcopy(model))"),
    "autocast, own hooks and a later change of the input": script(
        call="x += block(x)",
        setup="model.blocks[1].register_forward_hook(lambda _, x, y: notes.append(0) or y * 2)",
        autocast=True,
    ),
    "spectral norm, a second derivative, and eval() before the backward pass": script(
        setup="for each in model.blocks: nn.utils.spectral_norm(each.up)",
        backward="model.eval(); g, = torch.autograd.grad(loss, model.stem.weight, create_graph=True); "
        "(loss + g.square().sum()).backward(); model.train()",
    ),
    "DDP": script(setup="join(); run = nn.parallel.DistributedDataParallel(model)", end="meet()"),
    "FSDP1": script(setup=WRAP, end="meet()"),
    "FSDP2": script(setup=SHARD, end="meet()"),
}


def runnable(cases):
    """Older releases shard only on CUDA, and cannot compile these scripts."""
    is_other = "LAUNCHER_TEST_PYTHON" in os.environ
    return [name for name in cases if not (is_other and name in ("FSDP1", "FSDP2", "compiled"))]


@pytest.mark.parametrize("case", runnable(CURED))
def test_the_result_is_the_same_with_fewer_activations(probed, case):
    world = 2 if "meet()\n" in CURED[case] else None
    plain, remedied = probed(CURED[case], world), probed(CURED[case], world, recompute=True)
    assert remedied.answer[0] == plain.answer[0]
    assert remedied.answer[1] < 3 <= plain.answer[1]
    assert (remedied.names("applied"), remedied.names("unavailable")) == ({"recompute"}, set())


HOOKS = "for each in model.blocks: each.up.register_forward_hook(lambda *_: notes.append(0))"
LEFT_ALONE = {
    "hooks inside": script(setup=HOOKS),
    "are checkpointed": script(call="x = checkpoint(block, x, use_reentrant=False)"),
    "or are checkpointed": script(
        "def forward(self, x, cache): return checkpoint(self.body, x, use_reentrant=True)"
    ),
    "change their weights": script(
        "def forward(self, x, cache): self.up.bias.data += 1; return self.body(x)"
    ),
    "compiled": script(setup="run = torch.compile(model, backend='eager')"),
}


@pytest.mark.parametrize("reason", runnable(LEFT_ALONE))
def test_what_cannot_be_repeated_is_left_alone(probed, reason):
    plain, remedied = probed(LEFT_ALONE[reason]), probed(LEFT_ALONE[reason], recompute=True)
    assert remedied.answer == plain.answer and not remedied.names("applied")
    assert reason in remedied.events("unavailable")[0]["reason"]


def test_a_block_that_begins_to_change_a_large_buffer_is_left_alone_from_then_on(probed):
    source = script(
        "def forward(self, x, cache): self.count += 1; self.bank.data += self.count > 2; return self.body(x)",
        setup="for each in model.blocks: each.register_buffer('bank', torch.zeros(20000))",
    )
    assert probed(source, recompute=True).answer[0] == probed(source).answer[0]


def test_no_update_is_made_from_a_wrong_recomputation(probed):
    block = "def forward(self, x, cache): return self.body(x) * float(os.environ.get('GAIN', 1))"
    attempt = probed(
        script(block, backward="os.environ['GAIN'] = '2'; loss.backward()"), code=1, recompute=True
    )
    assert "another result" in attempt.events("unavailable")[0]["reason"] and attempt.beat().step == 0


def test_blocks_are_told_from_stages_twins_and_heads(probed):
    attempt = probed(
        """
        from _launcher.probe.model.blocks import find
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = nn.ModuleList(nn.Sequential(nn.Linear(2, 1), nn.ReLU()) for _ in range(2))
                self.wide = nn.Linear(8, 8)
            def forward(self): ...
        def stages():
            return nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(2)))
        twins = nn.Module()
        twins.teacher, twins.student = stages(), stages()
        flat = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
        answer([[type(each).__name__ for each in find(model)] for model in (twins, flat)])
        """
    )
    assert attempt.answer == [["Block"] * 8, []]
