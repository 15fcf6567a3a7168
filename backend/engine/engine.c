#include "engine/engine.h"

#include "base/lock.h"
#include "base/system.h"
#include "base/thread.h"
#include "device/gpu.h"
#include "device/sentry.h"
#include "engine/chore.h"
#include "engine/cuda.h"
#include "engine/inquiry.h"
#include "engine/nccl_lane.h"
#include "engine/peer.h"
#include "engine/progress.h"
#include "engine/status.h"
#include "engine/watchdog.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

sw_engine_t sw_engine;

static pthread_mutex_t lifecycle_lock = PTHREAD_MUTEX_INITIALIZER; /* taken before engine_lock */
static sw_lock_t engine_lock;

/* The callbacks that this thread has yet to run. `next` is NULL outside run_callbacks(). */
static _Thread_local sw_list_t my_callbacks;

/* ---- The lock ---- */

enum { HANDOVER_YIELDS = 50 };

void sw_engine_lock(void)
{
    sw_lock_acquire(&engine_lock);
}

bool sw_engine_in_callback(void)
{
    return my_callbacks.next != NULL;
}

typedef struct log_line {
    sw_list_t node;
    sw_text_t text;
} log_line_t;

void sw_engine_log(const char *format, ...)
{
    log_line_t *line = malloc(sizeof *line);
    if (!line)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line->text.chars, sizeof line->text.chars, format, arguments);
    va_end(arguments);
    sw_list_append(&sw_engine.log_lines, &line->node);
}

static void unlock_and_log(void)
{
    sw_list_t lines;
    sw_list_init(&lines);
    sw_list_append_all(&lines, &sw_engine.log_lines);
    sw_lock_release(&engine_lock);
    for (sw_list_t *node; (node = sw_list_pop(&lines));) {
        log_line_t *line = SW_CONTAINER(node, log_line_t, node);
        sw_log("%s", line->text.chars);
        free(line);
    }
}

/* Callbacks that a callback causes join the outer loop, so a chain of them does not recurse. */
__attribute__((noinline)) static void unlock_and_run_callbacks(void)
{
    bool nested = sw_engine_in_callback();
    if (!nested)
        sw_list_init(&my_callbacks);
    sw_list_append_all(&my_callbacks, &sw_engine.callbacks);
    unlock_and_log();
    if (nested)
        return;
    for (sw_list_t *node; (node = sw_list_pop(&my_callbacks));)
        sw_request_run_callback(SW_CONTAINER(node, sw_request_t, in_line));
    my_callbacks.next = NULL;
}

void sw_engine_unlock(void)
{
    if (sw_engine.news && sw_engine.sleeping_callers)
        sw_doorbell_ring(sw_engine.endpoint.doorbell);
    sw_engine.news = false;
    if (sw_list_empty(&sw_engine.callbacks) && sw_list_empty(&sw_engine.log_lines))
        sw_lock_release(&engine_lock);
    else
        unlock_and_run_callbacks();
}

bool sw_engine_is_wanted(void)
{
    return sw_lock_is_wanted(&engine_lock);
}

void sw_engine_let_others_in(void)
{
    if (!sw_engine.news && sw_list_empty(&sw_engine.callbacks) && !sw_engine_is_wanted())
        return;
    sw_engine_unlock();
    /* The mutex is not fair: without this we would take it straight back. */
    for (int yields = 0; yields < HANDOVER_YIELDS && sw_engine_is_wanted(); yields++)
        sched_yield();
    sw_engine_lock();
}

/* ---- Loading and forking ---- */

static void reset(unsigned generation)
{
    sw_engine = (sw_engine_t){.generation = generation, .kick_fd = -1, .timer_fd = -1};
    sw_list_t *lists[] = {
        &sw_engine.callbacks,        &sw_engine.peers,         &sw_engine.linked_peers,
        &sw_engine.groups,           &sw_engine.patient_sends, &sw_engine.hurried_sends,
        &sw_engine.copying_messages, &sw_engine.waits,         &sw_engine.inquiries,
        &sw_engine.questions,        &sw_engine.cuda_requests, &sw_engine.outboxes,
        &sw_engine.landed_pieces,    &sw_engine.nccl_lanes,    &sw_engine.unlaunched,
        &sw_engine.stream_waits,     &sw_engine.gpu_waits,     &sw_engine.log_lines,
        &sw_engine.spent_arenas};
    for (size_t i = 0; i < sizeof lists / sizeof(sw_list_t *); i++)
        sw_list_init(lists[i]);
}

/* The lifecycle lock also covers the threads that stop() joins. */
static void before_fork(void)
{
    pthread_mutex_lock(&lifecycle_lock);
    sw_engine_lock();
    sw_thread_gate_close();
}

static void after_fork_in_parent(void)
{
    sw_thread_gate_open();
    sw_lock_release(&engine_lock);
    pthread_mutex_unlock(&lifecycle_lock);
}

/* The child has none of our threads or mappings. It may start an engine of its own. */
static void after_fork_in_child(void)
{
    sw_fd_close_all();
    sw_gpu_forget_all();
    sw_sentry_forget();
    sw_watchdog_reset(true);
    reset(sw_engine.generation + 1);
    atomic_store(&engine_lock.contenders, 0);
    after_fork_in_parent();
}

__attribute__((constructor)) static void on_load(void)
{
    reset(0);
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* ---- Starting and stopping ---- */

static sw_status_t start_thread(void)
{
    sw_engine.kick_fd = sw_fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (sw_engine.kick_fd < 0)
        return SW_FAIL_ERRNO("cannot create an eventfd");
    sw_engine.timer_fd = sw_fd_own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (sw_engine.timer_fd < 0)
        return SW_FAIL_ERRNO("cannot create a timer");
    SW_TRY(sw_endpoint_watch(&sw_engine.endpoint, sw_engine.kick_fd, &sw_engine.kick_fd));
    SW_TRY(sw_endpoint_watch(&sw_engine.endpoint, sw_engine.timer_fd, &sw_engine.timer_fd));
    return sw_thread_start("sw-progress", sw_progress_thread, NULL, &sw_engine.thread);
}

static void close_descriptors(void)
{
    sw_fd_close(&sw_engine.kick_fd);
    sw_fd_close(&sw_engine.timer_fd);
    sw_network_close(&sw_engine.network);
    sw_endpoint_close(&sw_engine.endpoint);
}

static sw_status_t start(void)
{
    SW_TRY(sw_settings_read(&sw_engine.settings));
    /* Ids double as guard words, which other memory should not hold by chance. */
    SW_TRY(sw_random(&sw_engine.next_message_id, sizeof sw_engine.next_message_id));
    sw_engine.next_message_id = sw_engine.next_message_id / 2 + 1;
    for (int timer = 0; timer < SW_TIMER_COUNT; timer++)
        sw_engine.timers[timer] = SW_NEVER;
    sw_engine.next_timer = sw_engine.timer_fd_expiry = SW_NEVER;
    sw_engine.shortage = (sw_shortage_t){0};
    sw_engine.first_loss = (sw_loss_t){0};
    sw_engine.setback = SW_OK;
    sw_engine.stranded = false;
    sw_engine.posted_at = sw_now();
    sw_engine.host = sw_host_identify();
    SW_TRY(sw_endpoint_open(&sw_engine.endpoint, sw_peer_admit_local, sw_status_answer));
    sw_network_init(&sw_engine.network, &sw_engine.endpoint.address, sw_engine.endpoint.epoll,
                    sw_engine.settings.host_timeout, sw_peer_admit_remote);
    sw_status_t status = start_thread();
    if (status != SW_OK)
        close_descriptors();
    sw_engine.running = status == SW_OK;
    return status;
}

/* Every request has completed, so the callers are on their way out. */
static void wait_until_alone(void)
{
    while (sw_engine.sleeping_callers || sw_engine.polling_callers || sw_engine.slow_calls) {
        sw_engine_unlock();
        nanosleep(&(struct timespec){.tv_nsec = 100 * SW_US}, NULL);
        sw_engine_lock();
    }
}

static void stop(void)
{
    sw_engine.stopping = true;
    sw_engine.news = true;
    sw_progress_kick();
    sw_engine_unlock();
    pthread_join(sw_engine.thread, NULL);
    sw_engine_lock();
    wait_until_alone();
    sw_watchdog_reset(false);
    sw_inquiry_drop_questions();
    sw_stream_waits_close();
    sw_trace_close();
    sw_nccl_free_all();
    sw_peer_destroy_all();
    sw_chore_poll();
    wait_until_alone();
    sw_sentry_stop();
    sw_gpu_release_all();
    close_descriptors();
    sw_table_clear(&sw_engine.groups_by_id);
    sw_table_clear(&sw_engine.sends_by_id);
    sw_table_clear(&sw_engine.messages_by_id);
    sw_engine.running = sw_engine.stopping = false;
}

sw_status_t sw_engine_acquire(void)
{
    pthread_mutex_lock(&lifecycle_lock);
    sw_engine_lock();
    sw_status_t status = sw_engine.running ? SW_OK : start();
    sw_engine.users += status == SW_OK;
    sw_engine.lingering = false;
    sw_engine_unlock();
    pthread_mutex_unlock(&lifecycle_lock);
    return status;
}

static bool is_unused(void)
{
    return sw_engine.users == 0 && sw_engine.open_requests == 0 && !sw_engine.holds_a_stream;
}

/* A copy on a GPU, or a placer, can outlast its group and needs someone to see it finish. */
static void release(int users)
{
    pthread_mutex_lock(&lifecycle_lock);
    sw_engine_lock();
    sw_engine.users -= users;
    if (sw_engine.running && is_unused())
        stop();
    sw_engine.lingering = sw_engine.running && sw_engine.users == 0;
    sw_engine_unlock();
    pthread_mutex_unlock(&lifecycle_lock);
}

void sw_engine_release(void)
{
    release(1);
}

void sw_engine_stop_if_unused(void)
{
    if (atomic_load_explicit(&sw_engine.lingering, memory_order_relaxed) &&
        !sw_engine_in_callback())
        release(0);
}

static void *run_stop(void *unused)
{
    (void)unused;
    release(0);
    return NULL;
}

void sw_engine_stop_soon_if_unused(void)
{
    if (!sw_engine.stopping && is_unused())
        sw_thread_start("sw-stop", run_stop, NULL, NULL);
}
