"""Gradients that cross the verbs by themselves, and verbs inside compiled functions."""

import copy
import logging
import warnings
import weakref

import pytest
import stagewire
import torch
from harness import LARGE
from stagewire import _autograd
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, batch):
        hidden = batch["hidden"]
        if len(hidden) % 2:
            hidden = hidden + batch["side"]
        return {"hidden": self.main(hidden.relu_()), "side": self.side(hidden), "ids": batch["ids"]}


def batch_of(number, device):
    torch.manual_seed(number)
    hidden, side = torch.randn(2, LARGE // 4 if number == 1 else number + 1, 4).double().to(device)
    return {"hidden": hidden.clone(), "side": side, "ids": torch.arange(2, device=device)}


@pytest.mark.parametrize("order", ["1F1B", "reversed"])
def test_a_written_schedule_gives_one_processs_gradients(device, order):
    @device.ranks(3, environment=device.budget(2))
    def _(me):
        (stage,) = stagewire.Pipeline(autograd=True).stages
        torch.manual_seed(0)
        whole = nn.Sequential(Part(), Part(), Part()).to(me.device, torch.float64)
        part, losses, count = copy.deepcopy(whole[me.rank]), [], 5
        ahead = 2 - me.rank if order == "1F1B" else count
        for turn in range(count + ahead):
            if turn < count:
                whole(batch_of(turn, me.device))["hidden"].square().mean().backward()
                batch = stage.recv_forward() or batch_of(turn, me.device)
                assert batch["side"].requires_grad != stage.is_first
                assert not batch["ids"].requires_grad
                output = part(batch)
                stage.send_forward(output, async_op=True)
                losses.append(output["hidden"].square().mean())
            if turn >= ahead:
                losses.pop().backward() if stage.is_last else stage.backward()
        torch.testing.assert_close(
            *([each.grad for each in module.parameters()] for module in (part, whole[me.rank]))
        )


def test_only_what_awaits_a_gradient_is_waited_for_or_kept(cpu):
    @cpu.ranks(1)
    def _(me):
        first, last = stagewire.Pipeline(stages_per_rank=2, autograd=True).stages
        weight = torch.ones(2, requires_grad=True)
        with torch.no_grad():
            first.send_forward(weight)
        first.send_forward([torch.ones(1), None])
        assert not last.recv_forward().requires_grad
        assert not last.recv_forward()[0].requires_grad
        first.backward()

        output = weight * 3
        sent = weakref.ref(output)
        first.send_forward(output)
        del output
        assert sent() is None
        with pytest.raises(stagewire.TimeoutError):
            first.backward(timeout=0.01)
        buffer = torch.zeros(2)
        handle = last.recv_forward(out=buffer, async_op=True)
        assert handle.wait() is handle.wait()
        assert buffer.tolist() == [3, 3]
        loss = handle.wait().square().sum()
        assert torch.autograd.grad(loss, handle.wait(), retain_graph=True)[0].tolist() == [6, 6]
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="already gone back"):
            loss.backward()
        first.backward()
        assert weight.grad.tolist() == [18, 18]


def test_a_dtensors_gradient_comes_back_to_its_mesh(cpu):
    @cpu.ranks(4)
    def _(me):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
        (stage,) = stagewire.Pipeline(mesh["pp"], autograd=True, mesh=mesh).stages
        if stage.is_last:
            stage.recv_forward().full_tensor().square().sum().backward()
            return
        shard = me.values(3, me.rank).requires_grad_()
        stage.send_forward(DTensor.from_local(shard, mesh["tp"], [Shard(0)]))
        stage.backward()
        me.check(shard.grad / 2, me.rank)


def test_misuse_is_named(cpu):
    @cpu.ranks()
    def _(me):
        (stage,) = stagewire.Pipeline(autograd=me.rank == 0).stages
        if me.rank == 0:
            with pytest.raises(ValueError, match="the way back is for gradients"):
                stage.send_forward_recv_backward(1)
            stage.send_forward(torch.ones(1, requires_grad=True))
            return
        with pytest.raises(RuntimeError, match="needs a Pipeline made with autograd=True"):
            stage.backward()
        with pytest.raises(stagewire.MismatchError, match="autograd=True on every rank"):
            stage.recv_forward()


def test_a_compiled_function_calls_verbs_with_no_warning_and_no_recompiling(cpu):
    @cpu.ranks(1)
    def _(me):
        first, last = stagewire.Pipeline(stages_per_rank=2, autograd=True).stages
        graphs, logged = [], []

        @torch.compile(dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
        def step(inputs):
            first.send_forward({"x": inputs * 2})
            queue = stagewire.WaitQueue()
            queue.add(stagewire.isend(inputs.detach(), 0))
            more = stagewire.recv(0) + queue.wait_all().count(None)
            return last.recv_forward(async_op=True).wait()["x"].sin() + more

        logging.getLogger("torch._dynamo").addHandler(handler := logging.Handler(logging.WARNING))
        handler.emit = logged.append
        counts = set()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for length in range(2, 14):
                inputs = torch.randn(length, requires_grad=True)
                step(inputs).sum().backward()
                first.backward()
                torch.testing.assert_close(inputs.grad, 2 * (2 * inputs).cos())
                counts.add(len(graphs))
        assert [str(each.message) for each in caught] == logged == []
        assert len(counts) == 1
        assert graphs


def test_a_gradient_in_flight_shares_no_memory_with_a_weights(device):
    @device.ranks()
    def _(me):
        (stage,) = stagewire.Pipeline(autograd=True).stages
        weight = torch.ones(LARGE, device=me.device, requires_grad=True)
        for _ in range(3):
            weight.grad = None
            if stage.is_first:
                stage.send_forward(weight.unsqueeze(0) * 1)
                me.meet()
                stage.backward()
                assert weight.grad.eq(4).all()
            else:
                (stage.recv_forward() + weight.unsqueeze(0)).square().sum().backward()
                weight.grad.zero_()
                me.meet()


def test_a_gradient_that_shares_no_memory_is_not_copied(cpu):
    @cpu.ranks(1)
    def _(me):
        received, addresses = _autograd.ReceivedActivation(None), []
        tensor = received.make_object("differentiable", torch.ones(2, 3, 4), 0)
        tensor.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        nn.Linear(4, 4)(tensor).sum().backward()
        assert [each.data_ptr() for each in received.gradients.take()] == addresses


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_activation_that_arrives_during_an_evaluation_still_gets_its_gradient(mode):
    received, contents = _autograd.ReceivedActivation(None), torch.ones(2)
    with mode():
        tensor = received.make_object("differentiable", contents, 0)
    (tensor * 3).sum().backward()
    assert received.gradients.take()[0].tolist() == [3, 3]
