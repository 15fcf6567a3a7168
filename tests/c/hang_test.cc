// Hang reports, and the spread of a death.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <regex>
#include <thread>

#include "base/clock.h"
#include "job.h"
#include "sim/sim.h"

namespace {

using std::string;
using Post = std::function<Request(Rank &)>;

constexpr int kBrief = 100; // the shortest timeout that is explained

bool contains(const string &text, const string &part)
{
    return text.find(part) != string::npos;
}

// Hides what differs from run to run and from link to link.
string plain(const string &text)
{
    string timeless = std::regex_replace(text, std::regex(R"([\d.]+ s\b)"), "T s");
    return std::regex_replace(timeless, std::regex(R"( \(on [^)]*\))"), "");
}

string reportIn(const string &error)
{
    return error.substr(error.find('\n') + 1);
}

double secondsAfter(const string &text, const string &words)
{
    return std::stod(text.substr(text.find(words) + words.size()));
}

Request receive(Rank &me, int from, int64_t tag = 0, const Group &in = nullptr)
{
    return me.irecv(me.buffer(8), from, tag, in);
}

Request collective(const Group &group, const char *name)
{
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_collective_begin(group.get(), name, &request));
    return {request, sw_request_free};
}

// Each rank receives from the next, and the last is busy.
Request chain(Rank &me)
{
    return me.rank + 1 < me.size ? receive(me, me.rank + 1) : nullptr;
}

Request ring(Rank &me)
{
    return receive(me, (me.rank + 1) % me.size);
}

// What the ranks and the test share.
struct Board {
    std::atomic<int> ready, finished;
    std::atomic<bool> released;
    char error[8192];
} *board;

// A job that is stuck until rank 0 has timed out.
struct Scene {
    int size = 3;
    Environment environment{};
    std::set<int> killed{};
    int stopped = -1;
    bool logged = false; // rank 0 waits for a report in the log first
    bool polling = false;
    bool join = true;
    bool cuda = false;
    int timeoutMs = kBrief;
};

class Hang : public testing::TestWithParam<Link> {
protected:
    void SetUp() override
    {
        board = new (mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Board{};
    }

    void TearDown() override { munmap(board, sizeof(Board)); }

    static bool overTcp() { return GetParam().name == "Tcp"; }

    string log() const { return log_.text(); }
    int reportsLogged() const { return log_.count("has waited"); }

    void run(Job job, const std::function<void(Rank &)> &body, bool cuda = false)
    {
        job.link = GetParam();
        job.link.cuda = cuda;
        job.run([&](Rank &me) {
            body(me);
            groups_.clear();
        });
    }

    // Returns the error of rank 0's timeout. A rank that posts nothing is busy.
    string hang(const Scene &scene, const Post &post)
    {
        Job job{.size = scene.size,
                .environment = scene.environment,
                .killed = scene.killed,
                .join = scene.join};
        job.environment.emplace("STAGEWIRE_HANG_REPORT", scene.logged ? "100ms" : "0");
        auto body = [&](Rank &me) {
            Request request = post(me);
            int survivors = scene.size - static_cast<int>(scene.killed.size());
            arrive(board->ready, survivors);
            if (request) { // from here on it counts as waiting, however late it blocks
                EXPECT_EQ(sw_request_test(request.get()), SW_PENDING) << sw_last_error();
            }
            arrive(board->ready, 2 * survivors);
            if (me.rank == 0)
                timeOut(me, scene, request);
            else
                stayStuck(request, scene.polling);
            arrive(board->finished, survivors);
            groups_.push_back(me.group);
            for (const Group &group : groups_) {
                if (group)
                    sw_group_abort(group.get());
            }
        };
        run(job, body, scene.cuda);
        return board->error;
    }

    string report(const Scene &scene, const Post &post)
    {
        return plain(reportIn(hang(scene, post)));
    }

    // Null for a rank that is no member.
    Group subgroup(Rank &me, const char *name, const std::vector<int> &members)
    {
        auto place = std::ranges::find(members, me.rank);
        if (place == members.end())
            return nullptr;
        sw_store_t *store = nullptr;
        EXPECT_OK(sw_file_store_open(me.storeDirectory.c_str(), &store));
        sw_group_config_t config{};
        config.struct_size = sizeof config;
        config.store = store;
        config.name = name;
        config.rank = static_cast<int>(place - members.begin());
        config.size = static_cast<int>(members.size());
        config.job_ranks = members.data();
        config.timeout_ms = kPatience;
        sw_group_t *group = nullptr;
        EXPECT_OK(sw_group_create(&config, &group));
        sw_file_store_close(store);
        return groups_.emplace_back(group, sw_group_destroy);
    }

    static void arrive(std::atomic<int> &count, int total)
    {
        count++;
        EXPECT_TRUE(eventually([&] { return count >= total; }));
    }

private:
    void timeOut(Rank &me, const Scene &scene, const Request &request) const
    {
        if (scene.stopped >= 0)
            stopProcess(me.pidOf(scene.stopped));
        EXPECT_TRUE(eventually([&] {
            return !scene.logged || sw_request_wait(request.get(), 50) != SW_ERR_TIMEOUT ||
                   reportsLogged() > 0;
        }));
        string error;
        // On a loaded machine a rank can be too slow to answer.
        for (int tries = 0; tries < 5; tries++) {
            sw_status_t status = sw_request_wait(request.get(), scene.timeoutMs);
            error = sw_last_error();
            EXPECT_EQ(status, SW_ERR_TIMEOUT) << error;
            if (scene.stopped >= 0 || !contains(error, " answer"))
                break;
        }
        error.copy(board->error, sizeof board->error - 1);
        board->released = true;
        if (scene.stopped >= 0)
            kill(me.pidOf(scene.stopped), SIGCONT);
    }

    static void stayStuck(const Request &request, bool polling)
    {
        sw_set_interrupt_hook([] { return static_cast<int>(board->released); });
        if (request && !polling) {
            EXPECT_ERROR(sw_request_wait(request.get(), kPatience), SW_ERR_INTERRUPTED, "");
        }
        EXPECT_TRUE(eventually([&] {
            EXPECT_TRUE(!request || sw_request_test(request.get()) == SW_PENDING);
            return board->released.load();
        }));
        sw_set_interrupt_hook(nullptr);
    }

    Log log_;
    std::vector<Group> groups_;
};

INSTANTIATE_TEST_SUITE_P(, Hang, testing::Values(linkNamed("Default"), linkNamed("Tcp")), linkName);

// ---- Cycles ----

TEST_P(Hang, ACycleIsListedWithTheTagThatNearlyMatches)
{
    string error = hang({}, [](Rank &me) {
        if (me.rank == 0)
            me.send(8, 1, 2);
        return receive(me, (me.rank + 1) % 3, me.rank == 2 ? 7 : 0);
    });
    EXPECT_EQ(plain(error),
              "rank 0 timed out after T s waiting to receive uint8[8] from rank 1 with tag 0\n"
              "rank 0 has waited T s. These ranks wait for each other:\n"
              "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
              "  rank 1  recv from rank 2, tag 0, uint8[8]\n"
              "  rank 2  recv from rank 0, tag 7, uint8[8]\n"
              "rank 2 holds an unreceived message from rank 0 with tag 0, uint8[8]. Do the tags "
              "differ?");
    EXPECT_EQ(log(), "");
}

TEST_P(Hang, ACycleFurtherOnIsLoggedOnceAndAsInTheTimeout)
{
    string found = report({.size = 4, .logged = true, .timeoutMs = 700},
                          [](Rank &me) { return receive(me, me.rank % 3 + 1); });
    EXPECT_EQ(found, "rank 0 has waited T s. From rank 1 on, these ranks wait for each other:\n"
                     "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
                     "  rank 1  recv from rank 2, tag 0, uint8[8]\n"
                     "  rank 2  recv from rank 3, tag 0, uint8[8]\n"
                     "  rank 3  recv from rank 1, tag 0, uint8[8]");
    EXPECT_EQ(plain(log()), "stagewire: " + found + "\n");
}

TEST_P(Hang, AReportedCycleIsStillEndedByAnotherThreadsSend)
{
    run({.size = 3, .environment = {{"STAGEWIRE_HANG_REPORT", "100ms"}}}, [&](Rank &me) {
        std::jthread rescuer([&] {
            if (me.rank == 0 && eventually([&] { return contains(log(), "for each other"); }))
                me.send(kSmall, 1, 2);
        });
        me.expect(kSmall, 1, (me.rank + 1) % 3);
        if (me.rank > 0)
            me.send(kSmall, 1, me.rank - 1);
    });
    EXPECT_TRUE(contains(log(), "These ranks wait for each other:"));
}

TEST_P(Hang, ALongCycleKeepsItsEnds)
{
    string found = report({.size = 20}, ring);
    EXPECT_TRUE(contains(found, "These ranks wait for each other:\n  rank 0  recv")) << found;
    EXPECT_TRUE(contains(found, "  rank 7  recv from rank 8, tag 0, uint8[8]\n"
                                "  ... 4 more ranks, each waiting for the next\n"
                                "  rank 12  recv from rank 13"))
        << found;
    EXPECT_TRUE(found.ends_with("rank 19  recv from rank 0, tag 0, uint8[8]")) << found;
}

TEST_P(Hang, RanksThatPollAreWaiting)
{
    EXPECT_EQ(report({.polling = true}, ring),
              "rank 0 has waited T s. These ranks wait for each other:\n"
              "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
              "  rank 1  recv from rank 2, tag 0, uint8[8]\n"
              "  rank 2  recv from rank 0, tag 0, uint8[8]");
}

TEST_P(Hang, RanksInWaitQueuesAreWaiting)
{
    run({}, [](Rank &me) {
        sw_queue_t *queue = nullptr;
        ASSERT_OK(sw_queue_create(&queue));
        EXPECT_OK(sw_queue_add(queue, receive(me, me.peer, me.rank + 3).get(), nullptr));
        if (me.rank == 0) {
            string error;
            EXPECT_TRUE(eventually([&] {
                EXPECT_EQ(sw_queue_wait_all(queue, kBrief), SW_ERR_TIMEOUT);
                return contains(error = sw_last_error(), "each other");
            }));
            EXPECT_EQ(plain(error), "rank 0 timed out after T s waiting to receive uint8[8] from "
                                    "rank 1 with tag 3 (the oldest request in a wait queue)\n"
                                    "rank 0 has waited T s. These ranks wait for each other:\n"
                                    "  rank 0  recv from rank 1, tag 3, uint8[8]\n"
                                    "  rank 1  recv from rank 0, tag 4, uint8[8]");
            me.send(8, 1, 1, 4);
        }
        EXPECT_OK(sw_queue_wait_all(queue, kPatience));
        if (me.rank == 1)
            me.send(8, 1, 0, 3);
        sw_queue_destroy(queue);
    });
}

// ---- Chains ----

TEST_P(Hang, AChainEndsAtABusyRankAndSaysForHowLong)
{
    int64_t began = sw_now();
    string error = hang({.size = 4, .logged = true}, chain);
    string found = plain(reportIn(error));
    ASSERT_EQ(found,
              "rank 0 has waited T s. The waits end at rank 3, which is busy with other work:\n"
              "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
              "  rank 1  recv from rank 2, tag 0, uint8[8]\n"
              "  rank 2  recv from rank 3, tag 0, uint8[8]\n"
              "  rank 3  busy outside Stagewire for T s");
    EXPECT_EQ(plain(log()), "stagewire: " + found + "\n");
    double busy = secondsAfter(error, "outside Stagewire for ");
    EXPECT_GE(busy, 0.5);
    EXPECT_GE(busy + 0.15, secondsAfter(error, "has waited "));
    EXPECT_LE(busy - 0.1, sw_seconds(sw_now() - began));
}

TEST_P(Hang, AChainCrossesGroupsWhoseMembersDoNotKnowEachOther)
{
    string found = report({.size = 4, .join = false}, [&](Rank &me) {
        Group links[] = {subgroup(me, "a", {0, 1}), subgroup(me, "b", {1, 2}),
                         subgroup(me, "c", {2, 3})};
        return me.rank < 3 ? receive(me, 1, 0, links[me.rank]) : nullptr;
    });
    EXPECT_EQ(found,
              "rank 0 has waited T s. The waits end at rank 3, which is busy with other work:\n"
              "  rank 0  recv from rank 1, tag 0, uint8[8] in group \"a\"\n"
              "  rank 1  recv from rank 2, tag 0, uint8[8] in group \"b\"\n"
              "  rank 2  recv from rank 3, tag 0, uint8[8] in group \"c\"\n"
              "  rank 3  busy outside Stagewire for T s");
}

TEST_P(Hang, AChainEndsAtAReceiveFromAnyRank)
{
    EXPECT_EQ(report({}, [](Rank &me) { return receive(me, me.rank == 1 ? SW_ANY_SOURCE : 1); }),
              "rank 0 has waited T s. The waits end at rank 1, to which no rank has sent:\n"
              "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
              "  rank 1  recv from any rank, tag 0, uint8[8]");
}

TEST_P(Hang, AStoppedRankIsLoggedOnceAlthoughRanksWaitOnBothSides)
{
    string found = report({.size = 4, .stopped = 2, .logged = true}, [](Rank &me) {
        return me.rank == 2 ? nullptr : receive(me, me.rank == 0 ? 1 : 2);
    });
    string waits = "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
                   "  rank 1  recv from rank 2, tag 0, uint8[8]\n";
    EXPECT_EQ(found, "rank 0 has waited T s. The waits end at rank 2, " +
                         (overTcp() ? "which does not answer:\n" + waits +
                                          "  rank 2  silent: its process is stopped, or its link "
                                          "is cut or slow"
                                    : "which is stopped:\n" + waits +
                                          "  rank 2  stopped by a signal or a debugger"));
    EXPECT_EQ(plain(log()), "stagewire: " + found + "\n");
}

TEST_P(Hang, AFullSendBudgetIsNamed)
{
    string found = report({.size = 2, .environment = GetParam().budget(1)},
                          [](Rank &me) { return me.isend(me.buffer(2 * kMiB), me.peer); });
    string remark = " has posted no receive for this message, and has no room to hold it "
                    "(STAGEWIRE_SEND_BUDGET).";
    EXPECT_EQ(found, "rank 0 has waited T s. These ranks wait for each other:\n"
                     "  rank 0  send to rank 1, tag 0, uint8[2097152]\n"
                     "  rank 1  send to rank 0, tag 0, uint8[2097152]\n"
                     "rank 0 has filled its send budget: rank 1" +
                         remark + "\nrank 1 has filled its send budget: rank 0" + remark);
}

TEST_P(Hang, OneSlowStageDoesNotFloodTheLog)
{
    int64_t began = sw_now();
    run({.size = 4, .environment = {{"STAGEWIRE_HANG_REPORT", "50ms"}}}, [](Rank &me) {
        for (int step = 0; step < 5; step++) {
            if (me.rank > 0)
                me.expect(kSmall, step, me.rank - 1);
            sleepMs(me.rank == 1 ? 250 : 0);
            me.send(kSmall, step, (me.rank + 1) % me.size);
            if (me.rank == 0)
                me.expect(kSmall, step, 3);
        }
    });
    EXPECT_TRUE(contains(log(), "The waits end at rank 1, which is busy"));
    EXPECT_LE(reportsLogged(), 1 + (sw_now() - began) / (4000 * SW_MS)); // the first pause is 4 s
}

// ---- Near misses ----

TEST_P(Hang, AMessageInAnotherGroupIsPointedOut)
{
    string found = report({.size = 2}, [&](Rank &me) {
        Group other = subgroup(me, "other", {0, 1});
        if (me.rank == 1)
            me.send(8, 1, 0, 0, other);
        return chain(me);
    });
    EXPECT_TRUE(found.ends_with("\nrank 0 holds an unreceived message from rank 1 with tag 0, "
                                "uint8[8] in group \"other\". Do the groups differ?"))
        << found;
}

TEST_P(Hang, AMessageOnAnotherDeviceTypeIsPointedOut)
{
    Buffer onCpu(8, SW_MEMORY_CPU, 0, nullptr);
    Scene scene{.size = 2, .environment = {{"STAGEWIRE_NCCL", "0"}}, .cuda = true};
    string found = report(scene, [&](Rank &me) -> Request {
        if (me.rank == 0)
            return me.irecv(onCpu, 1);
        me.send(8, 1, 0);
        sim::synchronize(me.stream);
        return nullptr;
    });
    EXPECT_TRUE(found.ends_with("\nrank 0 holds an unreceived message from rank 1 with tag 0, "
                                "CUDA uint8[8]. Do the device types differ?"))
        << found;
}

TEST_P(Hang, AGpuThatHasNotReachedATransferIsNamedFromBothEnds)
{
    for (int sender : {0, 1}) {
        run(
            {.environment = {{"STAGEWIRE_NCCL", "0"}}},
            [sender](Rank &me) {
                Buffer &buffer = me.buffer(8);
                Gate producing(me.stream);
                if (me.rank != sender)
                    producing.open();
                Request request =
                    me.rank == sender ? me.isend(buffer, me.peer) : me.irecv(buffer, me.peer);
                me.meet();
                if (me.rank == 0) {
                    EXPECT_ERROR(sw_request_wait(request.get(), 500), SW_ERR_TIMEOUT,
                                 sender == 0
                                     ? "rank 0, whose GPU has not reached a transfer"
                                     : "rank 1 has transfers that wait for work on its GPU");
                }
                me.meet();
                producing.open();
                EXPECT_OK(sw_request_wait(request.get(), kPatience));
            },
            true);
    }
}

// ---- Collectives and barriers ----

TEST_P(Hang, ACollectiveThatAllHaveEnteredIsCalledStuck)
{
    string found = report({}, [](Rank &me) { return collective(me.group, "allreduce"); });
    EXPECT_EQ(found,
              "rank 0 has waited T s. The waits end at rank 0, which is stuck in a collective "
              "that the others have entered too:\n  rank 0  collective 1 (allreduce)");
}

TEST_P(Hang, ACollectiveQueuedOnAGpuIsMentioned)
{
    string found = report({.size = 2}, [](Rank &me) -> Request {
        if (me.rank == 0)
            return receive(me, 1);
        EXPECT_OK(sw_collective_queued(collective(me.group, "allreduce").get()));
        return nullptr;
    });
    EXPECT_TRUE(found.ends_with(
        "\nrank 1 may be waiting for its GPU, where it has queued collective 1 (allreduce)."))
        << found;
}

TEST_P(Hang, ACollectiveLeadsToTheRankThatIsMissingFromIt)
{
    string found = report({.size = 4}, [&](Rank &me) {
        Group data = subgroup(me, "data", {1, 2, 3});
        if (me.rank == 0)
            return receive(me, 1);
        return me.rank == 2 ? nullptr : collective(data, "allreduce");
    });
    EXPECT_EQ(
        found,
        "rank 0 has waited T s. The waits end at rank 2, which is busy with other work:\n"
        "  rank 0  recv from rank 1, tag 0, uint8[8]\n"
        "  rank 1  collective 1 (allreduce) in group \"data\". Not in the collective: rank 2\n"
        "  rank 2  busy outside Stagewire for T s");
}

TEST_P(Hang, RanksInDifferentCollectivesAreShownSideBySide)
{
    string found = report({}, [](Rank &me) {
        const char *names[] = {"allreduce", "broadcast", "allgather"};
        return collective(me.group, names[me.rank]);
    });
    EXPECT_TRUE(contains(found, "  rank 0  collective 1 (allreduce)")) << found;
    EXPECT_TRUE(contains(found, "  rank 1  collective 1 (broadcast)")) << found;
}

TEST_P(Hang, CollectivesOfDifferentGroupsMakeACycle)
{
    string found = report({.size = 2}, [&](Rank &me) {
        Group groups[] = {subgroup(me, "data", {0, 1}), subgroup(me, "tensor", {0, 1})};
        return collective(groups[me.rank], "allreduce");
    });
    EXPECT_EQ(
        found,
        "rank 0 has waited T s. These ranks wait for each other:\n"
        "  rank 0  collective 1 (allreduce) in group \"data\". Not in the collective: rank 1\n"
        "  rank 1  collective 1 (allreduce) in group \"tensor\". Not in the collective: rank 0");
}

TEST_P(Hang, ABarrierAndAReceiveMakeACycle)
{
    EXPECT_EQ(report({}, [](Rank &me) { return me.rank == 2 ? receive(me, 0) : me.ibarrier(); }),
              "rank 0 has waited T s. These ranks wait for each other:\n"
              "  rank 0  barrier 1. Not in the barrier: rank 2\n"
              "  rank 2  recv from rank 0, tag 0, uint8[8]");
}

TEST_P(Hang, ABarrierOfALargeGroupLeadsToAFarRank)
{
    string found =
        report({.size = 24}, [](Rank &me) { return me.rank == 12 ? nullptr : me.ibarrier(); });
    EXPECT_TRUE(contains(found, "The waits end at rank 12, which is busy")) << found;
}

// ---- Ranks that are gone ----

TEST_P(Hang, ACleanExitIsNamedBehindARankThatLingers)
{
    string found = report({}, [](Rank &me) -> Request {
        if (me.rank == 1) {
            EXPECT_ERROR(me.wait(chain(me)), SW_ERR_PEER_LEFT, "rank 2 closed the group");
        }
        if (me.rank == 2)
            me.group.reset();
        return me.rank == 0 ? chain(me) : nullptr;
    });
    EXPECT_TRUE(found.ends_with("rank 1 has posted nothing since this failure: rank 1 could not "
                                "receive uint8[8] from rank 2 with tag 0: rank 2 closed the group"))
        << found;
}

TEST_P(Hang, ACleanExitIsNamedByACollective)
{
    string found = report({}, [](Rank &me) -> Request {
        Request request = me.rank < 2 ? collective(me.group, "allreduce") : nullptr;
        me.meet(); // one that begins after the close is refused
        if (me.rank == 2)
            me.group.reset();
        return request;
    });
    EXPECT_EQ(found, "rank 0 has waited T s. The waits end at rank 2, which is gone:\n"
                     "  rank 0  collective 1 (allreduce). Not in the collective: rank 2\n"
                     "rank 0 knows that rank 2 closed the group.");
}

TEST_P(Hang, WithNoRecoveryTimeADeathIsOnlyReported)
{
    Scene scene{.environment = {{"STAGEWIRE_RECOVERY_TIME", "0"}}, .killed = {2}};
    string found = report(scene, [](Rank &me) -> Request {
        EXPECT_OK(me.wait(me.ibarrier()));
        me.meet();
        if (me.rank == 2)
            me.die();
        if (me.rank == 1) {
            EXPECT_ERROR(me.wait(chain(me)), SW_ERR_PEER_DIED, "rank 2 died");
        }
        return me.rank == 0 ? chain(me) : nullptr;
    });
    EXPECT_TRUE(contains(found, "rank 1 has posted nothing since this failure: rank 1 could not "
                                "receive uint8[8] from rank 2 with tag 0: rank 2 died"))
        << found;
}

// Rank 0 dies in a running pipeline. `react` is what each other rank does about its error.
class Death : public Hang {
protected:
    static constexpr int kSize = 5;

    void spread(const std::function<void(Rank &)> &react)
    {
        Job job{.size = kSize, .environment = {{"STAGEWIRE_RECOVERY_TIME", "50ms"}}, .killed = {0}};
        run(job, [&](Rank &me) {
            if (me.rank > 0)
                me.expect(kSmall, 1, me.rank - 1);
            if (me.rank + 1 < kSize)
                me.send(kSmall, 1, me.rank + 1);
            me.meet();
            if (me.rank == 0)
                me.die();
            sw_status_t status = me.wait(receive(me, me.rank - 1));
            string error = sw_last_error();
            EXPECT_TRUE(status == SW_ERR_PEER_DIED || status == SW_ERR_PEER_LEFT) << error;
            EXPECT_TRUE(contains(error, "with tag 0: rank 0 died")) << error;
            react(me);
        });
    }
};

INSTANTIATE_TEST_SUITE_P(, Death, testing::Values(linkNamed("Default"), linkNamed("Tcp")),
                         linkName);

TEST_P(Death, IsNamedPastRanksThatAbort)
{
    spread([](Rank &me) { sw_group_abort(me.group.get()); });
}

TEST_P(Death, IsNamedPastRanksThatClose)
{
    spread([](Rank &me) { sw_group_close(me.group.get()); });
}

TEST_P(Death, IsNamedPastRanksThatExitAtOnce)
{
    spread([](Rank &) {
        std::fflush(nullptr);
        _exit(HasFailure());
    });
}

TEST_P(Death, IsNamedPastRanksThatLinger)
{
    spread([](Rank &) { arrive(board->finished, kSize - 1); });
}

TEST_P(Death, IsNamedByARankThatOnlyLaterTurnsToItsNeighbour)
{
    run({.size = 3, .killed = {0}}, [](Rank &me) {
        if (me.rank == 0) {
            me.send(kSmall, 1, 1);
            me.die();
        }
        if (me.rank == 1) {
            me.expect(kSmall, 1, 0);
            EXPECT_ERROR(me.wait(receive(me, 0)), SW_ERR_PEER_DIED, "rank 0 died");
            sw_group_abort(me.group.get());
            me.group.reset();
        }
        arrive(board->ready, 2);
        if (me.rank == 2) {
            EXPECT_ERROR(me.wait(receive(me, 1)), SW_ERR_PEER_DIED, "rank 0 died");
        }
    });
}

TEST_P(Death, FailsTheCollectivesOfARankThatLingers)
{
    Job job{.size = 3, .environment = {{"STAGEWIRE_RECOVERY_TIME", "50ms"}}, .killed = {0}};
    job.environment["STAGEWIRE_HANG_REPORT"] = "0"; // a report's roll call would bring the news
    run(job, [&](Rank &me) {
        Group data = subgroup(me, "data", {1, 2});
        EXPECT_OK(me.wait(me.ibarrier()));
        me.meet();
        if (me.rank == 0)
            me.die();
        Request request = me.rank == 1 ? receive(me, 0) : collective(data, "allreduce");
        EXPECT_ERROR(me.wait(request), SW_ERR_PEER_DIED, "rank 0 died");
        arrive(board->finished, 2);
    });
}

TEST_P(Death, LeavesSurvivorsThatCarryOnAlone)
{
    Job job{.size = 4, .environment = {{"STAGEWIRE_RECOVERY_TIME", "400ms"}}, .killed = {0}};
    run(job, [](Rank &me) {
        EXPECT_OK(me.wait(me.ibarrier()));
        me.meet();
        if (me.rank == 0)
            me.die();
        if (me.rank == 1) {
            EXPECT_ERROR(me.wait(receive(me, 0)), SW_ERR_PEER_DIED, "rank 0 died");
            me.send(kSmall, 1, 2, 1);
            sleepMs(650);
        } else {
            me.expect(kSmall, 1, me.rank - 1);
        }
        if (me.rank == 2)
            me.expect(kSmall, 1, 1, 1);
        if (me.rank < 3)
            me.send(kSmall, 1, me.rank + 1);
    });
}

} // namespace
