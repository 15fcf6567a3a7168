// The handle of values in flight: one send or receive, or a stage verb's several.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <map>
#include <memory>

#include "arrival.hpp"
#include "backend.hpp"
#include "request.hpp"
#include "values.hpp"

namespace stagewire {

// Methods are called with the GIL, and release it where they may block.
class Exchange final : public c10::intrusive_ptr_target, public Request {
public:
    using Timeout = std::chrono::milliseconds;

    explicit Exchange(const Backend &backend);
    // NOLINTNEXTLINE(bugprone-exception-escape): only if there is no Python, or no memory
    ~Exchange() override { Exchange::release_resources(); }
    void release_resources() override;

    // Before the post. Each returns what to give the library, valid until then.
    sw_value_t addSend(Flattened &value);
    const sw_placer_t *addReceive(py::handle out, bool cudaStarted);
    void post(const std::function<sw_status_t(sw_request_t **)> &call);

    // The received values, in the order of addReceive(), or none if `makeObject` is None. See
    // rebuild().
    py::list wait(Timeout timeout, py::handle makeObject);
    bool isCompleted();
    // As abandon(), but a value that could not be rebuilt stays used up, as after any mismatch.
    void abandonUnlessUsedUp();
    // Calls `callback` once the transfers have ended, on any thread, and counts as a wait until
    // then. Release with endAwait(), which takes the result and drops the callback.
    uint64_t beginAwait(py::function callback);
    void endAwait(uint64_t ticket);

    Timeout timeout() const { return timeout_; }

private:
    void onSettled() override;
    void useGpu(c10::Device gpu);

    const Timeout timeout_;
    const std::shared_ptr<LastGpu> lastGpu_;
    std::optional<c10::Device> gpu_;
    bool severalGpus_ = false;
    std::atomic<bool> usedUp_ = false; // a value came that could not be rebuilt
    std::vector<std::unique_ptr<Arrival>> arrivals_;

    std::mutex mutex_; // guards what follows
    std::map<uint64_t, py::function> callbacks_;
    uint64_t tickets_ = 0;
};

} // namespace stagewire
