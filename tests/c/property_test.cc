// Random programs of sends and receives, checked against a simple model of matching: the n-th
// receive that takes a message from a (group, source, tag) gets the n-th message sent there.
//
// A second kind of program has its receiver time out, cancel and retry at random. Every message
// must still come once, and in order.
//
// STAGEWIRE_TEST_SEEDS sets how many programs run on each link.
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <random>
#include <tuple>
#include <utility>

#include "job.h"
#include "sim/sim.h"

namespace {

constexpr int kRanks = 3, kGroups = 2, kMessages = 90;
// On this tag all receives take any source. On the next only rank 0 sends, and some of them do.
constexpr int kOpenTag = 2, kMixedTag = 3;

struct Message {
    int group, source, destination, tag;
    size_t size;
    bool anySource, wrongSize;
};

enum class Action { Send, Receive, AwaitSend, AwaitReceive, TestReceive, Pause };

struct Step {
    double time;
    Action action;
    int message;
};

// Every rank makes the same program, and runs its own steps. A wait comes after both ends of its
// message have been posted, so no program deadlocks.
struct Program {
    std::vector<Message> messages;
    std::vector<Step> steps;

    explicit Program(unsigned seed) : random_(seed)
    {
        for (int index = 0; index < kMessages; index++)
            add(index);
        std::ranges::stable_sort(steps, {}, &Step::time);
    }

private:
    int below(size_t limit) { return static_cast<int>(random_() % limit); }

    void add(int index)
    {
        static constexpr size_t kLimits[] = {2, 200, 200, 20 * kKiB, 200 * kKiB, 3 * kMiB / 2};
        Message message{below(kGroups),
                        below(kRanks),
                        below(kRanks),
                        below(4),
                        static_cast<size_t>(below(kLimits[below(std::size(kLimits))])),
                        false,
                        below(10) == 0};
        if (message.tag == kOpenTag)
            message = {message.group,
                       message.source,
                       message.destination,
                       kOpenTag,
                       message.group ? kSmall : 150 * kKiB,
                       true,
                       false};
        if (message.tag == kMixedTag) {
            message.source = 0;
            message.anySource = below(2) == 0;
        }
        messages.push_back(message);

        auto &[sentAt, receivedAt] =
            lastPosts_[{message.group, message.source, message.destination, message.tag}];
        sentAt = std::max(sentAt, index + below(400) / 10.0);
        receivedAt = std::max(receivedAt, index + below(400) / 10.0);
        steps.push_back({sentAt, Action::Send, index});
        steps.push_back({receivedAt, Action::Receive, index});
        steps.push_back({receivedAt + below(20), Action::TestReceive, index});
        if (below(8) == 0)
            steps.push_back({receivedAt, Action::Pause, index});
        for (Action wait : {Action::AwaitSend, Action::AwaitReceive}) {
            bool early = message.tag != kOpenTag && below(2) == 0;
            steps.push_back({early ? std::max(sentAt, receivedAt) + below(20) : 1e9, wait, index});
        }
    }

    std::mt19937 random_;
    std::map<std::tuple<int, int, int, int>, std::pair<double, double>> lastPosts_;
};

class Execution {
public:
    Execution(Rank &me, const Program &program)
        : me_(me), program_(program), groups_{me.group, me.join("second")},
          streams_{me.stream, me.link.cuda ? sim::createStream(me.device) : nullptr}
    {
        for (const Step &step : program.steps) {
            const Message &message = program.messages[static_cast<size_t>(step.message)];
            bool sending = step.action == Action::Send || step.action == Action::AwaitSend;
            if (me.rank == (sending ? message.source : message.destination))
                take(step, message, (sending ? sends_ : receives_)[step.message]);
        }
        checkAgainstModel();
    }

private:
    struct Posted {
        Buffer *buffer = nullptr;
        Request request;
        void *awaitedOn = nullptr;
        sw_status_t outcome = SW_PENDING;
    };

    void *anyStream() { return streams_[turn_++ % 3 == 0]; }

    void post(Posted &posted, size_t size, int seed)
    {
        posted.buffer = &me_.buffer(size);
        posted.buffer->holds(kBlank); // finishes with the rank's own stream
        posted.buffer->tensor.stream = anyStream();
        posted.buffer->fill(seed);
    }

    void take(const Step &step, const Message &message, Posted &posted)
    {
        const Group &group = groups_[message.group];
        switch (step.action) {
        case Action::Send:
            post(posted, message.size, step.message);
            posted.request = me_.isend(*posted.buffer, message.destination, message.tag, group);
            break;
        case Action::Receive:
            post(posted, message.size + message.wrongSize, kBlank);
            posted.request =
                me_.irecv(*posted.buffer, message.anySource ? SW_ANY_SOURCE : message.source,
                          message.tag, group);
            receiveOrder_.push_back(step.message);
            break;
        case Action::AwaitSend:
        case Action::AwaitReceive:
            // An empty or mismatched transfer orders no stream.
            posted.awaitedOn =
                message.size && !message.wrongSize ? anyStream() : posted.buffer->tensor.stream;
            posted.outcome =
                sw_request_wait_stream(posted.request.get(), posted.awaitedOn, kPatience);
            if (step.action == Action::AwaitSend) {
                EXPECT_OK(posted.outcome);
                posted.buffer->fill(kBlank, posted.awaitedOn);
            }
            break;
        case Action::TestReceive:
            sw_request_test(posted.request.get());
            break;
        case Action::Pause:
            sleepMs(1);
            break;
        }
    }

    void checkAgainstModel()
    {
        std::map<std::tuple<int, int, int>, std::deque<int>> inFlight;
        for (const Step &step : program_.steps) {
            const Message &message = program_.messages[static_cast<size_t>(step.message)];
            if (step.action == Action::Send && message.destination == me_.rank)
                inFlight[{message.group, message.source, message.tag}].push_back(step.message);
        }
        for (int index : receiveOrder_) {
            const Message &asked = program_.messages[static_cast<size_t>(index)];
            const Posted &posted = receives_[index];
            int source = sw_request_source(posted.request.get());
            ASSERT_TRUE(asked.anySource || source == asked.source);
            auto &line = inFlight[{asked.group, source, asked.tag}];
            ASSERT_FALSE(line.empty());
            bool fits = program_.messages[static_cast<size_t>(line.front())].size ==
                        static_cast<size_t>(posted.buffer->length);
            EXPECT_EQ(posted.outcome, fits ? SW_OK : SW_ERR_MISMATCH);
            EXPECT_TRUE(posted.buffer->holds(fits ? line.front() : kBlank, posted.awaitedOn))
                << "receive " << index;
            line.pop_front();
        }
        for (const Group &group : groups_)
            EXPECT_OK(sw_group_close(group.get()));
        if (me_.link.cuda)
            sim::synchronize(streams_[1]);
    }

    Rank &me_;
    const Program &program_;
    Group groups_[kGroups];
    void *streams_[2];
    int turn_ = 0;
    std::map<int, Posted> sends_, receives_;
    std::vector<int> receiveOrder_;
};

// Rank 0 streams tensors and values to rank 1, which is impatient.
class Retries {
public:
    Retries(Rank &me, unsigned seed) : me_(me), plan_(seed), luck_(seed + 1)
    {
        std::vector<Request> sends;
        for (int index = 0; index < kRetried && !testing::Test::HasFailure(); index++) {
            static constexpr size_t kLimits[] = {2, 200, 20 * kKiB, 400 * kKiB, 3 * kMiB};
            size_t size = plan_() % kLimits[plan_() % std::size(kLimits)];
            bool isValue = plan_() % 2;
            if (me.rank == 0)
                sends.push_back(send(index, size, isValue));
            else
                receive(index, size, isValue);
        }
        for (const Request &request : sends)
            EXPECT_OK(me.wait(request));
        me.meet();
        EXPECT_OK(sw_group_close(me.group.get())); // no message is left over
    }

private:
    static constexpr int kRetried = 40;

    // A value is a list of its index and two tensors.
    struct Landing {
        Buffer *tensors[2];
        sw_value_t *value = nullptr;
    };

    Request send(int index, size_t size, bool isValue)
    {
        Buffer &first = me_.buffer(size, index), &second = me_.buffer(kSmall, index + 1);
        usleep(static_cast<unsigned>(luck_() % 2000));
        if (!isValue)
            return me_.isend(first, 1);
        sw_item_t items[4] = {};
        items[0] = {.kind = SW_KIND_LIST, .length = 3};
        items[1] = {.kind = SW_KIND_INT, .integer = index};
        items[2] = {.kind = SW_KIND_TENSOR, .tensor = first.tensor};
        items[3] = {.kind = SW_KIND_TENSOR, .tensor = second.tensor};
        sw_value_t value{items, std::size(items)};
        sw_request_t *request = nullptr;
        EXPECT_OK(sw_isend_value(me_.group.get(), &value, 1, 0, &request));
        return {request, sw_request_free};
    }

    static const char *place(void *context, sw_value_t *value)
    {
        auto &landing = *static_cast<Landing *>(context);
        landing.value = value;
        for (int i = 0; i < 2; i++) {
            sw_tensor_t &item = value->items[2 + i].tensor;
            if (!sw_tensor_fits(&item, &landing.tensors[i]->tensor))
                return "it is another value";
            item = landing.tensors[i]->tensor;
        }
        return nullptr;
    }

    Request post(Landing &landing, bool isValue)
    {
        int source = luck_() % 2 ? 0 : SW_ANY_SOURCE;
        if (!isValue)
            return me_.irecv(*landing.tensors[0], source);
        sw_placer_t placer{place, &landing};
        sw_request_t *request = nullptr;
        EXPECT_OK(sw_irecv_value(me_.group.get(), &placer, source, 0, &request));
        return {request, sw_request_free};
    }

    // False if it was withdrawn.
    bool attempt(const Request &request)
    {
        if (luck_() % 2)
            sw_request_wait(request.get(), static_cast<int64_t>(luck_() % 2));
        else
            usleep(static_cast<unsigned>(luck_() % 600));
        int withdrawn = 0;
        if (unsigned choice = luck_() % 5; choice < 2) {
            EXPECT_OK(sw_request_cancel(request.get(), &withdrawn));
        } else if (choice < 4) {
            EXPECT_OK(sw_request_abandon(request.get()));
            withdrawn = 1;
        }
        sw_status_t outcome = sw_request_wait(request.get(), kPatience);
        EXPECT_TRUE(outcome == SW_OK || (withdrawn && outcome == SW_ERR_CANCELLED))
            << sw_last_error();
        return !withdrawn;
    }

    void receive(int index, size_t size, bool isValue)
    {
        Landing landing{{&me_.buffer(size), &me_.buffer(kSmall)}};
        while (!attempt(post(landing, isValue))) {
            sw_value_free(std::exchange(landing.value, nullptr));
            for (Buffer *tensor : landing.tensors)
                tensor->fill(kBlank);
        }
        EXPECT_TRUE(landing.tensors[0]->holds(index)) << "message " << index;
        if (isValue) {
            EXPECT_EQ(landing.value->items[1].integer, index);
            EXPECT_TRUE(landing.tensors[1]->holds(index + 1));
        }
        sw_value_free(landing.value);
    }

    Rank &me_;
    std::mt19937 plan_, luck_;
};

class Property : public testing::TestWithParam<Link> {
protected:
    static void forEachSeed(int ranks, const std::function<void(Rank &, unsigned)> &body)
    {
        const char *asked = getenv("STAGEWIRE_TEST_SEEDS");
        for (unsigned seed = 0; seed < (asked ? std::stoul(asked) : 12) && !HasFailure(); seed++) {
            SCOPED_TRACE("seed " + std::to_string(seed));
            Environment environment = GetParam().budget(seed % 3 == 0 ? 64 : 2);
            if (seed % 3 == 2)
                environment["STAGEWIRE_SEND_BUDGET"] = seed % 2 ? "0" : "100KiB";
            if (seed % 4 == 3)
                environment["STAGEWIRE_SPIN"] = "0";
            Job{ranks, GetParam(), environment}.run([&](Rank &me) { body(me, seed); });
        }
    }
};

INSTANTIATE_TEST_SUITE_P(, Property, testing::ValuesIn(allLinks()), linkName);

TEST_P(Property, RandomProgramsMatchAsTheModelDoes)
{
    forEachSeed(kRanks, [](Rank &me, unsigned seed) { Execution execution(me, Program(seed)); });
}

TEST_P(Property, TimeoutsCancellationsAndRetriesGetEveryMessageOnceAndInOrder)
{
    forEachSeed(2, [](Rank &me, unsigned seed) { Retries retries(me, seed); });
}

} // namespace
