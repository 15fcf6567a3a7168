// Marks a thread as blocked on one of our handles.
#pragma once

#include <atomic>
#include <utility>

namespace stagewire {

class Waiting {
public:
    // Signal handlers can nest waits.
    explicit Waiting(const void *handle) : outer_(std::exchange(current_, handle)) { threads_++; }
    ~Waiting()
    {
        current_ = outer_;
        threads_--;
    }
    Waiting(const Waiting &) = delete;
    Waiting &operator=(const Waiting &) = delete;

    // Then a completion callback can leave the rest to the wait, with no hand-off between threads.
    static bool isFor(const void *handle) { return current_ == handle; }
    static bool anyThread() { return threads_ > 0; }

private:
    static inline thread_local const void *current_;
    static inline std::atomic<int> threads_;
    const void *outer_;
};

} // namespace stagewire
