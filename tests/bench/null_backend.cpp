// A backend that moves nothing, to show what torch.distributed itself costs. PyTorch's "fake"
// backend would overstate that: it is written in Python.
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

namespace {

struct Done : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

struct NullBackend : c10d::Backend {
    using Backend::Backend;

    const std::string getBackendName() const override { return "null"; }

    c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor> &, int, int) override
    {
        return c10::make_intrusive<Done>();
    }

    c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor> &, int, int) override
    {
        return c10::make_intrusive<Done>();
    }
};

} // namespace

PYBIND11_MODULE(null_backend, module)
{
    module.def("create", [](int rank, int size) -> c10::intrusive_ptr<c10d::Backend> {
        return c10::make_intrusive<NullBackend>(rank, size);
    });
}
