// The handle of values in flight: one send or receive, or a stage verb's several.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "arrival.hpp"
#include "backend.hpp"
#include "retry.hpp"
#include "values.hpp"

namespace stagewire {

// Methods are called with the GIL, and release it where they may block.
class Exchange : public std::enable_shared_from_this<Exchange> {
public:
    using Timeout = std::chrono::milliseconds;

    explicit Exchange(const Backend &backend);
    ~Exchange();

    // Before the post. Each returns what to give the library, valid until then.
    sw_value_t addSend(Flattened &value);
    const sw_placer_t *addReceive(py::handle out, bool cudaStarted);
    void post(const std::function<sw_status_t(sw_request_t **)> &call);

    // The received values, in the order of addReceive().
    py::list wait(std::optional<Timeout> timeout);
    bool isCompleted();
    // Calls `callback` once the transfers have ended, on any thread, and counts as a wait until
    // then. Release with endAwait(), which takes the result and drops the callback.
    uint64_t beginAwait(py::function callback);
    void endAwait(uint64_t ticket);

    // Says whether it withdrew the receives.
    bool cancel();
    // For a blocking call that has failed: withdraws them, even if the values have come.
    void abandon();
    // If it has been given up, onHandleDropped() abandons them.
    retry::Attempt &attempt() { return attempt_; }
    void onHandleDropped();

    sw_request_t *request() const { return request_; }
    Timeout timeout() const { return timeout_; }

private:
    static void onCompletion(sw_request_t *request, sw_status_t outcome, void *context);
    void settle();
    void endLoans();
    void useGpu(c10::Device gpu);

    const Timeout timeout_;
    const std::shared_ptr<LastGpu> lastGpu_;
    sw_request_t *request_ = nullptr;
    std::optional<c10::Device> gpu_;
    bool severalGpus_ = false;
    std::vector<std::unique_ptr<Arrival>> arrivals_;

    std::mutex mutex_;
    bool settled_ = false;
    retry::Attempt attempt_;
    std::atomic<bool> abandoned_ = false;
    std::vector<at::Tensor> toSend_; // until the post
    std::vector<c10::Storage> sent_;
    std::vector<Loan> loans_; // of those
    std::map<uint64_t, py::function> callbacks_;
    uint64_t tickets_ = 0;
    std::shared_ptr<Exchange>
        self_; // until the library has let go, so that dropping cancels nothing
};

} // namespace stagewire
