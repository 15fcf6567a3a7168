#pragma once

#include <pybind11/pybind11.h>

#include <optional>

namespace stagewire {

// Releases the GIL for its scope, if this thread has it.
struct WithoutGil : std::optional<pybind11::gil_scoped_release> {
    WithoutGil()
    {
        if (Py_IsInitialized() && PyGILState_Check())
            emplace();
    }
};

} // namespace stagewire
