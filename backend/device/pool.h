/* Hands out slots from part of an arena. Slots come back by themselves, when the arena's words show
 * that both copies have finished. */
#pragma once

#include "device/arena.h"

typedef struct sw_pool {
    const sw_arena_t *arena;
    uint32_t begin, end; /* cells; the owner may raise `end` */
    sw_list_t leases;    /* in address order */
    sw_list_t *cursor;   /* the search starts behind this lease, where the oldest ones are */
    size_t lease_count;
} sw_pool_t;

/* Release with sw_pool_close(). */
void sw_pool_init(sw_pool_t *pool, const sw_arena_t *arena, uint32_t begin, uint32_t end);
void sw_pool_close(sw_pool_t *pool);

/* False if there is no gap of that size now. Unless `thorough`, gives up after a few busy slots. */
bool sw_pool_find_room(sw_pool_t *pool, size_t size, bool thorough);
/* The first cell behind every slot that is out. */
uint32_t sw_pool_top(const sw_pool_t *pool);

/* Cut a slot from the start of the gap that has just been found, which must still hold it. */
sw_status_t sw_pool_take(sw_pool_t *pool, size_t size, sw_slot_t *slot_out);
/* Take back the last slot given, which nothing has been copied to. */
void sw_pool_undo(sw_pool_t *pool);
