// Start every thread of the shim's here. With std::thread, a child that is forked at that moment
// can get a corrupt heap; see backend/base/thread.h.
#pragma once

#include <functional>
#include <memory>

#include "errors.hpp"

namespace stagewire {

// On a thread of ours, an exception that escaped would end the process.
inline void runAndWarn(const std::function<void()> &task)
{
    try {
        task();
    } catch (const std::exception &) {
        warn(("a background task failed: " + currentErrorText()).c_str());
    }
}

// The thread is detached, and `name` is static. On false, sw_last_error() says why.
[[nodiscard]] inline bool startThread(const char *name, std::function<void()> task)
{
    using Task = std::function<void()>;
    auto run = [](void *handed) -> void * {
        runAndWarn(*std::unique_ptr<Task>(static_cast<Task *>(handed)));
        return nullptr;
    };
    auto *handed = new Task(std::move(task));
    if (sw_thread_spawn(name, run, handed) == SW_OK)
        return true;
    delete handed;
    return false;
}

} // namespace stagewire
