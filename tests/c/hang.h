// A job that is stuck, for the tests of what is reported about it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "job.h"

namespace hangs {

using std::string;
using Post = std::function<Request(Rank &)>;

constexpr int kBrief = 100; // the shortest timeout that is explained

inline bool contains(const string &text, const string &part)
{
    return text.find(part) != string::npos;
}

// Hides what differs from run to run and from link to link.
string plain(const string &text);

inline string reportIn(const string &error)
{
    return error.substr(error.find('\n') + 1);
}

inline Request receive(Rank &me, int from, int64_t tag = 0, const Group &in = nullptr)
{
    return me.irecv(me.buffer(8), from, tag, in);
}

inline Request collective(const Group &group, const char *name)
{
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_collective_begin(group.get(), name, &request));
    return {request, sw_request_free};
}

// Each rank receives from the next, and the last is busy.
inline Request chain(Rank &me)
{
    return me.rank + 1 < me.size ? receive(me, me.rank + 1) : nullptr;
}

// What the ranks and the test share.
struct Board {
    std::atomic<int> ready, finished;
    std::atomic<bool> released;
    char error[8192];
};
inline Board *board;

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
        // A rank that waits for a core must not be reported as silent, nor miss the election.
        job.environment.merge(scaledTimes(200));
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

} // namespace hangs
