// The tensors of one value that is being received: new ones, or those that the caller gave as
// `out`.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <vector>

#include "holdings.hpp"
#include "stagewire.h"

namespace stagewire {

class Arrival {
public:
    // Needs the GIL. `out` may be None; its tensors join `holdings`. Asking for the current device
    // would start CUDA, so a program that has not done so says that it has not.
    Arrival(Holdings &holdings, py::handle out, bool cudaStarted);

    // Valid while this lives.
    const sw_placer_t *placer() const { return &placer_; }
    // The GPUs that CUDA tensors would land on; none before CUDA has started.
    std::vector<c10::Device> gpus() const;

    bool hasOut() const { return hasOut_; }

    // Once the value has been placed.
    const std::vector<at::Tensor> &tensors() const { return tensors_; }
    // Needs the GIL. None if nothing came, as past the end of a line. See rebuild().
    py::object value(py::handle makeObject) const;

private:
    struct Target {
        std::string path; // where it sits in `out`
        size_t index;     // among the outputs
        std::optional<c10::Stream> stream;
    };

    static const char *place(void *context, sw_value_t *value);
    void placeAll();
    void addTarget(std::string path, const at::Tensor &tensor);
    void placeIn(const Target &target, sw_tensor_t &item);
    at::Tensor allocate(sw_tensor_t &item, std::optional<c10::Stream> stream);
    std::vector<const Target *> matchTargets() const;

    Holdings &holdings_;
    const sw_placer_t placer_{place, this};
    std::optional<c10::Stream> stream_;
    const bool hasOut_;
    c10::SmallVector<Target, 1> targets_;

    std::unique_ptr<sw_value_t, decltype(&sw_value_free)> value_{nullptr, sw_value_free};
    std::vector<at::Tensor> tensors_;
    std::vector<c10::Storage> borrowed_;
    std::string refusal_;
};

} // namespace stagewire
