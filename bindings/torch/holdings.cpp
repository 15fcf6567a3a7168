#include "holdings.hpp"

#include "errors.hpp"
#include "finisher.hpp"
#include "tensors.hpp"

namespace stagewire {

size_t Holdings::addOutput(const at::Tensor &output, sw_use_t use, bool reserves)
{
    outputs_.push_back({output, output.storage(), {}, {}, StorageHold(output, use, reserves)});
    return outputs_.size() - 1;
}

void Holdings::unpackFrom(size_t index, at::Tensor packed, std::optional<c10::Stream> stream)
{
    if (stream && isCapturing(*stream))
        captured_ = true;
    outputs_[index].packed = std::move(packed);
    outputs_[index].target = outputs_[index].tensor.tensor_data();
    needsUnpacking_ = true;
}

void Holdings::onPosted(bool pending, bool reservesInputs)
{
    for (const Item &output : outputs_) {
        noteWritePosted(output.tensor);
        finisher::noteDevice(output.storage.device());
    }
    for (const Item &input : inputs_)
        finisher::noteDevice(input.storage.device());
    for (size_t i = 0; pending && i < inputs_.size(); i++)
        inputs_[i].hold =
            StorageHold(std::exchange(inputs_[i].tensor, {}), SW_USE_SEND, reservesInputs);
}

void Holdings::unpackOnce(bool aside)
{
    if (state_ != State::Pending)
        return;
    state_ = State::Unpacked;
    try {
        for (const Item &output : outputs_) {
            if (output.hold.hasMoved())
                fail("the storage of a receiving tensor was freed, resized or moved while the "
                     "receive was pending");
            if (!output.packed.defined())
                continue;
            if (auto copied = unpack(output.packed, output.target, aside))
                unpacked_.push_back(std::move(*copied));
        }
        if (epilogue_)
            (*epilogue_)();
    } catch (...) {
        recordCurrentError();
    }
}

void Holdings::recordCurrentError()
{
    if (!failed_)
        error_ = std::current_exception();
    failed_ = true;
}

bool Holdings::isReady()
{
    if (!ended_ || needsUnpacking())
        return false;
    try {
        return failed_ || std::ranges::all_of(unpacked_, &GpuEvent::hasPassed);
    } catch (const c10::Error &) { // the GPU has faulted
        std::lock_guard lock(mutex_);
        recordCurrentError();
        for (Item &output : outputs_) // leaked: torch 2.11 aborts if pinned memory is freed now
            std::ignore = output.packed.unsafeReleaseTensorImpl();
        return true;
    }
}

uint32_t Holdings::version()
{
    std::lock_guard lock(mutex_);
    uint32_t sum = 0;
    for (const Item &output : outputs_) {
        if (isDense(output.tensor) && !output.tensor.is_inference())
            sum += output.tensor._version();
    }
    return sum;
}

void Holdings::unpackNow()
{
    std::lock_guard lock(mutex_);
    unpackOnce(false);
    captured_ = false;
}

bool Holdings::onEnded(bool succeeded)
{
    Items inputs, outputs;
    std::lock_guard lock(mutex_);
    if (ended_)
        return false;
    if (!succeeded)
        captured_ = false;
    else if (!captured_)
        unpackOnce(true);
    inputs = std::move(inputs_);
    for (Item &input : inputs)
        input.hold.end();
    if (consumed_)
        outputs = std::move(outputs_);
    ended_.store(true, std::memory_order_release);
    return true;
}

void Holdings::onConsumed()
{
    Items released;
    std::lock_guard lock(mutex_);
    consumed_ = true;
    bool written = std::exchange(state_, State::Done) == State::Unpacked;
    for (Item &output : outputs_) {
        if (written)
            noteWriteEnded(output.tensor);
        ended_ ? output.hold.end() : output.hold.endOnCurrentStream();
    }
    for (Item &input : inputs_)
        input.hold.endOnCurrentStream();
    if (ended_)
        released = std::move(outputs_);
}

void Holdings::abandon()
{
    std::lock_guard lock(mutex_);
    state_ = State::Done;
    needsUnpacking_ = false;
}

void Holdings::releaseOutputs()
{
    std::lock_guard lock(mutex_);
    for (Item &output : outputs_)
        output.hold.end();
}

std::pair<Holdings::Items, Holdings::Items> Holdings::take()
{
    std::lock_guard lock(mutex_);
    return {std::move(inputs_), std::move(outputs_)};
}

void Holdings::handOver() const
{
    for (const GpuEvent &copied : unpacked_)
        copied.blockCurrentStream();
    if (failed_)
        std::rethrow_exception(error_);
}

} // namespace stagewire
