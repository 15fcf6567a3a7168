/* One shared page per process, which tells its peers whether a new frame needs a wake-up. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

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
    _Alignas(128) _Atomic uint32_t rings; /* the futex */
} sw_doorbell_t;

static inline sw_attention_t sw_doorbell_attention(uint32_t state)
{
    return (sw_attention_t)(state & 3);
}

/* After lowering its attention the owner must look at the rings once more. */
static inline void sw_doorbell_set(sw_doorbell_t *doorbell, sw_attention_t attention)
{
    uint32_t state = atomic_load_explicit(&doorbell->state, memory_order_relaxed);
    /* Pairs with sw_shm_notify(): either the peer sees this, or we see its frame. */
    if (sw_doorbell_attention(state) != attention)
        atomic_store(&doorbell->state, (state | 3) + 1 + attention);
}

/* Sleep until the deadline, unless the doorbell has rung since `rings` was read. */
void sw_doorbell_sleep(sw_doorbell_t *doorbell, uint32_t rings, int64_t deadline);
void sw_doorbell_ring(sw_doorbell_t *doorbell);
