#include "work.hpp"

#include <ATen/record_function.h>

#include "abort_hooks.hpp"

namespace stagewire {
namespace {

// Shared by all Works, and never freed, since they are used at exit.
c10::ivalue::Future *completedFuture(bool succeeded)
{
    auto make = [](bool value) {
        auto future = makeResultFuture();
        future->markCompleted(resultValue(value));
        return future.release();
    };
    static auto *const success = make(true), *const failure = make(false);
    return succeeded ? success : failure;
}

} // namespace

c10::intrusive_ptr<c10::ivalue::Future> makeResultFuture()
{
    return c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
}

c10::IValue resultValue(bool succeeded)
{
    return static_cast<int64_t>(succeeded ? c10d::WorkResult::SUCCESS
                                          : c10d::WorkResult::COMM_ERROR);
}

// The profiler's event is "backend:operation", in Gloo's words.
Work::Work(c10d::OpType type, const char *title, at::TensorList shown, const Origin &origin)
    : c10d::Work(-1, type,
                 title && at::hasCallbacks() ? (origin.backend + ':' + title).c_str() : nullptr,
                 at::hasCallbacks() && !shown.empty() ? std::optional(shown.vec()) : std::nullopt),
      sequenceNumber_(origin.sequenceNumber), timeout_(origin.timeout), group_(origin.group),
      profiled_(recordFunctionEndCallback_)
{
}

// ---- Ending ----

void Work::announceEnd(bool withdrawn)
{
    bool succeeded = !exception();
    auto *awaited = recorded_.exchange(completedFuture(succeeded));
    if (awaited && !awaited->completed())
        awaited->markCompleted(resultValue(succeeded));
    if (profiled_)
        finish();
    if (!succeeded && !withdrawn)
        abort_hooks::start(group_);
}

void Work::announceTimeout(Timeout waited) const
{
    if (waited >= timeout_)
        abort_hooks::start(group_);
}

// ---- Result futures ----

#ifdef STAGEWIRE_HAS_RECORDER_HOOKS
// Flight Recorder asks this just before it takes the future. Python has no way to.
bool Work::hasFutureResult() const
{
    recorderIsAsking_.store(true, std::memory_order_relaxed);
    return true;
}
#endif

// The recorder takes one for every operation, so it must not make a message wake a thread.
c10::intrusive_ptr<c10::ivalue::Future> Work::futureForRecorder()
{
    c10::ivalue::Future *present = recorded_.load(std::memory_order_acquire);
    if (!present) {
        auto future = makeResultFuture();
        if (recorded_.compare_exchange_strong(present, future.get())) {
            ownFuture_ = future;
            return future;
        }
    }
    return c10::intrusive_ptr<c10::ivalue::Future>::reclaim_copy(present);
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult()
{
    if (recorderIsAsking_.load(std::memory_order_relaxed)) {
        recorderIsAsking_.store(false, std::memory_order_relaxed);
        return futureForRecorder();
    }
    // A program may wait for nothing else, so this one completes when getFuture()'s does.
    auto result = makeResultFuture();
    getFuture()->addCallback([result](c10::ivalue::Future &done) {
        result->markCompleted(resultValue(!done.hasError()));
    });
    return result;
}

} // namespace stagewire
