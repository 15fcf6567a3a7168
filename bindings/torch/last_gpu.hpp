// The GPU of the latest CUDA tensor that a group has carried, whose stream a barrier waits for.
#pragma once

#include <ATen/ATen.h>

#include <atomic>

#include "gpu.hpp"

namespace stagewire {

class LastGpu {
public:
    void note(const at::Tensor &tensor)
    {
        if (tensor.is_cuda())
            index_ = tensor.device().index();
    }

    void synchronize() const
    {
        if (c10::DeviceIndex index = index_; index >= 0)
            currentStream({c10::kCUDA, index}).synchronize();
    }

private:
    std::atomic<c10::DeviceIndex> index_ = -1;
};

} // namespace stagewire
