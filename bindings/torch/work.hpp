// What PyTorch's profiler and Flight Recorder ask of a Work, beyond waiting for it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <string>

#include "torch_version.hpp"

namespace stagewire {

class Work : public c10d::Work {
public:
    using Timeout = std::chrono::milliseconds;

    struct Origin {
        const std::string &backend; // the name that the program asked for
        uint32_t group;             // whose abort hooks a failure starts
        uint64_t sequenceNumber;
        Timeout timeout; // for the waits that give none
    };

    // The profiler is told of the `title` and the tensors `shown`, unless there is no title. They
    // are not kept.
    Work(c10d::OpType type, const char *title, at::TensorList shown, const Origin &origin);

    uint32_t group() const { return group_; }
    Timeout timeout() const { return timeout_; }
    uint64_t getSequencenumber() const override { return sequenceNumber_; }
    c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
#ifdef STAGEWIRE_HAS_TORCH_2_14
    Timeout getTimeout() const override { return timeout_; }
#endif
#ifdef STAGEWIRE_HAS_RECORDER_HOOKS
    bool hasFutureResult() const override;
#endif

protected:
    // Whether someone needs to hear of the end even if nobody waits or polls. Flight Recorder does
    // not: as on Gloo, a receive may read as pending until its caller has asked.
    bool isObserved() const { return profiled_; }

    // Call once, with no lock held, when the operation has ended. A withdrawal is no failure of
    // the group's.
    void announceEnd(bool withdrawn);
    // Call with no lock held when a wait of `waited` has run out. Programs poll with short ones.
    void announceTimeout(Timeout waited) const;

    uint64_t sequenceNumber_;

private:
    c10::intrusive_ptr<c10::ivalue::Future> futureForRecorder();

    const Timeout timeout_;
    // Packed into one word. A Transfer of 505 to 520 bytes trades its memory with Flight Recorder's
    // ring, and the cache misses add a twentieth to a small message's latency.
    const uint32_t group_;
    const bool profiled_;
    mutable std::atomic<bool> recorderIsAsking_ = false;

    // Null, then perhaps a future that the recorder is waiting for, then a completed one that all
    // Works share. This is on every message's path, where a mutex shows in the latency.
    std::atomic<c10::ivalue::Future *> recorded_ = nullptr;
    c10::intrusive_ptr<c10::ivalue::Future> ownFuture_;
};

// A future for getFutureResult(), and the value that completes it.
c10::intrusive_ptr<c10::ivalue::Future> makeResultFuture();
c10::IValue resultValue(bool succeeded);

} // namespace stagewire
