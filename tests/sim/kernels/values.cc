// Turns a CUDA operator's arguments into a CPU operator's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include "kernels.h"

namespace sim {

IValue mapTensors(const IValue &value, Change change)
{
    if (value.isTensor())
        return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList())
        return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue &item : value.toListRef())
        changed.push_back(mapTensors(item, change));
    return changed;
}

Stack withTensors(const Stack &arguments, Change change)
{
    Stack changed;
    changed.reserve(arguments.size());
    for (const IValue &value : arguments)
        changed.push_back(value.isDevice() ? IValue(c10::Device(c10::kCPU))
                                           : mapTensors(value, change));
    return changed;
}

std::vector<Tensor> tensorsIn(c10::ArrayRef<IValue> values)
{
    std::vector<Tensor> all;
    for (const IValue &value : values)
        mapTensors(value, [&](const Tensor &tensor) { return all.emplace_back(tensor); });
    return all;
}

Tensor onHost(const Tensor &tensor)
{
    if (!tensor.is_cuda()) {
        Tensor snapshot = tensor.clone();
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
            snapshot.unsafeGetTensorImpl()->set_wrapped_number(true);
        return snapshot;
    }
    size_t size =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
    char *bytes = size ? bytesAt(tensor.const_data_ptr(), size) : nullptr;
    c10::Storage storage({}, size, c10::DataPtr(bytes, c10::kCPU));
    auto alias = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

void seed(const c10::FunctionSchema &schema, Stack &arguments, std::optional<c10::Device> device)
{
    auto index = schema.argumentIndexWithName("generator");
    if (!index)
        return;
    IValue &given = arguments[*index];
    uint64_t value = 1;
    if (device) {
        at::Generator source = given.isGenerator() ? given.toGenerator()
                                                   : at::globalContext().defaultGenerator(*device);
        value = source.current_seed() * 1000003 + source.get_offset();
        source.set_offset(source.get_offset() + 4); // CUDA's offsets are multiples of four
    }
    given = at::detail::createCPUGenerator(value);
}

void callOnHost(const c10::OperatorHandle &op, Stack &stack)
{
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    op.callBoxed(stack);
}

} // namespace sim
