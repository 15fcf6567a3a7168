"""The simulated GPU's own tests under PyTorch. tests/c has those of its driver and its NCCL."""

import ctypes
import os
import sys
import threading

import pytest
import simulated_gpu
import torch
import torch.distributed as dist
from harness import LARGE, MIB, ROOT, Link, eventually, run

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def on_one_gpu(**environment):
    return Link("cuda", environment).ranks(1, init=False)


class Hold:
    """Keeps a new stream's work from starting until release()."""

    def __init__(self):
        self.stream = torch.cuda.Stream()
        self._released = threading.Event()
        self._step = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: self._released.wait(60))
        stream = ctypes.c_void_p(self.stream.cuda_stream)
        assert ctypes.CDLL(None).cuLaunchHostFunc(stream, self._step, None) == 0

    def release(self):
        self._released.set()


def test_a_model_gives_the_cpus_gradients():
    @on_one_gpu()
    def _(me):
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
        inputs = torch.randn(3, 2, 8)
        (expected,) = torch.autograd.grad(model(inputs)[..., 0].sum(), model.linear1.weight)
        model.to(me.device)(inputs.to(me.device))[..., 0].sum().backward()
        torch.testing.assert_close(model.linear1.weight.grad.cpu(), expected)


@pytest.mark.telling
@pytest.mark.parametrize(("waits", "dropped"), [(0, "nothing"), (1, "nothing"), (1, "event")])
def test_a_missing_wait_gives_stale_data(waits, dropped):
    @on_one_gpu(SIM_DROP=dropped, CUDA_MODULE_LOADING="EAGER")
    def _(me):
        tensor = torch.zeros(4, device=me.device)
        torch.cuda.synchronize()
        hold = Hold()
        with torch.cuda.stream(hold.stream):
            tensor.fill_(1)
        if waits:
            torch.cuda.current_stream().wait_stream(hold.stream)
        total, ordered = tensor.sum(), waits and dropped == "nothing"
        if ordered:
            hold.release()
        assert total.item() == (4 if ordered else 0)


@pytest.mark.telling
@pytest.mark.parametrize("recorded", [False, True])
def test_a_missing_record_stream_gives_the_next_tensors_data(recorded):
    @on_one_gpu(CUDA_MODULE_LOADING="EAGER")
    def _(me):
        tensor = torch.ones(LARGE, device=me.device)
        torch.cuda.synchronize()
        hold = Hold()
        with torch.cuda.stream(hold.stream):
            copy = tensor.clone()
        if recorded:
            tensor.record_stream(hold.stream)
        del tensor
        torch.full((LARGE,), 7.0, device=me.device)
        torch.cuda.current_stream().synchronize()
        hold.release()
        hold.stream.synchronize()
        assert copy[0].item() == (1 if recorded else 7)


def test_a_kernels_first_launch_waits_for_the_gpu():
    @on_one_gpu()
    def _(me):
        tensor = torch.zeros(4, device=me.device).neg_()
        hold = Hold()
        tensor.neg_()
        assert not hold.stream.query()
        threading.Timer(0.05, hold.release).start()
        tensor.cos_()
        assert hold.stream.query()


def test_the_host_cannot_read_device_memory():
    @on_one_gpu()
    def _(me):
        tensor = torch.ones(4, device=me.device)
        with pytest.raises(OSError, match="Bad address"):
            os.write(os.pipe()[1], (ctypes.c_char * 4).from_address(tensor.data_ptr()))


def test_a_graph_replays_its_kernels():
    @on_one_gpu()
    def _(me):
        counter, graph = torch.zeros(1, device=me.device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter += 1
        graph.replay()
        graph.replay()
        assert counter.item() == 2


def test_a_kernel_that_fails_faults_its_gpu():
    @on_one_gpu()
    def _(me):
        me.values(4).index_select(0, torch.tensor([9], device=me.device))
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()


def test_the_controls_reach_pytorch():
    @on_one_gpu(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    def _(me):
        assert simulated_gpu.mapped_bytes() == torch.cuda.memory_reserved()
        simulated_gpu.fill_memory(me.device, left=MIB)
        assert torch.cuda.mem_get_info()[0] == MIB
        with pytest.raises(torch.OutOfMemoryError):
            me.blank(LARGE)
        simulated_gpu.change(SIM_MEMORY_MIB=9000)
        tensor, launches = me.blank(LARGE), simulated_gpu.call_count("cuLaunchKernel")

        with simulated_gpu.blocking("cuLaunchKernel"):
            threading.Thread(target=tensor.fill_, args=[3]).start()
            eventually(lambda: simulated_gpu.blocked_threads("cuLaunchKernel") == 1)
        assert simulated_gpu.call_count("cuLaunchKernel") == launches + 1
        eventually(lambda: tensor[0].item() == 3)

        simulated_gpu.stall(me.device)
        tensor.fill_(4)
        simulated_gpu.delay_call("cuStreamQuery", 20)
        assert not torch.cuda.current_stream().query()
        simulated_gpu.resume(me.device)
        assert tensor[0].item() == 4

        simulated_gpu.fail_call("cuCtxSynchronize", 999)
        with pytest.raises(RuntimeError, match="unknown error"):
            torch.cuda.synchronize()
        simulated_gpu.fault(me.device)
        with pytest.raises(RuntimeError, match="illegal memory access"):
            tensor[0].item()


def test_each_rank_can_see_a_gpu_of_its_own():
    def settings(rank):
        return {"SIM_GPUS": "4", "CUDA_VISIBLE_DEVICES": str(3 - rank)}

    @Link("cuda").ranks(init=False, environment=settings)
    def _(me):
        assert torch.cuda.device_count() == 1
        assert str(torch.cuda.get_device_properties(0).uuid).startswith(f"a{3 - me.rank}")


@pytest.mark.parametrize("nonblocking", ["0", "1"])
def test_pytorchs_nccl_starts_eagerly_splits_and_reduces(nonblocking):
    settings = {"SIM_GPUS": "4", "TORCH_NCCL_USE_COMM_NONBLOCKING": nonblocking}

    @Link("cuda", settings).ranks(4, init=False)
    def _(me):
        me.init("nccl", device_id=me.device)
        assert simulated_gpu.open_communicators() == 1
        pair = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        mine = me.rank % 2, me.rank % 2 + 2
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            # From below the smallest half to above the largest.
            scales = torch.logspace(-9, 6, 500)
            terms = [
                (torch.randn(500, generator=torch.Generator().manual_seed(rank)) * scales).to(dtype)
                for rank in mine
            ]
            total = terms[mine.index(me.rank)].to(me.device)
            dist.all_reduce(total, group=pair)
            torch.testing.assert_close(total.cpu(), sum(terms), rtol=0, atol=0, equal_nan=True)
        gathered, part = me.blank(8), me.blank(2)
        dist.all_gather(list(gathered.chunk(4)), me.values(2, 2 * me.rank))
        me.check(gathered)
        dist.reduce_scatter(part, list(gathered.chunk(4)), dist.ReduceOp.AVG)
        me.check(part, 2 * me.rank)


def test_a_command_runs_from_any_directory_and_gives_its_status(tmp_path):
    probe = "import torch; exit(int(torch.full([10], torch.cuda.device_count()).cuda().sum()))"
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = ROOT / "dev", "sim", "--gpus", 3, "python", "-c", probe
    assert run(*command, environment=path, cwd=tmp_path, check=False).returncode == 30
