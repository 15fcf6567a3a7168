/* One shared page per process, which tells its peers whether a new frame needs a wake-up. */
#pragma once

#include "base/clock.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* About the time that Python takes from a post to its wait, with room to spare. */
#define SW_RETURN_TIME (8 * SW_US)

typedef enum sw_attention {
    SW_POLLING,         /* a thread is looking at the rings: no wake-up */
    SW_CALLER_ASLEEP,   /* callers sleep on the doorbell: wake them */
    SW_WAKE_FOR_ANY,    /* a receive is in flight: wake the progress thread */
    SW_WAKE_FOR_URGENT, /* nothing is expected: other frames can sit in the ring */
} sw_attention_t;

typedef struct sw_doorbell {
    /* The attention, below a count of its changes. Only the owner writes it, so a peer that stops
     * halfway through a wake-up cannot swallow another's. */
    _Alignas(128) _Atomic uint32_t state;
    _Atomic int64_t due_back_at; /* a hint: a caller has posted, and may be about to wait */
    _Alignas(128) _Atomic uint32_t rings; /* the futex */
} sw_doorbell_t;

static inline sw_attention_t sw_doorbell_attention(uint32_t state)
{
    return (sw_attention_t)(state & 3);
}

/* Or the progress thread in a caller's place. */
static inline bool sw_doorbell_has_caller(uint32_t state)
{
    return sw_doorbell_attention(state) <= SW_CALLER_ASLEEP;
}

/* After lowering its attention the owner must look at the rings once more. */
static inline void sw_doorbell_set(sw_doorbell_t *doorbell, sw_attention_t attention)
{
    uint32_t state = atomic_load_explicit(&doorbell->state, memory_order_relaxed);
    /* Pairs with sw_shm_notify(): either the peer sees this, or we see its frame. */
    if (sw_doorbell_attention(state) != attention)
        atomic_store(&doorbell->state, (state | 3) + 1 + attention);
}

/* Before a post that will draw a frame worth a wake-up. */
static inline void sw_doorbell_expect_caller(sw_doorbell_t *doorbell)
{
    atomic_store_explicit(&doorbell->due_back_at, sw_now() + SW_RETURN_TIME, memory_order_relaxed);
}

/* The peer's state, once a caller that is due there has come back or is late. Spins for
 * SW_RETURN_TIME at most. */
uint32_t sw_doorbell_await_caller(const sw_doorbell_t *peer, sw_doorbell_t *own);
/* Sleep until the deadline, unless the doorbell has rung since `rings` was read. */
void sw_doorbell_sleep(sw_doorbell_t *doorbell, uint32_t rings, int64_t deadline);
void sw_doorbell_ring(sw_doorbell_t *doorbell);
