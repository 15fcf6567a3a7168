#include "arrival.hpp"

#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <span>
#include <unordered_map>

#include "errors.hpp"
#include "finisher.hpp"
#include "tensors.hpp"
#include "values.hpp"

namespace stagewire {
namespace {

using Paths = std::vector<std::optional<std::string>>;

Paths tensorPaths(const sw_value_t &value)
{
    Paths paths;
    auto add = [](void *context, const char *path, size_t size) {
        auto &added = static_cast<Paths *>(context)->emplace_back();
        if (path)
            added.emplace(path, size);
    };
    if (sw_value_visit_paths(&value, add, &paths) != SW_OK)
        throw std::invalid_argument(sw_last_error());
    return paths;
}

void lend(const at::Tensor &dense, const std::optional<c10::Stream> &stream, sw_tensor_t &item)
{
    item.data = dense.mutable_data_ptr();
    item.device = describeShape(dense).device;
    item.stream = stream ? stream->native_handle() : nullptr;
}

} // namespace

Arrival::Arrival(Holdings &holdings, py::handle out, bool cudaStarted)
    : holdings_(holdings), hasOut_(!out.is_none())
{
    if (cudaStarted)
        stream_ = currentStream(c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice());
    if (!hasOut_)
        return;
    if (THPVariable_CheckExact(out.ptr()) && !whyUnsupported(THPVariable_Unpack(out.ptr()))) {
        addTarget("", THPVariable_Unpack(out.ptr()));
        return;
    }
    Flattened flattened(out, "out", false);
    auto tensor = flattened.tensors().begin();
    targets_.reserve(flattened.tensors().size());
    for (std::optional<std::string> &path : tensorPaths(flattened.value())) {
        if (!path)
            throw py::type_error("stagewire: out holds a numpy array, or a tensor beside an "
                                 "object's contents, which cannot be filled. Put None there");
        addTarget(std::move(*path), *tensor++);
    }
}

void Arrival::addTarget(std::string path, const at::Tensor &tensor)
{
    sw_use_t use = isDense(tensor) ? SW_USE_PLACE : SW_USE_WRITE;
    check(checkUse(tensor, use));
    targets_.push_back(
        {std::move(path), holdings_.addOutput(tensor, use, true), currentStreamOf(tensor)});
}

std::vector<c10::Device> Arrival::gpus() const
{
    std::vector<c10::Device> gpus;
    if (!hasOut_)
        return stream_ ? std::vector{stream_->device()} : gpus;
    for (const Target &target : targets_) {
        if (target.stream)
            gpus.push_back(target.stream->device());
    }
    return gpus;
}

// ---- Placing, on whichever thread made progress ----

const char *Arrival::place(void *context, sw_value_t *value)
{
    auto &self = *static_cast<Arrival *>(context);
    self.value_.reset(value);
    try {
        // That thread's modes have nothing to do with this receive.
        c10::InferenceMode ordinaryTensors(false);
        c10::impl::ExcludeDispatchKeyGuard noPython(c10::python_ks);
        self.placeAll();
        return nullptr;
    } catch (...) {
        self.refusal_ = currentErrorText();
    }
    return self.refusal_.c_str();
}

void Arrival::placeAll()
{
    std::span items(value_->items, value_->count);
    if (items[0].kind == SW_KIND_NONE) // fits any `out`, as a signal to stop
        return;
    if (items[0].kind == SW_KIND_TENSOR && targets_.size() == 1 && targets_[0].path.empty()) {
        placeIn(targets_[0], items[0].tensor);
        return;
    }
    std::vector<const Target *> targets = hasOut_ ? matchTargets() : std::vector<const Target *>();
    for (sw_item_t &item : items) {
        if (item.kind != SW_KIND_TENSOR)
            continue;
        if (const Target *target = hasOut_ ? targets[tensors_.size()] : nullptr)
            placeIn(*target, item.tensor);
        else
            tensors_.push_back(allocate(item.tensor, stream_));
    }
}

// One for each of the value's tensors; null for those with no path.
std::vector<const Arrival::Target *> Arrival::matchTargets() const
{
    const Paths paths = tensorPaths(*value_);
    std::vector<const Target *> matched;
    matched.reserve(paths.size());
    // Usually `out` is in the value's order, and needs no table.
    size_t same = 0;
    for (; same < std::min(paths.size(), targets_.size()) && paths[same] == targets_[same].path;
         same++)
        matched.push_back(&targets_[same]);
    std::unordered_multimap<std::string_view, const Target *> unmatched;
    for (const Target &target : std::span(targets_).subspan(same))
        unmatched.emplace(target.path, &target);
    for (const std::optional<std::string> &path : std::span(paths).subspan(same)) {
        if (path && !unmatched.contains(*path))
            throw std::invalid_argument(
                c10::str("value", *path, " is a tensor, but out", *path, " is not"));
        matched.push_back(path ? unmatched.extract(*path).mapped() : nullptr);
    }
    if (!unmatched.empty()) {
        std::string_view path = unmatched.begin()->first;
        throw std::invalid_argument(
            c10::str("out", path, " is a tensor, but value", path, " is not"));
    }
    return matched;
}

// The caching allocator reuses memory in the order of a stream, so the copy follows that stream.
at::Tensor Arrival::allocate(sw_tensor_t &item, std::optional<c10::Stream> stream)
{
    if (item.memory == SW_MEMORY_CPU) {
        stream.reset();
    } else if (!stream) {
        at::globalContext().lazyInitDevice(c10::kCUDA);
        stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getDefaultStream({c10::kCUDA, 0});
    }
    c10::OptionalStreamGuard guard(stream);
    c10::Device device = stream ? stream->device() : c10::kCPU;
    RelaxedCapture relaxed(device);
    at::Tensor tensor = allocateDense(at::IntArrayRef(item.shape, item.ndim),
                                      at::TensorOptions(scalarTypeOf(item.dtype)).device(device));
    finisher::noteDevice(device);
    lend(tensor, stream, item);
    borrowed_.push_back(tensor.storage());
    return tensor;
}

void Arrival::placeIn(const Target &target, sw_tensor_t &item)
{
    const std::string &path = target.path;
    const Holdings::Item &output = holdings_.output(target.index);
    const at::Tensor &tensor = output.tensor;
    sw_tensor_t ours = describeShape(tensor);
    if (output.hold.hasMoved() || !tensor.storage().is_alias_of(output.storage))
        throw std::invalid_argument(
            c10::str("the storage of out", path,
                     " was freed, resized or replaced while the receive was pending"));
    checkStorage(tensor);
    if (!sw_tensor_fits(&ours, &item))
        throw std::invalid_argument(c10::str("value", path, " is ", tensorText(item), ", but out",
                                             path, " is ", tensorText(ours)));
    if (isDense(tensor)) {
        lend(tensor, target.stream, item);
    } else {
        holdings_.unpackFrom(target.index, allocate(item, target.stream).view(tensor.sizes()),
                             target.stream);
    }
    tensors_.push_back(tensor);
}

py::object Arrival::value(py::handle makeObject) const
{
    return value_ ? rebuild(*value_, tensors_, makeObject) : py::none();
}

} // namespace stagewire
