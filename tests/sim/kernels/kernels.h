// Replaces ATen's CUDA kernels with its CPU kernels, queued on the current simulated stream.
//
// A queued step holds raw addresses and no reference to a CUDA tensor, as a real kernel does, so a
// missing wait or record_stream() gives wrong data.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "../services.h"

namespace sim {

using at::Tensor;
using c10::IValue;
using Stack = torch::jit::Stack;
using Change = c10::function_ref<Tensor(const Tensor &)>;

// ---- values.cc ----

IValue mapTensors(const IValue &value, Change change);
// Devices become the CPU.
Stack withTensors(const Stack &arguments, Change change);
std::vector<Tensor> tensorsIn(c10::ArrayRef<IValue> values);
// A CPU tensor over a CUDA tensor's bytes, or a CPU argument's value now.
Tensor onHost(const Tensor &tensor);
// Gives a random operator a CPU generator. It is seeded from the device's, if one is named.
void seed(const c10::FunctionSchema &schema, Stack &arguments, std::optional<c10::Device> device);
void callOnHost(const c10::OperatorHandle &op, Stack &stack);

// ---- shapes.cc ----

// A call's arguments as it leaves them, and its results. The tensors are on the meta device.
struct Shapes {
    Stack arguments, results;
};

// The argument that a result is, if it is one.
std::optional<size_t> argumentReturned(const c10::FunctionSchema &schema, size_t result);
// Empty for an operator that only works in place.
Shapes shapesOf(const c10::OperatorHandle &op, const Stack &arguments, const c10::Stream &stream);

// ---- launch.cc ----

void queueKernel(const c10::OperatorHandle &op, Stack *stack);
void queueCopy(const c10::OperatorHandle &op, Stack *stack);
// At exit. Waits for the kernels that are running, and lets no more start.
void stopKernels();

} // namespace sim
