// What collectives promise beyond their results: checks, failures, progress and cost.
#include <malloc.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <thread>

#include "collective.h"

namespace {

using Values = std::vector<int32_t>;

// ---- Disagreements ----

struct Disagreement {
    const char *name;
    std::function<void(sw_collective_t &usual, sw_collective_t &odd)> arrange;
    const char *usual, *odd;
};

const Disagreement kDisagreements[] = {
    {"Count", [](auto &, auto &odd) { odd.count = 5; }, "all_reduce(int32[4], sum)",
     "all_reduce(int32[5], sum)"},
    {"CountAndAlgorithm", [](auto &, auto &odd) { odd.count = 100'000; },
     "all_reduce(int32[4], sum)", "all_reduce(int32[100000], sum)"},
    {"Dtype", [](auto &, auto &odd) { odd.dtype = SW_FLOAT32; }, "all_reduce(int32[4], sum)",
     "all_reduce(float32[4], sum)"},
    {"Reduction", [](auto &, auto &odd) { odd.reduction = SW_MAXIMUM; },
     "all_reduce(int32[4], sum)", "all_reduce(int32[4], max)"},
    {"Kind", [](auto &, auto &odd) { odd.kind = SW_BROADCAST; }, "all_reduce(int32[4], sum)",
     "broadcast(int32[4], root 0)"},
    {"BothSend",
     [](auto &usual, auto &odd) {
         usual.kind = odd.kind = SW_BROADCAST;
         odd.root = 1;
     },
     "broadcast(int32[4], root 0)", "broadcast(int32[4], root 1)"},
    {"NeitherSends",
     [](auto &usual, auto &odd) {
         usual.kind = odd.kind = SW_BROADCAST;
         usual.root = 1;
     },
     "broadcast(int32[4], root 1)", "broadcast(int32[4], root 0)"},
};

class Disagreeing : public testing::TestWithParam<Disagreement> {};

INSTANTIATE_TEST_SUITE_P(, Disagreeing, testing::ValuesIn(kDisagreements),
                         [](const auto &each) { return each.param.name; });

TEST_P(Disagreeing, EveryRankLearnsOfBothCalls)
{
    // In a group of 20, some ranks hear of it only from others.
    int many = GetParam().name == std::string("Count") ? 20 : 4;
    for (const auto &[size, link] : {std::pair{2, "Default"}, {many, "Tcp"}}) {
        Job{size, linkNamed(link)}.run([&](Rank &me) {
            Values values(100'000, me.rank), next(1, 1);
            sw_collective_t usual = sumOf(values);
            usual.count = 4;
            sw_collective_t odd = usual;
            GetParam().arrange(usual, odd);
            const sw_collective_t &mine = me.rank == 1 ? odd : usual;
            sw_status_t status = run(me, mine);
            if (status == SW_OK) {
                EXPECT_EQ(mine.kind, SW_BROADCAST);
                EXPECT_EQ(values[0], mine.root);
                status = run(me, sumOf(next));
            }
            if (status == SW_OK) { // rank 1 sent its share before it noticed
                EXPECT_EQ(next[0], me.size);
                status = run(me, sumOf(next));
            }
            EXPECT_ERROR(status, SW_ERR_MISMATCH, "the ranks disagree on collective 1: ");
            EXPECT_ERROR(status, SW_ERR_MISMATCH, std::string("rank 1 called ") + GetParam().odd);
            EXPECT_ERROR(status, SW_ERR_MISMATCH, GetParam().usual);
            EXPECT_ERROR(run(me, sumOf(next)), SW_ERR_MISMATCH, GetParam().odd);
            me.meet();
        });
    }
}

TEST(Collectives, AnAllToAllWhoseBlocksDoNotFitNamesBothSizes)
{
    Job{}.run([](Rank &me) {
        Values in(8), out(8);
        sw_block_t sent[] = {{in.data(), 2}, {&in[2], me.rank == 0 ? 3U : 2U}};
        sw_block_t received[] = {{out.data(), 2}, {&out[2], 2}};
        sw_collective_t call = callOf(SW_ALL_TO_ALL, SW_INT32, 0, nullptr, nullptr);
        call.input_blocks = sent;
        call.output_blocks = received;
        sw_status_t status = run(me, call);
        EXPECT_ERROR(status == SW_OK ? run(me, call) : status, SW_ERR_MISMATCH,
                     "rank 0 called all_to_all(int32) with 3 elements for rank 1, but rank 1 "
                     "called all_to_all(int32) for 2 elements from rank 0");
        me.meet();
    });
}

TEST(Collectives, ABarrierInPlaceOfOneIsAMismatch)
{
    Job{3}.run([](Rank &me) {
        Values values(1);
        EXPECT_ERROR(me.rank == 1 ? run(me, sumOf(values)) : me.wait(me.ibarrier()),
                     SW_ERR_MISMATCH,
                     "rank 0 called barrier(), but rank 1 called all_reduce(int32[1], sum)");
        me.meet();
    });
}

// As when a checkpoint is saved in the background.
TEST(Collectives, AnotherThreadsComeInAnyOrderWithBarriersAndWithAnotherLibrarys)
{
    Job{}.run([](Rank &me) {
        Values values(1, 1);
        auto sum = [&] { EXPECT_OK(run(me, sumOf(values))); };
        std::jthread background = me.rank == 0 ? std::jthread(sum) : std::jthread();
        sleepMs(me.rank == 0 ? 350 : 0);
        sw_request_t *foreign = nullptr;
        EXPECT_OK(sw_collective_begin(me.group.get(), "all_gather", &foreign));
        EXPECT_OK(sw_collective_end(foreign));
        sw_request_free(foreign);
        EXPECT_OK(me.wait(me.ibarrier()));
        if (me.rank == 1)
            sum();
    });
}

TEST(Collectives, ARootThatHasExitedIsStillFoundToDisagree)
{
    Job{}.run([](Rank &me) {
        Values values(2 + me.rank, 7 * me.peer);
        if (me.rank == 0) {
            EXPECT_OK(run(me, broadcastOf(values, 0)));
            return;
        }
        me.outlive(0);
        EXPECT_ERROR(run(me, broadcastOf(values, 0)), SW_ERR_MISMATCH, "broadcast(int32[2]");
        EXPECT_EQ(values, Values(3));
    });
}

TEST(Collectives, BadArgumentsAreRefusedAndUseUpNoTurn)
{
    Job{}.run([](Rank &me) {
        Values values(4, 1);
        auto changed = [&](const std::function<void(sw_collective_t &)> &change) {
            sw_collective_t call = sumOf(values);
            change(call);
            return me.rank == 0 ? run(me, call) : SW_OK;
        };
        if (me.rank == 0) {
            EXPECT_ERROR(changed([](auto &call) { call.struct_size = 8; }), SW_ERR_INVALID,
                         "struct_size is 8");
            EXPECT_ERROR(changed([](auto &call) { call.output = nullptr; }), SW_ERR_INVALID,
                         "the output of all_reduce is NULL");
            EXPECT_ERROR(changed([](auto &call) { call.count = SIZE_MAX / 2; }), SW_ERR_INVALID,
                         "128 TiB");
            EXPECT_ERROR(changed([](auto &call) { call.reduction = SW_SCALED_SUM; }),
                         SW_ERR_UNSUPPORTED, "scaled sum of int32");
            EXPECT_ERROR(changed([](auto &call) { call.dtype = SW_BITS8; }), SW_ERR_UNSUPPORTED,
                         "sum of bits8");
            EXPECT_ERROR(run(me, broadcastOf(values, 2)), SW_ERR_INVALID, "the root is 2");
        }
        EXPECT_OK(run(me, sumOf(values)));
        EXPECT_EQ(values, Values(4, 2));
    });
}

TEST(Collectives, NothingIsReadBeyondTheStructOfAnEarlierHeader)
{
    Job{}.run([](Rank &me) {
        Values values(4, 1);
        sw_collective_t call = sumOf(values);
        call.struct_size = offsetof(sw_collective_t, allocated_blocks);
        call.queue = 77; // padding, to that header
        EXPECT_OK(run(me, call));
        EXPECT_EQ(values, Values(4, 2));
    });
}

// ---- Failures ----

class CollectiveLinks : public testing::TestWithParam<Link> {};

INSTANTIATE_TEST_SUITE_P(, CollectiveLinks, testing::Values(linkNamed("Default"), linkNamed("Tcp")),
                         linkName);

// Rank 0 waits first for rank 1, which is alive and busy.
TEST_P(CollectiveLinks, ADeathFailsThemAllAndLeavesTransfersWorking)
{
    Job{.size = 4, .link = GetParam(), .killed = {3}}.run([](Rank &me) {
        Values values(1);
        if (me.rank == 3)
            me.die();
        if (me.rank == 1)
            me.expect(kSmall, 0, 0);
        EXPECT_ERROR(run(me, sumOf(values)), SW_ERR_PEER_DIED, "rank 3 died");
        EXPECT_EQ(sw_last_lost_rank(), 3);
        EXPECT_ERROR(run(me, sumOf(values)), SW_ERR_PEER_DIED, "rank 3 died");
        if (me.rank == 0) {
            me.send(kSmall, 0, 1);
            me.send(kSmall, 0, 2);
        }
        if (me.rank == 2)
            me.expect(kSmall, 0, 0);
        else if (me.rank == 1)
            me.send(kSmall, 1, 0);
        else
            me.expect(kSmall, 1, 1);
    });
}

// Rank 3 gets a broadcast by way of rank 2, which enters once the others have exited.
TEST_P(CollectiveLinks, ARankThatDiesAfterItsPartFailsNobody)
{
    for (sw_collective_kind_t kind : {SW_BROADCAST, SW_GATHER}) {
        int root = kind == SW_GATHER ? 3 : 0;
        Job{.size = 4, .link = GetParam(), .killed = {0, 1}}.run([&](Rank &me) {
            Values own(1, me.rank + 1), all(4, me.rank + 1);
            if (me.rank == 2) {
                me.outlive(0);
                me.outlive(1);
                sleepMs(700); // several checks of rank 3's stalled collective
            }
            EXPECT_OK(run(me, callOf(kind, SW_INT32, 1, own.data(), all.data(), root)));
            if (me.rank < 2)
                me.die();
            if (me.rank == 3) {
                EXPECT_EQ(all, kind == SW_GATHER ? Values({1, 2, 3, 4}) : Values({1, 4, 4, 4}));
            }
        });
    }
}

// Only rank 3 enters, and it waits for rank 2, which is alive.
TEST_P(CollectiveLinks, ARankThatDiesBeforeItsPartFailsThoseThatWaitForAnother)
{
    for (auto [kind, root] : {std::pair{SW_ALL_REDUCE, 0}, {SW_BROADCAST, 0}, {SW_SCATTER, 2}}) {
        Job{.size = 4, .link = GetParam(), .killed = {0}}.run([&](Rank &me) {
            Values values(4);
            sw_collective_t call = callOf(kind, SW_INT32, 1, values.data(), values.data(), root);
            Request request = me.rank == 3 ? start(me, call) : nullptr;
            me.meet();
            if (me.rank == 0)
                me.die();
            if (me.rank != 3) {
                me.outlive(3);
                return;
            }
            EXPECT_ERROR(me.wait(request), SW_ERR_PEER_DIED, "rank 0 died");
            EXPECT_LT(me.secondsSinceDeath(), 2);
        });
    }
}

// Rank 1 has arrived, but is stopped before it can pass the release on to rank 3.
TEST_P(CollectiveLinks, ARankThatDiesAfterABarrierFailsNobody)
{
    Job{.size = 4, .link = GetParam(), .killed = {0}}.run([](Rank &me) {
        EXPECT_OK(me.wait(me.ibarrier())); // opens the links
        Request barrier = me.rank == 0 ? nullptr : me.ibarrier();
        if (me.rank % 2) // each follows its sender's arrival, so rank 1's has gone up by the end
            me.rank == 3 ? me.send(kSmall, 0, 1) : me.expect(kSmall, 0, 3);
        me.meet();
        if (me.rank == 0) {
            stopProcess(me.pidOf(1));
            EXPECT_OK(me.wait(me.ibarrier()));
            me.die();
        }
        if (me.rank == 3) {
            me.outlive(0);
            EXPECT_EQ(sw_request_wait(barrier.get(), 800), SW_ERR_TIMEOUT) << sw_last_error();
            kill(me.pidOf(1), SIGCONT);
        }
        EXPECT_OK(me.wait(barrier));
    });
}

// Rank 1's arrival reaches rank 0 while the link back is still in its handshake.
TEST(Collectives, ABarrierCompletesOnlyOnceItsReleaseHasBeenSent)
{
    for (int attempt = 0; attempt < 10 && !HasFailure(); attempt++) {
        Job{.link = linkNamed("Tcp"), .killed = {0}}.run([](Rank &me) {
            EXPECT_OK(me.wait(me.ibarrier()));
            if (me.rank == 0)
                me.die();
        });
    }
}

TEST_P(CollectiveLinks, ARankThatClosesFailsOnlyThoseThatItNeverEntered)
{
    Job{3, GetParam()}.run([](Rank &me) {
        Values values(4, me.rank);
        if (me.rank != 2)
            me.outlive(2);
        EXPECT_OK(run(me, broadcastOf(values, 2)));
        EXPECT_EQ(values, Values(4, 2));
        if (me.rank == 2)
            return;
        EXPECT_ERROR(run(me, sumOf(values)), SW_ERR_PEER_LEFT, "rank 2 closed the group");
        me.send(kSmall, me.rank, 1 - me.rank);
        me.expect(kSmall, 1 - me.rank, 1 - me.rank);
    });
}

TEST_P(CollectiveLinks, ClosingLetsAPendingOneFinish)
{
    Job{3, GetParam()}.run([](Rank &me) {
        Values values(kMiB, 1);
        sleepMs(me.rank == 2 ? 50 : 0);
        Request request = start(me, sumOf(values));
        EXPECT_OK(sw_group_close(me.group.get()));
        EXPECT_OK(sw_request_status(request.get()));
        EXPECT_EQ(values, Values(kMiB, 3));
    });
}

TEST(Collectives, ATimeoutNamesTheAbsentRankAndLeavesItPosted)
{
    Job{3}.run([](Rank &me) {
        Values values(4, 1);
        if (me.rank == 2)
            me.meet();
        Request request = start(me, sumOf(values));
        if (me.rank != 2) {
            sw_status_t status = sw_request_wait(request.get(), 150);
            EXPECT_ERROR(status, SW_ERR_TIMEOUT, "finish a collective (all_reduce)");
            EXPECT_ERROR(status, SW_ERR_TIMEOUT, "Not in the collective: rank 2");
            me.meet();
        }
        EXPECT_OK(me.wait(request));
        EXPECT_EQ(values, Values(4, 3));
    });
}

TEST(Collectives, ARankThatIsStoppedInsideOneIsNamed)
{
    Job{4}.run([](Rank &me) {
        Values values(kMiB, 1);
        Request request = me.rank == 3 ? start(me, sumOf(values)) : nullptr;
        me.meet();
        if (me.rank == 0)
            stopProcess(me.pidOf(3));
        if (me.rank == 1 || me.rank == 2)
            me.expect(kSmall, 0, 0);
        for (int other = 1; me.rank == 0 && other <= 2; other++)
            me.send(kSmall, 0, other);
        if (!request)
            request = start(me, sumOf(values));
        if (me.rank == 0) {
            EXPECT_ERROR(sw_request_wait(request.get(), 300), SW_ERR_TIMEOUT,
                         "end at rank 3, which is stopped");
            kill(me.pidOf(3), SIGCONT);
        }
        EXPECT_OK(me.wait(request));
    });
}

TEST(Collectives, TheRetryOfOneThatHasSentFailsOnEveryRank)
{
    Job{}.run([](Rank &me) {
        Values values(kMiB, 1);
        if (me.rank == 0) {
            Request request = start(me, sumOf(values));
            int withdrawn = 1;
            EXPECT_OK(sw_request_cancel(request.get(), &withdrawn));
            EXPECT_EQ(withdrawn, 0);
            EXPECT_OK(sw_request_abandon(request.get()));
            EXPECT_EQ(sw_request_status(request.get()), SW_ERR_UNDELIVERED);
        }
        me.meet();
        EXPECT_ERROR(run(me, sumOf(values)), SW_ERR_UNDELIVERED,
                     "rank 0 timed out or was interrupted in collective 1 (all_reduce)");
        EXPECT_OK(me.wait(me.ibarrier()));
        EXPECT_OK(sw_group_close(me.group.get()));
    });
}

TEST(Collectives, ABroadcastThatHasReceivedNothingCanBeRetried)
{
    Job{3}.run([](Rank &me) {
        Values values(4, me.rank + 1), spare(4);
        for (int attempt = 0; me.rank != 0 && attempt < 2; attempt++) {
            Request request = start(me, broadcastOf(spare, 0));
            EXPECT_EQ(sw_request_wait(request.get(), 1), SW_ERR_TIMEOUT);
            EXPECT_OK(sw_request_abandon(request.get()));
            EXPECT_EQ(sw_request_status(request.get()), SW_ERR_CANCELLED);
        }
        me.meet();
        EXPECT_OK(run(me, broadcastOf(values, 0)));
        EXPECT_OK(run(me, sumOf(values)));
        EXPECT_EQ(values, Values(4, 3));
        EXPECT_EQ(spare, Values(4));
    });
}

// ---- Order and progress ----

TEST_P(CollectiveLinks, TheyRunInOrderWithNobodyWaiting)
{
    Job{3, GetParam()}.run([](Rank &me) {
        Values forgotten(1, 1);
        sw_collective_t promised = sumOf(forgotten);
        promised.is_awaited = 1;
        Request unawaited = start(me, promised);
        EXPECT_TRUE(eventually([&] { return sw_request_status(unawaited.get()) == SW_OK; }));
        for (size_t count : {size_t{1}, kMiB / 4}) {
            Values values(count, 1);
            Request first = start(me, sumOf(values)), second = start(me, sumOf(values));
            EXPECT_TRUE(eventually([&] { return sw_request_status(second.get()) == SW_OK; }));
            EXPECT_EQ(values, Values(count, 9));
        }
    });
}

TEST(Collectives, TheTwoQueuesKeepTheirOwnOrderAndFailures)
{
    Job{}.run([](Rank &me) {
        Values values[] = {Values(1, 1), Values(kMiB, 2)};
        auto on = [&](int queue) {
            sw_collective_t call = sumOf(values[queue % 2]);
            call.queue = queue;
            return call;
        };
        Request first = start(me, on(me.rank));
        EXPECT_OK(run(me, on(me.peer)));
        EXPECT_OK(me.wait(first));
        EXPECT_EQ(values[0].back(), 2);
        EXPECT_EQ(values[1].back(), 4);
        EXPECT_ERROR(run(me, on(2)), SW_ERR_INVALID, "the queue is 2");
        if (me.rank == 0) {
            EXPECT_OK(sw_request_abandon(start(me, on(1)).get()));
        }
        me.meet();
        EXPECT_ERROR(run(me, on(1)), SW_ERR_UNDELIVERED, "gave it up");
        EXPECT_OK(run(me, on(0)));
    });
}

TEST(Collectives, AnAllGatherCanAllocateBlocksOfUnknownCounts)
{
    for (int size : {1, 4}) {
        Job{size}.run([](Rank &me) {
            auto valuesOf = [](int rank) {
                return Values(rank == 1 ? 0 : 1 + 50'000 * rank, rank);
            };
            Values own = valuesOf(me.rank);
            std::vector<sw_block_t> blocks(me.size);
            sw_collective_t call = callOf(SW_ALL_GATHER, SW_INT32, own.size(), own.data(), nullptr);
            call.allocated_blocks = blocks.data();
            EXPECT_OK(run(me, call));
            for (int rank = 0; rank < me.size; rank++) {
                auto *data = static_cast<int32_t *>(blocks[rank].data);
                EXPECT_EQ(Values(data, data + blocks[rank].count), valuesOf(rank));
                free(data);
            }
        });
    }
}

TEST(Collectives, OneThatFollowsAStreamReadsNothingBeforeIt)
{
    Job{2, linkNamed("Cuda")}.run([](Rank &me) {
        Values values(4);
        Gate gate(me.stream);
        sw_collective_t call = sumOf(values);
        call.follows_stream = 1;
        call.device = me.device;
        call.stream = me.stream;
        Request request = start(me, call);
        EXPECT_EQ(sw_request_wait(request.get(), 20), SW_ERR_TIMEOUT);
        values.assign(4, 1);
        gate.open();
        EXPECT_OK(me.wait(request));
        EXPECT_EQ(values, Values(4, 2));
    });
}

TEST(Collectives, MemoryThatATransferUsesIsTakenInProgramOrderOrRefused)
{
    Job{}.run([](Rank &me) {
        Buffer &shared = me.buffer(kLarge, me.rank);
        sw_collective_t call = callOf(SW_BROADCAST, SW_UINT8, kLarge, nullptr, shared.tensor.data);
        Request send = me.isend(shared, me.peer);
        EXPECT_OK(run(me, call));
        EXPECT_TRUE(shared.holds(0));
        me.expect(kLarge, me.peer, me.peer);
        EXPECT_OK(me.wait(send));
        me.meet();
        Request receive = me.irecv(shared, me.peer);
        EXPECT_ERROR(run(me, call), SW_ERR_INVALID, "overlaps a pending");
        me.meet();
        me.send(kLarge, 5, me.peer);
        EXPECT_OK(me.wait(receive));
    });
}

TEST(Collectives, ASumHasTheSameBitsOnEveryRankWhoeverComesFirst)
{
    for (int size : {3, 6, 10}) {
        Job{size}.run([](Rank &me) {
            for (size_t count : {100, 50'000}) {
                std::vector<float> input(count), first, output(count), roots;
                for (size_t i = 0; i < count; i++)
                    input[i] = std::ldexp(std::sin(static_cast<float>(i * 31 + me.rank)), me.rank);
                for (int late = 0; late < 3; late++) {
                    sleepMs(me.rank == late ? 3 : 0);
                    EXPECT_OK(run(
                        me, callOf(SW_ALL_REDUCE, SW_FLOAT32, count, input.data(), output.data())));
                    EXPECT_TRUE(late == 0 || output == first);
                    first = output;
                }
                EXPECT_OK(run(me, callOf(SW_BROADCAST, SW_FLOAT32, count, nullptr, output.data())));
                EXPECT_TRUE(output == first);
            }
        });
    }
}

// ---- Cost ----

TEST(Collectives, SmallOnesOpenALogarithmicNumberOfLinks)
{
    // Each power of two as a distance either way, or the near members if a rank is held up.
    constexpr size_t kMembers = 64, kLinks = 2 * 6 + 19, kDescriptorsPerLink = 3;
    Job{kMembers}.run([](Rank &me) {
        size_t before = countEntries("/proc/self/fd");
        Values in(kMembers, 1), out(kMembers);
        for (int kind = SW_BROADCAST; kind <= SW_ALL_TO_ALL; kind++)
            EXPECT_OK(run(me, callOf(static_cast<sw_collective_kind_t>(kind), SW_INT32, 1,
                                     in.data(), out.data())));
        EXPECT_LE(countEntries("/proc/self/fd"), before + kLinks * kDescriptorsPerLink);
        me.meet();
    });
}

size_t allocatedBytes()
{
    struct mallinfo2 now = mallinfo2();
    return now.uordblks + now.hblkhd;
}

TEST(Collectives, ALargeReductionTakesLittleMemoryWhileARankIsLate)
{
    Job{3}.run([](Rank &me) {
        Values values(4 * kMiB, 1);
        size_t before = allocatedBytes(), most = before;
        sleepMs(me.rank == 0 ? 50 : 0);
        Request request = start(me, sumOf(values));
        while (sw_request_wait(request.get(), 1) == SW_ERR_TIMEOUT)
            most = std::max(most, allocatedBytes());
        EXPECT_LE(most, before + 4 * kMiB);
        EXPECT_EQ(values.back(), 3);
    });
}

} // namespace
