#include "link/doorbell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void sw_futex_sleep(_Atomic uint32_t *futex, uint32_t rings, int64_t deadline)
{
    struct timespec until = sw_timespec(deadline);
    syscall(SYS_futex, futex, FUTEX_WAIT_BITSET, rings, &until, NULL, FUTEX_BITSET_MATCH_ANY);
}

void sw_futex_ring(_Atomic uint32_t *futex)
{
    atomic_fetch_add(futex, 1);
    syscall(SYS_futex, futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Spins until a caller waits at the peer or, with `any_change`, until its state is not `first`. */
static uint32_t await(const sw_doorbell_t *peer, sw_doorbell_t *own, uint32_t first,
                      bool any_change)
{
    uint32_t state = first;
    if (sw_doorbell_has_caller(state))
        return state;
    int64_t now = sw_now(), latest = now + SW_RETURN_TIME; /* the peer's clock may be shifted */
    /* Clear our own `due_back_at` while we spin, or two ranks that exchange messages would each
     * spin waiting for the other. */
    bool was_due = atomic_exchange(&own->due_back_at, 0) > now;
    while (!sw_doorbell_has_caller(state) && !(any_change && state != first) &&
           sw_now() < SW_MIN(peer->due_back_at, latest))
        state = atomic_load(&peer->state);
    /* Allow for the system call if we must now wake the peer. If it made us miss `due_back_at`, the
     * peer would wake a thread here, miss its own in turn, and so on. */
    if (was_due)
        atomic_store_explicit(&own->due_back_at,
                              sw_now() + (state == first ? 4 : 1) * SW_RETURN_TIME,
                              memory_order_relaxed);
    return state;
}

bool sw_doorbell_await_caller(const sw_doorbell_t *peer, sw_doorbell_t *own)
{
    return sw_doorbell_has_caller(await(peer, own, atomic_load(&peer->state), false));
}

bool sw_doorbell_await_look(const sw_doorbell_t *peer, sw_doorbell_t *own, uint32_t state)
{
    /* The owner looks at its rings after each change, as sw_doorbell_set() says. */
    return await(peer, own, state, true) != state;
}
