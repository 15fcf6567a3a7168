#include "exchange.hpp"

#include <ATen/record_function.h>

#include "errors.hpp"
#include "finisher.hpp"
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
        sent_.push_back(tensor.storage());
        lastGpu_->note(tensor);
        if (tensor.is_cuda())
            useGpu(tensor.device());
    }
    return value.value();
}

const sw_placer_t *Exchange::addReceive(py::handle out, bool cudaStarted)
{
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
    py::gil_scoped_release noGil;
    check(call(&request_));
    if (sw_request_status(request_) != SW_PENDING) {
        settle();
        return;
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
    std::vector<c10::Storage> released;
    std::unique_lock lock(mutex_);
    settled_ = true;
    released.swap(sent_);
    auto callbacks = std::exchange(callbacks_, {});
    lock.unlock();
    if (callbacks.empty())
        return;
    py::gil_scoped_acquire gil;
    for (const py::function &callback : std::exchange(callbacks, {})) {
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
        {
            Waiting waiting(this);
            // With several GPUs, or CUDA not yet started, there is no one stream to order.
            status = gpu_ && !severalGpus_
                         ? sw_request_wait_stream(request_, currentStream(*gpu_).native_handle(),
                                                  milliseconds)
                         : sw_request_wait(request_, milliseconds);
        }
        std::string cause = status == SW_OK ? "" : sw_last_error();
        if (hasEnded(request_))
            settle();
        check(status, cause);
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
    return sw_request_status(request_) != SW_PENDING;
}

void Exchange::whenDone(py::function callback)
{
    if (sw_status_t status = sw_request_test(request_); status == SW_ERR_FORKED)
        check(status);
    if (std::lock_guard lock(mutex_); !settled_) {
        callbacks_.push_back(std::move(callback));
        return;
    }
    callback();
}

} // namespace stagewire
