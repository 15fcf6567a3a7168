// What PipelineStage needs of autograd's graph, and Python cannot see or change.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace stagewire {

void defineBackwardGraph(py::module_ &module);

} // namespace stagewire
