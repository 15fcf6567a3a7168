// The one kernel that stands in for all of ATen's.
#include <ATen/ops/copy_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <thread>

#include "kernels.h"

namespace sim {
namespace {

std::atomic<int> runningKernels;
std::atomic<pid_t> runningIn; // a child of fork() inherits the count, but no stream
std::atomic<bool> exiting;

c10::Device commonDevice(const std::string &name, const Stack &arguments)
{
    std::optional<c10::Device> device;
    for (const Tensor &tensor : tensorsIn(arguments)) {
        if (!tensor.is_cuda() && (tensor.dim() == 0 || name.find("index") != std::string::npos))
            continue;
        TORCH_CHECK(tensor.is_cuda() && device.value_or(tensor.device()) == tensor.device(), name,
                    ": Expected all tensors to be on the same device");
        device = tensor.device();
    }
    for (const IValue &value : arguments) {
        if (!device && value.isDevice() && value.toDevice().has_index())
            device = value.toDevice();
    }
    return device ? *device : c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
}

void resizeOutputs(const c10::FunctionSchema &schema, const Stack &arguments, const Shapes &shapes)
{
    for (size_t i = 0; i < shapes.arguments.size(); i++) {
        if (!schema.arguments()[i].is_out())
            continue;
        std::vector<Tensor> real = tensorsIn(arguments[i]), wanted = tensorsIn(shapes.arguments[i]);
        for (size_t j = 0; j < real.size(); j++) {
            if (real[j].sizes() != wanted[j].sizes())
                real[j].resize_(wanted[j].sizes());
        }
    }
}

Stack allocateResults(const c10::FunctionSchema &schema, const Stack &arguments,
                      const Shapes &shapes, c10::Device device)
{
    auto allocate = [&](const Tensor &shape) {
        return at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(device));
    };
    Stack results;
    for (size_t i = 0; i < schema.returns().size(); i++) {
        auto argument = argumentReturned(schema, i);
        results.push_back(argument ? arguments[*argument]
                                   : mapTensors(shapes.results[i], allocate));
    }
    return results;
}

void compute(const c10::OperatorHandle &op, Stack stack, const Stack &outputs)
{
    c10::InferenceMode anyTensor;
    callOnHost(op, stack);
    for (size_t i = 0; i < outputs.size(); i++) {
        if (argumentReturned(op.schema(), i))
            continue;
        std::vector<Tensor> to = tensorsIn(outputs[i]), from = tensorsIn(stack[i]);
        for (size_t j = 0; j < to.size(); j++)
            to[j].copy_(from[j]);
    }
}

void runKernel(const c10::OperatorHandle &op, const Stack &inputs, const Stack &outputs)
{
    runningIn = getpid();
    runningKernels++;
    try {
        if (!exiting)
            compute(op, inputs, outputs);
    } catch (const std::exception &error) {
        trap(op.schema().name() + ": " + error.what());
    }
    runningKernels--;
}

bool needsKernel(const Tensor &to, const Tensor &from)
{
    bool sameBytes = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                     to.is_contiguous() && from.is_contiguous() && to.is_conj() == from.is_conj() &&
                     to.is_neg() == from.is_neg();
    return to.is_cuda() && from.is_cuda() && !sameBytes && !from._is_zerotensor();
}

} // namespace

void queueKernel(const c10::OperatorHandle &op, Stack *stack)
{
    const c10::FunctionSchema &schema = op.schema();
    Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
    c10::Device device = commonDevice(schema.name(), arguments);
    c10::DeviceGuard onDevice(device);
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    c10::Stream stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device);

    Shapes shapes = shapesOf(op, arguments, stream);
    resizeOutputs(schema, arguments, shapes);
    Stack results = allocateResults(schema, arguments, shapes, device);
    if (schema.is_mutable() || !tensorsIn(results).empty()) {
        Stack inputs = withTensors(arguments, onHost), outputs = withTensors(results, onHost);
        seed(schema, inputs, device);
        auto step = [op, inputs = std::move(inputs), outputs = std::move(outputs)] {
            runKernel(op, inputs, outputs);
        };
        int error = bindContext();
        error =
            error ? error : launchKernel(stream.native_handle(), schema.name(), std::move(step));
        TORCH_CHECK(error == 0, "CUDA error: ", errorText(error), ", at the launch of ",
                    schema.name());
    }
    stack->insert(stack->end(), results.begin(), results.end());
}

// PyTorch's own copy runs wherever it needs only cudaMemcpyAsync().
void queueCopy(const c10::OperatorHandle &op, Stack *stack)
{
    c10::ArrayRef<IValue> arguments = torch::jit::last(*stack, 3);
    Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
    if (!needsKernel(to, from)) {
        at::compositeexplicitautograd::copy_(to, from, arguments[2].toBool());
    } else if (to.device() == from.device()) {
        queueKernel(op, stack);
        return;
    } else {
        Tensor dense = at::empty(to.sizes(), to.options().device(from.device())).copy_(from);
        to.copy_(at::empty(to.sizes(), to.options()).copy_(dense));
    }
    torch::jit::drop(*stack, 2);
}

void stopKernels()
{
    exiting = true;
    while (runningKernels > 0 && runningIn == getpid())
        std::this_thread::yield();
}

} // namespace sim
