// The tensors that a request borrows. Those that it reads are kept until it has ended. Those that
// it writes are kept until its caller has also learnt of that: this may be their only owner, and
// the message may have to be given back.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>

#include "gpu.hpp"
#include "loan.hpp"

namespace stagewire {

class Holdings {
public:
    struct Item {
        at::Tensor tensor;
        c10::Storage storage;      // since Megatron replaces a sent tensor's `.data`
        at::Tensor packed, target; // a strided output: what the library writes, and where it goes
        Loan loan;                 // after the storage that it needs
    };
    using Items = c10::SmallVector<Item, 1>;

    // Before the post. An input is dense. addOutput() gives an index, or throws as Loan::check().
    void addInput(const at::Tensor &input)
    {
        inputs_.push_back({input, input.storage(), {}, {}, {}});
    }
    size_t addOutput(const at::Tensor &output, Loan::Use use);
    size_t addCheckedOutput(const at::Tensor &output, Loan::Use use);
    // These two may also be called by a placer.
    const Item &output(size_t index) const { return outputs_[index]; }
    // `stream` is that of the post, for a transfer that can be captured into a CUDA graph.
    void unpackFrom(size_t index, at::Tensor packed, std::optional<c10::Stream> stream = {});
    // Before the post. Runs as the last step of unpacking. What it throws is the request's error.
    void setEpilogue(std::function<void()> epilogue)
    {
        epilogue_ = std::make_unique<std::function<void()>>(std::move(epilogue));
        needsUnpacking_ = true;
    }

    void onPosted(bool pending);
    // Fills the strided outputs once, on the current stream, which must follow the request.
    void land();
    // Fills them on a stream of our own, unless that would leave it out of a graph. True for the
    // first call.
    bool onEnded(bool succeeded);
    void onClaimed();
    // Once this returns, nothing more is unpacked.
    void abandon();
    void endOutputLoans();
    // Freeing a tensor can take the GIL, so drop the result with no lock held.
    std::pair<Items, Items> take();

    bool hasEnded() const { return ended_; }
    bool needsUnpacking() const { return needsUnpacking_ && (captured_ || !ended_); }
    bool isReady() const
    {
        return ended_ && !needsUnpacking() && std::ranges::all_of(unpacked_, &GpuEvent::hasPassed);
    }
    // Not null if the message came, but an output cannot have it.
    std::exception_ptr error() const { return ended_ ? error_ : nullptr; }
    // After land() or onEnded(): has the current stream follow the unpacking, or throws the error.
    void handOver() const;

private:
    void unpackOnce(bool aside);

    std::mutex mutex_; // held through the unpacking
    Items inputs_, outputs_;
    std::vector<GpuEvent> unpacked_;
    std::unique_ptr<std::function<void()>> epilogue_;
    std::exception_ptr error_;
    enum class State : uint8_t { Awaited, Landed, Done } state_ = State::Awaited;
    bool claimed_ = false;
    std::atomic<bool> ended_ = false, needsUnpacking_ = false;
    std::atomic<bool> captured_ = false; // only land() may unpack, and has yet to
};

} // namespace stagewire
