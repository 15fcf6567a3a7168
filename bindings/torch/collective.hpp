// The Work of a collective that the library runs.
#pragma once

#include <deque>

#include "finisher.hpp"
#include "operands.hpp"
#include "request_work.hpp"

namespace stagewire {

class Collective;

// A group's collectives that were posted asynchronously and whose outputs are not yet complete.
class Unfinished {
public:
    using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

    void add(c10::intrusive_ptr<Collective> work);
    // Gives it, if it was there: freeing its tensors can take the GIL, so not under our lock.
    c10::intrusive_ptr<Collective> remove(const Collective *work);
    Works all();
    // After a failed wait: keep it only for as long as the program does, so that dropping its
    // handle gives it up.
    void weaken(const Collective *work);

private:
    std::mutex mutex_;
    std::deque<c10::intrusive_ptr<Collective>> works_; // oldest first
    std::vector<c10::weak_intrusive_ptr<Collective>> weakened_;
};

class Collective final : public RequestWork {
public:
    // `inputs` are shown to the profiler, and `outputs` are the result. One that `blocks` is about
    // to be waited for by torch itself, and its program never sees the handle.
    Collective(c10d::OpType type, const char *title, at::TensorList inputs,
               std::vector<at::Tensor> outputs, const Origin &origin, bool blocks);
    void release_resources() override;

    void post(sw_group_t *group, sw_collective_t call, Operands &operands,
              const std::shared_ptr<Unfinished> &unfinished);

    bool wait(Timeout timeout) override;
    std::vector<at::Tensor> result() override { return outputs_; }
    // For one whose result was put on a GPU by other means, which its future must know.
    void setDevice(c10::Device device) { finisher::noteDevice(device_ = device); }

private:
    void onSettled() override;
    bool onFailedWait(sw_status_t status, Timeout waited) override;
    void onGivenUp() override;
    void whileFutureIsPending() override;
    void retire();

    std::vector<at::Tensor> outputs_;
    const bool blocks_;
    std::weak_ptr<Unfinished> unfinished_;
};

} // namespace stagewire
