#include "transfer.hpp"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "callers.hpp"
#include "errors.hpp"
#include "finisher.hpp"
#include "retry.hpp"
#include "tensors.hpp"
#include "waiting.hpp"

namespace stagewire {

namespace {

struct Kept {
    c10::Storage storage;
    Loan loan;
};

// For a receive whose handle is dropped, which cancels nothing.
void keepUntilCompletion(sw_request_t *request, Kept kept) noexcept
{
    auto release = [](sw_request_t *, sw_status_t, void *context) {
        finisher::run([context] { delete static_cast<Kept *>(context); });
    };
    sw_request_on_completion(request, release, new (std::nothrow) Kept(std::move(kept)));
}

// The schedules of torch 2.11 greet both neighbours with receives into one number that they never
// read. Any other program's overlapping receives are refused.
bool isSecondGreeting(const at::Tensor &tensor)
{
    constexpr int kDepth = 8;
    return tensor.numel() == 1 && Loan::covers(tensor) &&
           isCalledFrom("torch.distributed.pipelining.schedules",
                        {"_initialize_stage", "_initialize_stages"}, kDepth);
}

} // namespace

// ---- Posting ----

Transfer::~Transfer()
{
    if (!attempt_.isClaimed() && !handleGone_)
        letGo();
    if (holdings_.borrowed && request_ && sw_request_status(request_) == SW_PENDING)
        keepUntilCompletion(request_, {std::move(holdings_.borrowed), std::move(loan_)});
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
    bool direct = isDense(tensor);
    Loan::check(tensor, direct ? Loan::Use::Send : Loan::Use::Pack);
    at::Tensor dense = direct ? tensor : pack(tensor);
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
    if (isSecondGreeting(tensor))
        return receive(at::empty_like(tensor), source, tag, timeout);
    retry::dropStaleHandles();
    self->attempt_.joinBatch();
    Holdings &holdings = self->holdings_;
    self->isStrided_ = !isDense(tensor);
    Loan::Use use = self->isStrided_ ? Loan::Use::Unpack : Loan::Use::Receive;
    Loan::check(tensor, use);
    self->unclaimed_ = {tensor, tensor.storage(), {}};
    self->loan_ = Loan(tensor, use);
    if (self->isStrided_) {
        holdings.packed = at::empty(tensor.sizes(), tensor.options());
        holdings.target = tensor.tensor_data();
        self->unclaimed_.packed = holdings.packed.storage();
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
    draft.work->afterPosting(group, draft.dense);
}

void Transfer::post(sw_group_t *group, const std::vector<Draft> &batch)
{
    std::vector<sw_operation_t> operations(batch.size());
    std::vector<sw_request_t *> requests(batch.size());
    for (size_t i = 0; i < batch.size(); i++) {
        operations[i] = batch[i].operation;
        if (operations[i].sending) // against the receives that were drafted after it
            Loan::check(batch[i].dense, Loan::Use::Send);
    }
    check(sw_post_batch(group, operations.data(), batch.size(), requests.data()));
    for (size_t i = 0; i < batch.size(); i++) {
        batch[i].work->request_ = requests[i];
        batch[i].work->afterPosting(group, batch[i].dense);
    }
}

c10::intrusive_ptr<c10d::Work> Transfer::barrier(sw_group_t *group, Timeout timeout)
{
    auto self = c10::make_intrusive<Transfer>(c10d::OpType::BARRIER, "stagewire:barrier",
                                              at::Tensor(), timeout);
    retry::dropStaleHandles();
    check(sw_ibarrier(group, &self->request_));
    self->afterPosting(group, {});
    return self;
}

// A callback makes every message wake a thread. A plain receive needs none: its handle keeps the
// tensor until the caller asks, and the caller's wait or poll then settles it.
void Transfer::afterPosting(const sw_group_t *group, const at::Tensor &dense)
{
    group_ = reinterpret_cast<uintptr_t>(group);
    bool receiving = unclaimed_.result.defined();
    if (receiving)
        noteWritePosted(unclaimed_.result);
    if (sw_request_status(request_) != SW_PENDING) {
        settle();
        return;
    }
    if (opType_ == c10d::OpType::SEND)
        loan_ = Loan(dense, Loan::Use::Send);
    if (!receiving || isStrided_ || !device_.is_cpu() || isObserved())
        follow();
}

// Callbacks and tasks hold only weak references, so that the last strong one is the program's
// handle. A weak one still keeps the members, so dropping the handle cancels nothing.
c10::weak_intrusive_ptr<Transfer> Transfer::keepMembers()
{
    return c10::weak_intrusive_ptr<Transfer>(c10::intrusive_ptr<Transfer>::reclaim_copy(this));
}

void Transfer::follow()
{
    if (!followed_.exchange(true))
        check(sw_request_on_completion(request_, onCompletion, keepMembers().release()));
}

void Transfer::onCompletion(sw_request_t *, sw_status_t, void *context)
{
    auto *self = static_cast<Transfer *>(context);
    auto kept = c10::weak_intrusive_ptr<Transfer>::reclaim(self);
    if (Waiting::isFor(self))
        return; // wait() settles it, with no hand-off between threads
    finisher::run([self, kept = std::move(kept)] {
        self->settle();
        std::unique_lock state(self->state_);
        bool hasFuture = static_cast<bool>(self->future_);
        state.unlock();
        if (hasFuture)
            finisher::runCallbacks(self->group_, [self, kept] { self->completeFuture(); });
    });
}

// ---- Ending ----

// Unless it goes `aside`, the current stream must already follow the transfer.
void Transfer::unpackOnce(bool aside)
{
    Holdings done;
    std::lock_guard unpacking(unpacking_);
    if (!holdings_.target.defined() || abandoned_)
        return;
    std::exception_ptr error;
    std::optional<GpuEvent> event;
    try {
        {
            std::lock_guard state(state_);
            if (loan_.hasMoved())
                std::rethrow_exception(Loan::movedError());
        }
        if (auto copied = unpack(holdings_.packed, holdings_.target, aside))
            event.emplace(std::move(*copied));
    } catch (...) {
        error = std::current_exception();
    }
    std::lock_guard state(state_);
    landingError_ = error;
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
        if (opType_ == c10d::OpType::SEND)
            loan_.end();
        else if (received && !isStrided_ && loan_.hasMoved())
            landingError_ = Loan::movedError();
        released = std::move(holdings_);
    }
    if (sw_request_status(request_) == SW_ERR_CANCELLED)
        announceWithdrawal();
    else
        announceEnd();
}

// The caller has learnt of the end, or its stream follows the transfer.
void Transfer::claim()
{
    Unclaimed released;
    std::lock_guard state(state_);
    if (!attempt_.isClaimed() && unclaimed_.result.defined() && !abandoned_ &&
        sw_request_status(request_) <= SW_PENDING)
        noteWriteEnded(unclaimed_.result);
    attempt_.claim();
    if (settled_)
        loan_.end();
    else
        loan_.endOnCurrentStream();
    if (!future_ || futureClaimed_)
        released = std::move(unclaimed_);
}

// ---- The handle ----

bool Transfer::wait(Timeout timeout)
{
    // As with NCCL, a CUDA wait orders the current stream, and blocks for the GPU only if timed.
    bool timed = timeout != kNoTimeout;
    int64_t milliseconds = (timed ? timeout : this->timeout()).count();
    sw_status_t status;
    LateSignals signals;
    retry::Attempt::beginWait();
    {
        Waiting waiting(this);
        status = device_.is_cuda() && !timed
                     ? sw_request_wait_stream(request_, currentStream(device_).native_handle(),
                                              milliseconds)
                     : sw_request_wait(request_, milliseconds);
    }
    if (status == SW_OK)
        status = signals.poll();
    std::string cause = status == SW_OK ? "" : sw_last_error();
    if (status == SW_ERR_TIMEOUT)
        announceTimeout(Timeout(milliseconds));
    if (status == SW_ERR_TIMEOUT || status == SW_ERR_INTERRUPTED)
        status = onFailedWait(status);
    if (status == SW_OK && isStrided_)
        unpackOnce(false);
    bool ended = hasEnded(request_);
    if (ended) {
        settle();
        completeFuture();
    }
    if (status == SW_OK ||
        (ended && (abandoned_ || (status != SW_ERR_TIMEOUT && status != SW_ERR_INTERRUPTED))))
        claim();
    if (c10d::allow_inflight_collective_as_graph_input())
        c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    check(status, cause);
    if (landingError_)
        std::rethrow_exception(landingError_);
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
    claim();
    return true;
}

bool Transfer::isSuccess() const
{
    return !exception();
}

std::exception_ptr Transfer::exception() const
{
    if (sw_status_t status = sw_request_status(request_); status > SW_PENDING)
        return makeError(sw_last_error(), status);
    std::lock_guard state(state_);
    return landingError_;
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

} // namespace stagewire
