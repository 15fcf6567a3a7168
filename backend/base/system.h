/* Descriptors and shared memory, held so that a forked child inherits none of them.
 * A DataLoader worker that kept a dead rank's sockets open would hide the death. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

/* Note a new descriptor and return it; -1 passes through with errno intact. Release it with
 * sw_fd_close(). Callers serialise these calls with each other and with fork(). */
int sw_fd_own(int fd);
/* Closes *fd unless it is -1, and sets it to -1. */
void sw_fd_close(int *fd);
/* Whether `count` more could be opened just now, tried by copying `any_fd`. Sets errno if not. */
bool sw_fd_has_room(int any_fd, int count);
/* In a forked child: close every descriptor that sw_fd_own() has noted. */
void sw_fd_close_all(void);

/* Zeroed, nameless memory that others can map through *fd_out. Nobody can shrink it, which would
 * raise SIGBUS in those who have. Release with sw_fd_close(). */
sw_status_t sw_shared_create(const char *label, size_t size, int *fd_out);
/* Does not take the descriptor. Release with munmap(). */
sw_status_t sw_shared_map(int fd, size_t size, void **memory_out);

typedef struct sw_symbol {
    const char *name;
    void *field; /* a function pointer */
} sw_symbol_t;

/* Fill each field from a dlopen() handle, up to a NULL name. Returns a name that is missing, or
 * NULL. */
const char *sw_symbols_find(void *library, const sw_symbol_t *symbols);

/* The start of a small file, such as one in /proc. Empty if it cannot be read. */
sw_text_t sw_read_text(const char *path);

sw_status_t sw_random(void *bytes, size_t size);

static inline void sw_cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
