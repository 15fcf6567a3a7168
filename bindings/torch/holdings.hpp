// The tensors that a request borrows. Those that it reads are kept until it has ended. Those that
// it writes are kept until its outcome has also been consumed: this may be their only owner, and
// the message may have to be given back.
#pragma once

#include <atomic>
#include <mutex>

#include "gpu.hpp"
#include "storage_hold.hpp"

namespace stagewire {

class Holdings {
public:
    struct Item {
        at::Tensor tensor;
        c10::Storage storage;      // since Megatron replaces a sent tensor's `.data`
        at::Tensor packed, target; // a strided output: what the library writes, and where it goes
        StorageHold hold;          // after the storage that it needs
    };
    using Items = c10::SmallVector<Item, 1>;

    // Before the post. An input is dense. addOutput() gives an index; see StorageHold for the rest.
    void addInput(const at::Tensor &input)
    {
        inputs_.push_back({input, input.storage(), {}, {}, {}});
    }
    size_t addOutput(const at::Tensor &output, sw_use_t use, bool reserves);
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

    void onPosted(bool pending, bool reservesInputs);
    // Fills the strided outputs once, on the current stream, which must follow the request.
    void unpackNow();
    // Fills them on a stream of our own, unless that would leave it out of a graph. True for the
    // first call.
    bool onEnded(bool succeeded);
    void onConsumed();
    // Once this returns, nothing more is unpacked.
    void abandon();
    void releaseOutputs();
    // Freeing a tensor can take the GIL, so drop the result with no lock held.
    std::pair<Items, Items> take();

    // Changes when the program writes to an output that the library writes too.
    uint32_t version();
    bool hasEnded() const { return ended_; }
    bool needsUnpacking() const { return needsUnpacking_ && (captured_ || !ended_); }
    // Whether the outputs hold their values on every stream, or never will.
    bool isReady();
    // Not null if the message came, but an output cannot have it.
    std::exception_ptr error() const { return failed_ ? error_ : nullptr; }
    // After the unpacking: has the current stream follow it, or throws the error.
    void handOver() const;

private:
    void unpackOnce(bool aside);
    void recordCurrentError();

    std::mutex mutex_; // held through the unpacking
    Items inputs_, outputs_;
    std::vector<GpuEvent> unpacked_;
    std::unique_ptr<std::function<void()>> epilogue_;
    std::exception_ptr error_; // set once, before `failed_`
    enum class State : uint8_t { Pending, Unpacked, Done } state_ = State::Pending;
    bool consumed_ = false;
    std::atomic<bool> ended_ = false, failed_ = false, needsUnpacking_ = false;
    std::atomic<bool> captured_ = false; // only unpackNow() may unpack, and has yet to
};

} // namespace stagewire
