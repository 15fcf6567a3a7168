// Learns the shapes of an operator's results before its inputs have been computed.
#include <ATen/ops/empty_strided.h>

#include <cstring>
#include <sstream>

#include "kernels.h"

namespace sim {
namespace {

Tensor like(const Tensor &tensor, c10::Device device)
{
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
}

Shapes runForShapes(const c10::OperatorHandle &op, const Stack &arguments)
{
    Stack results = arguments;
    callOnHost(op, results);
    auto shape = [](const Tensor &tensor) { return like(tensor, c10::kMeta); };
    return {withTensors(arguments, shape), withTensors(results, shape)};
}

Shapes runOnBlanks(const c10::OperatorHandle &op, const Stack &arguments, int byte)
{
    Stack blanks = withTensors(arguments, [&](const Tensor &tensor) {
        if (!tensor.is_cuda())
            return onHost(tensor);
        Tensor blank = like(tensor, c10::kCPU);
        std::memset(blank.storage().mutable_data(), byte, blank.storage().nbytes());
        return blank;
    });
    seed(op.schema(), blanks, std::nullopt);
    return runForShapes(op, blanks);
}

// Everything that the shapes of the results can depend on.
std::string signature(const c10::OperatorHandle &op, const Stack &arguments)
{
    std::string key = op.schema().name() + op.schema().overload_name();
    auto add = [&](c10::IntArrayRef numbers) {
        key.append(reinterpret_cast<const char *>(numbers.data()),
                   numbers.size() * sizeof(int64_t));
    };
    for (const IValue &value : arguments) {
        std::vector<Tensor> tensors = tensorsIn(value);
        for (const Tensor &each : tensors) {
            add({each.dim(), static_cast<int64_t>(each.scalar_type()), each.is_cuda(),
                 each.unsafeGetTensorImpl()->is_wrapped_number()});
            add(each.sizes());
            add(each.strides());
        }
        if (value.isInt()) {
            add(value.toInt());
        } else if (value.isOptionalTensorList()) {
            for (const IValue &item : value.toListRef())
                key += item.isNone() || !item.toTensor().defined() ? '-' : '+';
        } else if (tensors.empty() && !value.isTensor() && !value.isGenerator()) {
            std::ostringstream text;
            text << value;
            key += text.str();
        }
        key += ',';
    }
    return key;
}

// Runs the CPU kernel on blank tensors, once for each signature. So its checks raise at the call.
Shapes rehearse(const c10::OperatorHandle &op, const Stack &arguments)
{
    static auto &mutex = *new std::mutex;
    static auto &known = *new std::unordered_map<std::string, Shapes>;
    std::string key = signature(op, arguments);
    if (std::lock_guard lock(mutex); known.contains(key))
        return known.at(key);
    Shapes shapes;
    try {
        shapes = runOnBlanks(op, arguments, 0);
    } catch (const std::exception &) {
        shapes = runOnBlanks(op, arguments, 1); // zeros will not do for a divisor, say
    }
    std::lock_guard lock(mutex);
    return known[key] = shapes;
}

// On a real GPU too, these wait for the stream.
bool dependsOnValues(const c10::OperatorHandle &op, const Stack &arguments)
{
    if (op.schema().name() == "aten::index")
        return std::ranges::any_of(tensorsIn(arguments[1]),
                                   [](const Tensor &index) { return index.element_size() == 1; });
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

bool worksInPlace(const c10::FunctionSchema &schema)
{
    return schema.name().ends_with('_') &&
           (schema.returns().empty() ||
            (schema.returns().size() == 1 && argumentReturned(schema, 0)));
}

} // namespace

std::optional<size_t> argumentReturned(const c10::FunctionSchema &schema, size_t result)
{
    const c10::AliasInfo *alias = schema.returns()[result].alias_info();
    for (size_t i = 0; alias && i < schema.arguments().size(); i++) {
        const c10::AliasInfo *other = schema.arguments()[i].alias_info();
        if (other && *other == *alias)
            return i;
    }
    return std::nullopt;
}

Shapes shapesOf(const c10::OperatorHandle &op, const Stack &arguments, const c10::Stream &stream)
{
    if (!dependsOnValues(op, arguments))
        return worksInPlace(op.schema()) ? Shapes{} : rehearse(op, arguments);
    stream.synchronize();
    return runForShapes(
        op, withTensors(arguments, [](const Tensor &tensor) { return onHost(tensor).clone(); }));
}

} // namespace sim
