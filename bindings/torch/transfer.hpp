// The Work of a send, a receive or a barrier. It keeps the tensor's storage while the library
// borrows it, and no longer.
#pragma once

#include <optional>

#include "gpu.hpp"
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

    sw_request_t *request() const { return request_; }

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

    void remember(const at::Tensor &tensor);
    void afterPosting();
    void follow();
    static void onCompletion(sw_request_t *request, sw_status_t outcome, void *context);

    void unpackOnce(bool aside);
    void settle();
    void completeFuture();
    void forgetResult();

    sw_request_t *request_ = nullptr;
    std::atomic<bool> followed_ = false;
    c10::Device device_{c10::kCPU};
    bool isStrided_ = false; // a receive that lands in a dense copy first

    std::mutex unpacking_; // held through the copy; taken before state_
    mutable std::mutex state_;
    Holdings holdings_;
    std::optional<GpuEvent> unpacked_;
    std::exception_ptr unpackError_;
    bool settled_ = false;
    // A received tensor is kept until its caller has learnt of it, in case this is its only owner.
    at::Tensor unclaimedResult_;
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> result_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    bool futureClaimed_ = false;
};

} // namespace stagewire
