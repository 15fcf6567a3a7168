// Several Works waited for as one.
#pragma once

#include <algorithm>

#include "work.hpp"

namespace stagewire {

class Batch final : public c10d::Work {
public:
    Batch(c10d::OpType type, std::vector<c10::intrusive_ptr<Work>> parts)
        : Work(-1, type), parts_(std::move(parts))
    {
    }

    bool wait(std::chrono::milliseconds timeout) override
    {
        for (auto &part : parts_)
            part->wait(timeout);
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
        return c10::collectAll(futures);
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
};

} // namespace stagewire
