/* How the host sees a replay wait. Each captured transfer has a mark, a word of pinned memory that
 * its graph sets before it waits for the other rank and clears afterwards. */
#pragma once

#include "device/arena.h"

enum { SW_MOST_MARKS = SW_ARENA_CELLS };

/* SW_OK if `gpu` can reach the marks. Otherwise it drops the lock to see to that, and gives
 * SW_PENDING or an error. */
sw_status_t sw_marks_open(sw_gpu_t *gpu);

/* Release with sw_mark_put(), once no graph can write it. */
sw_status_t sw_mark_get(uint32_t *mark_out);
void sw_mark_put(uint32_t mark);

/* Queue the setting or the clearing. Both need the GPU's context. */
sw_status_t sw_mark_set(uint32_t mark, const sw_gpu_t *gpu, void *stream);
sw_status_t sw_mark_clear(uint32_t mark, const sw_gpu_t *gpu, void *stream);

/* A second word, for the sequence number that NCCL sends ahead of a payload, and its address. */
_Atomic uint32_t *sw_mark_sequence_word(uint32_t mark);
sw_device_pointer_t sw_mark_sequence_address(uint32_t mark, const sw_gpu_t *gpu);

/* Needs no lock. Whether some wait has lasted since the call before, and has yet to be adopted. */
bool sw_marks_scan(void);
/* True once for each wait that sw_marks_scan() has found. The caller then tracks that wait. */
bool sw_mark_adopt(uint32_t mark);
/* The slot of that arena that counts as filled once the adopted wait is over. */
const sw_arena_t *sw_marks_arena(void);
sw_slot_t sw_mark_as_slot(uint32_t mark);
