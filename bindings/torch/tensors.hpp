// Between torch's tensors and the library's, which are dense and row-major.
#pragma once

#include <ATen/ATen.h>

#include "stagewire.h"

namespace stagewire
{

// Throws for a tensor that cannot travel, naming why.
void checkSupported(const at::Tensor &tensor);
// Whether its memory is its values in logical order.
bool isDense(const at::Tensor &tensor);

// For a dense tensor. The result borrows its shape and data, and names the current stream.
sw_tensor_t describe(const at::Tensor &tensor, bool writable);

// CUDA copies are queued on the current stream.
at::Tensor pack(const at::Tensor &tensor);
void unpack(const at::Tensor &packed, const at::Tensor &target);

c10::Stream currentStream(c10::Device device);

// What a Work's future holds: a list of tensors on that device.
c10::intrusive_ptr<c10::ivalue::Future> makeFuture(c10::Device device);

} // namespace stagewire
