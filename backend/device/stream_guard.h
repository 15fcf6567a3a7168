/* Ends a stream's wait that the engine cannot attend to.
 *
 * While a stream is stuck, so is a cudaFree() or a launch into a full queue, and those can block
 * other threads' driver calls, which hold the engine's lock. So the stream guard is a thread that
 * takes neither that lock nor any of the driver's. It acts only when the engine is late.
 * Thread-safe. */
#pragma once

#include "base/list.h"
#include "device/arena.h"

/* Values of `peer_job_rank` for a wait that has no single peer. */
enum { SW_GUARDED_COLLECTIVE = -1, SW_GUARDED_REPLAY = -2 };

/* The caller owns it, and changes nothing while it is watched. */
typedef struct sw_guarded_wait {
    sw_list_t node;
    int job_rank, peer_job_rank;
    int64_t deadline;
    sw_awaited_t awaited; /* if there are any, the wait is over once they have been filled */
    int socket, pidfd;    /* show the sender's exit; either may be -1 */
    bool sender_gone;
    int ticks_overdue;
} sw_guarded_wait_t;

/* Call before queueing the wait. Release with sw_stream_guard_unwatch(). */
sw_status_t sw_stream_guard_watch(sw_guarded_wait_t *watch);
void sw_stream_guard_unwatch(sw_guarded_wait_t *watch);
/* Call before closing the watch's descriptors. */
void sw_stream_guard_note_exit(sw_guarded_wait_t *watch);

/* Join the guard's thread. Nothing may be watched. */
void sw_stream_guard_stop(void);

/* Log the report and run the application's fatal hook, which may not return. */
void sw_fatal(const char *report);
