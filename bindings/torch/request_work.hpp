// A request as torch sees it: what the Works of transfers, barriers and collectives share.
#pragma once

#include "request.hpp"
#include "work.hpp"

namespace stagewire {

class RequestWork : public Work, public Request {
public:
    RequestWork(c10d::OpType type, const char *title, at::TensorList shown, const Origin &origin);
    ~RequestWork() override;
    void release_resources() override;

    bool wait(Timeout timeout) override;
    void synchronize() override;
    bool isCompleted() override;
    bool isSuccess() const override { return !exception(); }
    std::exception_ptr exception() const override;
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

protected:
    void onSettled() override;
    // About ten times a second, on the finisher.
    virtual void whileFutureIsPending() {}
    // After its future has timed out.
    virtual void onGivenUp() {}

    c10::Device device_{c10::kCPU};

private:
    void settleUnwaited(const Members &kept) override;
    void completeFuture();
    void watchFuture();
    void expireFuture();

    std::mutex state_; // guards what follows
    bool futureEnded_ = false;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
    std::vector<at::Tensor> promised_; // keeps the result for the future, except a send's
};

} // namespace stagewire
