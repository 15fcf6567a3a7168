// A Gloo collective's Work that we can fail. Gloo's own wait cannot be interrupted or aborted.
#pragma once

#include <atomic>
#include <memory>

#include "collective.hpp"
#include "work.hpp"

namespace stagewire {

class GlooWork final : public Work {
public:
    // Gloo keeps the result alive until `inner` has ended.
    static c10::intrusive_ptr<GlooWork> follow(const c10::intrusive_ptr<c10d::Work> &inner,
                                               c10::Device device, std::vector<at::Tensor> outputs,
                                               std::shared_ptr<sw_group_t> group, Collective noted,
                                               Timeout timeout, uint64_t sequenceNumber);

    GlooWork(c10d::OpType type, c10::Device device, std::vector<at::Tensor> outputs,
             std::shared_ptr<sw_group_t> group, Collective noted, Timeout timeout);

    // The first outcome stands. Runs the future's callbacks.
    void end(const std::exception_ptr &error);
    // Still true after end(), if Gloo is stuck in it.
    bool isRunningInGloo() const { return runningInGloo_; }

    // For a collective that is awaited through its future, which the library cannot see.
    void countAsAwaited() const { sw_request_test(noted_.request()); }

    bool wait(std::chrono::milliseconds timeout) override;
    std::vector<at::Tensor> result() override { return outputs_; }
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

private:
    std::exception_ptr explain(const std::exception_ptr &error);
    void onGlooEnded(std::exception_ptr error);
    void waitOnThisThread(c10d::Work &inner);

    const c10::Device device_;
    const std::vector<at::Tensor> outputs_;
    const c10::intrusive_ptr<c10::ivalue::Future> future_;
    std::shared_ptr<sw_group_t> group_;
    const Collective noted_;
    std::atomic<bool> ended_ = false, runningInGloo_ = true;
};

} // namespace stagewire
