#include "tensors.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <cstring>

#include "errors.hpp"

namespace stagewire {
namespace {

#define DTYPE_NAME(constant, value, name, bytes) name,
constexpr std::array kDtypeNames = {SW_DTYPE_LIST(DTYPE_NAME)};

// Matched by name, so that the same source serves versions of torch with more or fewer dtypes.
struct Dtypes {
    std::array<std::optional<sw_dtype_t>, static_cast<size_t>(c10::ScalarType::NumOptions)> ours;
    std::array<std::optional<at::ScalarType>, kDtypeNames.size()> theirs;

    Dtypes()
    {
        for (const auto &[name, type] : c10::getStringToDtypeMap()) {
            if (sw_dtype_t dtype{};
                sw_dtype_from_name(std::string(name).c_str(), &dtype) == SW_OK) {
                ours[static_cast<size_t>(type)] = dtype;
                theirs[dtype] = type;
            }
        }
    }
};

const Dtypes &dtypes()
{
    static const Dtypes known;
    return known;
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

bool hasLongRows(const at::Tensor &tensor)
{
    constexpr int64_t kLongRow = 2048;
    return tensor.is_cpu() && tensor.nbytes() >= SW_LARGE_BUFFER && tensor.stride(-1) == 1 &&
           tensor.size(-1) * tensor.element_size() >= kLongRow &&
           !tensor.key_set().has_any(c10::python_ks);
}

// memcpy() need not read its target in first, as the vector loop of copy_() does.
void copyRows(const at::Tensor &to, const at::Tensor &from)
{
    const int64_t width = to.element_size();
    auto copy = [width](char **data, const int64_t *strides, int64_t count) {
        if (strides[0] == width && strides[1] == width) {
            std::memcpy(data[0], data[1], count * width);
            return;
        }
        for (int64_t i = 0; i < count; i++) // the iterator chooses the order of the dimensions
            std::memcpy(data[0] + i * strides[0], data[1] + i * strides[1], width);
    };
    at::TensorIteratorConfig()
        .add_output(to)
        .add_const_input(from)
        .resize_outputs(false)
        .build()
        .for_each(copy);
}

void copyValues(const at::Tensor &to, const at::Tensor &from)
{
    if (to.is_conj() || to.is_neg() || from.is_conj() || from.is_neg() || from._is_zerotensor())
        to.copy_(from);
    else if (hasLongRows(to) && hasLongRows(from))
        copyRows(to, from);
    else
        asBits(to).copy_(asBits(from), /*non_blocking=*/true);
}

// May say yes of strides that no slicing makes.
bool mayOverlapItself(const at::Tensor &tensor)
{
    at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t dim = 0; dim < sizes.size(); dim++) {
        int64_t reach = 0; // of the other dimensions whose strides are no larger
        for (size_t other = 0; other < sizes.size(); other++)
            reach += other != dim && strides[other] <= strides[dim]
                         ? (sizes[other] - 1) * strides[other]
                         : 0;
        if (sizes[dim] > 1 && strides[dim] <= reach)
            return true;
    }
    return false;
}

bool canHold(const at::Tensor &target, const at::Tensor &values)
{
    at::Tensor trial = at::empty_strided(target.sizes(), target.strides(), values.options());
    copyValues(trial, values);
    return asBits(trial).equal(asBits(values));
}

} // namespace

const char *whyUnsupported(const at::Tensor &tensor)
{
    if (!tensor.is_cpu() && !tensor.is_cuda())
        return "only CPU and CUDA tensors can travel";
    if (tensor.is_cuda() && at::detail::getCUDAHooks().hasROCM())
        return "this is a ROCm build of torch, and only NVIDIA's GPUs are supported";
    if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized())
        return "a sparse, nested or quantized tensor cannot travel; send the plain tensors that it "
               "is made of";
    return nullptr;
}

bool isDense(const at::Tensor &tensor)
{
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
           !tensor._is_zerotensor();
}

std::optional<c10::Stream> currentStreamOf(const at::Tensor &tensor)
{
    return tensor.is_cuda() ? std::optional(currentStream(tensor.device())) : std::nullopt;
}

void useOnCurrentStream(const at::Tensor &tensor)
{
    c10::impl::VirtualGuardImpl(c10::kCUDA)
        .recordDataPtrOnStream(tensor.storage().data_ptr(), currentStream(tensor.device()));
}

void noteWritePosted(const at::Tensor &tensor)
{
    if (!tensor.is_inference())
        tensor.unsafeGetTensorImpl()->bump_version();
}

// Slices of a buffer share a version, and the program may be computing on those that have come.
void noteWriteEnded(const at::Tensor &tensor)
{
    if (tensor.nbytes() >= tensor.storage().nbytes())
        noteWritePosted(tensor);
}

sw_dtype_t dtypeOf(at::ScalarType type)
{
    if (auto dtype = dtypes().ours[static_cast<size_t>(type)])
        return *dtype;
    fail(c10::str("the dtype ", type, " is not supported"));
}

at::ScalarType scalarTypeOf(sw_dtype_t dtype)
{
    if (auto type = dtypes().theirs[dtype])
        return *type;
    fail(c10::str("this version of torch lacks the dtype ", kDtypeNames[dtype]));
}

std::string tensorText(const sw_tensor_t &tensor)
{
    return c10::str(tensor.memory == SW_MEMORY_CUDA ? "CUDA " : "", kDtypeNames[tensor.dtype],
                    at::IntArrayRef(tensor.shape, tensor.ndim));
}

sw_tensor_t describeShape(const at::Tensor &tensor)
{
    return {nullptr,
            tensor.sizes().data(),
            static_cast<int>(tensor.dim()),
            dtypeOf(tensor.scalar_type()),
            tensor.is_cuda() ? SW_MEMORY_CUDA : SW_MEMORY_CPU,
            tensor.is_cuda() ? static_cast<unsigned char>(tensor.device().index()) : 0,
            nullptr};
}

sw_tensor_t describe(const at::Tensor &tensor, bool writable)
{
    sw_tensor_t described = describeShape(tensor);
    described.data =
        writable ? tensor.mutable_data_ptr() : const_cast<void *>(tensor.const_data_ptr());
    if (tensor.is_cuda())
        described.stream = currentStream(tensor.device()).native_handle();
    return described;
}

sw_view_t viewOf(const at::Tensor &tensor)
{
    return {tensor.const_data_ptr(), tensor.sizes().data(),
            tensor.is_contiguous() ? nullptr : tensor.strides().data(),
            static_cast<int>(tensor.dim()), dtypeOf(tensor.scalar_type())};
}

void checkStorage(const at::Tensor &tensor)
{
    size_t needed = at::detail::computeStorageNbytes(
        tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
    if (size_t has = tensor.storage().nbytes(); has < needed && !tensor._is_zerotensor())
        fail(c10::str(tensorText(describeShape(tensor)), " needs ", needed,
                      " bytes of its storage, which has ", has, ". Was it freed or resized?"));
}

sw_status_t checkUse(const at::Tensor &tensor, sw_use_t use)
{
    checkStorage(tensor);
    if (tensor._is_zerotensor())
        return SW_OK;
    sw_view_t view = viewOf(tensor);
    return sw_memory_check(&view, use);
}

at::Tensor allocateDense(at::IntArrayRef shape, const at::TensorOptions &options)
{
    size_t size = c10::multiply_integers(shape) * options.dtype().itemsize();
    // A program that has set an allocator of its own keeps it.
    bool recycled = size >= SW_LARGE_BUFFER && options.device().is_cpu() &&
                    !options.pinned_memory() &&
                    c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator();
    void *memory = recycled ? sw_buffer_new(size) : nullptr;
    if (!memory)
        return at::empty(shape, options);
    return at::for_blob(memory, shape)
        .context(memory, sw_buffer_free)
        .allocator(c10::GetDefaultCPUAllocator())
        .resizeable_storage()
        .options(options)
        .target_device(c10::Device(c10::kCPU))
        .make_tensor();
}

at::Tensor pack(const at::Tensor &tensor)
{
    c10::InferenceMode noAutograd;
    at::Tensor packed = allocateDense(tensor.sizes(), tensor.options());
    packInto(packed, tensor);
    return packed;
}

void packInto(const at::Tensor &packed, const at::Tensor &tensor)
{
    copyValues(packed, tensor);
    if (tensor.is_cuda())
        useOnCurrentStream(tensor);
}

std::optional<GpuEvent> unpack(const at::Tensor &packed, const at::Tensor &target, bool aside)
{
    c10::InferenceMode noAutograd;
    RelaxedCapture relaxed(target.device());
    c10::OptionalStreamGuard guard;
    if (aside && target.is_cuda())
        guard.reset_stream(privateStream(target.device()));
    // An expanded tensor has room for one slice along its stride-0 dimensions.
    at::Tensor from = packed, to = target;
    for (int64_t dim = 0; dim < target.dim(); dim++) {
        if (target.stride(dim) == 0 && target.size(dim) > 1) {
            from = from.narrow(dim, 0, 1);
            to = to.narrow(dim, 0, 1);
        }
    }
    bool expanded = from.numel() != packed.numel();
    if ((expanded && !asBits(from.expand_as(packed)).equal(asBits(packed))) ||
        (mayOverlapItself(to) && !canHold(to, from)))
        fail(c10::str("the receiving tensor ", expanded ? "is expanded" : "overlaps itself",
                      " (shape ", target.sizes(), ", strides ", target.strides(),
                      "), and cannot hold the different values that were sent"),
             SW_ERR_MISMATCH);
    copyValues(to, from);
    if (!target.is_cuda())
        return std::nullopt;
    if (packed.is_cuda())
        useOnCurrentStream(packed);
    useOnCurrentStream(target);
    if (isCapturing(currentStream(target.device()))) // its event could never be queried
        return std::nullopt;
    return GpuEvent(target.device());
}

} // namespace stagewire
