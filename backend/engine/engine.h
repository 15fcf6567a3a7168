/* The process's one engine. It runs from the first group's creation to the last one's close.
 *
 * One lock covers the engine and everything that hangs off it, and functions in this folder expect
 * it held unless they say otherwise. No step taken under it copies more than a slice, or waits for
 * a peer longer than SW_RETURN_TIME. */
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "base/settings.h"
#include "base/table.h"
#include "link/endpoint.h"
#include "link/network.h"

#include <pthread.h>

/* The benchmark of what the counters cost builds without them. Nothing else should. */
#ifdef SW_WITHOUT_COUNTERS
#define SW_COUNTING false
#else
#define SW_COUNTING true
#endif

enum { SW_HOST_NAME = 64 };

typedef struct sw_peer sw_peer_t;
typedef struct sw_message sw_message_t;

typedef enum sw_timer {
    SW_TIMER_URGE,     /* an announced send has waited long enough for its receive */
    SW_TIMER_RETRY,    /* a dial or an accept failed for now */
    SW_TIMER_PATROL,   /* something waits on a whole group */
    SW_TIMER_CUDA,     /* something waits on a GPU */
    SW_TIMER_ATTEND,   /* small receives have been left alone */
    SW_TIMER_INQUIRY,  /* a question waits for a roll call */
    SW_TIMER_WATCHDOG, /* an inquiry or an election is under way */
    SW_TIMER_STRANDED, /* a death has failed a request */
    SW_TIMER_GPU_WAIT, /* a stream waits for a peer */
    SW_TIMER_TRACE,    /* records have gathered */
    SW_TIMER_COUNT
} sw_timer_t;

/* A death or an abort, as it is told from rank to rank. */
typedef struct sw_loss {
    uint64_t process; /* 0 if there has been none */
    int64_t realtime; /* when it was first noticed */
    int32_t died, job_rank;
    char cause[232];
} sw_loss_t;

/* See shortage.h. */
typedef struct sw_shortage {
    int64_t local_since, remote_since; /* when accepting began to fail, or 0 */
    int64_t logged_at;
    bool needs_review;
    bool delays_retiring; /* some peer has ended, with frames that we cannot get at yet */
    char cause[200];
} sw_shortage_t;

typedef struct sw_engine {
    /* Read without the lock. It changes only in a forked child, which makes older handles inert. */
    unsigned generation;

    bool running, stopping;
    size_t open_requests;
    int users;              /* groups that have not been closed */
    int slow_calls;         /* under way without the lock, so the engine must not stop */
    bool holds_a_stream;    /* for good, so nothing that the stream uses may be freed */
    bool halted;            /* some group is, and has yet to be aborted */
    _Atomic bool lingering; /* only for requests that have outlasted the last group */
    sw_settings_t settings;
    sw_host_t host;
    sw_endpoint_t endpoint;
    sw_network_t network;
    struct sw_trace *trace; /* NULL unless a trace is being written */

    /* Who makes progress: progress.c */
    pthread_t thread;
    int kick_fd, timer_fd;
    int64_t timers[SW_TIMER_COUNT], timer_fd_expiry;
    int64_t next_timer; /* no later than any of them */
    int polling_callers, sleeping_callers;
    int64_t crowded_until, crowded_spell; /* other threads have lately wanted our cores */
    size_t open_receives;
    size_t eager_receives; /* while there are any, every frame is worth a wake-up */
    bool attentive;        /* the others have been left alone for a while, so it is for them too */
    bool thread_polling;
    bool moved_bulk;     /* a long transfer has just advanced, so more of it is about to come */
    bool news;           /* sleeping callers should look at their requests again */
    sw_list_t log_lines; /* to be written at the next unlock */
    sw_list_t callbacks; /* completed requests whose callback runs at the next unlock */

    sw_table_t peers_by_id;
    sw_list_t peers, linked_peers;
    sw_table_t groups_by_id;
    sw_list_t groups;

    uint64_t next_message_id;
    sw_table_t sends_by_id;                 /* announced, and not all sent */
    sw_table_t messages_by_id;              /* announced to us, and not all here */
    sw_list_t patient_sends, hurried_sends; /* each in order of the time to urge it */
    sw_list_t copying_messages;

    /* What this process is doing, and what has gone wrong: wait.c, inquiry.c and loss.c */
    sw_list_t waits;              /* requests that have been blocked on or polled, oldest first */
    int64_t posted_at, waited_at; /* the last times, roughly */
    sw_list_t inquiries, questions;
    sw_shortage_t shortage;
    sw_loss_t first_loss;
    int64_t first_loss_learnt_at;
    sw_status_t setback; /* a request's failure since the last post */
    bool stranded;
    int64_t setback_at;
    char setback_text[320];

    sw_list_t cuda_requests, outboxes, landed_pieces, nccl_lanes, unlaunched, stream_waits;
    sw_list_t gpu_waits; /* oldest first */
    size_t cuda_transfers;
    sw_list_t spent_arenas;
    int arenas_closing; /* no lane may launch meanwhile; see chore.h */
    uint64_t nccl_batches;
    const char *why_no_nccl; /* static; set when the first TCP listener opens */
    int64_t cuda_moved_at;
} sw_engine_t;

extern sw_engine_t sw_engine;

/* Called without the lock. Starts the engine if need be; release with sw_engine_release(). */
sw_status_t sw_engine_acquire(void);
void sw_engine_release(void);
/* Called without the lock. Stops a lingering engine once its last request has ended. */
void sw_engine_stop_if_unused(void);
/* The same on a new thread, for one that holds the lock and may be the progress thread. */
void sw_engine_stop_soon_if_unused(void);

/* Take the lock. Release it with sw_engine_leave() from progress.h. */
void sw_engine_lock(void);
/* Only drops the lock and runs due callbacks, for a thread that is coming back. */
void sw_engine_unlock(void);
/* Whether another thread waits for the lock. */
bool sw_engine_is_wanted(void);
/* Let in any thread that waits for the lock, and run due callbacks. */
void sw_engine_let_others_in(void);

/* As sw_log(), but after the next unlock: a full pipe can block the write for any time. */
void sw_engine_log(const char *format, ...) SW_PRINTF(1);

/* Whether this thread is inside a completion callback. Needs no lock. */
bool sw_engine_in_callback(void);

/* While the timer for small receives is pending, it bounds the time without a look at the clock. */
static inline void sw_engine_note_post(void)
{
    if (SW_COUNTING && sw_engine.timers[SW_TIMER_ATTEND] > sw_engine.posted_at + 20 * SW_MS)
        sw_engine.posted_at = sw_roughly_now();
}

static inline void sw_engine_wake_by(sw_timer_t timer, int64_t time)
{
    sw_engine.timers[timer] = SW_MIN(sw_engine.timers[timer], time);
    sw_engine.next_timer = SW_MIN(sw_engine.next_timer, time);
}
