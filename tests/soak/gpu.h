/* The simulated GPU, for C. */
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

void *gpu_create_stream(void);
void gpu_synchronize(void *stream);
/* It lasts as long as the process. */
void *gpu_allocate(size_t size);
/* Either way, after the work on `stream`. Returns when it is done. */
void gpu_copy(void *stream, void *to, const void *from, size_t size);

#ifdef __cplusplus
}
#endif
