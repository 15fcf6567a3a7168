/* Frees our streams when the sender that they wait for dies.
 *
 * The progress thread cannot be trusted with this. While a stream is stuck, so is a cudaFree() or a
 * launch into a full queue, and those can block other threads' driver calls, which hold the
 * engine's lock. So the sentry is a thread that takes neither that lock nor any of the driver's. */
#pragma once

#include "device/arena.h"

#include <pthread.h>

/* A slot that a stream may be waiting for. The caller owns it. */
typedef struct sw_watch {
    sw_list_t node;
    sw_arena_t *arena;
    sw_slot_t slot;
    /* The stream was let past an unfilled slot, and its tensor holds garbage. */
    _Atomic bool forced;
} sw_watch_t;

typedef struct sw_sentry {
    pthread_t thread;
    int stop_fd, socket, pidfd;
    pthread_mutex_t lock; /* covers what follows */
    sw_list_t watches;
    bool sender_gone;
} sw_sentry_t;

/* Watches copies of `socket` and `pidfd`; either may be -1. Release with sw_sentry_stop(). */
sw_status_t sw_sentry_start(sw_sentry_t *sentry, int socket, int pidfd);
void sw_sentry_stop(sw_sentry_t *sentry);

/* Call before queueing the wait. Release with sw_sentry_unwatch(). */
void sw_sentry_watch(sw_sentry_t *sentry, sw_watch_t *watch);
void sw_sentry_unwatch(sw_sentry_t *sentry, sw_watch_t *watch);

/* How many watches this process has forced. It rises before the stream moves. */
uint64_t sw_sentry_forced_count(void);
