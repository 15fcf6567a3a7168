#include "engine/progress.h"

#include "base/system.h"
#include "engine/cuda.h"
#include "engine/gpu_wait.h"
#include "engine/group.h"
#include "engine/inquiry.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/peer.h"
#include "engine/receive.h"
#include "engine/send.h"
#include "engine/shortage.h"
#include "engine/watchdog.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#define INTERRUPT_PERIOD (100 * SW_MS)
/* After this long without a frame, a spinning thread offers its core to others between looks. */
#define SELFISH_SPIN (2 * SW_US)
/* A thread that computes keeps an offered core for its whole time slice, whereas a sleeper gets it
 * back when it is woken. So once an offer has cost this much, threads spin briefly and then sleep.
 */
#define COSTLY_YIELD (500 * SW_US)
#define CROWDED_SPIN (20 * SW_US)
#define SHORTEST_CROWDED_SPELL (2 * SW_MS)
#define LONGEST_CROWDED_SPELL (500 * SW_MS)

/* A small receive is nearly always waited for soon, and the wait takes its frame from the ring.
 * Only after this long is its arrival worth waking a thread for. */
#define ATTEND_AFTER (10 * SW_MS)
enum { GLANCES = 100 };

typedef int (*hook_fn)(void);
static _Atomic hook_fn interrupt_hook;

void sw_set_interrupt_hook(int (*hook)(void))
{
    atomic_store(&interrupt_hook, hook);
}

sw_status_t sw_check_interrupt(void)
{
    hook_fn hook = atomic_load(&interrupt_hook);
    return hook && hook() ? SW_FAIL(SW_ERR_INTERRUPTED, "the wait was interrupted") : SW_OK;
}

/* ---- The work ---- */

static void find_next_timer(void)
{
    sw_engine.next_timer = SW_NEVER;
    for (int timer = 0; timer < SW_TIMER_COUNT; timer++)
        sw_engine.next_timer = SW_MIN(sw_engine.next_timer, sw_engine.timers[timer]);
}

static void attend(int64_t now)
{
    (void)now;
    sw_engine.attentive = true;
}

static void run_timers(int64_t now)
{
    static void (*const handlers[SW_TIMER_COUNT])(int64_t now) = {
        [SW_TIMER_URGE] = sw_send_urge_overdue,
        [SW_TIMER_RETRY] = sw_peer_retry,
        [SW_TIMER_PATROL] = sw_liveness_patrol,
        [SW_TIMER_CUDA] = sw_cuda_poll,
        [SW_TIMER_ATTEND] = attend,
        [SW_TIMER_INQUIRY] = sw_inquiry_on_timer,
        [SW_TIMER_WATCHDOG] = sw_watchdog_on_timer,
        [SW_TIMER_STRANDED] = sw_loss_on_timer,
        [SW_TIMER_GPU_WAIT] = sw_gpu_wait_on_timer,
        [SW_TIMER_TRACE] = sw_trace_flush,
    };
    if (now < sw_engine.next_timer)
        return;
    for (int timer = 0; timer < SW_TIMER_COUNT; timer++) {
        if (sw_engine.timers[timer] <= now) {
            sw_engine.timers[timer] = SW_NEVER;
            handlers[timer](now);
        }
    }
    find_next_timer();
}

static bool step_links(void)
{
    bool moved = false;
    SW_LIST_EACH (node, &sw_engine.linked_peers)
        moved |= sw_peer_step(SW_CONTAINER(node, sw_peer_t, in_linked));
    return moved;
}

bool sw_progress_step(void)
{
    if (sw_engine.network.epoll >= 0 && sw_network_poll(&sw_engine.network))
        sw_peer_retry(0);
    bool moved = step_links();
    moved |= sw_receive_copy_slice();
    if (!sw_engine.halted)
        return moved;
    sw_group_abort_halted();
    return true;
}

static bool has_work(sw_attention_t attention)
{
    SW_LIST_EACH (node, &sw_engine.linked_peers) {
        if (sw_peer_has_work(SW_CONTAINER(node, sw_peer_t, in_linked),
                             attention == SW_WAKE_FOR_URGENT))
            return true;
    }
    return !sw_list_empty(&sw_engine.copying_messages);
}

/* ---- Handing over ---- */

void sw_progress_kick(void)
{
    eventfd_write(sw_engine.kick_fd, 1);
}

/* Tell the peers whom to wake. True if work came in before they could know. */
static bool stand_down(void)
{
    bool expecting = sw_engine.eager_receives || (sw_engine.open_receives && sw_engine.attentive);
    if (sw_engine.open_receives && !expecting && sw_engine.timers[SW_TIMER_ATTEND] == SW_NEVER)
        sw_engine_wake_by(SW_TIMER_ATTEND, sw_now() + ATTEND_AFTER);
    sw_attention_t attention = sw_engine.sleeping_callers ? SW_CALLER_ASLEEP
                               : expecting                ? SW_WAKE_FOR_ANY
                                                          : SW_WAKE_FOR_URGENT;
    sw_doorbell_set(sw_engine.endpoint.doorbell, attention);
    sw_network_arm(&sw_engine.network, true);
    return has_work(attention);
}

static void arm_timer(void)
{
    if (sw_engine.next_timer >= sw_engine.timer_fd_expiry)
        return;
    find_next_timer(); /* one may have been called off */
    int64_t next = sw_engine.next_timer;
    if (next >= sw_engine.timer_fd_expiry)
        return;
    struct itimerspec expiry = {.it_value = sw_timespec(next)};
    timerfd_settime(sw_engine.timer_fd, TFD_TIMER_ABSTIME, &expiry, NULL);
    sw_engine.timer_fd_expiry = next;
}

void sw_progress_wake_by(sw_timer_t timer, int64_t time)
{
    sw_engine_wake_by(timer, time);
    arm_timer();
}

static void hand_over(void)
{
    if (sw_engine.halted)
        sw_group_abort_halted();
    if (!sw_engine.running || sw_engine.stopping || sw_engine.polling_callers ||
        sw_engine.thread_polling)
        return;
    /* Reading a few frames here is cheaper than waking a thread for them. */
    if (stand_down() && (!step_links() || sw_engine.halted || stand_down())) {
        if (sw_engine.sleeping_callers)
            sw_engine.news = true;
        else
            sw_progress_kick();
    }
    arm_timer();
}

__attribute__((noinline)) static void leave_keeping_error(void)
{
    sw_text_t error = sw_error_save();
    hand_over();
    sw_engine_unlock();
    sw_error_set("%s", error.chars);
}

sw_status_t sw_engine_leave(sw_status_t status)
{
    if (status > SW_PENDING) {
        leave_keeping_error();
    } else {
        hand_over();
        sw_engine_unlock();
    }
    return status;
}

sw_status_t sw_engine_unlocked(sw_status_t (*call)(void *), void *argument)
{
    sw_engine.slow_calls++;
    sw_engine_leave(SW_OK);
    sw_status_t status = call(argument);
    sw_engine_lock();
    sw_engine.slow_calls--;
    return status;
}

/* ---- Waiting callers ---- */

sw_glance_t sw_progress_glance(sw_request_t *receive)
{
    /* The last hand-over holds for as long as the doorbell is right and no other frame is read. */
    bool settled = !sw_engine.attentive;
    sw_engine.attentive = false;
    if (receive->kind != SW_RECEIVE || receive->rank == SW_ANY_SOURCE || !receive->group ||
        receive->receive.eager || sw_engine.settings.spin_time == 0)
        return SW_GLANCE_PENDING;
    sw_peer_t *peer = receive->group->members[receive->rank].peer;
    if (sw_peer_is_remote(peer) || !peer->link.shm.in.ring)
        return SW_GLANCE_PENDING;
    for (int glances = 0; glances < GLANCES && !peer->link.paused && !sw_engine_is_wanted();
         glances++) {
        size_t size;
        const void *frame = sw_ring_peek(&peer->link.shm.in, &size);
        if (!frame) {
            sw_cpu_relax();
        } else if (sw_receive_if_expected(receive, frame, size)) {
            sw_shm_ops.release(&peer->link, size);
            /* Its credit may have found no room, or the link's end. */
            settled = settled && sw_list_empty(&peer->backlog) && !peer->link.end;
            return settled ? SW_GLANCE_SETTLED : SW_GLANCE_COMPLETE;
        } else if (sw_peer_read_frame(peer) && receive->group) {
            settled = false;
        } else {
            break;
        }
    }
    return receive->group ? SW_GLANCE_PENDING : SW_GLANCE_COMPLETE;
}

/* One costly offer may be chance, so the spell starts short and grows while they follow each other.
 */
static void note_crowding(int64_t offered_at, int64_t back_at)
{
    bool again = offered_at - sw_engine.crowded_until < sw_engine.crowded_spell;
    sw_engine.crowded_spell =
        again ? SW_MIN(4 * sw_engine.crowded_spell, LONGEST_CROWDED_SPELL) : SHORTEST_CROWDED_SPELL;
    sw_engine.crowded_until = back_at + sw_engine.crowded_spell;
}

/* False if it is time to sleep. */
static bool spin_once(int64_t now, int64_t idle_time)
{
    bool crowded = now < sw_engine.crowded_until;
    if (idle_time >= sw_engine.settings.spin_time || (crowded && idle_time >= CROWDED_SPIN))
        return false;
    if (crowded || idle_time < SELFISH_SPIN) {
        sw_cpu_relax();
        sw_engine_let_others_in();
        return true;
    }
    /* With more ranks than cores, the peer that we wait for may need this one. */
    sw_engine_unlock();
    sched_yield();
    int64_t back_at = sw_now();
    sw_engine_lock();
    if (back_at - now > COSTLY_YIELD)
        note_crowding(now, back_at);
    return true;
}

static void start_polling(void)
{
    sw_engine.polling_callers++;
    sw_doorbell_set(sw_engine.endpoint.doorbell, SW_POLLING);
    sw_network_arm(&sw_engine.network, false);
}

static void sleep_until(int64_t time)
{
    sw_doorbell_t *doorbell = sw_engine.endpoint.doorbell;
    uint32_t rings = atomic_load(&doorbell->rings);
    sw_engine.polling_callers--;
    sw_engine.sleeping_callers++;
    /* If this finds work or completes a request, it rings and the sleep ends at once. */
    sw_engine_leave(SW_OK);
    sw_doorbell_sleep(doorbell, rings, time);
    sw_engine_lock();
    sw_engine.sleeping_callers--;
    start_polling();
}

/* The hook may block, so someone else polls meanwhile. */
static sw_status_t pause_for_interrupt(void)
{
    sw_watchdog_look(sw_now());
    sw_engine.polling_callers--;
    sw_engine_leave(SW_OK);
    sw_status_t status = sw_check_interrupt();
    sw_engine_lock();
    return status;
}

/* Returns SW_PENDING at `until`. */
static sw_status_t poll_until(sw_condition_fn done, void *argument, int64_t now, int64_t until,
                              int64_t *moved_at)
{
    for (;; now = sw_now()) {
        sw_engine.waited_at = now;
        run_timers(now);
        bool moved = sw_progress_step();
        if (done(argument))
            return SW_OK;
        if (now >= until)
            return SW_PENDING;
        if (moved) {
            sw_engine_let_others_in();
            *moved_at = sw_now();
        } else if (sw_engine.polling_callers > 1 || !spin_once(now, now - *moved_at)) {
            sleep_until(until);
        }
    }
}

sw_status_t sw_progress_for(const sw_request_t *request, sw_condition_fn done, void *argument,
                            int64_t deadline)
{
    if (sw_engine_in_callback() && !done(argument))
        return SW_FAIL(SW_ERR_INVALID, "a completion callback must not block");
    for (int64_t moved_at = sw_now(), now = moved_at; !done(argument); now = sw_now()) {
        start_polling();
        int64_t until = SW_MIN(deadline, now + INTERRUPT_PERIOD);
        bool finished = poll_until(done, argument, now, until, &moved_at) == SW_OK;
        if (finished || until == deadline || (request && sw_shortage_stalls(request))) {
            sw_engine.polling_callers--;
            return finished ? SW_OK : SW_ERR_TIMEOUT;
        }
        SW_TRY(pause_for_interrupt());
    }
    return SW_OK;
}

sw_status_t sw_progress_until(sw_condition_fn done, void *argument, int64_t deadline)
{
    return sw_progress_for(NULL, done, argument, deadline);
}

/* ---- The progress thread ---- */

static void handle_event(void *owner)
{
    if (owner == &sw_engine.timer_fd)
        sw_engine.timer_fd_expiry = SW_NEVER;
    else if (owner == &sw_engine.endpoint)
        sw_peer_accept();
    else if (owner != &sw_engine.kick_fd && owner != &sw_engine.network) /* the next step looks */
        sw_shm_on_event(owner);
}

/* Spins only inside a long transfer: the application is computing on these cores. */
static void poll_for_callers(void)
{
    sw_engine.thread_polling = true;
    sw_doorbell_set(sw_engine.endpoint.doorbell, SW_POLLING);
    int64_t bulk_moved_at = 0;
    while (!sw_engine.polling_callers && !sw_engine.stopping) {
        int64_t now = sw_now();
        run_timers(now);
        sw_engine.moved_bulk = false;
        if (sw_progress_step()) {
            bulk_moved_at = sw_engine.moved_bulk ? sw_now() : 0;
            sw_engine_let_others_in();
        } else if (!spin_once(now, now - bulk_moved_at)) {
            break;
        }
    }
    sw_engine.thread_polling = false;
}

void *sw_progress_thread(void *unused)
{
    (void)unused;
    enum { MAX_EVENTS = 32 };
    struct epoll_event events[MAX_EVENTS];
    for (int count = 0;; count = epoll_wait(sw_engine.endpoint.epoll, events, MAX_EVENTS, -1)) {
        sw_engine_lock();
        if (sw_engine.stopping) {
            sw_engine_unlock();
            return NULL;
        }
        for (int i = 0; i < count; i++)
            handle_event(events[i].data.ptr);
        poll_for_callers();
        sw_engine_leave(SW_OK);
    }
}
