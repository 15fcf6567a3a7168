#include "device/stream_guard.h"

#include "base/clock.h"
#include "base/state.h"
#include "base/thread.h"

#include <poll.h>

#define TICK SW_SCALED(100 * SW_MS)
/* How long the engine gets to act before this thread does. It is counted in ticks, so that a pause
 * of the whole process does not use it up. After a timeout the engine also needs time for its
 * report. */
enum { TICKS_AFTER_EXIT = 17, TICKS_AFTER_DEADLINE = 50 };

typedef void (*hook_fn)(const char *report);
static _Atomic hook_fn fatal_hook;

static SW_STATE struct {
    pthread_mutex_t lock; /* covers what follows */
    pthread_cond_t changed;
    pthread_t thread;
    bool running, idle;
    sw_list_t watches;
} guard = {.lock = PTHREAD_MUTEX_INITIALIZER,
           .changed = PTHREAD_COND_INITIALIZER,
           .watches = {&guard.watches, &guard.watches}};

void sw_set_fatal_hook(void (*hook)(const char *report))
{
    atomic_store(&fatal_hook, hook);
}

void sw_fatal(const char *report)
{
    sw_log_text(report);
    hook_fn hook = atomic_load(&fatal_hook);
    if (hook)
        hook(report);
}

static void report(const sw_guarded_wait_t *watch)
{
    sw_text_t text = {""};
    if (watch->peer_job_rank < 0)
        sw_text_append(&text, "rank %d timed out on its GPU in a %s", watch->job_rank,
                       watch->peer_job_rank == SW_GUARDED_REPLAY ? "replay" : "collective");
    else if (watch->sender_gone)
        sw_text_append(&text, "rank %d died while the GPU of rank %d was waiting for it",
                       watch->peer_job_rank, watch->job_rank);
    else
        sw_text_append(&text, "rank %d timed out on its GPU in a transfer with rank %d",
                       watch->job_rank, watch->peer_job_rank);
    sw_text_append(&text, ". There is no report, since a call to the CUDA driver is blocked");
    sw_fatal(text.chars);
}

static void examine(sw_guarded_wait_t *watch, int64_t now)
{
    if (watch->awaited.arena && sw_arena_are_filled(&watch->awaited))
        return;
    struct pollfd signs[] = {{.fd = watch->socket, .events = POLLRDHUP},
                             {.fd = watch->pidfd, .events = POLLIN}};
    watch->sender_gone = watch->sender_gone || poll(signs, 2, 0) > 0;
    if (watch->ticks_overdue < 0 || (!watch->sender_gone && now < watch->deadline))
        return;
    if (++watch->ticks_overdue >= (watch->sender_gone ? TICKS_AFTER_EXIT : TICKS_AFTER_DEADLINE)) {
        watch->ticks_overdue = -1;
        report(watch);
    }
}

static void *run_guard(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&guard.lock);
    while (guard.running) {
        int64_t now = sw_now();
        SW_FOR_EACH (sw_guarded_wait_t, watch, node, &guard.watches)
            examine(watch, now);
        guard.idle = sw_list_empty(&guard.watches);
        if (guard.idle)
            pthread_cond_wait(&guard.changed, &guard.lock);
        /* Sleep for a tick after a wake-up too. Going idle at once would make every short wait
         * signal this thread. */
        guard.idle = false;
        struct timespec next = sw_timespec(sw_read_clock(CLOCK_REALTIME) + TICK);
        if (guard.running)
            pthread_cond_timedwait(&guard.changed, &guard.lock, &next);
    }
    pthread_mutex_unlock(&guard.lock);
    return NULL;
}

sw_status_t sw_stream_guard_watch(sw_guarded_wait_t *watch)
{
    pthread_mutex_lock(&guard.lock);
    sw_status_t status =
        guard.running ? SW_OK : sw_thread_start("sw-stream-guard", run_guard, NULL, &guard.thread);
    guard.running = status == SW_OK;
    if (guard.running)
        sw_list_append(&guard.watches, &watch->node);
    if (guard.idle)
        pthread_cond_signal(&guard.changed);
    pthread_mutex_unlock(&guard.lock);
    return status;
}

void sw_stream_guard_unwatch(sw_guarded_wait_t *watch)
{
    pthread_mutex_lock(&guard.lock);
    sw_list_remove(&watch->node);
    pthread_mutex_unlock(&guard.lock);
}

void sw_stream_guard_note_exit(sw_guarded_wait_t *watch)
{
    pthread_mutex_lock(&guard.lock);
    watch->sender_gone = true;
    watch->socket = watch->pidfd = -1;
    pthread_mutex_unlock(&guard.lock);
}

void sw_stream_guard_stop(void)
{
    pthread_mutex_lock(&guard.lock);
    bool was_running = guard.running;
    guard.running = false;
    pthread_cond_signal(&guard.changed);
    pthread_mutex_unlock(&guard.lock);
    if (was_running)
        pthread_join(guard.thread, NULL);
}
