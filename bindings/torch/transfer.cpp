#include "transfer.hpp"

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.hpp"
#include "finisher.hpp"
#include "tensors.hpp"
#include "waiting.hpp"

namespace stagewire {

namespace {

// For a receive whose handle is dropped, which cancels nothing.
void keepUntilCompletion(sw_request_t *request, c10::Storage storage) noexcept
{
    auto release = [](sw_request_t *, sw_status_t, void *kept) {
        finisher::run(
            [kept] { c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl *>(kept)); });
    };
    sw_request_on_completion(request, release, storage.unsafeReleaseStorageImpl());
}

} // namespace

// ---- Posting ----

Transfer::~Transfer()
{
    if (holdings_.borrowed && request_ && sw_request_status(request_) == SW_PENDING)
        keepUntilCompletion(request_, std::move(holdings_.borrowed));
    sw_request_free(request_);
}

void Transfer::remember(const at::Tensor &tensor)
{
    if (const char *problem = whyUnsupported(tensor))
        fail(problem);
    device_ = tensor.device();
    result_.emplace(tensor.getIntrusivePtr());
}

Transfer::Draft Transfer::send(const at::Tensor &tensor, int destination, int tag, Timeout timeout)
{
    auto self =
        c10::make_intrusive<Transfer>(c10d::OpType::SEND, "stagewire:send", tensor, timeout);
    self->remember(tensor);
    at::Tensor dense = isDense(tensor) ? tensor : pack(tensor);
    sw_operation_t operation{1, destination, tag, describe(dense, false)};
    self->holdings_.borrowed = dense.storage();
    return {std::move(self), operation, std::move(dense)};
}

Transfer::Draft Transfer::receive(const at::Tensor &tensor, int source, int tag, Timeout timeout)
{
    auto self = c10::make_intrusive<Transfer>(source == SW_ANY_SOURCE ? c10d::OpType::RECVANYSOURCE
                                                                      : c10d::OpType::RECV,
                                              "stagewire:recv", tensor, timeout);
    self->remember(tensor);
    self->unclaimedResult_ = tensor;
    Holdings &holdings = self->holdings_;
    self->isStrided_ = !isDense(tensor);
    if (self->isStrided_) {
        holdings.packed = at::empty(tensor.sizes(), tensor.options());
        holdings.target = tensor.tensor_data();
    }
    at::Tensor dense = self->isStrided_ ? holdings.packed : tensor;
    sw_operation_t operation{0, source, tag, describe(dense, true)};
    holdings.borrowed = dense.storage();
    return {std::move(self), operation, std::move(dense)};
}

void Transfer::post(sw_group_t *group, const Draft &draft)
{
    const sw_operation_t &operation = draft.operation;
    check((operation.sending ? sw_isend : sw_irecv)(group, &operation.tensor, operation.rank,
                                                    operation.tag, &draft.work->request_));
    draft.work->afterPosting();
}

void Transfer::post(sw_group_t *group, const std::vector<Draft> &batch)
{
    std::vector<sw_operation_t> operations(batch.size());
    std::vector<sw_request_t *> requests(batch.size());
    for (size_t i = 0; i < batch.size(); i++)
        operations[i] = batch[i].operation;
    check(sw_post_batch(group, operations.data(), batch.size(), requests.data()));
    for (size_t i = 0; i < batch.size(); i++) {
        batch[i].work->request_ = requests[i];
        batch[i].work->afterPosting();
    }
}

c10::intrusive_ptr<c10d::Work> Transfer::barrier(sw_group_t *group, Timeout timeout)
{
    auto self = c10::make_intrusive<Transfer>(c10d::OpType::BARRIER, "stagewire:barrier",
                                              at::Tensor(), timeout);
    check(sw_ibarrier(group, &self->request_));
    self->afterPosting();
    return self;
}

// A callback makes every message wake a thread. A plain receive needs none: its handle keeps the
// tensor until the caller asks, and the caller's wait or poll then settles it.
void Transfer::afterPosting()
{
    bool plain = unclaimedResult_.defined() && !isStrided_ && device_.is_cpu() && !isObserved();
    if (sw_request_status(request_) != SW_PENDING)
        settle();
    else if (!plain)
        follow();
}

// The callback holds a reference, so that dropping the handle cancels nothing.
void Transfer::follow()
{
    if (followed_.exchange(true))
        return;
    c10::raw::intrusive_ptr::incref(this);
    check(sw_request_on_completion(request_, onCompletion, this));
}

void Transfer::onCompletion(sw_request_t *, sw_status_t, void *context)
{
    auto self = c10::intrusive_ptr<Transfer>::reclaim(static_cast<Transfer *>(context));
    if (Waiting::isFor(self.get()))
        return; // wait() settles it, with no hand-off between threads
    finisher::run([self = std::move(self)] {
        self->settle();
        self->completeFuture();
    });
}

// ---- Ending ----

// A CUDA copy goes on the current stream, which must already follow the transfer. Once that has
// ended it can go `aside`, where it queues behind none of the program's work.
void Transfer::unpackOnce(bool aside)
{
    Holdings done;
    std::lock_guard unpacking(unpacking_);
    if (!holdings_.target.defined())
        return;
    std::exception_ptr error;
    std::optional<GpuEvent> event;
    try {
        c10::OptionalStreamGuard guard;
        RelaxedCapture relaxed(device_);
        if (aside && device_.is_cuda())
            guard.reset_stream(privateStream(device_));
        if (auto copied = unpack(holdings_.packed, holdings_.target))
            event.emplace(std::move(*copied));
    } catch (...) {
        error = std::current_exception();
    }
    std::lock_guard state(state_);
    unpackError_ = error;
    if (event)
        unpacked_.emplace(std::move(*event));
    done.packed = std::move(holdings_.packed);
    done.target = std::move(holdings_.target);
}

// Once the request has completed.
void Transfer::settle()
{
    bool received = sw_request_status(request_) == SW_OK;
    if (received && isStrided_)
        unpackOnce(true);
    Holdings released;
    {
        std::unique_lock unpacking(unpacking_, std::defer_lock);
        if (isStrided_)
            unpacking.lock();
        std::lock_guard state(state_);
        if (std::exchange(settled_, true))
            return;
        released = std::move(holdings_);
    }
    announceEnd();
}

// Runs users' callbacks.
void Transfer::completeFuture()
{
    {
        std::lock_guard state(state_);
        if (!future_ || !settled_ || std::exchange(futureClaimed_, true))
            return;
    }
    // A future runs its callbacks on the device that is current when it completes.
    c10::OptionalDeviceGuard onItsGpu;
    try {
        if (device_.is_cuda())
            onItsGpu.reset_device(device_);
        if (auto error = exception())
            std::rethrow_exception(error);
        if (unpacked_)
            unpacked_->blockCurrentStream();
        future_->markCompleted(result());
    } catch (...) {
        future_->setErrorIfNeeded(std::current_exception());
    }
    forgetResult();
}

void Transfer::forgetResult()
{
    at::Tensor released;
    std::lock_guard state(state_);
    if (!future_ || future_->completed())
        released = std::move(unclaimedResult_);
}

// ---- The handle ----

bool Transfer::wait(Timeout timeout)
{
    // As with NCCL, a CUDA wait orders the current stream, and blocks for the GPU only if timed.
    bool timed = timeout != kNoTimeout;
    int64_t milliseconds = (timed ? timeout : this->timeout()).count();
    sw_status_t status;
    {
        Waiting waiting(this);
        status = device_.is_cuda() && !timed
                     ? sw_request_wait_stream(request_, currentStream(device_).native_handle(),
                                              milliseconds)
                     : sw_request_wait(request_, milliseconds);
    }
    std::string cause = status == SW_OK ? "" : sw_last_error();
    if (status == SW_OK && isStrided_)
        unpackOnce(false);
    if (hasEnded(request_)) {
        settle();
        completeFuture();
    }
    if (status != SW_ERR_TIMEOUT && status != SW_ERR_INTERRUPTED)
        forgetResult();
    if (c10d::allow_inflight_collective_as_graph_input())
        c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    check(status, cause);
    if (unpackError_)
        std::rethrow_exception(unpackError_);
    if (unpacked_)
        unpacked_->blockCurrentStream();
    return true;
}

void Transfer::synchronize()
{
    if (device_.is_cuda())
        wait(kNoTimeout);
}

// Called with the GIL, so unpacking and futures are left to the finisher.
bool Transfer::isCompleted()
{
    sw_status_t status = sw_request_test(request_);
    if (status == SW_PENDING || status == SW_ERR_FORKED)
        return status != SW_PENDING;
    if (!isStrided_)
        settle();
    {
        std::lock_guard state(state_);
        if (!settled_ || (unpacked_ && !unpacked_->hasPassed()))
            return false;
    }
    forgetResult();
    return true;
}

bool Transfer::isSuccess() const
{
    return !exception();
}

std::exception_ptr Transfer::exception() const
{
    if (sw_request_status(request_) > SW_PENDING)
        return makeError(sw_last_error());
    std::lock_guard state(state_);
    return unpackError_;
}

int Transfer::sourceRank() const
{
    int source = sw_request_source(request_);
    if (source == SW_ANY_SOURCE)
        fail("only a receive that has been matched has a source rank");
    return source;
}

std::vector<at::Tensor> Transfer::result()
{
    auto alive = result_ ? result_->lock() : decltype(result_->lock())();
    return alive ? std::vector{at::Tensor(std::move(alive))} : std::vector<at::Tensor>();
}

c10::intrusive_ptr<c10::ivalue::Future> Transfer::getFuture()
{
    // Someone will wait for it, so an unmatched send should not linger.
    sw_status_t status = sw_request_test(request_);
    if (status == SW_ERR_FORKED)
        check(status);
    if (status == SW_PENDING)
        follow();
    else if (!followed_)
        settle();
    {
        std::lock_guard state(state_);
        if (!future_)
            future_ = makeFuture(device_);
    }
    completeFuture();
    return future_;
}

} // namespace stagewire
