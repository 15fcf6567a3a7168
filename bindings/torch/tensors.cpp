#include "tensors.hpp"

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <atomic>

#include "errors.hpp"

namespace stagewire
{
namespace
{

// By name, so that the same source serves versions of torch with more or fewer dtypes.
sw_dtype_t dtypeOf(const at::Tensor &tensor)
{
    static std::array<std::atomic<int>, static_cast<size_t>(c10::ScalarType::NumOptions)>
        knownPlusOne;
    auto &known = knownPlusOne[static_cast<size_t>(tensor.scalar_type())];
    if (known.load(std::memory_order_relaxed) == 0) {
        sw_dtype_t dtype{};
        check(sw_dtype_from_name(
            std::string(c10::getDtypeNames(tensor.scalar_type()).first).c_str(), &dtype));
        known.store(dtype + 1, std::memory_order_relaxed);
    }
    return static_cast<sw_dtype_t>(known.load(std::memory_order_relaxed) - 1);
}

// Integers of the same width: every dtype can be copied and compared that way, NaNs included.
at::Tensor asBits(const at::Tensor &tensor)
{
    switch (tensor.element_size()) {
    case 1:
        return tensor.view(at::kByte);
    case 2:
        return tensor.view(at::kShort);
    case 4:
        return tensor.view(at::kInt);
    case 8:
        return tensor.view(at::kLong);
    default:
        return at::view_as_real(tensor).view(at::kLong);
    }
}

void copyValues(const at::Tensor &to, const at::Tensor &from)
{
    if (to.is_conj() || to.is_neg() || from.is_conj() || from.is_neg() || from._is_zerotensor())
        to.copy_(from);
    else
        asBits(to).copy_(asBits(from));
}

} // namespace

void checkSupported(const at::Tensor &tensor)
{
    if (!tensor.is_cpu() && !tensor.is_cuda())
        fail("only CPU and CUDA tensors can travel, and this one is on " + tensor.device().str());
    const char *kind = tensor.layout() != at::kStrided ? "sparse"
                       : tensor.is_nested()            ? "nested"
                       : tensor.is_quantized()         ? "quantized"
                                                       : nullptr;
    if (kind)
        fail(c10::str("a ", kind,
                      " tensor cannot travel; send the plain tensors that it is made of"));
}

bool isDense(const at::Tensor &tensor)
{
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
           !tensor._is_zerotensor();
}

c10::Stream currentStream(c10::Device device)
{
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

sw_tensor_t describe(const at::Tensor &tensor, bool writable)
{
    bool cuda = tensor.is_cuda();
    return {.data =
                writable ? tensor.mutable_data_ptr() : const_cast<void *>(tensor.const_data_ptr()),
            .shape = tensor.sizes().data(),
            .ndim = static_cast<int>(tensor.dim()),
            .dtype = dtypeOf(tensor),
            .memory = cuda ? SW_MEMORY_CUDA : SW_MEMORY_CPU,
            .device = cuda ? tensor.device().index() : 0,
            .stream = cuda ? currentStream(tensor.device()).native_handle() : nullptr};
}

at::Tensor pack(const at::Tensor &tensor)
{
    c10::InferenceMode noAutograd;
    at::Tensor packed = at::empty(tensor.sizes(), tensor.options());
    copyValues(packed, tensor);
    return packed;
}

void unpack(const at::Tensor &packed, const at::Tensor &target)
{
    c10::InferenceMode noAutograd;
    // An expanded tensor has room for one slice along its stride-0 dimensions.
    at::Tensor from = packed, to = target;
    for (int64_t dim = 0; dim < target.dim(); dim++) {
        if (target.stride(dim) == 0 && target.size(dim) > 1) {
            from = from.narrow(dim, 0, 1);
            to = to.narrow(dim, 0, 1);
        }
    }
    if (from.numel() != packed.numel() && !asBits(from.expand_as(packed)).equal(asBits(packed)))
        fail(c10::str("the receiving tensor is expanded (shape ", target.sizes(), ", strides ",
                      target.strides(), "), and cannot hold the different values that were sent"));
    copyValues(to, from);
}

c10::intrusive_ptr<c10::ivalue::Future> makeFuture(c10::Device device)
{
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                    device.is_cuda() ? std::vector{device}
                                                                     : std::vector<c10::Device>());
}

} // namespace stagewire
