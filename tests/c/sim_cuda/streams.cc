// Streams, events and what can be queued on them.
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "internal.h"

namespace sim {
namespace {

void dawdle()
{
    thread_local std::minstd_rand random(std::random_device{}());
    auto roll = random() % 100;
    if (roll >= 40)
        std::this_thread::sleep_for(
            std::chrono::microseconds(random() % (roll >= 97 ? 3000 : 150)));
}

void pollUntil(const std::function<bool()> &done)
{
    while (!done())
        std::this_thread::sleep_for(std::chrono::microseconds(50));
}

// A hardware queue. It and its thread last as long as the process.
class Queue {
public:
    Queue()
    {
        std::thread([this] { serve(); }).detach();
    }

    void push(std::function<void()> step)
    {
        std::lock_guard lock(mutex_);
        steps_.push_back(std::move(step));
        pushed_.notify_one();
    }

private:
    [[noreturn]] void serve()
    {
        for (;;) {
            std::unique_lock lock(mutex_);
            pushed_.wait(lock, [&] { return !steps_.empty(); });
            auto step = std::move(steps_.front());
            steps_.pop_front();
            lock.unlock();
            dawdle();
            step();
        }
    }

    std::mutex mutex_;
    std::condition_variable pushed_;
    std::deque<std::function<void()>> steps_;
};

struct Stream {
    Queue *queue;
    std::atomic<bool> capturing = false;
};

using Mark = std::shared_ptr<std::atomic<bool>>;

struct Event {
    using Time = std::chrono::steady_clock::time_point;

    bool timed = false;
    std::shared_ptr<Time> passedAt{}; // readable once `latest` is set
    Mark latest = std::make_shared<std::atomic<bool>>(true);
};

std::mutex streamsLock;
auto &streams = *new std::deque<Stream>;
std::atomic<int> captures;
std::atomic<bool> captureBroken, gpuBroken;

Stream &streamOf(void *handle)
{
    if (!handle) {
        static void *const legacy = createStream();
        handle = legacy;
    }
    return *static_cast<Stream *>(handle);
}

Mark mark(void *stream)
{
    auto reached = std::make_shared<std::atomic<bool>>(false);
    launch(stream, [reached] { *reached = true; });
    return reached;
}

// Looked up when the step runs, so that a word unmapped too early is caught.
std::atomic_ref<uint32_t> wordAt(sw_device_pointer_t address)
{
    char *word = resolve(address, sizeof(uint32_t));
    if (!word)
        std::abort();
    return std::atomic_ref(*reinterpret_cast<uint32_t *>(word));
}

} // namespace

void *createStream()
{
    std::lock_guard lock(streamsLock);
    bool shared = settingIs("CUDA_DEVICE_MAX_CONNECTIONS", "1") && !streams.empty();
    return &streams.emplace_back(shared ? streams[0].queue : new Queue);
}

void launch(void *stream, std::function<void()> step)
{
    streamOf(stream).queue->push(std::move(step));
}

void synchronize(void *stream)
{
    pollUntil([reached = mark(stream)] { return reached->load(); });
}

void synchronizeAll()
{
    std::lock_guard lock(streamsLock);
    for (Stream &stream : streams)
        synchronize(&stream);
}

void beginCapture(void *stream)
{
    streamOf(stream).capturing = true;
    captures++;
}

bool endCapture(void *stream)
{
    streamOf(stream).capturing = false;
    captures--;
    return !captureBroken.exchange(false);
}

void breakTheGpu()
{
    gpuBroken = true;
}

} // namespace sim

using namespace sim;

int cuStreamCreate(void **stream, unsigned)
{
    SIM_ENTER();
    *stream = createStream();
    return kSuccess;
}

int cuStreamDestroy_v2(void *)
{
    SIM_ENTER();
    return kSuccess;
}

int cuStreamIsCapturing(void *stream, int *status)
{
    SIM_ENTER();
    *status = streamOf(stream).capturing;
    return kSuccess;
}

int cuEventCreate(void **event, unsigned flags)
{
    SIM_ENTER();
    *event = new Event{.timed = !(flags & SW_CU_EVENT_DISABLE_TIMING)};
    return kSuccess;
}

int cuEventDestroy_v2(void *event)
{
    delete static_cast<Event *>(event);
    return kSuccess;
}

int cuEventRecord(void *handle, void *stream)
{
    SIM_ENTER();
    auto &event = *static_cast<Event *>(handle);
    if (event.timed)
        launch(stream, [time = event.passedAt = std::make_shared<Event::Time>()] {
            *time = std::chrono::steady_clock::now();
        });
    event.latest = mark(stream);
    return kSuccess;
}

int cuEventElapsedTime(float *milliseconds, void *from, void *to)
{
    SIM_ENTER();
    const auto &start = *static_cast<Event *>(from), &end = *static_cast<Event *>(to);
    if (!start.passedAt || !end.passedAt)
        return kInvalidValue;
    if (!*start.latest || !*end.latest)
        return kNotReady;
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end.passedAt - *start.passedAt).count();
    return kSuccess;
}

int cuEventQuery(void *event)
{
    SIM_ENTER();
    if (captures > 0 && !mayCallDuringCapture()) {
        captureBroken = true;
        return kCaptureUnsupported;
    }
    if (!*static_cast<Event *>(event)->latest)
        return kNotReady;
    return gpuBroken ? kIllegalAddress : kSuccess;
}

int cuStreamWaitEvent(void *stream, void *event, unsigned)
{
    SIM_ENTER();
    Mark reached = static_cast<Event *>(event)->latest;
    if (!settingIs("SIM_CUDA_DROP", "event"))
        launch(stream, [reached] { pollUntil([&] { return reached->load(); }); });
    return kSuccess;
}

int cuStreamWaitValue32_v2(void *stream, sw_device_pointer_t address, uint32_t value, unsigned)
{
    SIM_ENTER();
    if (!settingIs("SIM_CUDA_DROP", "value"))
        launch(stream, [=] {
            pollUntil([=] { return static_cast<int32_t>(wordAt(address) - value) >= 0; });
        });
    return kSuccess;
}

int cuStreamWriteValue32_v2(void *stream, sw_device_pointer_t address, uint32_t value, unsigned)
{
    SIM_ENTER();
    launch(stream, [=] { wordAt(address) = value; });
    return kSuccess;
}

int cuMemcpyAsync(sw_device_pointer_t to, sw_device_pointer_t from, size_t size, void *stream)
{
    SIM_ENTER();
    if (!resolve(to, size) || !resolve(from, size))
        return kInvalidValue;
    // In halves, so that a copy can be seen part done.
    for (auto [start, end] : {std::pair<size_t, size_t>{0, size / 2}, {size / 2, size}}) {
        launch(stream, [to = reinterpret_cast<char *>(to + start),
                        from = reinterpret_cast<char *>(from + start),
                        length = end - start] { copy(to, from, length); });
    }
    return kSuccess;
}
