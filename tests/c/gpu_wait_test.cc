// A stream that waits for another rank after its host has moved on.
#include <unistd.h>

#include "job.h"
#include "sim/sim.h"

namespace {

constexpr size_t kSize = 200 * kKiB; // more than NCCL buffers
constexpr int64_t kShortTimeout = 1000;

Link path(const std::string &name, Environment environment)
{
    return provenLink(name, std::move(environment), 3);
}

const Link kLane = path("Lane", onLanes());

class GpuWait : public testing::TestWithParam<Link> {
protected:
    static Job job(int size, std::set<int> killed, std::set<int> fatal)
    {
        return {.size = size,
                .link = GetParam(),
                .killed = std::move(killed),
                .fatal = std::move(fatal)};
    }

    Log log_;
};

INSTANTIATE_TEST_SUITE_P(
    Paths, GpuWait,
    testing::Values(path("Ipc", {}), path("Host", {{"STAGEWIRE_CUDA_IPC", "0"}}),
                    path("Tcp", {{"STAGEWIRE_LINK", "tcp"}}), kLane,
                    path("LaneOneQueue", onLanes({{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}}))),
    linkName);

// Passes a tensor from each rank to the next. Only the hosts need to have got there.
Request relay(Rank &me, Buffer &buffer, int64_t timeoutMs = kShortTimeout * 10)
{
    Request receive = me.rank > 0 ? me.irecv(buffer, me.rank - 1) : nullptr;
    if (receive) {
        EXPECT_OK(me.wait(receive, timeoutMs));
    }
    if (me.rank < me.size - 1)
        me.isend(buffer, me.rank + 1);
    return receive;
}

// The same, to the end on every GPU, which opens the lanes. Gives a buffer for the next relay.
Buffer &warmUp(Rank &me)
{
    Buffer &first = me.buffer(kSize, me.rank == 0 ? 1 : kBlank);
    relay(me, first, kPatience);
    EXPECT_TRUE(first.holds(1));
    Buffer &next = me.buffer(kSize, me.rank == 0 ? 2 : kBlank);
    sim::synchronize(me.stream);
    me.meet();
    return next;
}

void failIfTheStreamRunsOn(Rank &me)
{
    sim::launch(me.stream, [] {
        std::puts("the stream was let go");
        std::fflush(nullptr);
        _exit(1);
    });
}

// A short wait that may be repeated, as a program that polls makes it.
Request relayByPolling(Rank &me, Buffer &buffer)
{
    Request request = me.rank == 0 ? me.isend(buffer, 1) : me.irecv(buffer, 0);
    EXPECT_TRUE(me.rank == 0 || eventually([&] { return me.wait(request, 1) == SW_OK; }));
    return request;
}

// Rank 0 sends from a stalled GPU, and then does `fail`. The others must end with those words.
void breakRelay(Rank &me, const std::function<void()> &fail, std::vector<std::string> words)
{
    Buffer &buffer = warmUp(me);
    if (me.rank == 0)
        simStall(me.device);
    else
        me.expectFatal(std::move(words));
    me.meet();
    relay(me, buffer, kShortTimeout);
    failIfTheStreamRunsOn(me);
    me.meet();
    if (me.rank > 0)
        sim::synchronize(me.stream);
    fail();
    me.outlive(me.size - 1);
    me.leaveStreamHeld();
}

TEST_P(GpuWait, ASendersDeathIsFatalDownstreamAndLetsNoStreamGo)
{
    job(3, {0}, {1, 2}).run([](Rank &me) { breakRelay(me, [&] { me.die(); }, {"rank 0 died"}); });
}

TEST_P(GpuWait, SoIsAFaultOnItsGpu)
{
    job(3, {}, {1, 2}).run([](Rank &me) {
        const char *cause = me.rank == 1 && me.link.name.starts_with("Lane")
                                ? "illegal memory access"
                                : "rank 0 aborted the group";
        breakRelay(me, [&] { simFault(me.device); }, {cause});
    });
}

TEST_P(GpuWait, SoIsItsAbort)
{
    job(2, {}, {1}).run([](Rank &me) {
        auto abortTwice = [&] {
            sw_group_abort(me.group.get());
            sleepMs(100); // by now NCCL's abort waits for the stalled GPU, and blocks the driver
            sw_group_abort(me.group.get());
        };
        breakRelay(me, abortTwice, {"rank 0 aborted the group"});
    });
}

TEST_P(GpuWait, AStalledSenderIsReportedAndThenTimesOut)
{
    Job stalled = job(3, {}, {1, 2});
    // Longer than the warm-up, since a report on that would silence the next.
    stalled.environment = {{"STAGEWIRE_HANG_REPORT", "1s"}};
    stalled.run([](Rank &me) {
        EXPECT_OK(sw_group_set_timeout(me.group.get(), me.rank == 1 ? 3000 : kPatience));
        std::vector<std::string> timedOut = {"its GPU timed out after 3 s",
                                             "The waits end at rank 0, whose GPU has not"};
        breakRelay(me, [] {}, me.rank == 1 ? timedOut : std::vector<std::string>{"rank 1 "});
    });
    EXPECT_GE(
        log_.count("stagewire: rank 2 has waited") + log_.count("stagewire: rank 1 has waited"), 1);
    EXPECT_GE(log_.count("rank 2  recv from rank 1, tag 0, CUDA uint8[204800], on its GPU"), 1);
}

TEST_P(GpuWait, ASlowSenderIsWaitedForBeyondAShortWaitsTimeout)
{
    job(2, {}, {}).run([](Rank &me) {
        Buffer &buffer = warmUp(me);
        if (me.rank == 0)
            simStall(me.device);
        Request request = relayByPolling(me, buffer);
        me.meet();
        sleepMs(1500);
        simResume(me.device);
        EXPECT_TRUE(buffer.holds(2));
        EXPECT_OK(sw_request_wait(request.get(), kPatience));
    });
}

TEST_P(GpuWait, ADeathIsFatalEvenWithTheDriverBlocked)
{
    job(2, {0}, {1}).run([](Rank &me) {
        Buffer &buffer = warmUp(me);
        if (me.rank == 0)
            simStall(me.device);
        relayByPolling(me, buffer);
        failIfTheStreamRunsOn(me);
        me.expectFatal({"rank 0 died"});
        if (me.rank == 0) {
            me.meet();
            sleepMs(300);
            me.die();
        }
        me.isend(me.buffer(kSmall), 1, 1); // its poll calls the driver, with the lock
        me.meet();
        sim::freeBlockingTheDriver(sim::allocate(1, me.device));
    });
}

TEST_P(GpuWait, WithoutAHookTheGroupFailsAndTheStreamStaysHeld)
{
    job(2, {0}, {}).run([](Rank &me) {
        Buffer &buffer = warmUp(me);
        if (me.rank == 0)
            simStall(me.device);
        Request receive = relayByPolling(me, buffer);
        failIfTheStreamRunsOn(me);
        me.meet();
        if (me.rank == 0)
            me.die();
        EXPECT_ERROR(sw_request_wait(receive.get(), kPatience), SW_ERR_PEER_DIED, "rank 0 died");
        EXPECT_ERROR(sw_group_check(me.group.get()), SW_ERR_PEER_DIED, "the group has failed");
        me.group.reset();
        sleepMs(300);
        me.leaveStreamHeld();
    });
    EXPECT_EQ(log_.count("rank 1 could not receive"), 1);
}

TEST_P(GpuWait, ADeathAfterTheDataHasComeIsAnOrdinaryError)
{
    Job{2, GetParam(), scaledTimes(25), {0}}.run([](Rank &me) {
        Buffer &buffer = warmUp(me);
        me.expectFatal({});
        if (me.rank == 0)
            simStall(me.device);
        relayByPolling(me, buffer);
        me.meet();
        simResume(me.device);
        EXPECT_TRUE(buffer.holds(2));
        me.meet();
        if (me.rank == 0)
            me.die();
        EXPECT_ERROR(me.wait(me.irecv(buffer, 0, 1)), SW_ERR_PEER_DIED, "rank 0 died");
        sleepMs(600); // longer than a held stream is given
    });
}

TEST(GpuWaitOnALane, ASendWithNoReceiveTimesOutAndLetsItsStreamGo)
{
    Log log;
    Job{2, kLane, {{"STAGEWIRE_HANG_REPORT", "100ms"}}}.run([](Rank &me) {
        Buffer &buffer = warmUp(me);
        me.expectFatal({});
        if (me.rank == 0) {
            EXPECT_OK(sw_group_set_timeout(me.group.get(), kShortTimeout));
            EXPECT_OK(me.wait(me.isend(buffer, 1), kShortTimeout));
            EXPECT_TRUE(buffer.holds(2));
            EXPECT_ERROR(sw_group_check(me.group.get()), SW_ERR_TIMEOUT,
                         "The waits end at rank 1, which is busy");
        }
        me.meet();
    });
    EXPECT_GE(log.count("stagewire: rank 0 has waited"), 1);
    EXPECT_EQ(log.count("its GPU timed out after 1 s"), 1);
}

TEST(GpuWaitOnALane, ATransferThatNobodyWaitsForTimesOutToo)
{
    Log log;
    for (int poster : {0, 1}) {
        Job{2, kLane}.run([poster](Rank &me) {
            Buffer &buffer = warmUp(me);
            me.expectFatal({});
            if (me.rank == poster) {
                EXPECT_OK(sw_group_set_timeout(me.group.get(), 200));
                Request request = poster == 0 ? me.isend(buffer, 1) : me.irecv(buffer, 0);
                EXPECT_TRUE(eventually([] { return simOpenCommunicators() == 0; }));
                EXPECT_ERROR(sw_group_check(me.group.get()), SW_ERR_TIMEOUT,
                             "its GPU timed out after 0.2 s\nrank ");
                EXPECT_ERROR(sw_request_wait(request.get(), kPatience), SW_ERR_TIMEOUT,
                             "its GPU timed out");
            }
            me.meet();
        });
    }
}

TEST(GpuWaitOnALane, AReceiveThatTheHostWaitsForOutlastsTheGroupsTimeout)
{
    Job{2, kLane}.run([](Rank &me) {
        Buffer &buffer = warmUp(me);
        EXPECT_OK(sw_group_set_timeout(me.group.get(), me.rank == 0 ? kPatience : 200));
        sleepMs(me.rank == 0 ? 2000 : 0);
        Request request = me.rank == 0 ? me.isend(buffer, 1) : me.irecv(buffer, 0);
        EXPECT_OK(sw_request_wait(request.get(), kPatience));
        EXPECT_TRUE(buffer.holds(2));
    });
}

// ---- Collectives that are run by other means ----

Request watchCollective(Rank &me)
{
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_collective_begin(me.group.get(), "all_reduce", &request));
    EXPECT_OK(sw_collective_watch(request));
    return {request, sw_request_free};
}

TEST(WatchedCollective, IsFatalOnceItCannotFinish)
{
    Log log;
    for (const std::string how : {"rank 0 died", "rank 0 closed", "rank 0 aborted", "timed out"}) {
        Job job{.fatal = {1}};
        if (how == "rank 0 died")
            job.killed = {0};
        job.run([&](Rank &me) {
            if (me.rank == 1) {
                me.expectFatal({"could not finish a collective (all_reduce)", how});
                sw_group_set_timeout(me.group.get(), how == "timed out" ? 100 : kPatience);
                watchCollective(me);
            }
            me.meet();
            if (me.rank == 0 && how == "rank 0 died")
                me.die();
            if (me.rank == 0 && how != "timed out")
                (how == "rank 0 closed" ? sw_group_close : sw_group_abort)(me.group.get());
            me.outlive(1);
        });
    }
}

TEST(WatchedCollective, OutlastsAMemberThatEnteredItAndTheNextIsRefused)
{
    Job{.environment = scaledTimes(25)}.run([](Rank &me) {
        me.expectFatal({});
        EXPECT_OK(me.wait(me.ibarrier()));
        Request collective = watchCollective(me);
        if (me.rank == 1) {
            me.outlive(0);
            sleepMs(600); // longer than a held stream is given
        }
        EXPECT_OK(sw_collective_end(collective.get()));
        sw_request_t *next = nullptr;
        if (me.rank == 1) {
            EXPECT_ERROR(sw_collective_begin(me.group.get(), "all_reduce", &next), SW_ERR_PEER_LEFT,
                         "rank 0 closed the group");
        }
    });
}

} // namespace
