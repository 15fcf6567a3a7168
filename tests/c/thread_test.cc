// Forks beside threads that end. tests/python/test_finisher.py does the same for those that start.
#include <sys/wait.h>
#include <unistd.h>

#include "job.h"

extern "C" {
#include "base/thread.h"
}

namespace {

enum Stage { kRunning, kEnding, kEnded };
std::atomic<Stage> stage;
std::function<void()> whileEnding;

void *endSlowly(void *)
{
    thread_local std::shared_ptr<void> destructor(nullptr, [](void *) {
        stage = kEnding;
        whileEnding();
        stage = kEnded;
    });
    return destructor.get();
}

// Forks once a thread has begun to end. Gives the stage that the child sees.
int stageInChild()
{
    EXPECT_OK(sw_thread_spawn("ending", endSlowly, nullptr));
    EXPECT_TRUE(eventually([] { return stage != kRunning; }));
    pid_t child = fork();
    if (child == 0)
        execl("/bin/sh", "sh", "-c", stage == kEnded ? "exit 2" : "exit 1", nullptr);
    int status = -1;
    waitpid(child, &status, 0);
    return WEXITSTATUS(status);
}

TEST(Fork, WaitsForAThreadThatIsEnding)
{
    Job{1}.run([](Rank &) {
        whileEnding = [] { sleepMs(100); };
        EXPECT_EQ(stageInChild(), kEnded);
    });
}

TEST(Fork, GoesAheadIfTheEndingThreadWaitsForTheForkingOne)
{
    Job{1}.run([](Rank &) {
        static std::atomic<bool> forked;
        whileEnding = [] { EXPECT_TRUE(eventually([] { return forked.load(); })); };
        EXPECT_EQ(stageInChild(), kEnding);
        forked = true;
        EXPECT_TRUE(eventually([] { return stage == kEnded; }));
    });
}

} // namespace
