// sw_group_on_failure(): the library tells the program, which makes no call meanwhile.
#include "job.h"

namespace {

struct Heard {
    std::atomic<int> calls = 0;
    sw_status_t status = SW_OK;
    std::string cause;
    int lostRank = -1;

    sw_status_t listenTo(const Group &group)
    {
        auto callback = [](sw_status_t failure, void *context) {
            auto &self = *static_cast<Heard *>(context);
            self.status = failure;
            self.cause = sw_last_error();
            self.lostRank = sw_last_lost_rank();
            self.calls++;
        };
        return sw_group_on_failure(group.get(), callback, this);
    }
};

class FailureCallback : public testing::TestWithParam<Link> {};
INSTANTIATE_TEST_SUITE_P(, FailureCallback, testing::Values(linkNamed("Default"), linkNamed("Tcp")),
                         linkName);

TEST_P(FailureCallback, NamesADeadMemberThatNoMessageHasReached)
{
    Job{.size = 3, .link = GetParam(), .killed = {2}}.run([](Rank &me) {
        Heard heard;
        if (me.rank != 2) {
            ASSERT_OK(heard.listenTo(me.group));
        }
        me.meet();
        if (me.rank == 2)
            me.die();
        ASSERT_TRUE(eventually([&] { return heard.calls > 0; }));
        EXPECT_EQ(heard.status, SW_ERR_PEER_DIED);
        EXPECT_TRUE(heard.cause.starts_with("rank 2 died")) << heard.cause;
        EXPECT_EQ(heard.lostRank, 2);

        Heard late;
        ASSERT_OK(late.listenTo(me.group));
        EXPECT_EQ(late.calls, 1);
        sw_group_close(me.group.get());
        EXPECT_EQ(heard.calls, 1);
    });
}

// Other tests rely on the scale to cut their sleeps short. The grace period is 200 ms.
TEST_P(FailureCallback, ComesAfterAGracePeriodThatTestsCanScale)
{
    Job{.link = GetParam(), .environment = scaledTimes(500), .killed = {1}}.run([](Rank &me) {
        Heard heard;
        ASSERT_OK(heard.listenTo(me.group));
        auto began = std::chrono::steady_clock::now();
        me.meet();
        if (me.rank == 1)
            me.die();
        ASSERT_TRUE(eventually([&] { return heard.calls > 0; }));
        EXPECT_GE(std::chrono::steady_clock::now() - began, std::chrono::seconds(1));
    });
}

TEST_P(FailureCallback, IgnoresAMemberThatLeavesAndRunsAtOurOwnClose)
{
    Job{.link = GetParam(), .environment = scaledTimes(20)}.run([](Rank &me) {
        Heard heard;
        ASSERT_OK(heard.listenTo(me.group));
        EXPECT_ERROR(heard.listenTo(me.group), SW_ERR_INVALID, "already has a failure callback");
        if (me.rank == 0) {
            me.outlive(1);
            sleepMs(200); // past the period of the liveness check, and the grace period
            EXPECT_EQ(heard.calls, 0);
        }
        EXPECT_OK(sw_group_close(me.group.get()));
        ASSERT_TRUE(eventually([&] { return heard.calls > 0; }));
        EXPECT_EQ(heard.status, SW_ERR_CLOSED);
    });
}

} // namespace
