#include "exchange.hpp"

#include <ATen/record_function.h>

#include <algorithm>

#include "errors.hpp"
#include "finisher.hpp"
#include "retry.hpp"
#include "tensors.hpp"
#include "waiting.hpp"

namespace stagewire {

Exchange::Exchange(const Backend &backend)
    : timeout_(backend.timeout()), lastGpu_(backend.lastGpu())
{
}

Exchange::~Exchange()
{
    sw_request_free(request_);
}

sw_value_t Exchange::addSend(Flattened &value)
{
    for (const at::Tensor &tensor : value.tensors()) {
        toSend_.push_back(tensor);
        lastGpu_->note(tensor);
        if (tensor.is_cuda())
            useGpu(tensor.device());
    }
    return value.value();
}

const sw_placer_t *Exchange::addReceive(py::handle out, bool cudaStarted)
{
    retry::dropStaleHandles();
    attempt_.joinBatch();
    const Arrival &arrival = *arrivals_.emplace_back(std::make_unique<Arrival>(out, cudaStarted));
    for (c10::Device gpu : arrival.gpus())
        useGpu(gpu);
    return arrival.placer();
}

void Exchange::useGpu(c10::Device gpu)
{
    if (gpu_ && gpu_ != gpu)
        severalGpus_ = true;
    gpu_ = gpu;
}

void Exchange::post(const std::function<sw_status_t(sw_request_t **)> &call)
{
    RECORD_USER_SCOPE("stagewire:post");
    std::vector<at::Tensor> sending = std::move(toSend_);
    py::gil_scoped_release noGil;
    check(call(&request_));
    for (const auto &arrival : arrivals_)
        arrival->notePosted();
    if (sw_request_status(request_) != SW_PENDING) {
        settle();
        return;
    }
    for (const at::Tensor &tensor : sending) {
        sent_.push_back(tensor.storage());
        loans_.emplace_back(tensor, Loan::Use::Send);
    }
    self_ = shared_from_this();
    check(sw_request_on_completion(request_, onCompletion, this));
}

void Exchange::onCompletion(sw_request_t *, sw_status_t, void *context)
{
    std::shared_ptr<Exchange> self = std::move(static_cast<Exchange *>(context)->self_);
    if (!Waiting::isFor(context))
        finisher::run([self = std::move(self)] { self->settle(); });
}

// Without the GIL, once the request has completed.
void Exchange::settle()
{
    if (sw_request_status(request_) == SW_OK && !abandoned_) {
        for (auto &arrival : arrivals_)
            arrival->land();
    }
    std::vector<c10::Storage> released;
    std::unique_lock lock(mutex_);
    settled_ = true;
    loans_.clear();
    released.swap(sent_);
    auto callbacks = std::exchange(callbacks_, {});
    lock.unlock();
    if (callbacks.empty())
        return;
    py::gil_scoped_acquire gil;
    for (const auto &[ticket, callback] : std::exchange(callbacks, {})) {
        try {
            callback();
        } catch (py::error_already_set &error) {
            error.discard_as_unraisable("a stagewire handle's callback");
        }
    }
}

py::list Exchange::wait(std::optional<Timeout> timeout)
{
    RECORD_USER_SCOPE("stagewire:wait");
    {
        py::gil_scoped_release noGil;
        int64_t milliseconds = std::max<int64_t>(timeout.value_or(timeout_).count(), 0);
        sw_status_t status;
        LateSignals signals;
        retry::Attempt::beginWait();
        {
            Waiting waiting(this);
            // With several GPUs, or CUDA not yet started, there is no one stream to order.
            status = gpu_ && !severalGpus_
                         ? sw_request_wait_stream(request_, currentStream(*gpu_).native_handle(),
                                                  milliseconds)
                         : sw_request_wait(request_, milliseconds);
        }
        if (status == SW_OK && !arrivals_.empty())
            status = signals.poll();
        std::string cause = status == SW_OK ? "" : sw_last_error();
        bool ended = hasEnded(request_);
        if (status == SW_ERR_TIMEOUT || status == SW_ERR_INTERRUPTED)
            attempt_.fail();
        else if (ended || status == SW_OK)
            attempt_.claim();
        if (ended)
            settle();
        if (ended && attempt_.isClaimed() && status != SW_OK)
            endLoans();
        check(status, cause);
        if (std::lock_guard lock(mutex_); !ended) {
            for (Loan &loan : loans_)
                loan.endOnCurrentStream();
        }
        for (auto &arrival : arrivals_) {
            arrival->handOver();
            for (const at::Tensor &tensor : arrival->tensors())
                lastGpu_->note(tensor);
        }
    }
    py::list values;
    for (auto &arrival : arrivals_)
        values.append(arrival->value());
    return values;
}

bool Exchange::isCompleted()
{
    py::gil_scoped_release noGil;
    sw_request_test(request_);
    if (!hasEnded(request_))
        return sw_request_status(request_) != SW_PENDING;
    settle();
    // Tensors in `out` may be used now. New ones are lost unless the handle is waited for.
    if (std::ranges::all_of(arrivals_, &Arrival::hasOut) && !abandoned_)
        attempt_.claim();
    if (!attempt_.isGivenUp())
        endLoans();
    return true;
}

uint64_t Exchange::beginAwait(py::function callback)
{
    retry::Attempt::beginWait();
    check(sw_request_begin_wait(request_));
    if (std::lock_guard lock(mutex_); !settled_) {
        callbacks_.emplace(++tickets_, std::move(callback));
        return tickets_;
    }
    callback();
    return 0;
}

void Exchange::endAwait(uint64_t ticket)
{
    sw_request_end_wait(request_);
    decltype(callbacks_)::node_type dropped;
    std::lock_guard lock(mutex_);
    dropped = callbacks_.extract(ticket);
}

// ---- Withdrawing ----

void Exchange::endLoans()
{
    for (auto &arrival : arrivals_)
        arrival->endLoans();
}

bool Exchange::cancel()
{
    py::gil_scoped_release noGil;
    int withdrawn = 0;
    check(sw_request_cancel(request_, &withdrawn));
    if (withdrawn)
        endLoans();
    return withdrawn;
}

void Exchange::abandon()
{
    // A failure that the caller has been told of has used its message up.
    if ((attempt_.isClaimed() && sw_request_status(request_) > SW_PENDING) ||
        abandoned_.exchange(true))
        return;
    py::gil_scoped_release noGil;
    int withdrawn = 0;
    sw_request_cancel(request_, &withdrawn); // if only sends are left, they borrow nothing of `out`
    sw_request_abandon(request_);
    if (withdrawn || hasEnded(request_))
        endLoans();
}

void Exchange::onHandleDropped()
{
    if (attempt_.isClaimed())
        return;
    if (attempt_.isGivenUp() && !arrivals_.empty())
        abandon();
    else if (hasEnded(request_)) // the finisher may let go only after the next post
        isCompleted();
}

} // namespace stagewire
