#include "abort_hooks.hpp"

#include <condition_variable>
#include <map>

#include "threads.hpp"

namespace stagewire::abort_hooks {
namespace {

// Flight Recorder makes two attempts at its dump, of 15 s each.
constexpr std::chrono::seconds kLongestHook(35);

// Freeing a hook can take the GIL, so they are moved out and dropped with no lock held.
struct Table {
    std::mutex mutex;
    std::condition_variable ended;
    std::map<uint32_t, std::map<int64_t, std::function<void()>>> byGroup;
    int running = 0;
};

auto &table = processWide<Table>;

} // namespace

void set(uint32_t group, int64_t id, std::function<void()> hook)
{
    std::lock_guard lock(table().mutex);
    if (hook || table().byGroup.contains(group))
        table().byGroup[group][id].swap(hook);
}

void removeAll(uint32_t group)
{
    decltype(Table::byGroup)::node_type removed;
    std::lock_guard lock(table().mutex);
    removed = table().byGroup.extract(group);
}

void start(uint32_t group)
{
    decltype(Table::byGroup)::node_type found;
    std::lock_guard lock(table().mutex);
    if (!(found = table().byGroup.extract(group)))
        return;
    auto run = [hooks = std::move(found.mapped())]() mutable {
        for (const auto &[id, hook] : std::exchange(hooks, {})) {
            if (hook)
                runAndWarn(hook);
        }
        std::lock_guard relock(table().mutex);
        table().running--;
        table().ended.notify_all();
    };
    if (startThread("sw-abort-hooks", std::move(run)))
        table().running++;
    else
        warn("cannot start a thread, so Flight Recorder will write no dump");
}

void wait()
{
    std::unique_lock lock(table().mutex);
    table().ended.wait_for(lock, kLongestHook, [] { return table().running == 0; });
}

} // namespace stagewire::abort_hooks
