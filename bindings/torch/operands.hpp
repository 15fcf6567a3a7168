// A collective's tensors, as the dense host memory that the library works on. A dense CPU tensor is
// lent as it is. Any other is staged: copied in on the current stream, and out once the collective
// has ended.
#pragma once

#include "holdings.hpp"
#include "stagewire.h"

namespace stagewire {

class Operands {
public:
    using Tensors = at::TensorList;

    // All tensors must have the device and dtype of `first`. `beforeConflict` runs if one of them
    // overlaps a pending operation in a way that the library cannot put in order, and may end that.
    Operands(const at::Tensor &first, std::function<void()> beforeConflict);

    // Each gives the memory for these tensors, one after another. Outputs come before inputs.
    void *write(Tensors tensors);
    void *update(Tensors tensors);
    // An input that overlaps an output is staged, unless it lies exactly at `inPlace`.
    void *read(Tensors tensors, const void *inPlace = nullptr);
    // An input as it is now, for one that an earlier part of a coalesced call will overwrite.
    void *readCopy(Tensors tensors) { return stage(tensors, true, false).data_ptr(); }
    // The same, with a block for each tensor. `own` is the one that may be in place.
    std::vector<sw_block_t> writeEach(Tensors tensors);
    std::vector<sw_block_t> readEach(Tensors tensors, size_t own, const void *inPlace);
    // One piece of memory that starts as `initial`, if that is defined, and ends in every tensor.
    void *writeAll(Tensors tensors, const at::Tensor &initial);

    // Unless the collective blocks, the library must be told to `reserve` its outputs.
    void lendTo(Holdings &holdings, bool reserve);

    std::function<void()> epilogue; // see Holdings::setEpilogue()

    c10::Device device() const { return device_; }
    at::ScalarType dtype() const { return dtype_; }

private:
    struct Output {
        at::Tensor tensor, staged;
    };
    using Range = std::pair<uintptr_t, uintptr_t>;

    void admit(const at::Tensor &tensor, sw_use_t use) const;
    bool canLend(Tensors tensors) const;
    at::Tensor allocate(int64_t count) const;
    at::Tensor stage(Tensors tensors, bool reads, bool writes);
    bool overlapsAnOutput(const at::Tensor &input) const;

    const c10::Device device_;
    const at::ScalarType dtype_;
    const std::function<void()> beforeConflict_;
    c10::SmallVector<at::Tensor, 1> inputs_;
    c10::SmallVector<Output, 1> outputs_;
    c10::SmallVector<Range, 1> lent_; // the outputs that are not staged, in order of address
};

} // namespace stagewire
