"""torch.compile, Lightning, transformers' Trainer and accelerate, with no recipe."""

import os

import pytest

needs_our_environment = pytest.mark.skipif(
    "LAUNCHER_TEST_PYTHON" in os.environ, reason="the other interpreter need have nothing but torch"
)


def test_torch_compile_sees_nothing_of_the_probe(probed):
    attempt = probed(
        """
        graphs, w = [], nn.Parameter(torch.zeros(1, 1))
        optimizer = torch.optim.SGD([w], lr=1.0)
        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph

        @torch.compile(backend=backend, fullgraph=True)
        def forward(x):
            with torch.autocast("cpu"):
                y = x @ w
            return y

        @torch.compile(backend=backend)
        def update(loss):
            loss.backward()
            optimizer.step()

        for _ in range(6):
            optimizer.zero_grad()
            y = forward(torch.ones(1, 1))
            update(y.sum())
        answer([w.item(), str(y.dtype), [g for g in graphs if "aminmax" in g or "clone" in g]])
        """,
        lr_scale=0.5,
        fp32=True,
    )
    assert attempt.answer == [-3, "torch.float32", []]
    assert attempt.beat().step == len(attempt.losses) == 6
    assert "_launcher" not in attempt.stderr and "launcher/probe" not in attempt.stderr


@needs_our_environment
def test_lightning(probed):
    attempt = probed(
        """
        import lightning, signal
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.w = nn.Parameter(torch.zeros(1, 1))
            def training_step(self, batch, index):
                y = torch.ones(1, 1) @ self.w
                answer([self.w.item(), str(y.dtype), SLURMEnvironment().auto_requeue])
                if index == 4:
                    os.kill(os.getpid(), signal.SIGTERM)
                return y.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=1.0)

        trainer = lightning.Trainer(max_epochs=2, precision="bf16-mixed", accelerator="cpu", barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(range(10)))
        """,
        lr_scale=0.25,
        fp32=True,
    )
    assert attempt.answer == [-1, "torch.float32", False]
    assert (attempt.beat().step, attempt.beat().total) == (5, 20)
    assert [event["number"] for event in attempt.events("signal")] == [15]  # and yet it has exited 0


@needs_our_environment
def test_transformers_trainer_on_accelerate(probed):
    attempt = probed(
        """
        from transformers import Trainer, TrainingArguments

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.w = nn.Parameter(torch.zeros(1, 1))
            def forward(self, x):
                y = x @ self.w
                if y.isfinite():
                    answer([self.w.item(), str(y.dtype)])
                return {"loss": y.sum() * (float("nan") if self.w <= -1 else 1)}

        arguments = TrainingArguments(
            "out", max_steps=50, optim="sgd", learning_rate=1.0, lr_scheduler_type="constant",
            per_device_train_batch_size=1, max_grad_norm=0, bf16=True, use_cpu=True, save_strategy="no",
        )
        Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(1)}] * 50).train()
        """,
        code=1,
        lr_scale=0.25,
        fp32=True,
    )
    assert attempt.answer == [-1, "torch.float32"]
    assert attempt.names("applied") == {"lr_scale", "fp32"}
    assert [event["step"] for event in attempt.events("nonfinite")] == [7]
    assert attempt.beat().total == 50


@needs_our_environment
def test_transformers_trainer_makes_the_same_update_with_less_memory(probed):
    attempt = probed(
        """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=2, n_head=1, **rates))
        rows = torch.randint(8, (4, 6))
        labels = rows.index_fill(1, torch.tensor(0), -100)  # nothing predicts the first token
        start = {name: each.clone() for name, each in model.named_parameters()}
        # `torch.func` gets no recomputation.
        loss = lambda weights: torch.func.functional_call(model, weights, rows, {"labels": labels}).loss
        gradients, sizes = torch.func.grad(loss)(start), []
        model.lm_head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        arguments = TrainingArguments(
            "out", max_steps=1, optim="sgd", learning_rate=1.0, per_device_train_batch_size=4,
            max_grad_norm=0, use_cpu=True, save_strategy="no", use_cache=True,
        )
        samples = [{"input_ids": row, "labels": label} for row, label in zip(rows, labels)]
        Trainer(model, arguments, train_dataset=samples).train()
        errors = [start[name] - gradients[name] - each for name, each in model.named_parameters()]
        answer([sizes, max(each.abs().max().item() for each in errors)])
        """,
        recompute=True,
        micro_batch=0.5,
    )
    assert attempt.answer == [[2, 2], pytest.approx(0, abs=1e-5)]
    assert (attempt.names("applied"), attempt.events("doubt")) == ({"recompute", "micro_batch"}, [])


def ended_at(attempt):
    """The last step and the total, as the verdict gets them. A total of 0 is none to fall short of."""
    (event,) = attempt.events("exit")
    return event["step"], event["total"]


@needs_our_environment
@pytest.mark.parametrize(
    ("stopping", "expected"), [("EarlyStopping('score', patience=1)", 0), ("Quit()", 40)]
)
def test_lightnings_early_stopping_is_not_far_short(probed, stopping, expected):
    attempt = probed(
        f"""
        import lightning
        from lightning.pytorch.callbacks import EarlyStopping

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.w = weight()
            def training_step(self, batch, index):
                self.log("score", 1.0)
                return self.w.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=1.0)
        class Quit(lightning.Callback):
            def on_train_epoch_end(self, trainer, model):
                trainer.should_stop = trainer.current_epoch == 1

        trainer = lightning.Trainer(max_epochs=20, accelerator="cpu", callbacks={stopping}, logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(range(2)))
        """
    )
    assert ended_at(attempt) == (4, expected)


@needs_our_environment
@pytest.mark.parametrize(("stopping", "expected"), [("EarlyStoppingCallback(1)", 0), ("Quit()", 40)])
def test_transformers_early_stopping_is_not_far_short(probed, stopping, expected):
    attempt = probed(
        f"""
        from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.w = weight()
            def forward(self, labels):
                return {{"loss": self.w.sum() * 0 + 1}}
        class Quit(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop = state.global_step == 4

        arguments = TrainingArguments(
            "out", max_steps=40, use_cpu=True, eval_strategy="steps", eval_steps=2, save_strategy="no",
            metric_for_best_model="loss",
        )
        data = [{{"labels": 1}}] * 8
        Trainer(Model(), arguments, train_dataset=data, eval_dataset=data, callbacks=[{stopping}]).train()
        """
    )
    assert ended_at(attempt) == (4, expected)
