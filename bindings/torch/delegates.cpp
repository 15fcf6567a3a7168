#include "delegates.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/utils/pybind.h>

#include <pybind11/chrono.h>

#include <thread>

#include "errors.hpp"
#include "finisher.hpp"
#include "transfer.hpp"

namespace stagewire {
namespace {

constexpr std::chrono::seconds kCollectiveFlush(10);

} // namespace

Delegates::Delegates(Membership membership, std::shared_ptr<sw_group_t> group, Timeout timeout)
    : membership_(std::move(membership)), group_(std::move(group)), timeout_(timeout)
{
}

// ---- Building ----

// Gives null for a GPU that NCCL cannot serve.
Delegates::BackendPtr Delegates::build(c10::Device device)
{
    // Their constructors block on the store, deaf to a death and to Ctrl-C, so we meet first.
    Transfer::barrier(group_.get(), timeout_)->wait();
    c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::PrefixStore>(
        c10::str("stagewire-", sw_group_id(group_.get()), "-", device.type()), membership_.store);
    std::string address = addressOf(group_.get());
    py::gil_scoped_acquire gil;
    py::object module = py::module_::import("stagewire._delegates");
    py::object built = device.is_cpu()
                           ? module.attr("make_gloo")(store, membership_.rank, membership_.size(),
                                                      timeout(), address)
                           : module.attr("make_nccl")(store, membership_.rank, membership_.jobRanks,
                                                      timeout(), static_cast<int>(device.index()),
                                                      sw_group_id(group_.get()), address);
    return built.is_none() ? BackendPtr() : built.cast<BackendPtr>();
}

Delegates::BackendPtr Delegates::backendFor(c10::Device device)
{
    std::lock_guard building(building_);
    if (device.is_cuda() && !cudaDecided_) {
        BackendPtr nccl = build(device);
        cudaDecided_ = true;
        std::lock_guard lock(mutex_);
        nccl_ = std::move(nccl);
        startPatrol();
    }
    {
        std::lock_guard lock(mutex_);
        if (BackendPtr ready = device.is_cuda() && nccl_ ? nccl_ : gloo_)
            return ready;
    }
    BackendPtr gloo = build(c10::kCPU);
    std::lock_guard lock(mutex_);
    return gloo_ = gloo;
}

// ---- Running ----

Delegates::WorkPtr Delegates::run(const char *name, c10::Device device,
                                  std::vector<at::Tensor> outputs,
                                  const std::function<WorkPtr(c10d::Backend &)> &collective)
{
    check(sw_group_check(group_.get()));
    Collective noted(group_.get(), name);
    BackendPtr backend = backendFor(device);
    WorkPtr inner = collective(*backend);
    if (backend->getBackendName() != "gloo") {
        // Its end is not followed: asking about an event would break a graph capture.
        sw_collective_queued(noted.request());
        return inner;
    }
    auto work = GlooWork::follow(inner, device, std::move(outputs), group_, std::move(noted));
    std::lock_guard lock(mutex_);
    running_.emplace_back(work);
    startPatrol();
    return work;
}

std::vector<c10::intrusive_ptr<GlooWork>> Delegates::runningInGloo()
{
    std::vector<c10::intrusive_ptr<GlooWork>> alive; // dropped with no lock held
    {
        std::lock_guard lock(mutex_);
        std::erase_if(running_, [&](const auto &weak) {
            auto work = weak.lock();
            return !work || !alive.emplace_back(std::move(work))->isRunningInGloo();
        });
    }
    std::erase_if(alive, [](const auto &work) { return !work->isRunningInGloo(); });
    return alive;
}

std::vector<Delegates::WorkPtr> Delegates::unfinished()
{
    auto works = runningInGloo();
    return {works.begin(), works.end()};
}

void Delegates::setTimeout(Timeout timeout)
{
    timeout_ = timeout;
    std::lock_guard lock(mutex_);
    for (const BackendPtr &backend : {gloo_, nccl_}) {
        if (backend)
            backend->setTimeout(timeout);
    }
}

// ---- Watching ----

void Delegates::startPatrol()
{
    if (!std::exchange(patrolling_, true)) {
        finisher::repeat([weak = weak_from_this()] {
            auto self = weak.lock();
            return self && self->patrol();
        });
    }
}

bool Delegates::patrol()
{
    auto works = runningInGloo();
    for (auto &work : works)
        work->countAsAwaited();
    sw_status_t status = sw_group_check(group_.get());
    std::string cause = sw_last_error();
    BackendPtr doomed;
    {
        std::lock_guard lock(mutex_);
        if (status == SW_OK)
            return patrolling_ = nccl_ || !running_.empty();
        // NCCL's waits are on the GPU, where only an abort ends them.
        if (nccl_ && status == SW_ERR_PEER_DIED) {
            doomed = nccl_;
            abortCause_ = cause;
            ncclAborted_ = true;
        }
        patrolling_ = false;
    }
    for (auto &work : works)
        work->end(makeError("a collective failed: " + cause));
    if (doomed) {
        warn(("aborting this group's NCCL collectives, because " + cause).c_str());
        doomed->abort();
    }
    return false;
}

void Delegates::checkNotAborted() const
{
    if (ncclAborted_) {
        std::lock_guard lock(mutex_);
        fail("the group has failed: " + abortCause_);
    }
}

// ---- Closing ----

void Delegates::close(bool flush)
{
    auto deadline = std::chrono::steady_clock::now() + kCollectiveFlush;
    while (flush && !runningInGloo().empty() && sw_group_check(group_.get()) == SW_OK &&
           std::chrono::steady_clock::now() < deadline)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    BackendPtr gloo, nccl;
    {
        std::lock_guard lock(mutex_);
        gloo = std::move(gloo_);
        nccl = std::move(nccl_);
    }
    auto stuck = runningInGloo();
    for (auto &work : stuck)
        work->end(makeError("a collective failed: the group was closed"));
    if (!stuck.empty())
        gloo.release(); // its destructor would wait out Gloo's timeout
    if (nccl && flush && !ncclAborted_)
        nccl->shutdown();
    else if (nccl)
        nccl->abort();
}

} // namespace stagewire
