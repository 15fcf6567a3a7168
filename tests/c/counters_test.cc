// The counters of messages, bytes and queue depths.
#include <array>
#include <bit>

#include "job.h"

namespace {

class Counters : public testing::TestWithParam<Link> {};
INSTANTIATE_TEST_SUITE_P(, Counters,
                         testing::Values(linkNamed("Default"), linkNamed("Tcp"), linkNamed("Cuda")),
                         linkName);

void expectCounters(Rank &me, const sw_counters_t &expected)
{
    using Fields = std::array<uint64_t, sizeof expected / sizeof(uint64_t)>;
    sw_counters_t found{};
    eventually([&] {
        return sw_group_counters(me.group.get(), me.peer, &found, sizeof found) != SW_OK ||
               std::bit_cast<Fields>(found) == std::bit_cast<Fields>(expected);
    });
    EXPECT_EQ(std::bit_cast<Fields>(found), std::bit_cast<Fields>(expected));
}

TEST_P(Counters, FollowMessagesFromThePostToTheReceive)
{
    Job{.link = GetParam(), .environment = GetParam().budget(2)}.run([](Rank &me) {
        constexpr uint64_t total = kSmall + kLarge;
        expectCounters(me, {});
        me.meet();
        if (me.rank == 0) {
            me.send(kSmall, 1, 1);
            Request overBudget = me.isend(me.buffer(kLarge, 2), 1),
                    reply = me.irecv(me.buffer(8), 1);
            expectCounters(me, {2, total, 0, 0, 1, 1, 0, 0});
            me.meet();
            EXPECT_OK(me.wait(overBudget));
            EXPECT_OK(me.wait(reply));
            expectCounters(me, {2, total, 1, 8, 0, 0, 0, 0});
        } else {
            sw_counters_t held{};
            EXPECT_TRUE(eventually([&] {
                EXPECT_OK(sw_group_counters(me.group.get(), 0, &held, sizeof held));
                return held.unreceived_messages == 2;
            }));
            EXPECT_EQ(held.unreceived_bytes, total);
            me.meet();
            me.expect(kSmall, 1, 0);
            me.expect(kLarge, 2, 0);
            me.send(8, 3, 0);
            expectCounters(me, {1, 8, 2, total, 0, 0, 0, 0});
        }
        me.meet();
    });
}

TEST(CountersCall, FillsOnlyAsMuchAsTheCallerKnowsOf)
{
    Job{1}.run([](Rank &me) {
        me.send(kSmall, 1, 0);
        sw_counters_t counters{};
        counters.bytes_sent = 77;
        EXPECT_OK(sw_group_counters(me.group.get(), 0, &counters, sizeof counters.messages_sent));
        EXPECT_EQ(counters.messages_sent, 1U);
        EXPECT_EQ(counters.bytes_sent, 77U);
        EXPECT_ERROR(sw_group_counters(me.group.get(), 0, &counters, sizeof counters + 8),
                     SW_ERR_INVALID, "bytes of counters");
        EXPECT_ERROR(sw_group_counters(me.group.get(), 1, &counters, sizeof counters),
                     SW_ERR_INVALID, "rank is 1");
        me.expect(kSmall, 1, 0);
    });
}

} // namespace
