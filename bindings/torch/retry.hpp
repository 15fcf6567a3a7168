// Finds out that a program has given up a receive or a barrier, before it posts the retry.
//
// Dropping the handle says so, but an exception's traceback keeps the handle for as long as the
// exception lives, and the retry is often made from the `except` block.
#pragma once

#include <c10/util/intrusive_ptr.h>
#include <pybind11/pybind11.h>

#include <atomic>

namespace stagewire::retry {

// While it lives, this thread's waits are for handles that the program never sees.
class BlockingCall {
public:
    BlockingCall() { depth_++; }
    ~BlockingCall() { depth_--; }
    BlockingCall(const BlockingCall &) = delete;
    BlockingCall &operator=(const BlockingCall &) = delete;

    // Inside one of these, or inside torch's send(), recv() or barrier(). May take the GIL.
    static bool isActive();

private:
    static inline thread_local int depth_;
};

// Whether a handle should be withdrawn when it is dropped. Receives that a thread posts with no
// wait between them are a batch, and a loop that fails at one never reaches the rest.
class Attempt {
public:
    void joinBatch();

    // Around a wait for it. Claiming means that the program has learnt of its outcome.
    static void beginWait() { open_ = false; }
    void fail();
    void claim();
    // A wait may be called off before it has begun. This says nothing about the batch.
    void doubt();

    bool isClaimed() const { return state_ == State::Claimed; }
    bool isGivenUp() const;

private:
    enum class State : uint8_t { Posted, Doubted, Failed, Claimed };
    struct Batch : c10::intrusive_ptr_target {
        std::atomic<int> failed = 0;
    };

    static inline thread_local bool open_;
    c10::intrusive_ptr<Batch> batch_;
    std::atomic<State> state_ = State::Posted;
};

// A wait has failed. The second needs the GIL, and does not keep the exception alive.
void noteFailure();
void noteFailure(pybind11::handle exception);

inline std::atomic<bool> hasFailures;
void clearFinishedFrames();

// Before a post: drops the handles that only such tracebacks hold. May take the GIL.
inline void dropStaleHandles()
{
    if (hasFailures.load(std::memory_order_relaxed))
        clearFinishedFrames();
}

} // namespace stagewire::retry
