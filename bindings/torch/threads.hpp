// What the shim's threads share.
#pragma once

#include <pthread.h>
#include <pybind11/pybind11.h>

#include <functional>
#include <memory>

#include "errors.hpp"

namespace stagewire {

// Releases the GIL for its scope, if this thread has it.
struct WithoutGil {
    std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)> released{
        Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr,
        PyEval_RestoreThread};
};

// Never destroyed, since threads use it during exit. A forked child has none of those threads, so
// it gets a new one.
template <class State>
State &processWide()
{
    static State *current = [] {
        pthread_atfork(nullptr, nullptr, [] { current = new State; });
        return new State;
    }();
    return *current;
}

// On a thread of ours, an exception that escaped would end the process.
inline void runAndWarn(const std::function<void()> &task)
{
    try {
        task();
    } catch (const std::exception &) {
        warn(("a background task failed: " + currentErrorText()).c_str());
    }
}

// Start every thread here. With std::thread, a child that is forked at that moment can get a
// corrupt heap; see backend/base/thread.h. The thread is detached, and `name` is static. On false,
// sw_last_error() says why.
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
