/* Staging memory that one process fills and one other drains, with the words that order the two.
 *
 * It is passed by descriptor, so it outlives its sender. Users' tensors are never exported: memory
 * from `expandable_segments` has no legacy IPC handle, and an open handle would pin freed memory.
 * Not thread-safe unless stated. Calls that take a GPU are made inside sw_gpu_enter(). */
#pragma once

#include "device/gpu.h"

#include <stdatomic.h>

enum { SW_ARENA_CELLS = 65536, SW_ARENA_ALIGNMENT = 2 << 20 };

/* Host memory that both processes and both GPUs see. A slot uses the words of its first cell. */
typedef struct sw_arena_words {
    _Atomic uint32_t filled[SW_ARENA_CELLS];
    _Atomic uint32_t drained[SW_ARENA_CELLS];
} sw_arena_words_t;

/* One use of a run of cells. Sequences are even, and rise by two with each use of a cell. */
typedef struct sw_slot {
    uint32_t cell, sequence;
    uint64_t size;
} sw_slot_t;

enum { SW_ARENA_SHARED_FD, SW_ARENA_DEVICE_FD, SW_ARENA_FDS };

typedef struct sw_arena {
    size_t size, cell_size;
    bool in_host_memory; /* then the cells follow the words, and there is no device descriptor */
    int fds[SW_ARENA_FDS];
    bool has_memory; /* created here, or imported at the first attach */
    sw_device_memory_t memory;
    sw_arena_words_t *words;
    struct sw_arena_view *views;
} sw_arena_t;

/* Both are released with sw_arena_close(). Adopting takes over `fds`, also when it fails, and makes
 * no driver call. */
sw_status_t sw_arena_create(sw_arena_t *arena, sw_gpu_t *gpu, size_t size, bool in_host_memory);
sw_status_t sw_arena_adopt(sw_arena_t *arena, const int fds[SW_ARENA_FDS], size_t size,
                           bool in_host_memory);
/* A host arena of our own that stands in for one on another host. Released the same way. */
sw_status_t sw_arena_mirror(sw_arena_t *arena, size_t size);
/* No copy of ours may still be queued on it. */
void sw_arena_close(sw_arena_t *arena);

/* Let `gpu` reach the arena. Filling and draining need this first; repeating it costs nothing. */
sw_status_t sw_arena_attach(sw_arena_t *arena, sw_gpu_t *gpu);

bool sw_arena_holds(const sw_arena_t *arena, const sw_slot_t *slot);

/* Queue a copy into the slot, and then the mark that it is filled. */
sw_status_t sw_arena_fill(sw_arena_t *arena, sw_gpu_t *gpu, const sw_slot_t *slot, const void *from,
                          void *stream);
/* Queue a wait for that mark, a copy out of the slot, and then the mark that it is drained. The
 * sender must have queued its copy already: no stream waits for work that may never come. */
sw_status_t sw_arena_drain(sw_arena_t *arena, sw_gpu_t *gpu, const sw_slot_t *slot, void *to,
                           void *stream);

/* The rest touch only host memory, and are thread-safe. */

/* Where a slot of a host arena is. */
char *sw_arena_bytes(const sw_arena_t *arena, const sw_slot_t *slot);
/* The host has filled a mirror's slot. */
void sw_arena_mark_filled(sw_arena_t *arena, const sw_slot_t *slot);
bool sw_arena_is_filled(const sw_arena_t *arena, const sw_slot_t *slot);
/* Both copies have finished, so the cells may be used again. */
bool sw_arena_is_free(const sw_arena_t *arena, const sw_slot_t *slot);
uint32_t sw_arena_next_sequence(const sw_arena_t *arena, uint32_t cell);
/* Give the slot back unread. */
void sw_arena_discard(sw_arena_t *arena, const sw_slot_t *slot);
/* Let a stream past its wait for a slot that is not filled. The slot does not count as filled. */
void sw_arena_force(sw_arena_t *arena, const sw_slot_t *slot);
