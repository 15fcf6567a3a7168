"""`stagewire doctor`."""

import os
import platform
import re
import socket
import sys
from importlib.metadata import version
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import run, seconds, stagewire, torchrun
from hosts import two_hosts
from stagewire._commands import _cli, _doctor


def checks_in(output, device="CPU"):
    """{(rank, peer): (verdict, path)}"""
    rows = re.findall(rf"^rank (\d+) with (\d+) +{device} +(\w+) +(.*)", output, re.MULTILINE)
    return {(int(rank), int(peer)): (verdict, path) for rank, peer, verdict, path in rows}


def run_as_launched(me):
    """What torchrun would start, without the cost of importing torch again."""
    os.environ.update(RANK=str(me.rank), WORLD_SIZE=str(me.size), MASTER_PORT="29500")
    with mock.patch.object(sys, "argv", ["stagewire", "doctor"]):
        return _cli.main()


def test_alone_it_checks_two_local_ranks():
    output = stagewire("doctor", environment={"STAGEWIRE_SINGLE_COPY": "0"}).stdout
    for subject, value in {
        "Stagewire": version("stagewire"),
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda or "none",
        "Kernel": platform.release(),
    }.items():
        assert re.search(rf"^{subject} +{re.escape(value)}$", output, re.MULTILINE)
    assert re.search(r"^NCCL +(\d+\.\d+|none)", output, re.MULTILINE)
    path = "shared memory, without the single copy, because STAGEWIRE_SINGLE_COPY is 0"
    assert checks_in(output) == {(0, 1): ("ok", path), (1, 0): ("ok", path)}


def test_under_torchrun_it_checks_the_jobs_ranks():
    output = torchrun(2, "-m", "stagewire", "doctor", environment={"STAGEWIRE_LINK": "tcp"}).stdout
    path = f"TCP to 127.0.0.1 ({socket.gethostname()[:63]}), because STAGEWIRE_LINK is tcp"
    assert checks_in(output) == {(0, 1): ("ok", path), (1, 0): ("ok", path)}
    assert output.count("checks passed") == 1


def test_every_neighbouring_pair_is_checked_and_differences_are_shown(tmp_path, capfd):
    with two_hosts(tmp_path) as hosts:

        @hosts.ranks("aabbb", init=False)
        def _(me):
            with mock.patch("platform.release", return_value="5.4" if me.rank == 3 else "6.8"):
                assert run_as_launched(me) == 0

    output = capfd.readouterr().out
    assert "alpha on ranks 0, 1; beta on ranks 2-4" in output
    assert "DIFFERS: 6.8 on ranks 0-2, 4; 5.4 on rank 3" in output
    assert output.count("DIFFERS") == 1
    ways = {(0, 1): "shared", (1, 2): "TCP", (2, 3): "shared", (3, 4): "shared", (4, 0): "TCP"}
    found = {
        ends: (verdict, path.split()[0]) for ends, (verdict, path) in checks_in(output).items()
    }
    assert found == {ends: ("ok", way) for pair, way in ways.items() for ends in (pair, pair[::-1])}


def test_a_path_that_is_blocked_fails_the_command_on_every_rank(tmp_path, capfd):
    """The store is reached by one link, and the ranks are told to use another."""
    with two_hosts(tmp_path) as hosts:
        hosts.add_decoy()
        settings = {"STAGEWIRE_SOCKET_IFNAME": "eth0", "STAGEWIRE_HOST_TIMEOUT": "3s"}

        @hosts.ranks(init=False, environment=settings)
        def _(me):
            assert run_as_launched(me) == 1

    output, errors = capfd.readouterr()
    assert [verdict for verdict, _ in checks_in(output).values()] == ["FAILED"] * 2
    assert re.search(
        r"^    .*rank 1 \w+ unreachable.*on beta, 203\.0\.113\.2", output, re.MULTILINE
    )
    assert errors.count("stagewire: a check failed") == 2


def test_a_job_that_cannot_start_gets_its_reason_and_no_traceback(tmp_path, capfd):
    with two_hosts(tmp_path) as hosts:

        @hosts.ranks(init=False, environment={"GLOO_SOCKET_IFNAME": "absent0"})
        def _(me):
            assert run_as_launched(me) == 1

    assert 'GLOO_SOCKET_IFNAME is "absent0"' in capfd.readouterr().err


def test_wrong_data_fails_the_check(cpu, capfd):
    @cpu.ranks()
    def _(me):
        post = dist.batch_isend_irecv

        def flip_a_bit(batch):
            if me.rank == 1:
                batch[0].tensor[-1] ^= 1
            return post(batch)

        with mock.patch.object(dist, "batch_isend_irecv", flip_a_bit):
            assert not _doctor.examine()

    output = capfd.readouterr().out
    verdicts = {ends: verdict for ends, (verdict, _) in checks_in(output).items()}
    assert verdicts == {(0, 1): "FAILED", (1, 0): "ok"}
    assert "from rank 1 arrived with the wrong contents" in output


def test_a_rank_that_dies_is_reported(cpu, capfd):
    @cpu.ranks(killed=[1])
    def _(me):
        me.meet()
        if me.rank == 1:
            me.die()
        with mock.patch.object(_doctor, "REPLY_TIMEOUT", seconds(0.25)):
            with pytest.raises(RuntimeError, match="rank 1 died"):
                dist.barrier()
            assert not _doctor.examine()

    output = capfd.readouterr().out
    assert "rank 1 died" in output
    assert "No findings came from rank 1." in output


def test_a_job_of_one_rank_has_only_versions(cpu, capfd):
    @cpu.ranks(1)
    def _(me):
        assert _doctor.examine()

    assert "no path to check" in capfd.readouterr().out


@pytest.mark.gpu
@pytest.mark.telling
def test_cuda_tensors_and_the_machines_gpus_are_checked_where_there_is_one():
    output = stagewire("doctor").stdout
    assert list(checks_in(output, "CUDA").values()) == [("ok", "CUDA IPC")] * 2
    assert re.search("Late tensor, one host +ok +by CUDA IPC; the stream waited", output), output
    assert re.search("Late tensor, NCCL +ok +by NCCL; the stream waited", output), output
    assert re.search("Copies beside compute +ok +an early receive is copied", output), output
    for queues in ("8 queues", "1 queue"):
        assert re.search(f"Captured batch, {queues} +ok +both ranks", output), output
        remark = "it ran beside" if torch.cuda.device_count() > 1 else "not tried"
        assert re.search(f"Captured all-reduce, {queues} +ok +{remark}", output), output
    assert "17 of 17 checks of this machine's GPUs passed" in output


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_gpu_whose_streams_do_not_wait_fails_the_doctor():
    program = "from stagewire._commands._gpu_doctor import *; print(*attempt(TRIALS[0]))"
    output = run(sys.executable, "-c", program, environment={"SIM_DROP": "value"}).stdout
    assert output.startswith("False")
    assert "wrong contents" in output
