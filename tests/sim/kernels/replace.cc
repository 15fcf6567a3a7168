// Registers the replacement for every operator that has a CUDA kernel.
#include <set>

#include "kernels.h"

namespace {

bool launchesKernel(const c10::OperatorHandle &op)
{
    // PyTorch's own code runs for these, and for views.
    static const std::set<std::string> kReal = {
        "aten::empty",     "aten::empty_strided",        "aten::resize_",
        "aten::set_",      "aten::_local_scalar_dense",  "aten::record_stream",
        "aten::is_set_to", "aten::_efficientzerotensor", "aten::_fused_sdp_choice"};
    const auto &results = op.schema().returns();
    bool view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    return op.schema().name().starts_with("aten::") && !view &&
           !kReal.contains(op.schema().name()) &&
           op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

struct Silence : c10::WarningHandler {
    void process(const c10::Warning &) override {}
};

} // namespace

extern "C" void simReplaceKernels()
{
    Silence silence; // about overriding a kernel
    c10::WarningUtils::WarningHandlerGuard quietly(&silence);
    auto &dispatcher = c10::Dispatcher::singleton();
    static auto &registrations = *new std::vector<c10::RegistrationHandleRAII>;
    auto replace = [&](const c10::OperatorName &name, c10::KernelFunction kernel) {
        registrations.push_back(dispatcher.registerImpl(name, c10::DispatchKey::CUDA,
                                                        std::move(kernel), std::nullopt, nullptr,
                                                        "simulated GPU"));
    };
    for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
        if (auto op = dispatcher.findSchema(name); op && launchesKernel(*op))
            replace(name, c10::KernelFunction::makeFromBoxedFunction<sim::queueKernel>());
    }
    replace({"aten::copy_", ""}, c10::KernelFunction::makeFromBoxedFunction<sim::queueCopy>());
    std::atexit(sim::stopKernels);
}
