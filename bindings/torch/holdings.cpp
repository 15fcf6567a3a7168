#include "holdings.hpp"

#include "tensors.hpp"

namespace stagewire {

size_t Holdings::addOutput(const at::Tensor &output, Loan::Use use)
{
    Loan::check(output, use);
    return addCheckedOutput(output, use);
}

size_t Holdings::addCheckedOutput(const at::Tensor &output, Loan::Use use)
{
    outputs_.push_back({output, output.storage(), {}, {}, Loan(output, use)});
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

void Holdings::onPosted(bool pending)
{
    for (const Item &output : outputs_)
        noteWritePosted(output.tensor);
    for (size_t i = 0; pending && i < inputs_.size(); i++)
        inputs_[i].loan = Loan(std::exchange(inputs_[i].tensor, {}), Loan::Use::Send);
}

void Holdings::unpackOnce(bool aside)
{
    if (state_ != State::Awaited)
        return;
    state_ = State::Landed;
    try {
        for (const Item &output : outputs_) {
            if (output.loan.hasMoved())
                std::rethrow_exception(Loan::movedError());
            if (!output.packed.defined())
                continue;
            if (auto copied = unpack(output.packed, output.target, aside))
                unpacked_.push_back(std::move(*copied));
        }
        if (epilogue_)
            (*epilogue_)();
    } catch (...) {
        error_ = std::current_exception();
    }
}

void Holdings::land()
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
        input.loan.end();
    if (claimed_)
        outputs = std::move(outputs_);
    ended_.store(true, std::memory_order_release);
    return true;
}

void Holdings::onClaimed()
{
    Items released;
    std::lock_guard lock(mutex_);
    claimed_ = true;
    bool written = std::exchange(state_, State::Done) == State::Landed;
    for (Item &output : outputs_) {
        if (written)
            noteWriteEnded(output.tensor);
        ended_ ? output.loan.end() : output.loan.endOnCurrentStream();
    }
    for (Item &input : inputs_)
        input.loan.endOnCurrentStream();
    if (ended_)
        released = std::move(outputs_);
}

void Holdings::abandon()
{
    std::lock_guard lock(mutex_);
    state_ = State::Done;
    needsUnpacking_ = false;
}

void Holdings::endOutputLoans()
{
    std::lock_guard lock(mutex_);
    for (Item &output : outputs_)
        output.loan.end();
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
    if (error_)
        std::rethrow_exception(error_);
}

} // namespace stagewire
