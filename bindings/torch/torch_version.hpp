// Which of c10d's virtual methods the installed torch has.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/headeronly/version.h>

// Work::hasFutureResult() and abort hooks, through which Flight Recorder follows any backend.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
#define STAGEWIRE_HAS_RECORDER_HOOKS 1
#endif

// Work::getTimeout(), Options::clone() and gather_single(). They came with torch 2.14, as this
// macro did.
#ifdef C10D_BACKEND_HAS_HOOKS
#define STAGEWIRE_HAS_TORCH_2_14 1
#endif
