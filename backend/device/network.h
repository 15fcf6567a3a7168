/* Whether NCCL has a faster way to other hosts than the sockets that are all that we have. */
#pragma once

#include "base/error.h"

/* Words for that way, such as "the RDMA port mlx5_0:1"; empty if there is none. They go by NCCL's
 * settings, and by /sys and /dev under `root`, which is "" but in tests. Thread-safe. */
sw_text_t sw_network_of_nccl(const char *root);
