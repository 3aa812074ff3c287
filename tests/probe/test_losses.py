"""Where the loss comes from, and that reading it never waits for the device."""

import os

import pytest

from launcher.shared.loss_curve import read_losses


def test_steps_and_losses_through_autograd_backward(probed):
    attempt = probed(
        """
        from torch.autograd import backward
        w = weight()
        optimizer = torch.optim.SGD([w], 1.0)
        for call in (backward, torch.autograd.backward, lambda loss: backward(tensors=[loss / 2, loss / 2])):
            optimizer.zero_grad(), call(w.sum() + 5), optimizer.step()
        """
    )
    assert attempt.losses == [(1, 5), (2, 4), (3, 3)]


@pytest.mark.skipif("LAUNCHER_TEST_PYTHON" in os.environ, reason="older releases have no pipelines")
def test_a_pipeline_has_its_loss_on_the_last_rank(probed):
    attempt = probed(
        """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        rank, part = join(), nn.Linear(2, 2)
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        optimizer, totals = torch.optim.SGD(part.parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            losses = []
            schedule.step(target=torch.ones(4, 2), losses=losses) if rank else schedule.step(torch.ones(4, 2))
            optimizer.step()
            totals.append(float(sum(losses)))
        rank and answer(totals)
        meet()
        """,
        world=2,
    )
    assert [loss for _, loss in read_losses(attempt.folder.curve)] == pytest.approx(attempt.answer)


def test_no_step_waits_for_a_loss_with_a_stand_in_for_cuda(probed):
    """The stand-in is a device that lags ten steps behind the host. It counts each wait for it."""
    attempt = probed(
        """
        from _launcher.probe.model import losses, tensors

        now, waits = 0, []
        class Event:
            def record(self, stream): self.due = now + 10
            def query(self): return now >= self.due
            def synchronize(self): waits.append(now)
        class OnDevice:
            is_cuda, device = True, "cuda"
            def __init__(self, tensor): self.tensor = tensor
            def to(self, device, non_blocking=False):
                non_blocking or waits.append(now)
                return self.tensor.clone()
        torch.cuda.Event, torch.cuda.current_stream = Event, lambda device: None
        losses.Reading = lambda tensor: tensors.Reading(OnDevice(tensor))

        optimizer = torch.optim.SGD([weight()], 1.0)
        for now in range(1, 101):
            train(optimizer)
        answer(waits)
        """
    )
    assert attempt.answer == []
    assert attempt.losses == [(step, 1 - step) for step in range(1, 101)]
