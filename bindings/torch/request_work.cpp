#include "request_work.hpp"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.hpp"

namespace stagewire {

RequestWork::RequestWork(c10d::OpType type, const char *title, at::TensorList shown,
                         const Origin &origin)
    : Work(type, title, shown, origin), Request(static_cast<Work &>(*this))
{
    sends_ = type == c10d::OpType::SEND;
}

// ---- Ending ----

void RequestWork::onSettled()
{
    announceEnd(sw_request_status(request()) == SW_ERR_CANCELLED);
}

RequestWork::~RequestWork()
{
    if (!isConsumed())
        RequestWork::release_resources();
}

// While a future is pending, the program can still consume the outcome through that.
void RequestWork::release_resources()
{
    if (!loseHandle())
        return;
    std::unique_lock state(state_);
    if (future_ && !futureEnded_)
        return;
    auto released = std::move(future_);
    state.unlock();
    onDropped();
}

// ---- The handle ----

bool RequestWork::wait(Timeout timeout)
{
    // As with NCCL, a CUDA wait orders the current stream, and blocks for the GPU only if timed.
    // In a capture there is no GPU to block for.
    bool timed = timeout != kNoTimeout;
    bool onStream = device_.is_cuda() && (!timed || isCapturing(currentStream(device_)));
    auto [status, cause] =
        block(timed ? timeout : this->timeout(), onStream ? std::optional(device_) : std::nullopt);
    completeFuture();
    if (c10d::allow_inflight_collective_as_graph_input())
        c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    check(status, cause);
    holdings_.handOver();
    return true;
}

void RequestWork::synchronize()
{
    if (device_.is_cuda())
        wait(kNoTimeout);
}

// Called with the GIL, so unpacking and futures are left to the finisher.
bool RequestWork::isCompleted()
{
    sw_status_t status = sw_request_test(request());
    if (status == SW_PENDING || status == SW_ERR_FORKED)
        return status != SW_PENDING;
    checkOrder();
    if (!holdings_.needsUnpacking())
        settle();
    if (!holdings_.isReady())
        return false;
    consume();
    return true;
}

std::exception_ptr RequestWork::exception() const
{
    if (sw_status_t status = sw_request_status(request()); status > SW_PENDING)
        return makeError(sw_last_error(), status);
    return holdings_.error();
}

} // namespace stagewire
