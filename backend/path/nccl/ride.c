#include "path/nccl/ride.h"

#include "base/thread.h"
#include "path/gpu/offload.h"
#include "path/nccl/parcel.h"

#include <string.h>

enum { MOST_PARCELS = 64 }; /* the bits of a frame's `detail` */

/* Another thread may have queued work since an older probe. */
#define PROBE_LIFE (5 * SW_MS)
/* The leader is idle while a follower holds its proposal. */
#define LONGEST_PROBE (10 * SW_MS)
/* A ride has this long, and a time for each byte. The first also connects. */
#define LONGEST_RIDE (5 * SW_SECOND)
#define LONGEST_FIRST_RIDE (30 * SW_SECOND)
enum { MOST_NS_PER_BYTE = 20 };
/* A post that lingers gives the other end this long to show up. */
#define LINGER (2 * SW_MS)
/* It waits in steps, since a longer wait would run the interrupt hook. */
#define LINGER_STEP (50 * SW_MS)

/* In the order of a ride. */
typedef enum stage {
    IDLE,
    ASKED,    /* the follower has a proposal, and is probing */
    PROPOSED, /* the leader waits for the answer */
    AGREED,
    LAUNCHING,
    RUNNING,
    ENDED, /* here; only the other end can still fail it */
    ABORTING,
} stage_t;

static SW_STATE struct {
    stage_t stage;
    sw_pair_t *pair;
    int64_t deadline;
    bool ended_there, recorded;
    uint64_t frames_needed; /* up to our ENDED */
    size_t count;
    sw_parcel_t *parcels[MOST_PARCELS];
    uint64_t ids[MOST_PARCELS], leaders; /* the proposal */
} ride;

static SW_STATE int callers;   /* blocked in the library, and able to launch */
static SW_STATE int lingerers; /* those of them whose waits end by the clock */
static SW_STATE bool has_news;

static void note_news(void)
{
    has_news = true;
    sw_gpu_poll_soon();
}

static void enter(stage_t stage)
{
    ride.stage = stage;
    sw_wake_waiters();
    note_news();
}

static void begin(sw_pair_t *pair, stage_t stage, int64_t deadline)
{
    ride.pair = pair;
    ride.deadline = deadline;
    ride.ended_there = ride.recorded = false;
    enter(stage);
}

static void finish(void (*settle)(sw_parcel_t *parcel))
{
    for (size_t i = 0; ride.stage != ASKED && i < ride.count; i++)
        settle(ride.parcels[i]);
    ride.pair = NULL;
    enter(IDLE);
}

/* ---- Failing ---- */

/* With this thread's error as the cause. The pair never rides again. */
static void break_pair(sw_pair_t *pair, sw_status_t status)
{
    sw_pair_give_up(pair, status);
    sw_pair_post(pair, SW_RIDE_FAILED, 0, pair->lane->cause, strlen(pair->lane->cause));
}

static void fail(sw_status_t status)
{
    break_pair(ride.pair, status);
    if (ride.stage < LAUNCHING || ride.stage == ENDED) {
        finish(sw_parcel_unboard);
        return;
    }
    ride.pair->lane->open_and_idle = false;
    enter(ABORTING);
}

static sw_status_t test_event(const sw_pair_t *pair)
{
    SW_ENTER_GPU(pair->lane->comm.gpu);
    return sw_event_test(pair->event);
}

static sw_status_t record_event(sw_pair_t *pair)
{
    const sw_comm_t *comm = &pair->lane->comm;
    SW_ENTER_GPU(comm->gpu);
    if (!pair->event)
        SW_TRY(sw_event_get(comm->gpu, &pair->event));
    return SW_CU(cuEventRecord, pair->event->handle, comm->stream);
}

/* ---- Agreeing ---- */

/* Whether a kernel on the pair's stream would start at once. An error counts as no. */
static bool is_clear(sw_pair_t *pair, int64_t now)
{
    if (sw_gpu_may_block() || sw_offload_is_closing_arenas())
        return false;
    if (pair->probe == SW_PROBE_PASSED && now - pair->probe_passed_at < PROBE_LIFE)
        return true;
    if (pair->probe != SW_PROBE_QUEUED)
        pair->probe = record_event(pair) == SW_OK ? SW_PROBE_QUEUED : SW_PROBE_NONE;
    if (pair->probe == SW_PROBE_NONE || test_event(pair) != SW_OK)
        return false;
    pair->probe = SW_PROBE_PASSED;
    pair->probe_passed_at = now;
    return true;
}

static bool has_cargo(const sw_pair_t *pair)
{
    SW_FOR_EACH (const sw_parcel_t, parcel, in_pair, &pair->parcels) {
        if (parcel->ready && (parcel->ready_there || !pair->leads))
            return true;
    }
    return false;
}

static void propose(sw_pair_t *pair, int64_t now)
{
    ride.count = ride.leaders = 0;
    SW_FOR_EACH (sw_parcel_t, parcel, in_pair, &pair->parcels) {
        if (ride.count == MOST_PARCELS || !parcel->ready_there || !sw_parcel_board(parcel))
            continue;
        ride.leaders |= (uint64_t)parcel->sending << ride.count;
        ride.ids[ride.count] = parcel->id;
        ride.parcels[ride.count++] = parcel;
    }
    if (ride.count == 0)
        return;
    pair->here = false;
    pair->unanswered = true;
    sw_pair_post(pair, SW_RIDE_PROPOSED, ride.leaders, ride.ids, ride.count * sizeof *ride.ids);
    begin(pair, PROPOSED, now + sw_parcel_patience());
}

static void agree(int64_t now)
{
    ride.deadline = now + (ride.pair->lane->comm.connected ? LONGEST_RIDE : LONGEST_FIRST_RIDE);
    for (size_t i = 0; i < ride.count; i++)
        ride.deadline += (int64_t)ride.parcels[i]->size * MOST_NS_PER_BYTE;
    enter(AGREED);
}

static void answer(bool willing, int64_t now)
{
    uint64_t accepted = 0;
    size_t proposed = ride.count;
    ride.count = 0;
    for (size_t i = 0; willing && i < proposed; i++) {
        sw_parcel_t *parcel = sw_parcel_find(ride.pair, ride.ids[i], !(ride.leaders >> i & 1));
        if (parcel && sw_parcel_board(parcel)) {
            accepted |= (uint64_t)1 << i;
            ride.parcels[ride.count++] = parcel;
        }
    }
    sw_pair_post(ride.pair, SW_RIDE_ANSWERED, accepted, NULL, 0);
    if (accepted)
        agree(now);
    else
        finish(sw_parcel_unboard);
}

static void on_proposal(sw_pair_t *pair, const sw_inbound_t *inbound)
{
    pair->here = false;
    if (ride.stage != IDLE || !pair->lane->open_and_idle) {
        sw_pair_post(pair, SW_RIDE_ANSWERED, 0, NULL, 0);
        return;
    }
    memcpy(ride.ids, inbound->body, inbound->size);
    ride.count = inbound->size / sizeof *ride.ids;
    ride.leaders = inbound->frame->detail;
    begin(pair, ASKED, sw_now() + LONGEST_PROBE);
}

static void on_answer(sw_pair_t *pair, uint64_t accepted)
{
    pair->unanswered = false;
    if (ride.pair != pair || ride.stage != PROPOSED) {
        if (accepted)
            break_pair(pair, SW_FAIL(SW_ERR_CUDA, "the other rank answered too late"));
        return;
    }
    size_t proposed = ride.count;
    ride.count = 0;
    for (size_t i = 0; i < proposed; i++) {
        if (accepted >> i & 1)
            ride.parcels[ride.count++] = ride.parcels[i];
        else
            sw_parcel_unboard(ride.parcels[i]);
    }
    if (ride.count)
        agree(sw_now());
    else
        finish(sw_parcel_unboard);
}

/* ---- Running ---- */

static void launch(void)
{
    sw_pair_t *pair = ride.pair;
    const sw_comm_t *comm = &pair->lane->comm;
    SW_ENTER_GPU(comm->gpu);
    pair->probe = SW_PROBE_NONE;
    enter(LAUNCHING);
    sw_nccl.ncclGroupStart();
    for (size_t i = 0; i < ride.count; i++) { /* an error here is the group's too */
        const sw_parcel_t *parcel = ride.parcels[i];
        sw_comm_move(comm, parcel->sending, sw_parcel_bytes(parcel), parcel->size);
    }
    sw_status_t status = sw_nccl_check(sw_nccl.ncclGroupEnd(), "ncclGroupEnd");
    if (status == SW_OK)
        sw_nccl_refuse_nested_launch(pair->lane);
    else if (status != SW_PENDING)
        fail(status);
}

/* An aborted kernel goes on to write garbage, which its peer takes for data. So what has come
 * counts only once both ends have said that theirs was not. */
static sw_status_t follow_kernel(void)
{
    sw_pair_t *pair = ride.pair;
    sw_comm_t *comm = &pair->lane->comm;
    if (ride.stage == LAUNCHING) {
        SW_TRY(sw_comm_test(comm));
        comm->connected = true;
        SW_TRY(record_event(pair));
        ride.recorded = true;
        enter(RUNNING);
    }
    SW_TRY(test_event(pair));
    SW_TRY(sw_comm_test(comm));
    sw_pair_post(pair, SW_RIDE_ENDED, 0, NULL, 0);
    ride.frames_needed = pair->group->members[pair->rank].peer->out.frames_posted;
    enter(ENDED);
    return SW_OK;
}

static void advance_unended(int64_t now)
{
    sw_status_t status = sw_pair_check(ride.pair);
    bool late = now > ride.deadline;
    if (ride.stage == ASKED) {
        bool willing = status == SW_OK && callers > 0, clear = willing && is_clear(ride.pair, now);
        if (clear || late || !willing)
            answer(clear, now);
        return;
    }
    if (status == SW_OK && ride.stage == AGREED && callers == 0)
        status = SW_FAIL(SW_ERR_CUDA, "the call that was to launch a transfer was given up");
    if (status == SW_OK && ride.stage >= LAUNCHING && (status = follow_kernel()) == SW_OK)
        return;
    if (status > SW_PENDING)
        fail(status);
    else if (late && ride.stage == PROPOSED)
        finish(sw_parcel_unboard);
    else if (late)
        fail(SW_FAIL(SW_ERR_CUDA, "a transfer that both ranks had agreed on did not end in time"));
}

static void advance(int64_t now)
{
    sw_pair_t *pair = ride.pair;
    if (ride.stage == ABORTING) {
        if (sw_comm_is_idle(&pair->lane->comm) &&
            (!ride.recorded || test_event(pair) != SW_PENDING))
            finish(sw_parcel_unboard);
        return;
    }
    if (ride.stage != ENDED)
        advance_unended(now);
    /* A send that has completed must outlive us, and its receiver counts on our word. */
    if (ride.stage == ENDED && ride.ended_there &&
        (!sw_pair_is_whole(pair) ||
         sw_peer_has_written(pair->group->members[pair->rank].peer, ride.frames_needed))) {
        pair->rode_at = now;
        finish(sw_parcel_deliver);
    } else if (ride.stage == ENDED && !sw_pair_is_whole(pair)) {
        finish(sw_parcel_unboard);
    }
}

/* ---- Looking after the pairs ---- */

static void look_at(sw_pair_t *pair, bool may_begin, int64_t now)
{
    sw_parcels_look(pair, callers > 0, now);
    if (sw_pair_check(pair) != SW_OK) {
        sw_pair_stop_opening(pair);
        if (!pair->group && ride.pair != pair)
            sw_pair_free(pair);
        return;
    }
    bool cargo = has_cargo(pair);
    if (!sw_pair_open(pair, cargo, now) || !cargo || !may_begin || ride.stage != IDLE ||
        pair->here != pair->leads || pair->unanswered || !is_clear(pair, now))
        return;
    if (pair->leads) {
        propose(pair, now);
    } else {
        pair->here = true;
        sw_pair_post(pair, SW_RIDE_HERE, 0, NULL, 0);
    }
}

static bool is_busy(void)
{
    SW_FOR_EACH (const sw_pair_t, pair, in_all, &sw_pairs) {
        if (!sw_list_empty(&pair->parcels) || pair->opening_since)
            return true;
    }
    return ride.stage != IDLE;
}

static void look(bool may_begin)
{
    has_news = false;
    int64_t now = sw_now();
    if (ride.stage != IDLE)
        advance(now);
    SW_FOR_EACH (sw_pair_t, pair, in_all, &sw_pairs)
        look_at(pair, may_begin, now);
}

static void poll_pairs(sw_poll_need_t *need)
{
    sw_poll_need(need, sw_parcels_take_early_frames(), SW_POLL_SLOWLY);
    if (sw_list_empty(&sw_pairs))
        return;
    look(callers > 0);
    sw_wake_waiters_if(lingerers > 0 || (callers > 0 && ride.stage == ABORTING));
    sw_poll_need(need, is_busy(),
                 callers > 0 || ride.stage != IDLE ? SW_POLL_FAST : SW_POLL_SLOWLY);
}

/* ---- Callers ---- */

/* Until the kernel has ended or is being aborted. Back in its program, a caller could block the
 * driver until then, as cudaFree does, and so keep us from that abort. */
static bool keeps_callers(void)
{
    return ride.stage == ABORTING ? ride.pair->lane->comm.handle != NULL
                                  : ride.stage > ASKED && ride.stage < ENDED;
}

static void leave(sw_caller_t *caller)
{
    caller->enrolled = false;
    if (--callers > 0)
        return;
    SW_FOR_EACH (sw_pair_t, pair, in_all, &sw_pairs) {
        pair->probe = SW_PROBE_NONE;
        if (!pair->leads && pair->here) {
            pair->here = false;
            sw_pair_post(pair, SW_RIDE_GONE, 0, NULL, 0);
        }
    }
}

/* Our own threads have no place in the program's order, and a lane's post is in the middle of a
 * launch of its own. */
static bool may_launch(const sw_caller_t *caller)
{
    return !caller->request->connecting && !sw_engine_in_callback() && !sw_thread_is_ours();
}

static bool run(sw_caller_t *caller)
{
    if (!is_busy() || (caller->has_its_result && !caller->enrolled))
        return false;
    if (!may_launch(caller) || sw_caller_is_impatient(caller, sw_now())) {
        if (caller->enrolled && !keeps_callers())
            leave(caller);
        if (sw_parcels_give_up_for(caller))
            look(false);
    } else if (!caller->enrolled) {
        caller->enrolled = true;
        callers++;
        note_news();
    }
    if (!caller->enrolled)
        return false;
    if (has_news)
        look(!caller->has_its_result);
    if (ride.stage == AGREED && sw_pair_check(ride.pair) == SW_OK)
        launch();
    return keeps_callers();
}

static const sw_errand_t errand = {run, leave};

typedef struct linger {
    const sw_request_t *compound;
    int64_t since;
} linger_t;

static bool has_lingered(void *argument)
{
    linger_t *linger = argument;
    if (keeps_callers())
        return false;
    int64_t now = sw_now();
    SW_FOR_EACH (const sw_pair_t, pair, in_all, &sw_pairs) {
        SW_FOR_EACH (const sw_parcel_t, parcel, in_pair, &pair->parcels) {
            if (!parcel->sending || parcel->request->whole != linger->compound)
                continue;
            if (pair->opening_since)
                linger->since = now;
            if (!parcel->ready || pair->opening_since ||
                now - SW_MAX(parcel->ready_at, pair->rode_at) < LINGER)
                return now - linger->since > sw_parcel_patience();
        }
    }
    return true;
}

/* A schedule waits for its sends much later, and launches a whole microbatch before its next call.
 * The next stage would stand idle for that long, so the post stays for the ride if one is to be
 * had.
 */
static void linger(sw_request_t *compound)
{
    sw_caller_t caller = {.request = compound, .repeats = true};
    linger_t linger = {compound, sw_now()};
    lingerers++;
    while (may_launch(&caller) && !has_lingered(&linger)) {
        caller.deadline = sw_now() + LINGER_STEP;
        sw_errand_wait(&caller, NULL, compound, has_lingered, &linger);
    }
    lingerers--;
}

/* ---- Events ---- */

static void on_parts_posted(sw_request_t *compound, sw_posting_t posting)
{
    sw_parcels_note_gpu(compound);
    bool held =
        posting != SW_POSTING_MORE && sw_parcels_hold(compound, posting == SW_POSTING_MAY_BLOCK);
    if (!is_busy())
        return;
    sw_errand = &errand;
    sw_wake_waiters();
    note_news();
    if (held && posting == SW_POSTING_MAY_BLOCK)
        linger(compound);
}

bool sw_ride_on_frame(const sw_inbound_t *inbound)
{
    const sw_control_t *frame = inbound->frame;
    sw_ride_step_t step = frame->flags;
    if (step > SW_RIDE_FAILED || (step == SW_RIDE_PROPOSED && inbound->size > sizeof ride.ids))
        return false;
    sw_errand = &errand;
    sw_wake_waiters();
    note_news();
    sw_pair_t *pair = sw_pair_find(inbound->group, frame->index);
    if (step < SW_RIDE_HERE)
        sw_parcel_on_frame(inbound->group, frame->index, step, frame->count);
    if (step < SW_RIDE_HERE || !pair)
        return true;
    if (step < SW_RIDE_ENDED && pair->leads == (step == SW_RIDE_PROPOSED))
        return false;
    if (step == SW_RIDE_PROPOSED) {
        on_proposal(pair, inbound);
    } else if (step == SW_RIDE_ANSWERED) {
        on_answer(pair, frame->detail);
    } else if (step == SW_RIDE_ENDED) {
        ride.ended_there |= ride.pair == pair;
        if (ride.pair == pair && ride.stage == ENDED)
            advance(sw_now()); /* its sender's departure may be the next frame */
    } else if (step == SW_RIDE_FAILED) {
        pair->has_failed_there = true;
        int size = (int)SW_MIN(inbound->size, sizeof pair->lane->cause);
        sw_pair_give_up(pair, SW_FAIL(SW_ERR_CUDA, "%.*s", size, inbound->body));
    } else {
        pair->here = step == SW_RIDE_HERE;
    }
    return true;
}

static void on_group_closed(sw_group_t *group)
{
    SW_FOR_EACH (sw_pair_t, pair, in_all, &sw_pairs) {
        if (pair->group == group) {
            pair->group = NULL;
            note_news();
        }
    }
}

/* Before the lanes', which aborts any ride. That can only be one that parks. */
static void stop(void)
{
    sw_parcels_take_early_frames();
    SW_FOR_EACH (sw_pair_t, pair, in_all, &sw_pairs) {
        sw_parcels_clear(pair);
        sw_pair_free(pair);
    }
    sw_parcels_stop();
}

const sw_module_t sw_ride_module = {.stop = stop,
                                    .poll = poll_pairs,
                                    .group_closed = on_group_closed,
                                    .parts_posted = on_parts_posted};
