// A simulated NCCL, on the simulated driver. It proves logic, never speed or hardware support.
//
// It keeps the rules that make the real one hard to use. Opening a communicator, and its first
// transfer, wait for the other rank. A transfer is a kernel that holds its stream until the other
// rank's has run, or all of it fits in a small buffer. Sizes are not checked, so a mismatch shifts
// all later bytes. When the other rank goes, buffered bytes are lost and kernels spin until they
// are aborted. A call on a busy or aborted communicator, or from Stagewire's own thread, ends the
// process.
//
//   SIM_NCCL_REFUSE=1   this rank's communicators fail to open, as for two ranks on one GPU
//   SIM_NCCL_SILENT=1   the other rank's end raises no asynchronous error
#pragma once

extern "C" {
#include "device/nccl.h"

#define SIM_NCCL_DECLARE(result, symbol, parameters) result symbol parameters;
SW_NCCL_FUNCTIONS(SIM_NCCL_DECLARE)
}

namespace sim {

// Every open communicator reports an error, and its kernels end with their work undone.
void breakNccl();
int openCommunicators();

} // namespace sim
