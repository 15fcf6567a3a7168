// CUDA tensors between hosts, against the simulated NCCL.
#include <algorithm>
#include <future>
#include <random>
#include <thread>

#include "job.h"
#include "sim/sim.h"

extern "C" int ncclGroupStart();

namespace {

constexpr size_t kUnbuffered = 200 * kKiB;

// With one hardware queue, a kernel that waits holds up every stream.
class Nccl : public testing::TestWithParam<int> {
protected:
    static Job job(int size = 2, Environment environment = {}, std::set<int> killed = {})
    {
        environment["STAGEWIRE_LINK"] = "tcp";
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = std::to_string(GetParam());
        return {size, linkNamed("Cuda"), std::move(environment), std::move(killed)};
    }
};

INSTANTIATE_TEST_SUITE_P(Queues, Nccl, testing::Values(1, 8));

std::vector<Request> postBatch(Rank &me, const std::vector<sw_operation_t> &operations)
{
    std::vector<sw_request_t *> posted(operations.size());
    EXPECT_OK(sw_post_batch(me.group.get(), operations.data(), operations.size(), posted.data()));
    std::vector<Request> requests;
    requests.reserve(posted.size());
    for (sw_request_t *request : posted)
        requests.emplace_back(request, sw_request_free);
    return requests;
}

// Rank 0 to rank 1, to the end on both GPUs.
void openLane(Rank &me)
{
    Buffer &buffer = me.buffer(kSmall);
    Request request = me.rank == 0 ? me.isend(buffer, 1) : me.irecv(buffer, 0);
    EXPECT_OK(sw_request_wait(request.get(), kPatience));
    me.meet();
}

sw_status_t tryPost(Rank &me, bool sending, int rank, int64_t tag = 0)
{
    sw_request_t *request = nullptr;
    sw_status_t status = (sending ? sw_isend : sw_irecv)(me.group.get(), &me.buffer(kSmall).tensor,
                                                         rank, tag, &request);
    sw_request_free(request);
    return status;
}

TEST_P(Nccl, CarriesTagZeroInOrderAndLeavesTheRestToHostMemory)
{
    job().run([](Rank &me) {
        size_t total = 0;
        for (int seed = 0; size_t size : {size_t{1}, size_t{0}, kUnbuffered, kSmall, kMiB}) {
            for (int sender : {0, 1})
                me.rank == sender ? me.send(size, seed, me.peer) : me.expect(size, seed, me.peer);
            total += size;
            seed++;
        }
        me.send(kLarge, 9, me.peer, 5);
        me.expect(kLarge, 9, me.peer, 5);
        EXPECT_TRUE(eventually([&] { return me.bytesBy(me.peer, SW_PATH_NCCL) == total; }));
        EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), kLarge);
        EXPECT_EQ(simOpenCommunicators(), 2);
        EXPECT_TRUE(me.cudaPathTo(me.peer).starts_with("NCCL"));
        me.meet();
        EXPECT_OK(sw_group_close(me.group.get()));
        EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
    });
}

TEST_P(Nccl, BatchesMeetAroundARingInAnyOrder)
{
    for (int size : {2, 3}) {
        job(size).run([](Rank &me) {
            int next = (me.rank + 1) % me.size, previous = (me.rank + me.size - 1) % me.size;
            std::minstd_rand random(me.rank + 1);
            for (int round = 0; round < 6; round++) {
                Buffer &in = me.buffer(kUnbuffered), &tagged = me.buffer(kSmall);
                std::vector<sw_operation_t> operations = {
                    {1, next, 0, me.buffer(kUnbuffered, 10 * round + me.rank).tensor},
                    {0, previous, 0, in.tensor},
                    {1, previous, 3, me.buffer(kSmall, me.rank).tensor},
                    {0, next, 3, tagged.tensor}};
                std::ranges::shuffle(operations, random);
                for (const Request &request : postBatch(me, operations))
                    ASSERT_OK(me.wait(request));
                EXPECT_TRUE(in.holds(10 * round + previous));
                EXPECT_TRUE(tagged.holds(next));
            }
        });
    }
}

TEST_P(Nccl, TheVerbsAndEachGroupHaveLanesOfTheirOwn)
{
    job().run([](Rank &me) {
        Group twin = me.join("twin");
        for (const Group &group : {me.group, twin}) {
            sw_stage_t stage{group.get(), {2, 1, SW_STYLE_LOOP, 1}, me.rank, kPatience};
            Buffer &forward = me.buffer(kUnbuffered), &backward = me.buffer(kUnbuffered);
            sw_transfers_t transfers{{&me.buffer(kUnbuffered, me.rank).tensor, nullptr},
                                     {&me.buffer(kUnbuffered, 10 + me.rank).tensor, nullptr},
                                     {&forward.tensor, nullptr},
                                     {&backward.tensor, nullptr}};
            ASSERT_OK(sw_exchange(&stage, &transfers, nullptr));
            EXPECT_TRUE(forward.holds(me.peer));
            EXPECT_TRUE(backward.holds(10 + me.peer));
        }
        EXPECT_EQ(simOpenCommunicators(), 8);
        me.meet();
    });
}

TEST_P(Nccl, AMismatchFailsItselfAndAllBehindItButNothingAhead)
{
    for (size_t wrongSize : {kUnbuffered, kUnbuffered / 2, 2 * kUnbuffered, size_t{0}}) {
        job().run([wrongSize](Rank &me) {
            openLane(me);
            Buffer &ahead = me.buffer(kUnbuffered, me.rank == 0 ? 1 : kBlank);
            Buffer &wrong = me.buffer(me.rank == 0 ? kUnbuffered : wrongSize);
            wrong.tensor.dtype = me.rank == 0 ? SW_UINT8 : SW_INT8;
            const sw_tensor_t behind = me.buffer(kUnbuffered).tensor;
            int sending = me.rank == 0;
            std::vector<Request> requests = postBatch(me, {{sending, me.peer, 0, ahead.tensor}});
            for (const Request &request : postBatch(
                     me, {{sending, me.peer, 0, wrong.tensor}, {sending, me.peer, 0, behind}}))
                requests.push_back(request);
            auto outcome = [&](size_t i) { return sw_request_wait(requests[i].get(), kPatience); };
            if (me.rank == 1) {
                EXPECT_ERROR(me.wait(requests[1]), SW_ERR_MISMATCH, "rank 0 sent uint8[204800]");
                EXPECT_ERROR(me.wait(requests[2]), SW_ERR_MISMATCH, "its NCCL lane has failed");
            }
            EXPECT_OK(outcome(0));
            EXPECT_TRUE(ahead.holds(1));
            EXPECT_GT(outcome(2), SW_PENDING);
            EXPECT_ERROR(tryPost(me, me.rank == 0, me.peer),
                         me.rank == 0 ? SW_ERR_CUDA : SW_ERR_MISMATCH, "rank 0 sent uint8[204800]");
            me.send(kSmall, 2, me.peer, 1);
            me.expect(kSmall, 2, me.peer, 1);
        });
    }
}

TEST_P(Nccl, ADeathAbortsTheLaneAndFreesTheStream)
{
    for (int victim : {0, 1}) {
        job(2, {{"SIM_NCCL_SILENT", "1"}}, {victim}).run([victim](Rank &me) {
            openLane(me);
            if (me.rank == victim) {
                me.meet();
                me.die();
            }
            Buffer &buffer = me.buffer(kUnbuffered);
            Request request = me.rank == 0 ? me.isend(buffer, 1) : me.irecv(buffer, 0);
            me.meet();
            EXPECT_ERROR(sw_request_wait(request.get(), kPatience), SW_ERR_PEER_DIED,
                         "rank " + std::to_string(victim) + " died");
            EXPECT_LT(me.secondsSinceDeath(), 2);
            EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
        });
    }
}

// Rank 1 batches two receives, and has a stream rely on the first before the second's envelope.
std::vector<Request> relyOnHalfABatch(Rank &me, const Buffer &first, const Buffer &second)
{
    openLane(me);
    std::vector<Request> requests =
        me.rank == 0 ? std::vector{me.isend(first, 1)}
                     : postBatch(me, {{0, 0, 0, first.tensor}, {0, 0, 0, second.tensor}});
    if (me.rank == 1) {
        EXPECT_OK(me.wait(requests[0]));
    }
    me.meet();
    return requests;
}

TEST_P(Nccl, AMismatchLaterInABatchSparesTheReceiveThatAStreamReliesOn)
{
    job().run([](Rank &me) {
        Buffer &first = me.buffer(kSmall, me.rank == 0 ? 1 : kBlank), &second = me.buffer(kSmall);
        second.tensor.dtype = me.rank == 0 ? SW_UINT8 : SW_INT8;
        std::vector<Request> requests = relyOnHalfABatch(me, first, second);
        if (me.rank == 0)
            me.isend(second, 1);
        else
            EXPECT_ERROR(sw_request_wait(requests[1].get(), kPatience), SW_ERR_MISMATCH,
                         "rank 0 sent uint8[100]");
        EXPECT_OK(sw_request_wait(requests[0].get(), kPatience));
        EXPECT_TRUE(first.holds(1));
        me.meet();
    });
}

TEST_P(Nccl, ADeathHalfwayThroughABatchFailsEveryRequestOnce)
{
    job(2, {}, {0}).run([](Rank &me) {
        std::vector<Request> requests = relyOnHalfABatch(me, me.buffer(kSmall), me.buffer(kSmall));
        Buffer onHost(kSmall, SW_MEMORY_CPU, 0, nullptr);
        requests.push_back(me.irecv(onHost, me.peer));
        me.meet();
        if (me.rank == 0)
            me.die();
        EXPECT_ERROR(sw_request_wait(requests[2].get(), kPatience), SW_ERR_PEER_DIED,
                     "rank 0 died");
        EXPECT_ERROR(me.wait(requests[1]), SW_ERR_PEER_DIED, "rank 0 died");
        EXPECT_ERROR(sw_request_wait(requests[0].get(), kPatience), SW_ERR_PEER_DIED,
                     "rank 0 died");
        me.leaveStreamHeld();
    });
}

TEST_P(Nccl, ADeadPeersStagingMemoryIsNotFreedBehindASpinningKernel)
{
    job(2, {{"SIM_NCCL_SILENT", "1"}}, {0}).run([](Rank &me) {
        openLane(me);
        me.send(kSmall, 1, me.peer, 1);
        me.expect(kSmall, 1, me.peer, 1);
        Request receive = me.rank == 1 ? me.irecv(me.buffer(kSmall), 0) : nullptr;
        me.meet();
        if (me.rank == 0)
            me.die();
        EXPECT_ERROR(sw_request_wait(receive.get(), kPatience), SW_ERR_PEER_DIED, "rank 0 died");
        EXPECT_TRUE(eventually([] { return simCallCount("cuMemHostUnregister") == 2; }));
    });
}

TEST_P(Nccl, APostInsideAnotherNcclGroupIsNotTakenForLaunched)
{
    Job nested = job();
    nested.fatal = {1};
    nested.run([](Rank &me) {
        openLane(me);
        if (me.rank == 1) {
            me.expectFatal({"inside another NCCL group"});
            ncclGroupStart();
            tryPost(me, false, 0);
        }
        me.outlive(1);
    });
}

TEST_P(Nccl, ACompletedSendArrivesAlthoughItsSenderDiesAtOnce)
{
    job(2, {}, {0}).run([](Rank &me) {
        openLane(me);
        if (me.rank == 0) {
            EXPECT_OK(sw_request_wait(me.isend(me.buffer(kSmall, 1), 1).get(), kPatience));
            me.die();
        }
        sleepMs(100);
        me.expect(kSmall, 1, 0);
    });
}

TEST_P(Nccl, AnAsynchronousErrorBecomesTheRequests)
{
    job().run([](Rank &me) {
        openLane(me);
        if (me.rank == 1) {
            Request receive = me.irecv(me.buffer(kSmall), 0);
            simBreakNccl();
            EXPECT_ERROR(me.wait(receive), SW_ERR_CUDA, "unhandled system error");
        } else {
            EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
            EXPECT_ERROR(tryPost(me, true, 1), SW_ERR_CUDA, "unhandled system error");
        }
        me.meet();
    });
}

TEST_P(Nccl, ClosingEndsKernelsThatWaitForNothing)
{
    job(2, {{"STAGEWIRE_FLUSH_TIMEOUT", "50ms"}}).run([](Rank &me) {
        openLane(me);
        if (me.rank == 0) {
            Request send = me.isend(me.buffer(kUnbuffered), 1);
            EXPECT_ERROR(sw_request_wait(send.get(), 20), SW_ERR_TIMEOUT, "needs its receive");
            EXPECT_ERROR(sw_group_close(me.group.get()), SW_ERR_UNDELIVERED, "unfinished");
            EXPECT_ERROR(sw_request_wait(send.get(), kPatience), SW_ERR_CLOSED, "closed");
        }
        EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
    });
}

TEST_P(Nccl, AFirstUseThatNobodyAnswersTimesOutAndCanBeTriedAgain)
{
    Job alone = job();
    alone.join = false;
    alone.run([](Rank &me) {
        me.meet();
        ASSERT_OK(me.tryJoin(me.group, me.rank == 0 ? 1500 : kPatience));
        if (me.rank == 0) {
            EXPECT_ERROR(tryPost(me, true, 1), SW_ERR_TIMEOUT, "The waits end at rank 1");
            sw_set_interrupt_hook([] { return 1; });
            EXPECT_ERROR(tryPost(me, true, 1), SW_ERR_INTERRUPTED, "interrupted");
            sw_set_interrupt_hook(nullptr);
        }
        me.meet();
        me.rank == 0 ? me.send(kSmall, 1, 1) : me.expect(kSmall, 1, 0);
    });
}

// One batch: a receive from the rank before, and a send to the next.
sw_status_t tryRelay(Rank &me)
{
    const sw_operation_t batch[] = {
        {false, (me.rank + me.size - 1) % me.size, 0, me.buffer(kSmall).tensor},
        {true, me.rank + 1, 0, me.buffer(kSmall).tensor}};
    sw_request_t *requests[2] = {};
    sw_status_t status = sw_post_batch(me.group.get(), batch, 2, requests);
    for (sw_request_t *request : requests) {
        status = status == SW_OK ? sw_request_wait(request, kPatience) : status;
        sw_request_free(request);
    }
    return status;
}

sw_status_t tryReceive(Rank &me, int source)
{
    sw_request_t *request = nullptr;
    sw_status_t status = sw_irecv(me.group.get(), &me.buffer(kSmall).tensor, source, 0, &request);
    return status == SW_OK ? sw_request_wait(Request(request, sw_request_free).get(), kPatience)
                           : status;
}

TEST_P(Nccl, ALaunchThatTimesOutSaysWhereTheWaitsEnd)
{
    Job stuck = job(3);
    stuck.join = false;
    stuck.run([](Rank &me) {
        Group patient = me.join("patient"); // so that the next join needs little of its timeout
        ASSERT_OK(me.tryJoin(me.group, me.rank == 2 ? 3000 : kPatience));
        if (me.rank == 1) { // opens its lane to rank 2, but never launches on it
            EXPECT_ERROR(tryRelay(me), SW_ERR_CUDA, "rank 2 timed out");
        } else if (me.rank == 2) {
            EXPECT_ERROR(tryReceive(me, 1), SW_ERR_CUDA, "The waits end at rank 0, which is busy");
        }
        me.meet();
    });
}

TEST_P(Nccl, ALaunchGivesUpOnARankThatADeathHasFailedInItsFirstPost)
{
    job(3, {{"STAGEWIRE_RECOVERY_TIME", "100ms"}}, {0}).run([](Rank &me) {
        me.meet();
        if (me.rank == 0) {
            sleepMs(300);
            me.die();
        } else if (me.rank == 1) {
            EXPECT_ERROR(tryRelay(me), SW_ERR_PEER_DIED, "rank 0 died");
            me.outlive(2);
        } else {
            EXPECT_ERROR(tryReceive(me, 1), SW_ERR_PEER_DIED,
                         "rank 1 failed and has not carried on");
            EXPECT_ERROR(sw_group_check(me.group.get()), SW_ERR_PEER_DIED, "rank 0 died");
        }
    });
}

TEST_P(Nccl, ABatchThatADeathCutsShortNamesItOnEveryLane)
{
    job(4, {}, {0}).run([](Rank &me) {
        me.meet();
        if (me.rank == 0) {
            std::thread([&me] {
                sleepMs(500);
                me.die();
            }).detach();
            tryRelay(me); // opens its lane to rank 1, and waits for rank 3
        } else if (me.rank < 3) {
            EXPECT_ERROR(me.rank == 1 ? tryRelay(me) : tryReceive(me, 1), SW_ERR_PEER_DIED,
                         "rank 0 died");
        }
        if (me.rank != 2)
            me.outlive(2);
    });
}

TEST_P(Nccl, AReceiveFromAnyRankIsRefusedWithTheWayOut)
{
    job().run([](Rank &me) {
        EXPECT_ERROR(tryPost(me, false, SW_ANY_SOURCE), SW_ERR_UNSUPPORTED, "STAGEWIRE_NCCL=0");
        me.send(kSmall, 1, me.peer, 1);
        me.expect(kSmall, 1, SW_ANY_SOURCE, 1);
    });
}

TEST_P(Nccl, APairThatItCannotServeUsesHostMemoryAndSaysWhy)
{
    for (auto [variable, value, why] : {std::tuple{"SIM_NCCL_REFUSE", "1", "invalid usage"},
                                        {"STAGEWIRE_NCCL", "0", "STAGEWIRE_NCCL"}}) {
        for (int odd : {0, 1}) {
            Job mixed = job();
            mixed.rankEnvironment[odd] = {{variable, value}};
            mixed.run([=](Rank &me) {
                me.rank == 0 ? me.send(kUnbuffered, 1, 1) : me.expect(kUnbuffered, 1, 0);
                EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), me.rank * kUnbuffered);
                EXPECT_NE(me.cudaPathTo(me.peer).find(why), std::string::npos)
                    << me.cudaPathTo(me.peer);
                EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
            });
        }
    }
}

TEST_P(Nccl, OneThatCannotBeAbortedIsNotUsed)
{
    for (auto [variable, value, why] : {std::tuple{"SIM_NCCL_VERSION", "22605", "older than 2.27"},
                                        {"NCCL_COMM_BLOCKING", "1", "NCCL_COMM_BLOCKING is 1"}}) {
        job(2, {{variable, value}}).run([=](Rank &me) {
            me.rank == 0 ? me.send(kSmall, 1, 1) : me.expect(kSmall, 1, 0);
            EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), me.rank * kSmall);
            EXPECT_TRUE(me.cudaPathTo(me.peer).ends_with(why)) << me.cudaPathTo(me.peer);
        });
    }
}

TEST_P(Nccl, WhatWentThroughHostMemoryArrivesThoughItsSenderLeftWhileTheLaneOpened)
{
    job(2, {{"SIM_NCCL_REFUSE", "1"}}).run([](Rank &me) {
        me.send(kSmall, 1, me.peer, 1); // opens the links
        me.expect(kSmall, 1, me.peer, 1);
        me.meet();
        if (me.rank == 1) {
            me.expect(kSmall, 2, 0);
            return;
        }
        // Rank 1 asks for the lane. Then it hears the refusal, the message and the close at once.
        sleepMs(200);
        stopProcess(me.pidOf(1));
        auto leaving = std::async(std::launch::async, [&] {
            me.send(kSmall, 2, 1);
            EXPECT_OK(sw_group_close(me.group.get()));
        });
        leaving.wait_for(std::chrono::seconds(2)); // expires only if rank 1 had not asked yet
        kill(me.pidOf(1), SIGCONT);
    });
}

TEST_P(Nccl, CanBeRequired)
{
    job(2, {{"SIM_NCCL_REFUSE", "1"}, {"STAGEWIRE_NCCL", "1"}}).run([](Rank &me) {
        EXPECT_ERROR(tryPost(me, me.rank == 0, me.peer), SW_ERR_CUDA, "STAGEWIRE_NCCL is 1, but");
        me.meet();
    });
}

TEST_P(Nccl, ARelayInOneBatchSendsWhatItReceives)
{
    job(3).run([](Rank &me) {
        for (int seed = 0; seed < 3; seed++) {
            Buffer &buffer = me.buffer(kUnbuffered, me.rank == 0 ? seed : kBlank);
            std::vector<sw_operation_t> batch;
            if (me.rank > 0)
                batch.push_back({0, me.rank - 1, 0, buffer.tensor});
            if (me.rank < 2)
                batch.push_back({1, me.rank + 1, 0, buffer.tensor});
            for (const Request &request : postBatch(me, batch))
                EXPECT_OK(me.wait(request));
            EXPECT_TRUE(buffer.holds(seed));
        }
    });
}

TEST_P(Nccl, ASwapInPlaceIsRefusedWithBothNamed)
{
    job().run([](Rank &me) {
        const sw_tensor_t &tensor = me.buffer(kSmall, me.rank).tensor;
        me.meet();
        sw_operation_t swap[] = {{1, me.peer, 0, tensor}, {0, me.peer, 0, tensor}};
        sw_request_t *requests[2] = {};
        EXPECT_ERROR(sw_post_batch(me.group.get(), swap, 2, requests), SW_ERR_INVALID,
                     "overlaps a pending transfer's (send to rank");
        me.meet();
    });
}

TEST_P(Nccl, AReceiveCannotBeTakenBackSoItsRetryFails)
{
    job().run([](Rank &me) {
        openLane(me);
        if (me.rank == 1) {
            Request first = me.irecv(me.buffer(kSmall), 0);
            int withdrawn = 1;
            EXPECT_OK(sw_request_cancel(first.get(), &withdrawn));
            EXPECT_EQ(withdrawn, 0);
            EXPECT_OK(sw_request_abandon(first.get()));
            EXPECT_EQ(tryPost(me, false, 0), SW_ERR_CANCELLED);
            EXPECT_ERROR(sw_request_wait(first.get(), kPatience), SW_ERR_CANCELLED,
                         "NCCL cannot take a receive back");
        }
        me.meet();
    });
}

} // namespace
