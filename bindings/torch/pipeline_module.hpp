#pragma once

#include <torch/csrc/utils/pybind.h>

namespace stagewire {

// Adds values, stage verbs, placement and wait queues to the Python module.
void definePipeline(py::module_ &module);

} // namespace stagewire
