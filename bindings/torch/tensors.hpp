// Between torch's tensors and the library's, which are dense and row-major.
#pragma once

#include <ATen/ATen.h>

#include <optional>

#include "gpu.hpp"
#include "stagewire.h"

namespace stagewire {

// Null for a tensor that can travel.
const char *whyUnsupported(const at::Tensor &tensor);
// Whether its memory is its values in logical order.
bool isDense(const at::Tensor &tensor);

// All but its data and stream. The result borrows its shape.
sw_tensor_t describeShape(const at::Tensor &tensor);
// For a dense tensor. The result borrows its shape and data, and names the current stream.
sw_tensor_t describe(const at::Tensor &tensor, bool writable);

// The result borrows its shape and strides.
sw_view_t viewOf(const at::Tensor &tensor);
// Throws if the tensor's storage is too small for it.
void checkStorage(const at::Tensor &tensor);
// The same, and then gives the outcome of sw_memory_check().
sw_status_t checkUse(const at::Tensor &tensor, sw_use_t use);

// As at::empty(), but a large CPU tensor gets recycled memory, which costs no page faults.
at::Tensor allocateDense(at::IntArrayRef shape, const at::TensorOptions &options);

// CUDA copies are queued on the current stream, and their tensors may be freed before they run.
at::Tensor pack(const at::Tensor &tensor);
// The same into a dense tensor of that shape. For a CUDA tensor it may be in pinned memory, as may
// the source of unpack().
void packInto(const at::Tensor &packed, const at::Tensor &tensor);
// For CUDA, gives an event that follows the copy. Once its transfer has ended, the copy can go
// `aside`, where it queues behind none of the program's work.
std::optional<GpuEvent> unpack(const at::Tensor &packed, const at::Tensor &target, bool aside);

// Tells autograd of a receive, as it is posted and once the program has seen it end.
void noteWritePosted(const at::Tensor &tensor);
void noteWriteEnded(const at::Tensor &tensor);

// Keeps a CUDA tensor's memory from being reused before the current stream has finished with it.
void useOnCurrentStream(const at::Tensor &tensor);

// Nothing for a CPU tensor.
std::optional<c10::Stream> currentStreamOf(const at::Tensor &tensor);
sw_dtype_t dtypeOf(at::ScalarType type);
at::ScalarType scalarTypeOf(sw_dtype_t dtype);
// Such as "CUDA float32[4, 8]".
std::string tensorText(const sw_tensor_t &tensor);

} // namespace stagewire
