#include "abort_hooks.hpp"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>

#include "errors.hpp"
#include "threads.hpp"

namespace stagewire::abort_hooks {
namespace {

// Flight Recorder makes two attempts at its dump, of 15 s each.
constexpr std::chrono::seconds kLongestHook(35);

// Freeing a hook can take the GIL, so they are moved out and dropped with no lock held.
using Hooks = std::map<int64_t, std::function<void()>>;

struct Table {
    std::mutex mutex;
    std::condition_variable ended;
    std::map<uint32_t, Hooks> byGroup;
    int running = 0;
};

// Never destroyed, since it is used at exit. A forked child has none of the threads that it counts.
Table &table()
{
    static Table *current = [] {
        pthread_atfork(nullptr, nullptr, [] { current = new Table; });
        return new Table;
    }();
    return *current;
}

void run(Hooks hooks) noexcept
{
    for (; !hooks.empty(); hooks.erase(hooks.begin())) {
        try {
            hooks.begin()->second();
        } catch (...) {
            warn("one of PyTorch's abort hooks failed");
        }
    }
    std::lock_guard lock(table().mutex);
    table().running--;
    table().ended.notify_all();
}

} // namespace

void add(uint32_t group, int64_t id, std::function<void()> hook)
{
    std::lock_guard lock(table().mutex);
    table().byGroup[group][id].swap(hook);
}

void remove(uint32_t group, int64_t id)
{
    Hooks::node_type removed;
    std::lock_guard lock(table().mutex);
    if (auto found = table().byGroup.find(group); found != table().byGroup.end())
        removed = found->second.extract(id);
}

void removeAll(uint32_t group)
{
    decltype(Table::byGroup)::node_type removed;
    std::lock_guard lock(table().mutex);
    removed = table().byGroup.extract(group);
}

void start(uint32_t group)
{
    std::unique_lock lock(table().mutex);
    auto found = table().byGroup.extract(group);
    if (!found)
        return;
    table().running++;
    lock.unlock();
    auto task = [hooks = std::move(found.mapped())]() mutable { run(std::move(hooks)); };
    if (!startThread("sw-abort-hooks", std::move(task))) {
        warn("cannot start a thread, so Flight Recorder will write no dump");
        run({});
    }
}

void wait()
{
    std::unique_lock lock(table().mutex);
    table().ended.wait_for(lock, kLongestHook, [] { return table().running == 0; });
}

} // namespace stagewire::abort_hooks
