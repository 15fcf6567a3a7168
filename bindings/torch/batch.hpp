// Several Works waited for as one.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <algorithm>

#include "transfer.hpp"

namespace stagewire {

class Batch final : public c10d::Work {
public:
    // If the parts make up one collective, the future holds all their tensors.
    Batch(c10d::OpType type, std::vector<c10::intrusive_ptr<Work>> parts,
          bool isOneCollective = false)
        : Work(-1, type), parts_(std::move(parts)), isOneCollective_(isOneCollective)
    {
    }

    bool wait(std::chrono::milliseconds timeout) override
    {
        using namespace std::chrono;
        auto began = steady_clock::now();
        try {
            for (auto &part : parts_) {
                auto left = timeout - duration_cast<milliseconds>(steady_clock::now() - began);
                part->wait(timeout <= kNoTimeout ? timeout : std::max(left, milliseconds(1)));
            }
        } catch (...) { // the program has one handle, so this was the wait of every part
            for (auto &part : parts_) {
                if (auto *transfer = dynamic_cast<Transfer *>(part.get()))
                    transfer->abandonIfDropped();
            }
            throw;
        }
        if (c10d::allow_inflight_collective_as_graph_input())
            c10d::unregister_work(c10::intrusive_ptr<Work>::unsafe_reclaim_from_nonowning(this));
        return true;
    }

    bool isCompleted() override
    {
        return std::all_of(parts_.begin(), parts_.end(),
                           [](auto &part) { return part->isCompleted(); });
    }

    bool isSuccess() const override { return !exception(); }

    std::exception_ptr exception() const override
    {
        for (const auto &part : parts_) {
            if (auto error = part->exception())
                return error;
        }
        return nullptr;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(
            c10::FutureType::create(c10::ListType::ofTensors()));
        for (auto &part : parts_)
            futures.push_back(part->getFuture());
        if (!isOneCollective_)
            return c10::collectAll(futures);
        auto future = futures.get(0)->createInstance(c10::ListType::ofTensors());
        c10::collectAll(futures)->addCallback([future, futures](c10::ivalue::Future &all) {
            if (all.hasError()) {
                future->setError(all.exception_ptr());
                return;
            }
            std::vector<at::Tensor> tensors;
            for (c10::intrusive_ptr<c10::ivalue::Future> part : futures) {
                part->wait(); // orders the current streams after it
                std::ranges::copy(part->value().toTensorVector(), std::back_inserter(tensors));
            }
            future->markCompleted(tensors);
        });
        return future;
    }

    std::vector<at::Tensor> result() override
    {
        std::vector<at::Tensor> tensors;
        for (auto &part : parts_)
            std::ranges::copy(part->result(), std::back_inserter(tensors));
        return tensors;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override
    {
        c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(
            c10::FutureType::create(c10::IntType::get()));
        for (auto &part : parts_)
            futures.push_back(part->getFutureResult());
        auto result = makeResultFuture();
        c10::collectAll(futures)->addCallback([result, futures](c10::ivalue::Future &all) {
            bool succeeded = !all.hasError();
            for (size_t i = 0; succeeded && i < futures.size(); i++)
                succeeded = futures.get(i)->value() == resultValue(true);
            result->markCompleted(resultValue(succeeded));
        });
        return result;
    }

    uint64_t getSequencenumber() const override
    {
        return parts_.empty() ? 0 : parts_.front()->getSequencenumber();
    }

#ifdef STAGEWIRE_HAS_TORCH_2_14
    std::chrono::milliseconds getTimeout() const override
    {
        return parts_.empty() ? kNoTimeout : parts_.front()->getTimeout();
    }
#endif

#ifdef STAGEWIRE_HAS_RECORDER_HOOKS
    bool hasFutureResult() const override
    {
        return std::all_of(parts_.begin(), parts_.end(),
                           [](auto &part) { return part->hasFutureResult(); });
    }
#endif

private:
    std::vector<c10::intrusive_ptr<Work>> parts_;
    const bool isOneCollective_;
};

} // namespace stagewire
