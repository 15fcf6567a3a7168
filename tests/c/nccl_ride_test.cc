// Values whose tensors ride NCCL between hosts, and the orders of calls that must not deadlock.
#include <algorithm>
#include <deque>
#include <future>
#include <random>

#include "nccl_job.h"

namespace lanes {
namespace {

// Required, so that a ride is waited for even on a loaded machine.
class NcclRide : public Nccl {
protected:
    static Job required(int size = 2, Environment environment = {}, std::set<int> killed = {})
    {
        environment["STAGEWIRE_NCCL"] = "1";
        return job(size, std::move(environment), std::move(killed));
    }
};

INSTANTIATE_TEST_SUITE_P(Queues, NcclRide, testing::Values(1, 8));

// A list of tensors.
Request isendValue(Rank &me, const std::vector<Buffer *> &buffers, int to, int64_t tag = 0)
{
    std::vector<sw_item_t> items{{.kind = SW_KIND_LIST, .length = buffers.size()}};
    for (const Buffer *buffer : buffers)
        items.push_back({.kind = SW_KIND_TENSOR, .tensor = buffer->tensor});
    sw_value_t value{items.data(), items.size()};
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_isend_value(me.group.get(), &value, to, tag, &request));
    return {request, sw_request_free};
}

void sendValue(Rank &me, size_t size, int seed, int to, int64_t timeoutMs = kPatience)
{
    Buffer &buffer = me.buffer(size, seed);
    ASSERT_OK(me.wait(isendValue(me, {&buffer}, to), timeoutMs));
    buffer.fill(kBlank); // a completed send must not depend on it
}

// A posted receive. Its tensors are made beforehand, and it refuses a value of other sizes.
class Incoming {
public:
    Incoming(Rank &me, std::vector<Buffer *> buffers, int from, int64_t tag = 0)
        : me_(me), buffers_(std::move(buffers))
    {
        sw_request_t *posted = nullptr;
        const sw_placer_t placer{place, this};
        EXPECT_OK(sw_irecv_value(me.group.get(), &placer, from, tag, &posted));
        request = {posted, sw_request_free};
    }
    Incoming(Rank &me, size_t size, int from, int64_t tag = 0)
        : Incoming(me, {&me.buffer(size)}, from, tag)
    {
    }

    Incoming(Rank &me, size_t size, const sw_stage_t &stage) : me_(me), buffers_{&me.buffer(size)}
    {
        sw_request_t *posted = nullptr;
        const sw_placer_t placer{place, this};
        sw_transfers_t transfers{};
        transfers.recv_forward.placer = &placer;
        EXPECT_OK(sw_exchange(&stage, &transfers, &posted));
        request = {posted, sw_request_free};
    }

    // Tensor i must hold the pattern `seed` + i.
    void expect(int seed)
    {
        ASSERT_OK(me_.wait(request));
        for (const Buffer *buffer : buffers_)
            EXPECT_TRUE(buffer->holds(seed++));
    }

    Request request;

private:
    static const char *place(void *context, sw_value_t *value)
    {
        auto &self = *static_cast<Incoming *>(context);
        self.value_.reset(value);
        for (size_t i = 1; i < value->count; i++) {
            sw_tensor_t &tensor = value->items[i].tensor;
            const sw_tensor_t &room = self.buffers_[i - 1]->tensor;
            if (tensor.shape[0] != room.shape[0])
                return "it has another size";
            tensor.data = room.data;
            tensor.device = room.device;
            tensor.stream = room.stream;
        }
        return nullptr;
    }

    Rank &me_;
    std::vector<Buffer *> buffers_;
    std::unique_ptr<sw_value_t, decltype(&sw_value_free)> value_{nullptr, sw_value_free};
};

void pass(Rank &me, size_t size, int seed)
{
    me.rank == 0 ? sendValue(me, size, seed, 1) : Incoming(me, size, 0).expect(seed);
}

// The first ride opens the communicator, and shows each end's GPU.
void openPair(Rank &me)
{
    pass(me, kSmall, 0);
    me.meet();
}

void expectAllRode(Rank &me, int from, size_t bytes)
{
    EXPECT_EQ(me.bytesBy(from, SW_PATH_NCCL), bytes);
    EXPECT_EQ(me.bytesBy(from, SW_PATH_CUDA_TCP), 0);
}

TEST_P(NcclRide, CarriesEveryTensorOnOneCommunicatorAndFreesIt)
{
    required(2, {{"STAGEWIRE_CUDA_STAGING", "2MiB"}}).run([](Rank &me) {
        // More than one ride takes, and one that is larger than the staging memory.
        std::vector<size_t> sizes(70, kSmall);
        sizes.insert(sizes.end(), {1, kUnbuffered, kLarge});
        for (int sender : {0, 1}) {
            std::vector<Buffer *> buffers;
            buffers.reserve(sizes.size());
            for (int seed = 0; size_t size : sizes)
                buffers.push_back(&me.buffer(size, me.rank == sender ? seed++ : kBlank));
            if (me.rank == sender)
                ASSERT_OK(me.wait(isendValue(me, buffers, me.peer)));
            else
                Incoming(me, buffers, SW_ANY_SOURCE).expect(0);
        }
        expectAllRode(me, me.peer, 70 * kSmall + 1 + kUnbuffered + kLarge);
        EXPECT_EQ(simOpenCommunicators(), 1);
        me.meet();
        EXPECT_OK(sw_group_close(me.group.get()));
        EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
    });
}

TEST_P(NcclRide, EveryRankOfARingMaySendBeforeItReceives)
{
    for (int size : {2, 3}) {
        required(size).run([](Rank &me) {
            int next = (me.rank + 1) % me.size, previous = (me.rank + me.size - 1) % me.size;
            for (int round = 0; round < 3; round++) {
                for (int i = 0; i < 2; i++)
                    sendValue(me, kUnbuffered, 10 * round + me.rank + i, next);
                Incoming first(me, kUnbuffered, previous), second(me, kUnbuffered, previous);
                second.expect(10 * round + previous + 1);
                first.expect(10 * round + previous);
            }
            expectAllRode(me, previous, 6 * kUnbuffered);
            me.meet();
        });
    }
}

TEST_P(NcclRide, PostsAndWaitsMayComeInAnyOrder)
{
    required(3).run([](Rank &me) {
        std::minstd_rand random(me.rank + 1);
        for (int round = 0; round < 4; round++) {
            std::vector<std::pair<int, bool>> posts; // the other rank, and whether to send
            for (int step : {1, 2}) {
                posts.emplace_back((me.rank + step) % 3, true);
                posts.emplace_back((me.rank + step) % 3, false);
            }
            std::ranges::shuffle(posts, random);
            std::deque<Incoming> incoming;
            std::vector<std::function<void()>> waits;
            for (auto [other, sends] : posts) {
                if (sends) {
                    Request sent =
                        isendValue(me, {&me.buffer(kUnbuffered, round + me.rank)}, other);
                    waits.emplace_back([&me, sent] { EXPECT_OK(me.wait(sent)); });
                } else {
                    Incoming *each = &incoming.emplace_back(me, kUnbuffered, other);
                    waits.emplace_back([each, seed = round + other] { each->expect(seed); });
                }
            }
            std::ranges::shuffle(waits, random);
            for (const auto &wait : waits)
                wait();
        }
        expectAllRode(me, (me.rank + 1) % 3, 4 * kUnbuffered);
        me.meet();
    });
}

TEST_P(NcclRide, ASwapInPlaceSendsTheOldValues)
{
    required().run([](Rank &me) {
        Buffer &buffer = me.buffer(kUnbuffered, me.rank);
        Request sent = isendValue(me, {&buffer}, me.peer);
        Incoming incoming(me, {&buffer}, me.peer);
        ASSERT_OK(me.wait(sent));
        incoming.expect(me.peer);
        expectAllRode(me, me.peer, kUnbuffered);
        me.meet();
    });
}

TEST_P(NcclRide, OneThatCameEarlyOutlivesItsSenderAndAWithdrawal)
{
    required(2, {}, {0}).run([](Rank &me) {
        openPair(me);
        if (me.rank == 0) {
            sendValue(me, kUnbuffered, 1, 1);
            me.die();
        }
        Buffer never(1, SW_MEMORY_CPU, 0, nullptr);
        EXPECT_ERROR(me.wait(me.irecv(never, 0)), SW_ERR_PEER_DIED, "rank 0 died");
        {
            Gate gate(me.stream);
            Incoming withdrawn(me, kUnbuffered, 0);
            int cancelled = 0;
            EXPECT_OK(sw_request_cancel(withdrawn.request.get(), &cancelled));
            EXPECT_TRUE(cancelled);
        }
        Incoming(me, kUnbuffered, 0).expect(1);
        expectAllRode(me, 0, kSmall + kUnbuffered);
    });
}

TEST_P(NcclRide, AMismatchUsesItsValueUpAndLaterOnesRideOn)
{
    required().run([](Rank &me) {
        if (me.rank == 0)
            sendValue(me, kUnbuffered, 1, 1);
        else
            EXPECT_ERROR(me.wait(Incoming(me, kSmall, 0).request), SW_ERR_MISMATCH,
                         "it has another size");
        pass(me, kUnbuffered, 2);
        expectAllRode(me, me.peer, me.rank * kUnbuffered);
        me.meet();
    });
}

TEST_P(NcclRide, WhatNobodyBlocksOnGoesThroughHostMemory)
{
    required().run([](Rank &me) {
        for (int poller : {0, 1}) {
            std::optional<Incoming> incoming;
            Request request = me.rank == 0 ? isendValue(me, {&me.buffer(kUnbuffered, poller)}, 1)
                                           : incoming.emplace(me, kUnbuffered, 0).request;
            if (me.rank == poller) {
                EXPECT_TRUE(eventually([&] { return sw_request_test(request.get()) == SW_OK; }));
            }
            me.rank == 0 ? (void)me.wait(request) : incoming->expect(poller);
        }
        EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), 2 * kUnbuffered * me.rank);
        EXPECT_EQ(simCallCount("ncclSend") + simCallCount("ncclRecv"), 0);
        me.meet();
    });
}

TEST_P(NcclRide, AShortTimeoutDoesNotWaitForARide)
{
    required().run([](Rank &me) {
        openPair(me);
        if (me.rank == 0)
            sendValue(me, kSmall, 1, 1, 900);
        me.meet();
        if (me.rank == 1)
            Incoming(me, kSmall, 0).expect(1);
        me.meet();
    });
}

TEST_P(NcclRide, AnEndThatStaysAwayHoldsUpNoTransferAndTheRouteThenRests)
{
    job().run([](Rank &me) {
        const int count = 30; // at a second each, they would outlast the bound below
        double began = unloadedClock();
        for (int seed = 0; seed < count; seed++) {
            Request sent;
            if (me.rank == 0 && seed % 2)
                sendValue(me, kSmall, seed, 1);
            else if (me.rank == 0)
                sent = isendValue(me, {&me.buffer(kSmall, seed)}, 1);
            else if (seed % 2 == 0)
                Incoming(me, kSmall, 0).expect(seed);
            me.meet();
            if (me.rank == 1 && seed % 2)
                Incoming(me, kSmall, 0).expect(seed);
            if (sent) {
                EXPECT_OK(me.wait(sent));
            }
            me.meet();
        }
        EXPECT_LT(unloadedClock() - began, count - 5);
        EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), count * kSmall * me.rank);
    });
}

// The lane's kernel stands for a collective, which each rank queues on another side of the value.
TEST_P(NcclRide, AKernelThatWaitsForTheOtherRankMayStandInEitherQueue)
{
    job().run([](Rank &me) {
        openLane(me);
        openPair(me);
        for (int spinner : {0, 1}) {
            Buffer &value = me.buffer(kUnbuffered, me.rank == 0 ? spinner : kBlank);
            Buffer &other = me.buffer(kUnbuffered, me.rank == 0 ? 9 : kBlank);
            auto post = [&] { return me.rank == 0 ? me.isend(other, 1) : me.irecv(other, 0); };
            Request lane = me.rank == 1 && spinner == 1 ? post() : nullptr;
            std::optional<Incoming> incoming;
            Request request = me.rank == 0 ? isendValue(me, {&value}, 1)
                                           : incoming.emplace(me, std::vector{&value}, 0).request;
            if (me.rank == 0 && spinner == 0)
                lane = post();
            ASSERT_OK(me.wait(request));
            ASSERT_OK(me.wait(lane ? lane : post()));
            EXPECT_TRUE(value.holds(spinner));
            EXPECT_TRUE(other.holds(9));
        }
        me.meet();
    });
}

TEST_P(NcclRide, ADeathInARideFailsItAndFreesTheGpu)
{
    for (int victim : {0, 1}) {
        required(2, {{"SIM_NCCL_SILENT", "1"}}, {victim}).run([victim](Rank &me) {
            openPair(me);
            std::future<void> dying;
            if (me.rank == victim) {
                simBlockCall("ncclGroupEnd");
                dying = std::async(std::launch::async, [&] {
                    eventually([] { return simBlockedThreads("ncclGroupEnd") == 1; });
                    sleepMs(100); // for the other's kernel to start
                    me.die();
                });
            }
            std::optional<Incoming> incoming;
            Request request = me.rank == 0 ? isendValue(me, {&me.buffer(kLarge, 1)}, 1)
                                           : incoming.emplace(me, kLarge, 0).request;
            EXPECT_ERROR(sw_request_wait(request.get(), kPatience), SW_ERR_PEER_DIED,
                         "rank " + std::to_string(victim) + " died");
            EXPECT_LT(me.secondsSinceDeath(), 2);
            EXPECT_TRUE(me.buffer(kSmall, 3).holds(3));
        });
    }
}

TEST_P(NcclRide, AFailureOfNcclLosesNothing)
{
    const std::function<void()> faults[] = {[] { simBreakNccl(); },
                                            [] { simFailCall("ncclGroupEnd", 2); }};
    for (int odd : {0, 1}) {
        Log log;
        required().run([&](Rank &me) {
            openPair(me);
            if (me.rank == odd)
                faults[odd]();
            for (int seed = 1; seed < 3; seed++)
                pass(me, kLarge, seed);
            EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), 2 * kLarge * me.rank);
            me.meet();
        });
        EXPECT_EQ(log.count("through host memory, since NCCL failed"), 1) << log.text();
    }
}

TEST_P(NcclRide, OneThatAnEndLaunchesTooLateIsAbortedAndLosesNothing)
{
    required().run([](Rank &me) {
        openPair(me);
        std::future<void> late;
        if (me.rank == (GetParam() == 1)) {
            simBlockCall("ncclGroupEnd");
            late = std::async(std::launch::async, [&] {
                me.meet();
                simReleaseCall("ncclGroupEnd");
            });
        } else {
            late = std::async(std::launch::async, [&] {
                EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
                me.meet();
            });
        }
        pass(me, kLarge, 1);
        late.get();
        EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), me.rank * kLarge);
        me.meet();
    });
}

// Invites a ride, by blocking on another thread for as long as `meanwhile` runs.
void attend(Rank &me, const std::function<void()> &meanwhile)
{
    Buffer sent(1, SW_MEMORY_CPU, 0, nullptr), received(1, SW_MEMORY_CPU, 0, nullptr);
    Request request = me.irecv(received, me.rank);
    auto blocked = std::async(std::launch::async, [&] { EXPECT_OK(me.wait(request)); });
    sleepMs(100);
    meanwhile();
    EXPECT_OK(me.wait(me.isend(sent, me.rank)));
    blocked.get();
}

// The sender invites twice, and answers the first proposal after that has been given up. By then a
// second one would start with the other tensor. Which rank proposes is chance, so each has a turn.
TEST_P(NcclRide, ALateAnswerIsNotTakenForThatOfALaterProposal)
{
    auto send = [](Rank &me) {
        Request first = isendValue(me, {&me.buffer(kUnbuffered, 1)}, me.peer, 1);
        Request second = isendValue(me, {&me.buffer(kUnbuffered, 2)}, me.peer, 2);
        me.meet();
        attend(me, [] {});
        attend(me, [&] {
            simBlockCall("cuEventQuery");
            me.meet();
            sleepMs(1500);
            simReleaseCall("cuEventQuery");
        });
        EXPECT_OK(me.wait(first));
        EXPECT_OK(me.wait(second));
    };
    auto receive = [](Rank &me) {
        Incoming second(me, kUnbuffered, me.peer, 2);
        auto waiting = std::async(std::launch::async, [&] { second.expect(2); });
        sleepMs(100);
        simBlockCall("cuEventQuery");
        me.meet();
        me.meet();
        simReleaseCall("cuEventQuery");
        sleepMs(100);
        Incoming(me, kUnbuffered, me.peer, 1).expect(1);
        waiting.get();
    };
    job().run([&](Rank &me) {
        for (int sender : {0, 1}) {
            me.group = me.join();
            openPair(me);
            me.rank == sender ? send(me) : receive(me);
            me.meet();
        }
    });
}

TEST_P(NcclRide, ABlockingVerbThatTimesOutInARideAbortsTheGroup)
{
    required().run([](Rank &me) {
        sw_stage_t stage{me.group.get(), {2, 1, SW_STYLE_LOOP, 0}, me.rank, 6000};
        if (me.rank == 1) {
            simBlockCall("ncclGroupEnd");
            auto late = std::async(std::launch::async, [&] {
                me.meet();
                simReleaseCall("ncclGroupEnd");
            });
            Incoming incoming(me, kLarge, stage);
            EXPECT_ERROR(me.wait(incoming.request), SW_ERR_PEER_DIED, "rank 0 aborted the group");
            late.get();
            return;
        }
        sw_item_t items[] = {{.kind = SW_KIND_LIST, .length = 1},
                             {.kind = SW_KIND_TENSOR, .tensor = me.buffer(kLarge, 1).tensor}};
        sw_value_t value{items, 2};
        sw_transfers_t transfers{};
        transfers.send_forward.value = &value;
        auto began = std::chrono::steady_clock::now();
        EXPECT_EQ(sw_exchange(&stage, &transfers, nullptr), SW_ERR_TIMEOUT);
        EXPECT_LT(std::chrono::steady_clock::now() - began, std::chrono::seconds(25))
            << "it waited for the ride's own limit";
        me.meet();
    });
}

TEST_P(NcclRide, ThreadsMayEachPassValuesOfTheirOwn)
{
    required().run([](Rank &me) {
        auto exchange = [&](int tag) {
            for (int seed = tag; seed < tag + 8; seed++) {
                ASSERT_OK(me.wait(isendValue(me, {&me.buffer(kUnbuffered, seed)}, me.peer, tag)));
                Incoming(me, kUnbuffered, me.peer, tag).expect(seed);
            }
        };
        auto other = std::async(std::launch::async, exchange, 10);
        exchange(20);
        other.get();
        expectAllRode(me, me.peer, 16 * kUnbuffered);
        me.meet();
    });
}

TEST_P(NcclRide, APairThatNcclCannotServeUsesHostMemory)
{
    for (auto [variable, value] : {std::pair{"SIM_NCCL_REFUSE", "1"}, {"STAGEWIRE_NCCL", "0"}}) {
        Job mixed = required();
        mixed.rankEnvironment[1] = {{variable, value}};
        mixed.run([](Rank &me) {
            pass(me, kUnbuffered, 1);
            EXPECT_EQ(me.bytesBy(me.peer, SW_PATH_CUDA_TCP), me.rank * kUnbuffered);
            EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
            me.meet();
        });
    }
}

TEST_P(NcclRide, WithNoGpuMemoryToParkInItGoesThroughHostMemory)
{
    required().run([](Rank &me) {
        Buffer &sent = me.buffer(kUnbuffered, me.rank), &received = me.buffer(kUnbuffered);
        simFailCall("cuMemAlloc", 2);
        ASSERT_OK(me.wait(isendValue(me, {&sent}, me.peer)));
        Incoming(me, {&received}, me.peer).expect(me.peer);
        me.meet();
    });
}

} // namespace
} // namespace lanes
