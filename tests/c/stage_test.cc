// The stage verbs, against every link.
#include "job.h"

namespace {

sw_stage_t stageOf(Rank &me, int stagesPerRank, bool ring, int index, int64_t timeoutMs = kPatience)
{
    return {me.group.get(), {me.size, stagesPerRank, SW_STYLE_LOOP, ring}, index, timeoutMs};
}

class Stages : public testing::TestWithParam<Link> {};

INSTANTIATE_TEST_SUITE_P(, Stages, testing::ValuesIn(allLinks()), linkName);

TEST_P(Stages, OnTwoRanksShareNoQueueWithEachOtherOrWithPlainMessages)
{
    Job{2, GetParam()}.run([](Rank &me) {
        for (int index : {me.rank, me.rank + 2}) {
            sw_stage_t stage = stageOf(me, 2, true, index);
            EXPECT_OK(sw_send_forward(&stage, &me.buffer(kSmall, index).tensor, nullptr));
            EXPECT_OK(sw_send_backward(&stage, &me.buffer(kSmall, 10 + index).tensor, nullptr));
        }
        for (int tag = 0; tag < 4; tag++) {
            me.send(kSmall, 99, me.peer, tag);
            me.expect(kSmall, 99, me.peer, tag);
        }
        for (int index : {me.rank + 2, me.rank}) {
            sw_stage_t stage = stageOf(me, 2, true, index);
            Buffer &gradient = me.buffer(kSmall), &activation = me.buffer(kSmall);
            EXPECT_OK(sw_recv_backward(&stage, &gradient.tensor, nullptr));
            EXPECT_OK(sw_recv_forward(&stage, &activation.tensor, nullptr));
            EXPECT_TRUE(gradient.holds(10 + (index + 1) % 4));
            EXPECT_TRUE(activation.holds((index + 3) % 4));
        }
    });
}

TEST_P(Stages, CombinedVerbsWorkPastTheBudgetAndStopAtTheEndsOfALine)
{
    Job{3, GetParam(), GetParam().budget(2)}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, false, me.rank);
        const sw_tensor_t *mine = &me.buffer(kLarge, me.rank).tensor;
        const int previous = me.rank > 0 ? me.rank - 1 : kBlank,
                  next = me.rank < 2 ? me.rank + 1 : kBlank;
        Buffer &a = me.buffer(kLarge), &b = me.buffer(kLarge), &c = me.buffer(kLarge);
        EXPECT_OK(sw_send_forward_recv_forward(&stage, mine, &a.tensor, nullptr));
        EXPECT_OK(sw_send_backward_recv_backward(&stage, mine, &b.tensor, nullptr));
        EXPECT_OK((me.rank == 1 ? sw_send_backward_recv_forward
                                : sw_send_forward_recv_backward)(&stage, mine, &c.tensor, nullptr));
        EXPECT_TRUE(a.holds(previous) && b.holds(next) &&
                    c.holds(me.rank < 2 ? 1 - me.rank : kBlank));

        a.fill(kBlank);
        b.fill(kBlank);
        sw_transfers_t all{
            {mine, nullptr}, {mine, nullptr}, {&a.tensor, nullptr}, {&b.tensor, nullptr}};
        sw_request_t *request = nullptr;
        sw_queue_t *queue = nullptr;
        ASSERT_OK(sw_exchange(&stage, &all, &request));
        ASSERT_OK(sw_queue_create(&queue));
        ASSERT_OK(sw_queue_add(queue, request, nullptr));
        sw_request_free(request);
        EXPECT_OK(sw_queue_wait_all(queue, kPatience));
        sw_queue_destroy(queue);
        EXPECT_TRUE(a.holds(previous) && b.holds(next));
    });
}

TEST_P(Stages, ABlockingVerbThatTimesOutGivesItsTensorBack)
{
    Job{2, GetParam()}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, false, me.rank, me.rank == 0 ? kPatience : 20);
        Buffer &buffer = me.buffer(kSmall);
        if (me.rank == 1) {
            EXPECT_ERROR(sw_recv_forward(&stage, &buffer.tensor, nullptr), SW_ERR_TIMEOUT,
                         "from rank 0 going forward from stage 0");
            EXPECT_ERROR(sw_group_check(me.group.get()), SW_ERR_TIMEOUT, "the group has failed");
        } else {
            EXPECT_ERROR(sw_recv_backward(&stage, &buffer.tensor, nullptr), SW_ERR_PEER_DIED,
                         "going backward to stage 0: rank 1 aborted");
        }
    });
}

TEST_P(Stages, ADeathEndsAVerbThatAlsoWaitsForALiveRank)
{
    Job{3, GetParam(), {}, {2}}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, false, me.rank);
        if (me.rank == 2)
            me.die();
        sw_transfers_t both{
            {}, {}, {&me.buffer(1).tensor, nullptr}, {&me.buffer(1).tensor, nullptr}};
        EXPECT_ERROR(sw_exchange(&stage, &both, nullptr), SW_ERR_PEER_DIED,
                     me.rank ? "rank 2 died" : "rank 1 aborted");
        EXPECT_LT(me.secondsSinceDeath(), 2);
    });
}

TEST(Stage, ThatDoesNotFitItsGroupIsNamed)
{
    Job{}.run([](Rank &me) {
        const sw_tensor_t *tensor = &me.buffer(1).tensor;
        sw_stage_t theirs = stageOf(me, 1, true, me.peer), wide = stageOf(me, 1, true, me.rank);
        wide.placement.ranks = 3;
        EXPECT_ERROR(sw_send_forward(&theirs, tensor, nullptr), SW_ERR_INVALID,
                     "not on rank " + std::to_string(me.rank));
        EXPECT_ERROR(sw_send_forward(&wide, tensor, nullptr), SW_ERR_INVALID,
                     "3 ranks, but the group has 2");
        EXPECT_ERROR(sw_send_forward(nullptr, tensor, nullptr), SW_ERR_INVALID, "stage is NULL");
    });
}

} // namespace
