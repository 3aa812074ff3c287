"""Training loops of many shapes, none of which can resume. Each ends by printing `result DIGEST`.

`fault()` kills the process once at each of the optimizer steps that KILLS lists.
"""

COMMON = """
import collections, copy, hashlib, itertools, random, time
import numpy as np
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, IterableDataset

def data(count=44):
    inputs = torch.randn(count, 4)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())

def network():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 1))

def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    fault()

_counter = itertools.count(1)
def fault():
    step = next(_counter)
    if str(step) in os.environ.get("KILLS", "").split() and once(f"kill-{step}"):
        die()

def untaped(tensor):
    # A number that depends on the tensor, and that the tape does not see.
    return int(hashlib.sha1(bytes(tensor.detach().clone().untyped_storage())).hexdigest(), 16) % 997

def result(*things):
    plain = lambda x: x.state_dict() if isinstance(x, nn.Module) else x
    texts = [{k: v.tolist() for k, v in x.items()} if isinstance(x, dict) else x for x in map(plain, things)]
    print("result", hashlib.sha1(repr(texts).encode()).hexdigest())

if not os.environ.get("UNSEEDED"):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
"""

EXACT = {
    "epochs, with an EMA, a plateau schedule, the best weights and early stopping": """
        def train_one_epoch(model, loader, optimizer, ema):
            for x, y in loader:
                update(optimizer, (model(x) - y).square().mean())
                for name, value in model.named_parameters():
                    ema[name].data.lerp_(value.data, 0.1)
        model, held_out = network(), DataLoader(data(10), 4)
        loader = DataLoader(data(), 8, shuffle=True, num_workers=2)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.8)
        ema = {name: value.detach().clone() for name, value in model.named_parameters()}
        best, best_model, bad, history = 9e9, None, 0, []
        for epoch in range(10):
            train_one_epoch(model.train(), loader, optimizer, ema)
            with torch.no_grad():
                score = sum((model.eval()(x) - y).abs().sum() for x, y in held_out)
            plateau.step(score)
            history.append(f"{score:.5f}")
            if score < best:
                best, best_model, bad = float(score), copy.deepcopy(model), 0
            elif (bad := bad + 1) > 5:
                break
        result(model, ema, best_model, history)
    """,
    "an endless iterator that is fetched ahead, with accumulation and clipping": """
        def ahead(loader):
            while True:
                batches = iter(loader)
                coming = next(batches)
                for batch in batches:
                    yield coming
                    coming = [batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]]
                yield coming
        model, batches = network(), ahead(DataLoader(data(200), 8, shuffle=True))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 30))
        for step in range(45):
            for _ in range(3):
                x, y = next(batches)
                ((model(x) - y).square().mean() / 3).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
            optimizer.step(), optimizer.zero_grad(), warm_up.step(), fault()
        result(model, norm)
    """,
    "its own batches, from an order that no variable holds": """
        model, (inputs, targets) = network(), data(100_000).tensors
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        for epoch in range(3):
            for chosen in torch.randperm(120).split(8):
                window = inputs[torch.randint(100, ()) :][:8]
                update(optimizer, (model(inputs[chosen] + 0.1 * window) - targets[chosen]).square().mean())
        result(model, inputs.sum().item())
    """,
    "a cycle that keeps its batches": """
        model, batches = network(), itertools.cycle(DataLoader(data(240), 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for x, y in itertools.islice(batches, 70):
            update(optimizer, (model(x) - y).square().mean())
        result(model)
    """,
    "an iterable data set": """
        class Stream(IterableDataset):
            def __iter__(self):
                source = np.random.default_rng(3)
                return (torch.tensor(source.normal(size=4), dtype=torch.float32) for _ in range(360))
        model = network()
        optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
        for x in DataLoader(Stream(), 8):
            update(optimizer, (model(x) - x[:, :1]).square().mean())
        result(model)
    """,
    "a GAN with a gradient penalty, whose generator steps every third time": """
        generator, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        first, second = (torch.optim.Adam(each.parameters(), 0.01) for each in (critic, generator))
        for step in range(45):
            fake, real = generator(torch.randn(8, 2)), torch.randn(8, 4, requires_grad=True)
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            update(first, critic(fake.detach()).mean() - critic(real).mean() + slope.square().mean())
            if step % 3 == 0:
                second.zero_grad(), (-critic(fake).mean()).backward(), second.step()
        result(generator, critic)
    """,
    "a loss scaler that skips steps": """
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=4)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for epoch in range(8):
            for x, y in DataLoader(data(), 8, shuffle=True):
                with torch.autocast("cpu", torch.float16):
                    loss = (model(x).float() - y).square().mean()
                optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.unscale_(optimizer)
                scaler.step(optimizer), scaler.update(), fault()
        result(model, scaler.get_scale())
    """,
    "a simulator, a replay buffer and a target network": """
        Transition = collections.namedtuple("Transition", "state action reward")
        class World:
            def __init__(self):
                self.state, self.noise = np.ones(2000, "f4"), np.random.default_rng(1)
            def step(self, push):
                self.state = np.tanh(self.state + push.mean() + self.noise.normal(size=2000).astype("f4"))
                return float(self.state.mean())
        policy, world, memory = nn.Linear(2000, 5000), World(), collections.deque(maxlen=20)
        target, optimizer = copy.deepcopy(policy), torch.optim.SGD(policy.parameters(), 1e-3)
        for step in range(45):
            state = torch.tensor(world.state)
            push = policy(state).detach()
            memory.append(Transition(state, push.argmax().item(), world.step(push.numpy())))
            state, action, reward = random.choice(memory)
            update(optimizer, (policy(state)[action] - reward - target(state).max().detach()).square())
            if step % 10 == 0:
                target.load_state_dict(policy.state_dict())
        result(policy.bias.tolist(), target.bias.tolist(), world.state.tolist())
    """,
    "a recurrent state, and a helper that reads tensors inside the model and outside": """
        def largest(tensor):
            return int(tensor.argmax())
        class Cell(nn.GRUCell):
            def forward(self, x, hidden):
                return super().forward(x, hidden).roll(largest(x) % 2, 1)
        def main():
            cell, hidden, picks = Cell(4, 6), torch.zeros(2, 6), iter(range(10**6))
            optimizer = torch.optim.Adam(cell.parameters(), 0.01)
            for step in range(45):
                hidden = cell(torch.randn(2, 4), hidden.detach())
                picked = next(itertools.islice(picks, largest(hidden), None))
                update(optimizer, (hidden - picked % 2).square().mean())
            result(cell, picked)
        main()
    """,
    "state on parameters, in a default argument, in a buffer of bytes and behind TorchScript": """
        import io
        def average(value, sums=[]):
            sums.append(untaped(value))
            return sum(sums)
        model, best = torch.jit.script(network()), io.BytesIO()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step, (x, y) in enumerate(DataLoader(data(360), 8)):
            update(optimizer, loss := (model(x) - y).square().mean())
            for weight in optimizer.param_groups[0]["params"]:
                weight.ema = 0.9 * getattr(weight, "ema", 0) + 0.1 * weight.detach()
            total = average(loss)
            if step == 9:
                torch.save(model.state_dict(), best)
        result(model, torch.load(io.BytesIO(best.getvalue())), weight.ema.tolist(), total)
    """,
    "a hook that collects activations": """
        model, taken = network(), {}
        model[2].register_forward_hook(lambda module, inputs, output: taken.update(hidden=output))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for x, y in DataLoader(data(360), 8):
            update(optimizer, (model(x) - y).square().mean() + 0.1 * taken.pop("hidden").mean())
        result(model)
    """,
    "three folds": """
        scores = []
        for fold in range(3):
            model = network()
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            for epoch in range(3):
                for x, y in DataLoader(data(), 8, shuffle=True):
                    update(optimizer, loss := (model(x) - y).square().mean())
            scores.append(loss.item())
        result(model, scores)
    """,
}

PLAIN = """
model, loader = network(), DataLoader(data(), 8, shuffle=True)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
{before}
step = 0
for epoch in range({first_epoch}, 8):
    for x, y in loader:
        loss = (model(x) - y).square().mean()
        {loss}
        update(optimizer, loss)
        step += 1
        {each_step}
    {each_epoch}
{after}
result(model)
"""


def plain(before="", loss="", each_step="", each_epoch="", after="", first_epoch=0):
    """48 steps in 8 epochs, with these lines put in."""
    return PLAIN.format(**locals())
