/* The path of CUDA tensors between hosts. It is in launch.c, and lane.h says how it works. */
#pragma once

#include "engine/path.h"

extern const sw_path_ops_t sw_nccl_path;
