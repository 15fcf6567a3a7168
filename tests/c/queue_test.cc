// Wait queues.
#include <poll.h>

#include <thread>

#include "job.h"

namespace {

using Queue = std::unique_ptr<sw_queue_t, decltype(&sw_queue_destroy)>;

Queue makeQueue()
{
    sw_queue_t *queue = nullptr;
    EXPECT_OK(sw_queue_create(&queue));
    return {queue, sw_queue_destroy};
}

void *takeAny(const Queue &queue)
{
    sw_request_t *request = nullptr;
    void *context = nullptr;
    EXPECT_OK(sw_queue_wait_any(queue.get(), kPatience, &request, &context));
    EXPECT_OK(sw_request_status(request));
    sw_request_free(request);
    return context;
}

bool readable(int fd, int timeoutMs)
{
    pollfd polled{fd, POLLIN, 0};
    return poll(&polled, 1, timeoutMs) == 1;
}

class WaitQueue : public testing::TestWithParam<Link> {};

INSTANTIATE_TEST_SUITE_P(, WaitQueue, testing::ValuesIn(allLinks()), linkName);

TEST_P(WaitQueue, HandsBackRequestsAsTheyCompleteAndItsDescriptorFollows)
{
    Job{2, GetParam()}.run([](Rank &me) {
        if (me.rank == 0) {
            for (int tag : {2, 0, 1}) {
                me.meet();
                me.send(kLarge, tag, 1, tag);
            }
            return;
        }
        Queue queue = makeQueue();
        int fd = -1;
        ASSERT_OK(sw_queue_fd(queue.get(), &fd));
        for (int tag = 0; tag < 3; tag++) {
            Buffer &buffer = me.buffer(kLarge);
            ASSERT_OK(sw_queue_add(queue.get(), me.irecv(buffer, 0, tag).get(), &buffer));
        }
        for (int tag : {2, 0, 1}) {
            EXPECT_FALSE(readable(fd, 0));
            me.meet();
            EXPECT_TRUE(readable(fd, kPatience));
            EXPECT_TRUE(static_cast<Buffer *>(takeAny(queue))->holds(tag));
        }
        sw_request_t *none = nullptr;
        EXPECT_ERROR(sw_queue_wait_any(queue.get(), 0, &none, nullptr), SW_ERR_INVALID, "empty");
    });
}

TEST_P(WaitQueue, WaitAllStopsAtATimeoutOrAFailureAndKeepsTheRest)
{
    Job{2, GetParam()}.run([](Rank &me) {
        Queue queue = makeQueue();
        Buffer &last = me.buffer(kLarge);
        for (const Request &request :
             {me.irecv(me.buffer(1), me.peer, 1), me.irecv(last, me.peer, 2), me.ibarrier()})
            ASSERT_OK(sw_queue_add(queue.get(), request.get(), nullptr));
        EXPECT_ERROR(sw_queue_wait_all(queue.get(), 20), SW_ERR_TIMEOUT, "with tag 1");
        me.meet();
        me.send(2, 0, me.peer, 1);
        EXPECT_ERROR(sw_queue_wait_all(queue.get(), kPatience), SW_ERR_MISMATCH, "sent uint8[2]");
        me.meet();
        ASSERT_OK(
            sw_queue_add(queue.get(), me.isend(me.buffer(kLarge, 3), me.peer, 2).get(), nullptr));
        EXPECT_OK(sw_queue_wait_all(queue.get(), kPatience));
        EXPECT_TRUE(last.holds(3));
    });
}

TEST(WaitQueues, TakeCompletedRequestsFromAnyThreadButEachOnlyOnce)
{
    Job{1}.run([](Rank &me) {
        Queue queue = makeQueue(), other = makeQueue();
        Request pending = me.irecv(me.buffer(1), 0, 1), done = me.isend(me.buffer(1), 0, 2);
        ASSERT_OK(sw_queue_add(queue.get(), pending.get(), nullptr));
        EXPECT_ERROR(sw_queue_add(other.get(), pending.get(), nullptr), SW_ERR_INVALID, "already");
        std::jthread adder([&] {
            sleepMs(20);
            EXPECT_OK(sw_queue_add(queue.get(), done.get(), &me));
        });
        EXPECT_EQ(takeAny(queue), &me);
        adder.join();
        queue.reset(); // cancels nothing
        me.send(1, 0, 0, 1);
        EXPECT_OK(me.wait(pending));
    });
}

// Anything quadratic would run past the deadline.
TEST(WaitQueues, HoldAHundredThousandRequestsWithATagEach)
{
    Job{}.run([](Rank &me) {
        std::vector<int64_t> values(100'000);
        Queue queue = makeQueue();
        for (size_t i = 0; i < values.size(); i++) {
            size_t index = me.rank == 0 ? i : values.size() - 1 - i;
            auto tag = static_cast<int64_t>(index);
            values[index] = me.rank == 0 ? tag : -1;
            sw_tensor_t tensor{&values[index], nullptr, 0, SW_INT64, SW_MEMORY_CPU, 0, nullptr};
            sw_request_t *request = nullptr;
            ASSERT_OK((me.rank == 0 ? sw_isend : sw_irecv)(me.group.get(), &tensor, me.peer, tag,
                                                           &request));
            ASSERT_OK(sw_queue_add(queue.get(), request, &values[index]));
            sw_request_free(request);
        }
        for (size_t i = 0; i < values.size(); i++) {
            auto *value = static_cast<int64_t *>(takeAny(queue));
            ASSERT_EQ(*value, value - values.data());
        }
    });
}

} // namespace
