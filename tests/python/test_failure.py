"""The contract: failure and shutdown."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import (
    LARGE,
    SCRIPTS,
    SMALL,
    eventually,
    run,
    scaled_times,
    seconds,
    torchrun,
    unloaded_clock,
)


def test_a_death_fails_every_wait_that_needs_the_dead_rank(link):
    @link.ranks(3, killed=[2], environment=link.budget(2))
    def _(me):
        if me.rank == 2:
            work = dist.isend(me.values(LARGE), 0, tag=5)
            me.meet()
            me.die()
        works = [
            dist.irecv(me.blank(SMALL), 2),
            dist.isend(me.values(LARGE), 2),
            dist.irecv(me.blank(1), tag=8),
        ]
        works.append(dist.barrier(async_op=True))
        me.meet()
        for work in works:
            with pytest.raises(dist.DistBackendError, match="rank 2 died"):
                work.wait()
        assert me.seconds_since_death() < 2
        with pytest.raises(RuntimeError, match="rank 2 died"):
            dist.recv(me.blank(LARGE), 2, tag=5)
        with pytest.raises(RuntimeError, match="rank 2 died"):
            dist.send(me.values(SMALL), 2)
        dist.send(me.values(SMALL), me.peer)
        me.expect(SMALL, src=me.peer)


@pytest.mark.parametrize("wait", ["barrier", "any-source", "first-collective", "new-group"])
def test_the_death_of_a_rank_that_we_never_spoke_to_is_noticed(cpu, wait):
    @cpu.ranks(5, killed=[4])
    def _(me):
        me.meet()
        if me.rank == 4:
            me.die()
        call = {
            "barrier": dist.barrier,
            "any-source": lambda: dist.recv(me.blank(1)),
            "new-group": dist.new_group,
            "first-collective": lambda: dist.all_reduce(me.values(1)),
        }[wait]
        with pytest.raises(RuntimeError, match="rank 4 died"):
            call()
        assert me.seconds_since_death() < 2


@pytest.mark.parametrize("has_a_child", [False, True])
def test_a_death_fails_collectives_and_their_futures(ranks_without_nccl, has_a_child):
    @ranks_without_nccl(3, killed=[2])
    def _(me):
        dist.all_reduce(me.values(4))
        if me.rank == 2:
            me.meet()
            if has_a_child and os.fork() == 0:  # like a DataLoader worker, it has the sockets
                time.sleep(4)
                os._exit(0)
            me.die()
        future = dist.all_reduce(me.values(4), async_op=True).get_future()
        work = dist.reduce_scatter_tensor(me.blank(1), me.values(3), async_op=True)
        me.meet()
        for wait in (future.wait, work.wait):
            with pytest.raises(RuntimeError, match="rank 2 died"):
                wait()
        assert me.seconds_since_death() < 2


def test_a_clean_exit_fails_only_what_needs_that_rank(link):
    @link.ranks(3, environment=scaled_times(25))
    def _(me):
        if me.rank == 2:
            return
        if me.rank == 1:
            eventually(lambda: not os.path.exists(f"/proc/{me.pid_of(2)}"))
            time.sleep(0.3)  # past the liveness probe and the grace period
            dist.send(me.values(SMALL), 0)
            return
        assert me.expect(SMALL) == 1
        with pytest.raises(RuntimeError, match="rank 2 closed the group"):
            dist.recv(me.blank(1), 2)
        with pytest.raises(RuntimeError, match="rank 2 closed the group"):
            dist.barrier()
        with pytest.raises(RuntimeError, match="every other rank has closed"):
            dist.recv(me.blank(1))


def test_survivors_can_make_a_group_among_themselves(cpu):
    @cpu.ranks(3, killed=[2])
    def _(me):
        me.meet()
        if me.rank == 2:
            me.die()
        with pytest.raises(RuntimeError, match="rank 2 died"):
            dist.barrier()
        time.sleep(me.rank)
        dist.barrier(dist.new_group([0, 1]))


def test_a_subgroup_names_ranks_as_the_job_does(cpu):
    @cpu.ranks(3, killed=[2])
    def _(me):
        group = dist.new_group([1, 2])
        me.meet()
        if me.rank == 2:
            me.die()
        if me.rank == 1:
            with pytest.raises(RuntimeError, match=r"rank 1 \(in group .*rank 2 died"):
                dist.recv(me.blank(1), 2, group=group)


def test_a_timeout_says_who_waits_for_whom(link):
    @link.ranks(4)
    def _(me):
        if me.rank == 1:
            dist.send(me.values(3), 3, tag=6)
        if me.rank in (1, 3):
            barrier = dist.barrier(async_op=True)
        me.meet()
        if me.rank == 3:
            dist.group.WORLD.set_timeout(seconds(0.3))
            with pytest.raises(RuntimeError) as error:
                dist.recv(me.blank(2, 4), 1, tag=7)
            assert "rank 3 timed out after 0.3 s waiting to receive" in str(error.value)
            assert "float32[2, 4] from rank 1 with tag 7" in str(error.value)
            assert "float32[3] from rank 1 with tag 6" in str(error.value)
            with pytest.raises(RuntimeError, match=r"Not in the barrier: rank 0, rank 2\n"):
                barrier.wait(seconds(0.3))
            me.expect(3, src=1, tag=6)
        me.meet()
        assert (barrier if me.rank in (1, 3) else dist.barrier(async_op=True)).wait(seconds(20))


def test_a_rank_that_never_joins_is_named(cpu):
    @cpu.ranks(3, init=False)
    def _(me):
        if me.rank != 1:
            with pytest.raises(RuntimeError, match="waiting for rank 1 to join"):
                me.init(timeout=0.5)


@pytest.mark.parametrize("call", ["recv", "barrier", "collective", "new_group"])
def test_ctrl_c_ends_a_wait(ranks_without_nccl, call):
    @ranks_without_nccl()
    def _(me):
        dist.all_reduce(me.values(1))
        if me.rank == 0:
            wait = {
                "recv": lambda: dist.recv(me.blank(1), 1),
                "barrier": dist.barrier,
                "collective": lambda: dist.all_reduce(me.values(1)),
                "new_group": dist.new_group,
            }[call]
            signal.signal(signal.SIGINT, signal.default_int_handler)
            pressed_at = []

            def press():
                pressed_at.append(unloaded_clock())
                os.kill(os.getpid(), signal.SIGINT)

            threading.Timer(0.3, press).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
            assert unloaded_clock() - pressed_at[0] < 1
            dist.send(me.values(SMALL), 1)
        else:
            me.expect(SMALL, src=0)


def test_destroy_fails_pending_receives_at_once_and_flushes_sends(link):
    @link.ranks(environment=link.budget(2))
    def _(me):
        if me.rank == 1:
            me.meet()
            me.expect(LARGE, src=0)
            return
        receive, send = dist.irecv(me.blank(SMALL), 1), dist.isend(me.values(LARGE), 1)
        closing = threading.Thread(target=dist.destroy_process_group)
        closing.start()
        with pytest.raises(RuntimeError, match="the group was closed"):
            receive.wait()
        me.meet()
        closing.join()
        assert send.wait()


def test_a_send_that_cannot_be_flushed_is_reported_at_both_ends(link, capfd):
    @link.ranks(environment=link.budget(2) | {"STAGEWIRE_FLUSH_TIMEOUT": "0.5s"})
    def _(me):
        if me.rank == 0:
            stuck, tensor = me.values(LARGE), me.values(SMALL, 2)
            work = dist.isend(stuck, 1)
            dist.isend(tensor, 1).wait(seconds(20))
            dist.destroy_process_group()
            with pytest.raises(RuntimeError, match="closed before that rank took it"):
                work.wait()
            me.meet()
            return
        me.meet()
        with pytest.raises(
            RuntimeError, match=r"rank 0 closed the group with 1 send\(s\).*undelivered"
        ):
            dist.recv(me.blank(LARGE), 0)
        me.expect(SMALL, 2, src=0)

    assert "rank 0 closed the group with messages undelivered" in capfd.readouterr().err


def test_two_ranks_that_close_on_each_other_do_not_wait_out_the_flush(link):
    @link.ranks(environment=link.budget(2) | {"STAGEWIRE_FLUSH_TIMEOUT": "1000s"})
    def _(me):
        work = dist.isend(me.values(LARGE), me.peer)
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match=f"rank {me.peer} closed the group"):
            work.wait()


def test_abort_fails_both_ends(link):
    @link.ranks()
    def _(me):
        work = dist.irecv(me.blank(1), me.peer)
        me.meet()
        if me.rank == 0:
            dist.distributed_c10d._abort_process_group()
        with pytest.raises(RuntimeError, match="rank 0 aborted" if me.rank else "was aborted"):
            work.wait()


def test_handles_inherited_through_fork_are_inert(cpu_link):
    @cpu_link.ranks()
    def _(me):
        dist.all_reduce(me.values(1))
        tensor = me.blank(LARGE)
        work = dist.irecv(tensor, me.peer)
        if (child := os.fork()) == 0:
            refused = 0
            for call in (
                work.wait,
                lambda: dist.send(tensor, me.peer),
                lambda: dist.all_reduce(tensor),
            ):
                try:
                    call()
                except RuntimeError as error:
                    refused += "forked" in str(error)
            dist.destroy_process_group()
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        me.meet()
        dist.send(me.values(LARGE), me.peer)
        work.wait()
        me.check(tensor)


def test_a_death_is_seen_although_a_data_loader_lives_on(cpu_link):
    @cpu_link.ranks(killed=[1])
    def _(me):
        dist.barrier()
        if me.rank == 1:
            batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, collate_fn=list))
            next(batches)
            me.die()
        with pytest.raises(RuntimeError, match="rank 1 died"):
            dist.recv(me.blank(1), 1)
        assert me.seconds_since_death() < 2


def test_nothing_is_left_behind(cpu_link, tmp_path):
    def held():
        with open("/proc/self/maps") as maps:
            mapped = [line for line in maps if "memfd:stagewire" in line]
        return len(os.listdir("/proc/self/fd")), mapped

    @cpu_link.ranks(init=False, killed=[1], environment={"TMPDIR": str(tmp_path)})
    def _(me):
        before, shared_files = held(), set(os.listdir("/dev/shm"))
        me.init()
        dist.send(me.values(LARGE), me.peer)
        me.expect(LARGE, src=me.peer)
        if me.rank == 1:
            me.die()
        with pytest.raises(RuntimeError, match="rank 1 died"):
            dist.recv(me.blank(1), 1)
        dist.destroy_process_group()
        eventually(lambda: held() == before)
        # Other tests have semaphores there for a moment.
        eventually(lambda: set(os.listdir("/dev/shm")) <= shared_files)

    assert not list(tmp_path.iterdir())


def test_exiting_python_flushes_sends_and_ends_waits_quietly(device):
    result = torchrun(3, SCRIPTS / "exit_without_destroy.py", device.device)
    assert "received everything" in result.stdout
    assert "terminate called" not in result.stderr


@pytest.mark.parametrize("busy", ["threads", "callback"])
def test_python_exits_cleanly_while_others_are_inside_stagewire(busy):
    assert run(sys.executable, SCRIPTS / "busy_at_exit.py", busy, check=False).returncode == 0
