// What PyTorch wants run when a group fails. Flight Recorder writes its dump from such a hook.
// `group` is the low half of the library's random id of the group.
#pragma once

#include <cstdint>
#include <functional>

namespace stagewire::abort_hooks {

// An empty hook removes the one with that id.
void set(uint32_t group, int64_t id, std::function<void()> hook);
// For an orderly close: the operations that it ends are no failure.
void removeAll(uint32_t group);

// Runs a group's hooks, which uses them up. A dump takes seconds, and the error must not wait for
// that, so they get a thread.
void start(uint32_t group);
// Waits for those threads. Call without the GIL, which a dump needs.
void wait();

} // namespace stagewire::abort_hooks
