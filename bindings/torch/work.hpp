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

    // The profiler is told of the `title` and the tensors `shown`, unless there is no title. They
    // are not kept. `timeout` serves the waits that give none.
    Work(c10d::OpType type, const char *title, at::TensorList shown, Timeout timeout);

    // While one lives, the Works that this thread makes go by that backend's name in the profiler.
    class Alias {
    public:
        explicit Alias(const std::string &backend);
        ~Alias();
        Alias(const Alias &) = delete;
        Alias &operator=(const Alias &) = delete;
    };

    // Gives it its number, and the id of the group whose abort hooks its failure starts.
    void enrol(uint32_t group, uint64_t sequenceNumber)
    {
        group_.store(group, std::memory_order_relaxed);
        sequenceNumber_ = sequenceNumber;
    }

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

    // Call one of these once, with no lock held, when the operation has ended.
    void announceEnd() { announceEnd(exception()); }
    void announceEnd(const std::exception_ptr &error);
    // The caller took it back, which is no failure of the group's.
    void announceWithdrawal() { publish(false); }

    // Call with no lock held when a wait of `waited` has run out. Programs poll with short ones.
    void announceTimeout(Timeout waited) const;

private:
    struct Event; // what the profiler is told
    Work(c10d::OpType type, const Event &event, Timeout timeout);

    void publish(bool succeeded);
    c10::intrusive_ptr<c10::ivalue::Future> futureForRecorder();

    const Timeout timeout_;
    uint64_t sequenceNumber_ = 0;
    // Packed into one word. A Transfer of 505 to 520 bytes trades its memory with Flight Recorder's
    // ring, and the cache misses add a twentieth to a small message's latency.
    std::atomic<uint32_t> group_ = 0;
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
