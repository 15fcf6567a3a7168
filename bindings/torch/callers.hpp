// Which of PyTorch's Python functions a call has come from, for the few that need special care.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <initializer_list>
#include <string>

namespace stagewire {

// Whether one of these functions of the module is among the innermost `depth` Python frames. Takes
// the GIL, so it is not for a path that every message takes.
inline bool isCalledFrom(const char *module, std::initializer_list<const char *> functions,
                         int depth)
{
    if (!Py_IsInitialized())
        return false;
    pybind11::gil_scoped_acquire gil;
    auto frame = pybind11::reinterpret_borrow<pybind11::object>(
        reinterpret_cast<PyObject *>(PyEval_GetFrame()));
    for (; depth > 0 && frame && !frame.is_none(); depth--, frame = frame.attr("f_back")) {
        auto name = frame.attr("f_code").attr("co_name").cast<std::string>();
        if (std::find(functions.begin(), functions.end(), name) != functions.end() &&
            frame.attr("f_globals").attr("get")("__name__").equal(pybind11::str(module)))
            return true;
    }
    return false;
}

} // namespace stagewire
