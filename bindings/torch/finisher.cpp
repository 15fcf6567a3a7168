#include "finisher.hpp"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "errors.hpp"

namespace stagewire::finisher {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// One thread runs tasks. A second sleeps, and steps in when a task has run this long.
constexpr auto kStall = 20ms;
constexpr auto kRepeatPeriod = 100ms;
constexpr auto kStopTimeout = 2s;

class Pool {
public:
    void run(std::function<void()> task)
    {
        std::lock_guard lock(mutex_);
        tasks_.push_back(std::move(task));
        wake(tasks_.size() == 1);
    }

    void repeat(std::function<bool()> task)
    {
        std::lock_guard lock(mutex_);
        if (repeating_.empty())
            repeatAt_ = Clock::now() + kRepeatPeriod;
        repeating_.push_back(std::move(task));
        wake(repeating_.size() == 1);
    }

    void stop()
    {
        std::unique_lock lock(mutex_);
        drained_.wait_for(lock, kStopTimeout, [&] { return tasks_.empty() && busy_ == 0; });
        stopped_ = true;
    }

private:
    void wake(bool needed)
    {
        if (threads_ == busy_)
            addThread();
        else if (needed)
            changed_.notify_one();
    }

    void addThread()
    {
        try {
            std::thread([this] { work(); }).detach();
            threads_++;
        } catch (const std::system_error &) {
            warn("cannot start a thread, so futures and the freeing of tensors may be late");
        }
    }

    Clock::time_point nextStart() const
    {
        if (stopped_ || (tasks_.empty() && repeating_.empty()))
            return Clock::now() + 24h;
        auto due = tasks_.empty() ? repeatAt_ : Clock::time_point();
        return busy_ ? std::max(due, startedAt_ + kStall) : due;
    }

    void queueRepeats()
    {
        for (auto &task : std::exchange(repeating_, {})) {
            tasks_.emplace_back([this, task = std::move(task)]() mutable {
                if (task())
                    repeat(std::move(task));
            });
        }
    }

    void work()
    {
        pthread_setname_np(pthread_self(), "sw-finisher");
        std::unique_lock lock(mutex_);
        while (threads_ - busy_ <= 2) {
            if (auto start = nextStart(); start > Clock::now()) {
                changed_.wait_until(lock, start);
                continue;
            }
            startedAt_ = Clock::now();
            if (startedAt_ >= repeatAt_)
                queueRepeats();
            runFirstTask(lock);
        }
        threads_--;
    }

    void runFirstTask(std::unique_lock<std::mutex> &lock)
    {
        auto task = std::move(tasks_.front());
        tasks_.pop_front();
        busy_++;
        if (!tasks_.empty() || !repeating_.empty())
            wake(true);
        lock.unlock();
        task();
        task = nullptr;
        lock.lock();
        if (--busy_ == 0 && tasks_.empty())
            drained_.notify_all();
    }

    std::mutex mutex_;
    std::condition_variable changed_, drained_;
    std::deque<std::function<void()>> tasks_;
    std::vector<std::function<bool()>> repeating_;
    Clock::time_point startedAt_, repeatAt_;
    int threads_ = 0, busy_ = 0;
    bool stopped_ = false;
};

// Never destroyed, since its threads outlive main(). A forked child has none of them.
Pool &pool()
{
    static Pool *current = [] {
        pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
        return new Pool;
    }();
    return *current;
}

} // namespace

void run(std::function<void()> task)
{
    pool().run(std::move(task));
}

void runCallbacks(uint64_t, std::function<void()> task)
{
    pool().run(std::move(task));
}

void repeat(std::function<bool()> task)
{
    pool().repeat(std::move(task));
}

void stop()
{
    pool().stop();
}

} // namespace stagewire::finisher
