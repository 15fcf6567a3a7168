// Taking a Transfer back: on request, after a blocking call has failed, or with its last handle.
#include "transfer.hpp"

#include "errors.hpp"
#include "retry.hpp"

namespace stagewire {

// Gives what the wait comes to.
sw_status_t Transfer::onFailedWait(sw_status_t status)
{
    giveUp();
    if (!retry::BlockingCall::isActive())
        return status;
    // If the others pass a barrier, so must we.
    if (opType_ == c10d::OpType::BARRIER && status == SW_ERR_TIMEOUT && !cancel() &&
        sw_request_status(request_) == SW_OK)
        return SW_OK;
    abandon();
    return status;
}

void Transfer::abandon()
{
    if (std::lock_guard unpacking(unpacking_); abandoned_.exchange(true))
        return;
    sw_request_abandon(request_);
}

void Transfer::release_resources()
{
    if (sw_request_status(request_) != SW_ERR_FORKED)
        letGo();
}

// The last handle has gone. A future that is pending stands in for it.
void Transfer::letGo()
{
    Unclaimed released;
    c10::intrusive_ptr<c10::ivalue::Future> future;
    std::unique_lock state(state_);
    handleGone_ = true;
    if (future_ && !futureClaimed_)
        return;
    future = std::move(future_);
    if (canBeWithdrawn() && !delivered_ && attempt_.isGivenUp()) {
        state.unlock();
        abandon();
        state.lock();
    }
    // Weak references may last a moment more, and the retry must not find the memory on loan.
    if (request_ && hasEnded(request_) && (settled_ || abandoned_ || !isStrided_)) {
        loan_.end();
        released = std::move(unclaimed_);
    }
}

bool Transfer::cancel()
{
    int withdrawn = 0;
    check(sw_request_cancel(request_, &withdrawn));
    if (withdrawn && hasEnded(request_)) {
        settle();
        claim();
    }
    return withdrawn;
}

} // namespace stagewire
