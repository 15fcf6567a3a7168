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

TEST_P(Stages, ABlockingVerbThatTimesOutGivesItsTensorBackAndLosesNothing)
{
    Job{2, GetParam()}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, false, me.rank),
                   hasty = stageOf(me, 1, false, me.rank, 20);
        if (me.rank == 0) {
            me.meet();
            for (int seed : {1, 2})
                EXPECT_OK(sw_send_forward(&stage, &me.buffer(kSmall, seed).tensor, nullptr));
            return;
        }
        Buffer &first = me.buffer(kSmall), &buffer = me.buffer(kSmall);
        EXPECT_ERROR(sw_recv_forward(&hasty, &first.tensor, nullptr), SW_ERR_TIMEOUT,
                     "from rank 0 going forward from stage 0");
        me.meet();
        for (int seed : {1, 2}) {
            EXPECT_OK(sw_recv_forward(&stage, &buffer.tensor, nullptr));
            EXPECT_TRUE(buffer.holds(seed));
        }
        EXPECT_TRUE(first.holds(kBlank));
    });
}

TEST_P(Stages, ABlockingVerbThatCannotGiveItsSentTensorBackAbortsTheGroup)
{
    Job{2, GetParam(), GetParam().budget(2)}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, false, me.rank, me.rank == 0 ? 20 : kPatience);
        if (me.rank == 0) {
            EXPECT_ERROR(sw_send_forward(&stage, &me.buffer(kLarge).tensor, nullptr),
                         SW_ERR_TIMEOUT, "going forward from stage 0");
            EXPECT_ERROR(sw_group_check(me.group.get()), SW_ERR_TIMEOUT, "the group has failed");
        } else {
            EXPECT_ERROR(me.wait(me.irecv(me.buffer(1), 0)), SW_ERR_PEER_DIED, "rank 0 aborted");
        }
    });
}

TEST_P(Stages, AVerbThatHadSentWhenItTimedOutDoesNotSendAgain)
{
    Job{2, GetParam()}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, false, me.rank),
                   hasty = stageOf(me, 1, false, me.rank, 500);
        Buffer &in = me.buffer(kSmall);
        auto out = [&](int seed) { return &me.buffer(kSmall, seed).tensor; };
        if (me.rank == 1) {
            EXPECT_OK(sw_recv_forward(&stage, &in.tensor, nullptr));
            me.meet();
            EXPECT_OK(sw_send_backward_recv_forward(&stage, out(3), &in.tensor, nullptr));
            EXPECT_TRUE(in.holds(2));
            EXPECT_OK(sw_send_backward(&stage, out(4), nullptr));
            return;
        }
        EXPECT_ERROR(sw_send_forward_recv_backward(&hasty, out(1), &in.tensor, nullptr),
                     SW_ERR_TIMEOUT, "going backward");
        me.meet();
        EXPECT_ERROR(sw_send_forward_recv_backward(&stage, out(1), &in.tensor, nullptr),
                     SW_ERR_INVALID, "had already sent");
        EXPECT_OK(sw_recv_backward(&stage, &in.tensor, nullptr));
        EXPECT_TRUE(in.holds(3));
        EXPECT_OK(sw_send_forward_recv_backward(&stage, out(2), &in.tensor, nullptr));
        EXPECT_TRUE(in.holds(4));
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

sw_status_t forward(uint64_t pipeline, const sw_stage_t &stage, const Buffer *out, const Buffer *in)
{
    sw_transfers_t transfers{
        {out ? &out->tensor : nullptr, nullptr}, {}, {in ? &in->tensor : nullptr, nullptr}, {}};
    return sw_pipeline_exchange(pipeline, &stage, &transfers, nullptr);
}

TEST_P(Stages, OfDifferentPipelinesShareNoQueue)
{
    Job{2, GetParam()}.run([](Rank &me) {
        sw_stage_t stage = stageOf(me, 1, true, me.rank);
        const char *names[] = {nullptr, nullptr, "draft", "target"};
        uint64_t pipelines[4] = {};
        for (int i : {0, 1, 2 + me.rank, 3 - me.rank})
            ASSERT_OK(sw_pipeline_open(me.group.get(), names[i], &stage.placement, &pipelines[i]));
        for (int i = 0; i < 4; i++)
            EXPECT_OK(forward(pipelines[i], stage, &me.buffer(kSmall, i), nullptr));
        Buffer &in = me.buffer(kSmall);
        for (int i = 3; i > 0; i--) {
            EXPECT_OK(forward(pipelines[i], stage, nullptr, &in));
            EXPECT_TRUE(in.holds(i));
        }
        EXPECT_OK(sw_recv_forward(&stage, &in.tensor, nullptr));
        EXPECT_TRUE(in.holds(0));
    });
}

TEST(Pipeline, ThatOneRankPlacesDifferentlyFailsOnAllAndSparesTheOthers)
{
    Job{5}.run([](Rank &me) {
        sw_stage_t agreed = stageOf(me, 1, true, me.rank),
                   disputed = stageOf(me, me.rank == 4 ? 2 : 1, true, me.rank);
        uint64_t good, bad;
        ASSERT_OK(sw_pipeline_open(me.group.get(), "loss", &disputed.placement, &bad));
        ASSERT_OK(sw_pipeline_open(me.group.get(), nullptr, &agreed.placement, &good));
        Buffer &in = me.buffer(kSmall);
        for (int attempt = 0; attempt < 2; attempt++)
            EXPECT_ERROR(forward(bad, disputed, nullptr, &in), SW_ERR_MISMATCH,
                         "rank 4 has stages_per_rank=2");
        EXPECT_OK(forward(good, agreed, &me.buffer(kSmall, me.rank), &in));
        EXPECT_TRUE(in.holds((me.rank + 4) % 5));
        disputed.placement.ring = 0;
        EXPECT_ERROR(sw_pipeline_open(me.group.get(), "loss", &disputed.placement, &bad),
                     SW_ERR_INVALID, "Choose another name");
        me.meet();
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
