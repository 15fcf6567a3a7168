#include "operands.hpp"

#include <c10/core/InferenceMode.h>

#include "errors.hpp"
#include "tensors.hpp"

namespace stagewire {
namespace {

std::pair<uintptr_t, uintptr_t> rangeOf(const at::Tensor &dense)
{
    auto start = reinterpret_cast<uintptr_t>(dense.const_data_ptr());
    return {start, start + dense.nbytes()};
}

} // namespace

Operands::Operands(const at::Tensor &first, std::function<void()> beforeConflict)
    : device_(first.device()), dtype_(first.scalar_type()),
      beforeConflict_(std::move(beforeConflict))
{
    if (device_.is_cuda() && isCapturing(currentStream(device_)))
        fail("a collective on a shared GPU cannot be captured in a CUDA graph, since it passes "
             "through the host",
             SW_ERR_UNSUPPORTED);
}

void Operands::admit(const at::Tensor &tensor, Loan::Use use) const
{
    if (const char *problem = whyUnsupported(tensor))
        fail(problem);
    if (tensor.device() != device_ || tensor.scalar_type() != dtype_)
        fail(c10::str("a collective's tensors must have one dtype and device, but it has ", dtype_,
                      " on ", device_, " and ", tensor.scalar_type(), " on ", tensor.device()));
    if (Loan::conflicts(tensor, use))
        beforeConflict_();
    Loan::check(tensor, use);
}

bool Operands::canLend(Tensors tensors) const
{
    return tensors.size() == 1 && device_.is_cpu() && !whyUnsupported(tensors[0]) &&
           isDense(tensors[0]);
}

at::Tensor Operands::allocate(int64_t count) const
{
    c10::DeviceGuard onItsGpu(device_); // pinning uses the current GPU's context
    return allocateDense({count}, at::TensorOptions(dtype_).pinned_memory(device_.is_cuda()));
}

at::Tensor Operands::stage(Tensors tensors, bool reads, bool writes)
{
    int64_t count = 0;
    for (const at::Tensor &tensor : tensors) {
        admit(tensor, writes ? Loan::Use::Unpack : Loan::Use::Pack);
        count += tensor.numel();
    }
    c10::InferenceMode noAutograd;
    at::Tensor whole = allocate(count);
    int64_t start = 0;
    for (const at::Tensor &tensor : tensors) {
        at::Tensor part = whole.narrow(0, start, tensor.numel()).view(tensor.sizes());
        start += tensor.numel();
        if (reads)
            packInto(part, tensor);
        if (writes)
            outputs_.push_back({tensor, std::move(part)});
    }
    if (!writes)
        inputs_.push_back(whole);
    return whole;
}

void *Operands::write(Tensors tensors)
{
    if (!canLend(tensors))
        return stage(tensors, false, true).data_ptr();
    admit(tensors[0], Loan::Use::Receive);
    outputs_.push_back({tensors[0], {}});
    void *data = tensors[0].mutable_data_ptr();
    lent_.push_back(rangeOf(tensors[0]));
    return data;
}

void *Operands::update(Tensors tensors)
{
    return canLend(tensors) ? write(tensors) : stage(tensors, true, true).data_ptr();
}

void *Operands::writeAll(Tensors tensors, const at::Tensor &initial)
{
    c10::InferenceMode noAutograd;
    at::Tensor staged = allocate(tensors[0].numel()).view(tensors[0].sizes());
    for (const at::Tensor &tensor : tensors) {
        admit(tensor, Loan::Use::Unpack);
        if (tensor.sizes() != staged.sizes())
            fail(c10::str("the tensors of a list must have one shape, but have ", staged.sizes(),
                          " and ", tensor.sizes()));
        outputs_.push_back({tensor, staged});
    }
    if (initial.defined())
        packInto(staged, initial);
    return staged.data_ptr();
}

std::vector<sw_block_t> Operands::writeEach(Tensors tensors)
{
    std::vector<sw_block_t> blocks;
    blocks.reserve(tensors.size());
    for (const at::Tensor &tensor : tensors)
        blocks.push_back({write(tensor), static_cast<size_t>(tensor.numel())});
    std::ranges::sort(lent_);
    auto overlap = [](const Range &low, const Range &high) { return low.second > high.first; };
    if (std::ranges::adjacent_find(lent_, overlap) == lent_.end())
        return blocks;
    // As with `[tensor] * size`. They are then filled in order, so that the last one stands.
    outputs_.clear();
    lent_.clear();
    char *next = static_cast<char *>(stage(tensors, false, true).data_ptr());
    for (sw_block_t &block : blocks)
        block.data = std::exchange(next, next + block.count * c10::elementSize(dtype_));
    return blocks;
}

bool Operands::overlapsAnOutput(const at::Tensor &input) const
{
    auto [start, end] = rangeOf(input);
    const Range *first = std::ranges::upper_bound(lent_, start, {}, &Range::second);
    return first != lent_.end() && first->first < end;
}

void *Operands::read(Tensors tensors, const void *inPlace)
{
    if (canLend(tensors)) {
        admit(tensors[0], Loan::Use::Send);
        if (tensors[0].const_data_ptr() == inPlace || !overlapsAnOutput(tensors[0]))
            return const_cast<void *>(inputs_.emplace_back(tensors[0]).const_data_ptr());
    }
    return stage(tensors, true, false).data_ptr();
}

std::vector<sw_block_t> Operands::readEach(Tensors tensors, size_t own, const void *inPlace)
{
    std::vector<sw_block_t> blocks;
    blocks.reserve(tensors.size());
    for (const at::Tensor &tensor : tensors)
        blocks.push_back({read(tensor, blocks.size() == own ? inPlace : nullptr),
                          static_cast<size_t>(tensor.numel())});
    return blocks;
}

void Operands::lendTo(Holdings &holdings)
{
    if (epilogue)
        holdings.setEpilogue(std::move(epilogue));
    for (const at::Tensor &input : inputs_)
        holdings.addInput(input);
    for (Output &output : outputs_) {
        // With a version of its own, since no backend's collective is a write to autograd. Programs
        // reduce a detached loss, or broadcast weights, between the forward and backward passes.
        size_t index = holdings.addCheckedOutput(output.tensor.variable_data(),
                                                 output.staged.defined() ? Loan::Use::Unpack
                                                                         : Loan::Use::Receive);
        if (output.staged.defined())
            holdings.unpackFrom(index, std::move(output.staged));
    }
}

} // namespace stagewire
