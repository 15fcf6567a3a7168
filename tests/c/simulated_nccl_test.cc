// The simulated NCCL's own tests: it must keep the rules that make the real one hard to use.
#include <cuda.h>
#include <nccl.h>

#include <future>
#include <thread>

#include "job.h"
#include "sim/sim.h"

#define EXPECT_NCCL(call) EXPECT_EQ(call, ncclSuccess)

namespace {

using namespace std::chrono_literals;

constexpr size_t kUnbuffered = 200 * kKiB;

void onTwoHosts(const std::function<void(Rank &)> &body, Environment environment = {},
                std::set<int> killed = {})
{
    Job{2, linkNamed("Cuda"), std::move(environment), std::move(killed), false}.run(body);
}

ncclResult_t stateOf(ncclComm_t comm)
{
    ncclResult_t state = ncclSuccess;
    EXPECT_NCCL(ncclCommGetAsyncError(comm, &state));
    return state;
}

ncclResult_t settled(ncclComm_t comm)
{
    EXPECT_TRUE(eventually([&] { return stateOf(comm) != ncclInProgress; }));
    return stateOf(comm);
}

// Non-blocking. Both ranks derive its id from the job's directory and the number.
ncclComm_t beginOpening(Rank &me, int number = 0)
{
    ncclUniqueId id{};
    std::snprintf(id.internal, sizeof id.internal, "%d%s", number,
                  me.storeDirectory.substr(me.storeDirectory.rfind('/')).c_str());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    ncclResult_t result = ncclCommInitRankConfig(&comm, 2, id, me.rank, &config);
    EXPECT_TRUE(result == ncclInProgress || result == ncclSuccess) << result;
    return comm;
}

ncclComm_t open(Rank &me, int number = 0)
{
    ncclComm_t comm = beginOpening(me, number);
    EXPECT_NCCL(settled(comm));
    return comm;
}

// From rank 0 to rank 1.
ncclResult_t post(Rank &me, ncclComm_t comm, const Buffer &buffer)
{
    auto *stream = static_cast<cudaStream_t>(buffer.tensor.stream);
    return me.rank == 0 ? ncclSend(buffer.tensor.data, buffer.length, ncclUint8, 1, comm, stream)
                        : ncclRecv(buffer.tensor.data, buffer.length, ncclUint8, 0, comm, stream);
}

void postTogether(Rank &me, const std::vector<std::pair<ncclComm_t, Buffer *>> &operations)
{
    EXPECT_NCCL(ncclGroupStart());
    for (auto [comm, buffer] : operations)
        EXPECT_NCCL(post(me, comm, *buffer));
    EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
}

ncclComm_t connect(Rank &me, int number = 0)
{
    ncclComm_t comm = open(me, number);
    EXPECT_EQ(post(me, comm, me.buffer(kSmall)), ncclInProgress);
    EXPECT_NCCL(settled(comm));
    sim::synchronize(me.stream);
    me.meet();
    return comm;
}

void expectSpinUntilAbort(Rank &me, ncclComm_t comm, ncclResult_t state)
{
    auto idle = std::async(std::launch::async, [&] { sim::synchronize(me.stream); });
    EXPECT_TRUE(eventually([&] { return stateOf(comm) == state; }));
    EXPECT_EQ(idle.wait_for(50ms), std::future_status::timeout);
    EXPECT_EQ(stateOf(comm), state);
    EXPECT_NCCL(ncclCommAbort(comm));
    idle.get();
    EXPECT_EQ(simOpenCommunicators(), 0);
}

TEST(SimulatedNccl, TwoRanksOnOneGpuOfOneHostAreRefused)
{
    onTwoHosts([](Rank &me) { EXPECT_EQ(settled(beginOpening(me)), ncclInvalidUsage); },
               {{"NCCL_HOSTID", "one"}});
}

TEST(SimulatedNccl, OnlyTheOutermostGroupLaunchesAndInItsOwnOrder)
{
    onTwoHosts([](Rank &me) {
        ncclComm_t comms[] = {open(me, 0), open(me, 1)};
        Buffer *buffers[] = {&me.buffer(kUnbuffered, me.rank),
                             &me.buffer(kUnbuffered, 2 + me.rank)};
        EXPECT_NCCL(ncclGroupStart());
        for (int i : {me.rank, me.peer}) { // on one stream, these orders would deadlock
            EXPECT_NCCL(ncclGroupStart());
            EXPECT_NCCL(post(me, comms[i], *buffers[i]));
            EXPECT_NCCL(ncclGroupEnd());
        }
        EXPECT_TRUE(buffers[0]->holds(me.rank));
        EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
        EXPECT_NCCL(settled(comms[0]));
        EXPECT_TRUE(buffers[0]->holds(0));
        EXPECT_TRUE(buffers[1]->holds(2));
        me.meet();
    });
}

TEST(SimulatedNccl, AfterADeathAKernelSpinsUntilItIsAborted)
{
    for (bool silent : {false, true}) {
        auto body = [=](Rank &me) {
            ncclComm_t comm = connect(me);
            if (me.rank == 0)
                me.die();
            post(me, comm, me.buffer(kSmall));
            settled(comm);
            expectSpinUntilAbort(me, comm, silent ? ncclSuccess : ncclRemoteError);
        };
        onTwoHosts(body, {{"SIM_NCCL_SILENT", silent ? "1" : "0"}}, {0});
    }
}

TEST(SimulatedNccl, AfterANetworkErrorAKernelSpinsUntilItIsAborted)
{
    onTwoHosts([](Rank &me) {
        ncclComm_t comm = connect(me);
        if (me.rank == 1) {
            post(me, comm, me.buffer(kSmall));
            settled(comm);
            simBreakNccl();
            expectSpinUntilAbort(me, comm, ncclSystemError);
        }
        me.meet();
    });
}

TEST(SimulatedNccl, AnUnfinishedLaunchCanBeAbortedOnOneThreadFromItsUnconnectedCommunicator)
{
    onTwoHosts([](Rank &me) {
        ncclComm_t connected = connect(me, 0), unconnected = open(me, 1);
        if (me.rank == 0) {
            postTogether(me, {{connected, &me.buffer(1)}, {unconnected, &me.buffer(1)}});
            EXPECT_NCCL(ncclGroupStart());
            EXPECT_NCCL(ncclCommAbort(unconnected));
            EXPECT_NCCL(ncclCommAbort(connected));
            EXPECT_NCCL(ncclGroupEnd());
            EXPECT_EQ(simOpenCommunicators(), 0);
        }
        me.meet();
    });
}

TEST(SimulatedNccl, CapturedKernelsKeepTheirOrderAndTheirCommunicator)
{
    auto body = [](Rank &me) {
        ncclComm_t comm = connect(me);
        Buffer *buffers[] = {&me.buffer(kSmall, me.rank), &me.buffer(kSmall, 2 + me.rank)};
        void *other = me.rank == 0 ? me.stream : sim::createStream(me.device);
        buffers[1]->tensor.stream = other;
        sim::beginCapture(me.stream);
        sim::follow(other, me.stream);
        for (Buffer *buffer : buffers) {
            post(me, comm, *buffer);
            EXPECT_NCCL(settled(comm));
        }
        sim::follow(me.stream, other);
        sim::Graph graph = sim::endCapture(me.stream);
        EXPECT_EQ(simCallCount("cuLaunchHostFunc"), 2);
        sim::replay(graph, me.stream);
        EXPECT_TRUE(buffers[0]->holds(0));
        EXPECT_TRUE(buffers[1]->holds(2, me.stream));
        me.meet();
        auto aborted = std::async(std::launch::async, ncclCommAbort, comm);
        EXPECT_EQ(aborted.wait_for(50ms), std::future_status::timeout);
        graph = nullptr;
        EXPECT_NCCL(aborted.get());
    };
    onTwoHosts(body, {{"SIM_GRAPH_BRANCHES", "latest-first"}});
}

TEST(SimulatedNccl, AnAbortBreaksACaptureWhateverItsCallersMode)
{
    Log log;
    onTwoHosts([](Rank &me) {
        ncclComm_t comm = connect(me);
        sim::beginCapture(me.stream);
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        cuThreadExchangeStreamCaptureMode(&mode);
        EXPECT_NCCL(ncclCommAbort(comm));
        EXPECT_FALSE(sim::endCapture(me.stream));
    });
    EXPECT_EQ(log.count("broke a graph capture"), 2);
}

TEST(SimulatedNccl, AnImplicitOrderHoldsAKernelBehindAnotherCommunicators)
{
    auto body = [](Rank &me) {
        ncclComm_t comms[] = {connect(me, 0), connect(me, 1)};
        Buffer &first = me.buffer(kSmall), &second = me.buffer(kSmall);
        second.tensor.stream = sim::createStream(me.device);
        std::promise<void> release;
        sim::launch(me.stream, [released = release.get_future().share()] { released.wait(); });
        postTogether(me, {{comms[0], &first}});
        EXPECT_NCCL(settled(comms[0]));
        postTogether(me, {{comms[1], &second}});
        EXPECT_NCCL(settled(comms[1]));
        auto ran = std::async(std::launch::async, sim::synchronize, second.tensor.stream);
        EXPECT_EQ(ran.wait_for(50ms), std::future_status::timeout);
        release.set_value();
        ran.get();
        sim::synchronize(me.stream);
        me.meet();
    };
    onTwoHosts(body, {{"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}});
}

void expectEnd(const std::function<void(Rank &)> &misuse, const char *message,
               const Environment &environment = {})
{
    Job{.size = 1, .environment = environment, .join = false}.run(
        [&](Rank &me) { EXPECT_DEATH(misuse(me), message); });
}

TEST(SimulatedNccl, AbortingOneJobsCommunicatorsOnTwoThreadsEndsTheProcess)
{
    auto misuse = [](Rank &me) {
        simBlockCall("cuMemHostAlloc"); // so that the job cannot end between the aborts
        ncclGroupStart();
        ncclComm_t first = beginOpening(me, 0), second = beginOpening(me, 1);
        ncclGroupEnd();
        std::thread other(ncclCommAbort, first);
        ncclCommAbort(second);
        other.join();
    };
    expectEnd(misuse, "share an unfinished launch");
}

TEST(SimulatedNccl, AnOldVersionHasOneJobForEachThread)
{
    auto misuse = [](Rank &me) {
        int version = 0;
        ncclGetVersion(&version);
        beginOpening(me, 0);
        if (version == 22605)
            beginOpening(me, 1);
    };
    expectEnd(misuse, "before NCCL 2.27", {{"SIM_NCCL_VERSION", "22605"}});
}

} // namespace
