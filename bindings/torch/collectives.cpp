// The Backend's collectives, each passed on to a delegate.
#include "backend.hpp"

#include "batch.hpp"

namespace stagewire {
namespace {

Backend::Tensors flatten(const std::vector<Backend::Tensors> &lists)
{
    Backend::Tensors all;
    for (const auto &list : lists)
        all.insert(all.end(), list.begin(), list.end());
    return all;
}

struct Operands {
    Backend::Tensors outputs, inputs;
};

// To gather into one tensor or scatter from one, NCCL asks only that the counts fit, and programs
// rely on that. Gloo, which may be standing in for it, compares shapes.
Operands shapedFor(const c10d::Backend &delegate, const Operands &given)
{
    if (delegate.getBackendName() != "gloo")
        return given;
    Operands flat = given;
    for (auto *tensors : {&flat.outputs, &flat.inputs}) {
        for (auto &tensor : *tensors) {
            if (tensor.layout() != at::kStrided || !tensor.is_contiguous())
                return given;
            tensor = tensor.detach().view(tensor.numel());
        }
    }
    return flat;
}

Backend::WorkPtr oneByOne(size_t count, const std::function<Backend::WorkPtr(size_t)> &collective)
{
    std::vector<Backend::WorkPtr> parts(count);
    for (size_t i = 0; i < count; i++)
        parts[i] = collective(i);
    return c10::make_intrusive<Batch>(c10d::OpType::COALESCED, std::move(parts));
}

} // namespace

Backend::WorkPtr Backend::broadcast(Tensors &tensors, const c10d::BroadcastOptions &options)
{
    return delegate("broadcast", tensors, tensors,
                    [&](auto &to) { return to.broadcast(tensors, options); });
}

Backend::WorkPtr Backend::allreduce(Tensors &tensors, const c10d::AllreduceOptions &options)
{
    return delegate("all_reduce", tensors, tensors,
                    [&](auto &to) { return to.allreduce(tensors, options); });
}

Backend::WorkPtr Backend::allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options)
{
    return delegate("all_reduce", tensors, tensors,
                    [&](auto &to) { return to.allreduce_sparse(tensors, options); });
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors &tensors,
                                              const c10d::AllreduceCoalescedOptions &options)
{
    if (needsUncoalescing(tensors)) {
        return oneByOne(tensors.size(), [&](size_t i) {
            Tensors one{tensors[i]};
            return allreduce(one, options);
        });
    }
    return delegate("all_reduce", tensors, tensors,
                    [&](auto &to) { return to.allreduce_coalesced(tensors, options); });
}

Backend::WorkPtr Backend::reduce(Tensors &tensors, const c10d::ReduceOptions &options)
{
    return delegate("reduce", tensors, tensors,
                    [&](auto &to) { return to.reduce(tensors, options); });
}

Backend::WorkPtr Backend::allgather(std::vector<Tensors> &outputs, Tensors &inputs,
                                    const c10d::AllgatherOptions &options)
{
    return delegate("all_gather", inputs, flatten(outputs),
                    [&](auto &to) { return to.allgather(outputs, inputs, options); });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor &output, at::Tensor &input,
                                          const c10d::AllgatherOptions &options)
{
    return delegate("all_gather", {input}, {output}, [&](auto &to) {
        auto [outputs, inputs] = shapedFor(to, {{output}, {input}});
        return to._allgather_base(outputs[0], inputs[0], options);
    });
}

Backend::WorkPtr Backend::allgather_coalesced(std::vector<Tensors> &outputs, Tensors &inputs,
                                              const c10d::AllgatherOptions &options)
{
    return delegate("all_gather", inputs, flatten(outputs),
                    [&](auto &to) { return to.allgather_coalesced(outputs, inputs, options); });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                          const c10d::AllgatherOptions &options)
{
    if (needsUncoalescing(inputs)) {
        return oneByOne(inputs.size(), [&](size_t i) {
            return _allgather_base(outputs.at(i), inputs[i], options);
        });
    }
    return delegate("all_gather", inputs, outputs, [&](auto &to) {
        Operands shaped = shapedFor(to, {outputs, inputs});
        return to.allgather_into_tensor_coalesced(shaped.outputs, shaped.inputs, options);
    });
}

Backend::WorkPtr Backend::gather(std::vector<Tensors> &outputs, Tensors &inputs,
                                 const c10d::GatherOptions &options)
{
    return delegate("gather", inputs, flatten(outputs),
                    [&](auto &to) { return to.gather(outputs, inputs, options); });
}

#ifdef STAGEWIRE_HAS_TORCH_2_14
Backend::WorkPtr Backend::gather_single(at::Tensor &output, at::Tensor &input,
                                        const c10d::GatherOptions &options)
{
    return delegate("gather", {input}, {output},
                    [&](auto &to) { return to.gather_single(output, input, options); });
}
#endif

Backend::WorkPtr Backend::scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                                  const c10d::ScatterOptions &options)
{
    return delegate("scatter", outputs, outputs,
                    [&](auto &to) { return to.scatter(outputs, inputs, options); });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors &outputs, std::vector<Tensors> &inputs,
                                         const c10d::ReduceScatterOptions &options)
{
    return delegate("reduce_scatter", outputs, outputs,
                    [&](auto &to) { return to.reduce_scatter(outputs, inputs, options); });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                               const c10d::ReduceScatterOptions &options)
{
    return delegate("reduce_scatter", {input}, {output}, [&](auto &to) {
        auto [outputs, inputs] = shapedFor(to, {{output}, {input}});
        return to._reduce_scatter_base(outputs[0], inputs[0], options);
    });
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                          const c10d::ReduceScatterOptions &options)
{
    return delegate("reduce_scatter", inputs, outputs, [&](auto &to) {
        Operands shaped = shapedFor(to, {outputs, inputs});
        return to.reduce_scatter_tensor_coalesced(shaped.outputs, shaped.inputs, options);
    });
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor &output, at::Tensor &input,
                                        std::vector<int64_t> &outputSplits,
                                        std::vector<int64_t> &inputSplits,
                                        const c10d::AllToAllOptions &options)
{
    return delegate("all_to_all", {input}, {output}, [&](auto &to) {
        return to.alltoall_base(output, input, outputSplits, inputSplits, options);
    });
}

Backend::WorkPtr Backend::alltoall(Tensors &outputs, Tensors &inputs,
                                   const c10d::AllToAllOptions &options)
{
    return delegate("all_to_all", inputs, outputs,
                    [&](auto &to) { return to.alltoall(outputs, inputs, options); });
}

} // namespace stagewire
