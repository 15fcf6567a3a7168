// Pending transfers that share memory, against every link.
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <random>
#include <thread>

#include "job.h"

namespace {

class Overlap : public testing::TestWithParam<Link> {};

INSTANTIATE_TEST_SUITE_P(, Overlap, testing::ValuesIn(allLinks()), linkName);

TEST_P(Overlap, ASwapInPlaceSendsWhatWasThere)
{
    Job{2, GetParam()}.run([](Rank &me) {
        for (size_t size : {kSmall, 100 * kKiB, 256 * kKiB, kLarge}) {
            // Enough to fill the link, so that some are still in its backlog.
            std::vector<std::pair<Buffer *, Request>> posted;
            for (size_t i = 0; i < (size == 100 * kKiB ? 40 : 3); i++) {
                Buffer &buffer = me.buffer(size, me.rank);
                me.isend(buffer, me.peer);
                posted.emplace_back(&buffer, me.irecv(buffer, me.peer));
            }
            for (auto &[buffer, receive] : posted) {
                EXPECT_OK(me.wait(receive));
                EXPECT_TRUE(buffer->holds(me.peer)) << size;
            }
        }
    });
}

TEST_P(Overlap, ARelaySendsWhatItReceivesAndKeepsItsPlaceInLine)
{
    Job{3, GetParam(), GetParam().budget(2)}.run([](Rank &me) {
        for (size_t size : {kSmall, kLarge}) {
            std::vector<Request> requests;
            if (me.rank == 1) {
                Buffer &buffer = me.buffer(size);
                requests = {me.irecv(buffer, 0), me.isend(buffer, 2),
                            me.isend(me.buffer(kSmall, 6), 2)};
            }
            me.meet();
            if (me.rank == 0)
                me.send(size, 5, 1);
            if (me.rank == 2) {
                me.expect(size, 5, 1);
                me.expect(kSmall, 6, 1);
            }
            for (const Request &request : requests)
                EXPECT_OK(me.wait(request));
        }
    });
}

TEST_P(Overlap, ARelayWhoseReceiveFailsPassesNothingOn)
{
    Job{3, GetParam()}.run([](Rank &me) {
        Buffer &buffer = me.buffer(kSmall);
        Request request = me.rank > 0 ? me.irecv(buffer, me.rank - 1) : nullptr;
        if (me.rank == 1) {
            request = me.isend(buffer, 2);
            EXPECT_ERROR(
                me.wait(request, 20), SW_ERR_TIMEOUT,
                "shares memory with an earlier transfer, and waits for that (recv from rank 0");
        }
        me.meet();
        if (me.rank == 0)
            me.isend(me.buffer(1, 1), 1);
        else if (me.rank == 1)
            EXPECT_ERROR(me.wait(request), SW_ERR_MISMATCH, "was to pass that tensor on");
        else
            EXPECT_ERROR(me.wait(request), SW_ERR_PEER_DIED, "rank 1 aborted");
        me.meet();
    });
}

TEST_P(Overlap, TwoPendingReceivesAreRefusedAndNothingIsLost)
{
    Job{2, GetParam()}.run([](Rank &me) {
        Buffer &buffer = me.buffer(kSmall);
        Request first = me.irecv(buffer, me.peer, 4);
        sw_request_t *second = nullptr;
        EXPECT_ERROR(sw_irecv(me.group.get(), &buffer.tensor, me.peer, 5, &second), SW_ERR_INVALID,
                     "tag 5: that memory overlaps a pending transfer's (recv from rank " +
                         std::to_string(me.peer) + ", tag 4");
        me.meet();
        for (int tag : {4, 5})
            me.send(kSmall, tag, me.peer, tag);
        EXPECT_OK(me.wait(first));
        EXPECT_OK(me.wait(me.irecv(buffer, me.peer, 5)));
        EXPECT_TRUE(buffer.holds(5));
    });
}

// Whether another thread got the engine's lock between `copy`'s first touches of the two ends of
// `memory`. Each touch raises a signal, which notes how often that thread has had the lock.
bool letsOthersIn(const Rank &me, char *memory, size_t size, const std::function<void()> &copy)
{
    constexpr size_t kPage = 64 * kKiB; // a multiple of any page size
    static std::atomic<int> turns, touches, turnsAtTouch[2];
    touches = 0;
    struct sigaction action{}, before{};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t *fault, void *) {
        turnsAtTouch[touches++] = turns.load();
        char *touched = static_cast<char *>(fault->si_addr);
        mprotect(touched - reinterpret_cast<uintptr_t>(touched) % kPage, kPage,
                 PROT_READ | PROT_WRITE);
    };
    sigaction(SIGSEGV, &action, &before);
    std::jthread other([&](const std::stop_token &stop) {
        while (!stop.stop_requested()) {
            sw_group_check(me.group.get());
            turns++;
        }
    });
    for (char *end : {memory + kPage, memory + size - kPage})
        mprotect(end - reinterpret_cast<uintptr_t>(end) % kPage, kPage, PROT_NONE);
    copy();
    sigaction(SIGSEGV, &before, nullptr);
    return touches == 2 && turnsAtTouch[1] > turnsAtTouch[0] + 1;
}

TEST(LongCopies, OfASwapAndOfAMessageThatIsGivenBackLetOtherThreadsIn)
{
    Job{1, linkNamed("Default"), {{"STAGEWIRE_SEND_BUDGET", "0"}}}.run([](Rank &me) {
        constexpr size_t kSize = 128 * kMiB;
        Buffer &swapped = me.buffer(kSize, 1), &other = me.buffer(kSize);
        auto *memory = static_cast<char *>(swapped.tensor.data);
        Request send = me.isend(swapped, 0), receive;
        EXPECT_TRUE(letsOthersIn(me, memory, kSize, [&] { receive = me.irecv(swapped, 0, 1); }));
        EXPECT_OK(sw_request_abandon(receive.get()));
        EXPECT_OK(me.wait(receive = me.irecv(swapped, 0)));
        EXPECT_TRUE(letsOthersIn(me, memory, kSize, [&] { sw_request_abandon(receive.get()); }));
        receive = me.irecv(other, 0);
        EXPECT_OK(sw_request_status(receive.get()));
        EXPECT_TRUE(other.holds(1));
    });
}

TEST(Ranges, OverlapAmongManyIsFoundAsAPlainSearchFindsIt)
{
    Job{1}.run([](Rank &me) {
        std::mt19937 random(static_cast<unsigned>(me.size));
        std::vector<char> memory(40'000), taken(memory.size());
        std::deque<std::tuple<Request, ptrdiff_t, int64_t>> pending;
        for (int step = 0; step < 20'000; step++) {
            int64_t length = 1 + static_cast<int64_t>(random() % 30);
            auto start = static_cast<ptrdiff_t>(random() % (memory.size() - 30));
            sw_tensor_t tensor{memory.data() + start, &length, 1,      SW_UINT8,
                               SW_MEMORY_CPU,         0,       nullptr};
            sw_request_t *request = nullptr;
            bool isFree = std::count(taken.begin() + start, taken.begin() + start + length, 1) == 0;
            ASSERT_EQ(sw_irecv(me.group.get(), &tensor, 0, step, &request),
                      isFree ? SW_OK : SW_ERR_INVALID);
            if (isFree) {
                std::fill_n(taken.begin() + start, length, 1);
                pending.emplace_back(Request(request, sw_request_free), start, length);
            }
            while (pending.size() > (step == 19'999 ? 0 : 1000)) {
                auto &[oldest, at, count] = pending.front();
                ASSERT_OK(sw_request_abandon(oldest.get()));
                std::fill_n(taken.begin() + at, count, 0);
                pending.pop_front();
            }
        }
    });
}

} // namespace
