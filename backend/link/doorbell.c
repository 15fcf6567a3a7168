#include "link/doorbell.h"

#include "base/clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void sw_doorbell_sleep(sw_doorbell_t *doorbell, uint32_t rings, int64_t deadline)
{
    struct timespec until = sw_timespec(deadline);
    syscall(SYS_futex, &doorbell->rings, FUTEX_WAIT_BITSET, rings, &until, NULL,
            FUTEX_BITSET_MATCH_ANY);
}

void sw_doorbell_ring(sw_doorbell_t *doorbell)
{
    atomic_fetch_add(&doorbell->rings, 1);
    syscall(SYS_futex, &doorbell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
