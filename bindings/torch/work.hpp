// What PyTorch's profiler and Flight Recorder ask of a Work, beyond waiting for it.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace stagewire {

class Work : public c10d::Work {
public:
    using Timeout = std::chrono::milliseconds;

    // `tensor` may be undefined, and is not kept. `timeout` serves the waits that give none.
    Work(c10d::OpType type, const char *title, const at::Tensor & /*tensor*/, Timeout timeout)
        : c10d::Work(-1, type, at::hasCallbacks() ? title : nullptr), timeout_(timeout)
    {
    }

    Timeout timeout() const { return timeout_; }

protected:
    // Whether someone needs to hear of the end even if nobody waits or polls.
    bool isObserved() const { return static_cast<bool>(recordFunctionEndCallback_); }

    // Call once, with no lock held, when the operation has ended. exception() says how.
    void announceEnd()
    {
        if (isObserved())
            finish();
    }

private:
    const Timeout timeout_;
};

} // namespace stagewire
