// The Work of a send, a receive or a barrier. It keeps the tensor's storage while the library
// borrows it, and no longer.
#pragma once

#include <optional>

#include "gpu.hpp"
#include "loan.hpp"
#include "retry.hpp"
#include "stagewire.h"
#include "work.hpp"

namespace stagewire {

class Transfer final : public Work {
public:
    // A transfer that is ready to be posted.
    struct Draft {
        c10::intrusive_ptr<Transfer> work;
        sw_operation_t operation;
        at::Tensor dense; // owns the operation's shape
    };

    // `timeout` serves the waits that give none of their own.
    static Draft send(const at::Tensor &tensor, int destination, int tag, Timeout timeout);
    static Draft receive(const at::Tensor &tensor, int source, int tag, Timeout timeout);
    static void post(sw_group_t *group, const Draft &draft);
    static void post(sw_group_t *group, const std::vector<Draft> &batch);
    static c10::intrusive_ptr<c10d::Work> barrier(sw_group_t *group, Timeout timeout);

    using Work::Work;
    ~Transfer() override;
    // Comes before the destructor if weak references are left when the last handle goes.
    void release_resources() override;

    sw_request_t *request() const { return request_; }

    // These two are called without the GIL. The first says whether it withdrew a receive or
    // barrier.
    bool cancel();
    // As after a failed wait: dropping the handle will withdraw it.
    void giveUp() { attempt_.fail(); }

    bool wait(Timeout timeout) override;
    void synchronize() override;
    bool isCompleted() override;
    bool isSuccess() const override;
    std::exception_ptr exception() const override;
    int sourceRank() const override;
    std::vector<at::Tensor> result() override;
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

private:
    // Freeing a tensor can take the GIL, so these are moved out and dropped with no lock held.
    struct Holdings {
        c10::Storage borrowed;     // the storage, since Megatron replaces a sent tensor's `.data`
        at::Tensor packed, target; // a strided receive, until it is unpacked
    };

    // Of a receive, kept until its caller has learnt of it: this may be the tensor's only owner,
    // and the message may have to be given back.
    struct Unclaimed {
        at::Tensor result;
        c10::Storage storage, packed;
    };

    void remember(const at::Tensor &tensor);
    void afterPosting(const sw_group_t *group, const at::Tensor &dense);
    void follow();
    static void onCompletion(sw_request_t *request, sw_status_t outcome, void *context);

    void unpackOnce(bool aside);
    void settle();
    void completeFuture();
    void watchFuture();
    void expireFuture();
    void claim();

    bool canBeWithdrawn() const { return opType_ != c10d::OpType::SEND; }
    sw_status_t onFailedWait(sw_status_t status);
    void abandon();
    void letGo();
    c10::weak_intrusive_ptr<Transfer> keepMembers();

    sw_request_t *request_ = nullptr;
    uint64_t group_ = 0; // tells groups apart
    std::atomic<bool> followed_ = false, abandoned_ = false;
    c10::Device device_{c10::kCPU};
    bool isStrided_ = false; // a receive that lands in a dense copy first

    std::mutex unpacking_; // held through the copy; taken before state_
    mutable std::mutex state_;
    Holdings holdings_;
    std::optional<GpuEvent> unpacked_;
    std::exception_ptr landingError_; // the message came, but the tensor cannot have it
    retry::Attempt attempt_;
    bool settled_ = false;
    bool handleGone_ = false;
    Unclaimed unclaimed_;
    Loan loan_; // after the storage that it needs
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> result_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    bool futureClaimed_ = false;
    bool delivered_ = false; // the future is getting the outcome
};

} // namespace stagewire
