#include "path/nccl/parcel.h"

#include "transfer/compound.h"
#include "transfer/message.h"
#include "transfer/send.h"

#include <stdlib.h>

#define PATIENCE SW_SECOND
#define PATIENCE_IF_REQUIRED (10 * SW_SECOND)
/* Left of a caller's timeout, for host memory and TCP to do the work in. */
#define MARGIN SW_SECOND

/* Time that is lost waiting for rides is a debt, which the time that rides save pays off, and so
 * does one part in REST_FACTOR of all time. Past the allowance a route rests, in host memory. */
#define ALLOWANCE (2 * SW_SECOND)
enum { REST_FACTOR = 50, TCP_BYTES_PER_NS = 2 };

static SW_STATE sw_table_t by_id;
static SW_STATE sw_gpu_t *last_gpu;

static bool is_required(void)
{
    return sw_engine.settings.nccl == SW_CHOICE_ON;
}

int64_t sw_parcel_patience(void)
{
    return is_required() ? PATIENCE_IF_REQUIRED : PATIENCE;
}

bool sw_caller_is_impatient(const sw_caller_t *caller, int64_t now)
{
    return !caller->repeats && caller->deadline - now < MARGIN;
}

/* ---- The debt ---- */

static int64_t *rested_at(sw_pair_t *pair, const sw_request_t *compound)
{
    return &pair->rested_at[compound->compound.sent.channel % SW_CHANNEL_VALUE];
}

static void add_debt(const sw_parcel_t *parcel, int64_t debt, int64_t now)
{
    int64_t *time = rested_at(parcel->pair, parcel->request->whole);
    int64_t debtless = now - REST_FACTOR * ALLOWANCE;
    *time = (*time ? SW_MAX(*time, debtless) : debtless) + REST_FACTOR * debt;
}

/* Parcels that wait at the same time lose that time once. */
static void charge(const sw_parcel_t *parcel, int64_t since, int64_t now)
{
    add_debt(parcel, now - SW_MAX(since, parcel->pair->charged_until), now);
    parcel->pair->charged_until = now;
}

/* ---- Making and freeing ---- */

static uint64_t key_of(const sw_pair_t *pair, bool sending)
{
    return (uintptr_t)pair | sending;
}

sw_parcel_t *sw_parcel_find(const sw_pair_t *pair, uint64_t id, bool sending)
{
    return pair ? SW_TABLE_FIND(&by_id, id, key_of(pair, sending), sw_parcel_t, by_id) : NULL;
}

/* NULL without memory. Release with free_parcel(). */
static sw_parcel_t *new_parcel(sw_pair_t *pair, uint64_t id, size_t size, bool sending)
{
    sw_parcel_t *parcel = malloc(sizeof *parcel);
    if (!parcel)
        return NULL;
    *parcel = (sw_parcel_t){
        .pair = pair, .id = id, .size = size, .sending = sending, .ready_there = !sending};
    sw_list_append(&pair->parcels, &parcel->in_pair);
    sw_table_insert(&by_id, &parcel->by_id, id, key_of(pair, sending));
    return parcel;
}

static void stand_still(sw_request_t *request)
{
    (void)request;
}

/* Its path moves no bytes of it until give_back(). */
static void borrow(sw_parcel_t *parcel, sw_request_t *request)
{
    static const sw_gpu_ops_t ops = {.advance = stand_still};
    parcel->request = request;
    parcel->own_ops = sw_gpu_transfer(request)->ops;
    sw_gpu_transfer(request)->ops = &ops;
    sw_compound_lend(request);
}

static void give_back(sw_parcel_t *parcel)
{
    sw_request_t *request = parcel->request;
    if (!request)
        return;
    parcel->request = NULL;
    if (sw_gpu_transfer(request))
        sw_gpu_transfer(request)->ops = parcel->own_ops;
    sw_gpu_poll_soon();
    sw_compound_take_back(request);
}

static void free_parcel(sw_parcel_t *parcel)
{
    sw_list_remove(&parcel->in_pair);
    sw_table_remove(&by_id, &parcel->by_id);
    sw_spot_free(parcel->spot);
    give_back(parcel);
    free(parcel);
}

static void tell(const sw_parcel_t *parcel, sw_ride_step_t step)
{
    sw_ride_post_about(parcel->pair->group, parcel->pair->rank, step, parcel->id);
}

static void release(sw_parcel_t *parcel)
{
    if (!parcel->sending || parcel->ready)
        tell(parcel, parcel->sending ? SW_RIDE_RELEASED : SW_RIDE_REFUSED);
    free_parcel(parcel);
}

void sw_parcels_clear(sw_pair_t *pair)
{
    SW_FOR_EACH (sw_parcel_t, parcel, in_pair, &pair->parcels)
        free_parcel(parcel);
}

void sw_parcels_stop(void)
{
    sw_table_clear(&by_id);
}

/* The staged path: a CUDA tensor whose message can be given back. */
static bool may_ride(const sw_path_ops_t *path, sw_channel_t channel)
{
    return channel == SW_CHANNEL_PART && path && path->memory == SW_MEMORY_CUDA && path->unmatch &&
           !path->capture_wait;
}

void sw_parcels_note_gpu(const sw_request_t *compound)
{
    SW_EACH_PART (part, &compound->compound.parts) {
        if (may_ride(part->path, part->channel))
            last_gpu = sw_gpu_transfer(part)->gpu;
    }
}

bool sw_parcels_hold(sw_request_t *compound, bool hurried)
{
    bool any = false;
    SW_EACH_PART (part, &compound->compound.parts) {
        if (part->kind != SW_SEND || !may_ride(part->path, part->channel) || part->failure != SW_OK)
            continue;
        sw_pair_t *pair = sw_pair_get(part->group, part->rank);
        if (!pair || sw_pair_check(pair) != SW_OK ||
            (!is_required() && sw_now() < *rested_at(pair, compound)) ||
            !sw_pair_takes(pair, sw_gpu_transfer(part)->gpu))
            continue;
        sw_parcel_t *parcel = new_parcel(pair, sw_send_id(part), part->layout.size, true);
        if (!parcel)
            continue;
        borrow(parcel, part);
        parcel->hurried = hurried;
        any = true;
    }
    return any;
}

/* ---- Looking ---- */

/* Such a program learns of the end without blocking in a call of ours. */
static bool is_never_waited_for(const sw_request_t *part)
{
    return part->whole->polled || part->whole->outside_waiters > 0;
}

static bool is_ready(sw_request_t *request)
{
    if (sw_gpu_transfer(request)->ready)
        return sw_gpu_is_ready(request);
    SW_ENTER_GPU(sw_gpu_transfer(request)->gpu);
    return sw_gpu_is_ready(request);
}

typedef struct look {
    bool attended;
    int64_t now;
    const sw_request_t *behind; /* a send that was not ready; later ones on its stream are not */
    enum { UNKNOWN, PLACING, PLACED } placers;
} look_t;

static void look_for_production(sw_parcel_t *parcel, look_t *look)
{
    sw_request_t *request = parcel->request;
    if (look->behind && sw_stream_same(look->behind->stream, request->stream))
        return;
    if (!is_ready(request)) {
        look->behind = request->claim.blocker ? NULL : request;
        return;
    }
    parcel->ready = true;
    parcel->ready_at = parcel->waits_since = look->now;
    tell(parcel, SW_RIDE_PRODUCED);
    if (parcel->hurried)
        tell(parcel, SW_RIDE_HURRY);
}

/* False if it is to be released. */
static bool look_at_send(sw_parcel_t *parcel, look_t *look)
{
    sw_request_t *request = parcel->request;
    if (sw_request_has_ended(request) || request->failure != SW_OK || is_never_waited_for(request))
        return false;
    if (!parcel->ready)
        look_for_production(parcel, look);
    bool awaited = sw_request_is_awaited(request), opening = parcel->pair->opening_since;
    if (awaited && parcel->ready && !parcel->hurried)
        tell(parcel, SW_RIDE_HURRY);
    parcel->hurried |= awaited;

    if (parcel->wanted && !look->attended && !opening)
        charge(parcel, parcel->starved_since, look->now);
    parcel->starved_since = look->now;
    /* The clock runs only while host memory would get it any further. */
    if (opening || !(parcel->ready || awaited) || sw_request_has(request, SW_NEEDS_RECEIVE))
        parcel->waits_since = 0;
    else if (!parcel->waits_since)
        parcel->waits_since = look->now;
    if (!parcel->waits_since || look->now - parcel->waits_since < sw_parcel_patience())
        return true;
    charge(parcel, parcel->waits_since, look->now);
    if (look->behind == request)
        look->behind = NULL;
    return false;
}

/* NULL once it has been freed or lost, or has begun to come another way. */
static sw_message_t *find_message(const sw_pair_t *pair, uint64_t id)
{
    sw_message_t *message =
        pair->group ? sw_message_find(pair->group->members[pair->rank].peer, id) : NULL;
    return message && message->arrived == 0 ? message : NULL;
}

/* Whether a ride may write to the receive's own tensor now. */
static bool can_take(sw_pair_t *pair, sw_request_t *receive)
{
    return receive && sw_pair_takes(pair, sw_gpu_transfer(receive)->gpu) && is_ready(receive);
}

/* A receive that is being placed is about to ask for its tensors. */
static bool is_any_being_placed(const sw_group_t *group, look_t *look)
{
    if (look->placers == UNKNOWN) {
        look->placers = PLACED;
        SW_EACH_REQUEST (compound, &group->compounds) {
            if (sw_compound_is_being_placed(compound))
                look->placers = PLACING;
        }
    }
    return look->placers == PLACING;
}

static void find_spot(sw_parcel_t *parcel, look_t *look)
{
    sw_pair_t *pair = parcel->pair;
    sw_gpu_t *gpu = pair->lane->comm.gpu ? pair->lane->comm.gpu : last_gpu;
    if (!gpu || is_any_being_placed(pair->group, look) || !sw_pair_takes(pair, gpu))
        return;
    if (sw_spot_take(gpu, parcel->size, &parcel->spot) > SW_PENDING && !parcel->lacks_room) {
        parcel->lacks_room = true;
        tell(parcel, SW_RIDE_NO_ROOM);
    }
}

static bool look_at_receive(sw_parcel_t *parcel, look_t *look)
{
    sw_message_t *message = find_message(parcel->pair, parcel->id);
    if (!message || message->given_back)
        return false;
    sw_request_t *receive = message->request;
    if (receive && (is_never_waited_for(receive) ||
                    !sw_pair_takes(parcel->pair, sw_gpu_transfer(receive)->gpu)))
        return false;
    if (receive && sw_request_is_awaited(receive) && !parcel->wanted) {
        parcel->wanted = true;
        tell(parcel, SW_RIDE_WANTED);
    }
    if (parcel->ready)
        return true;
    /* A receive that follows a send on the same memory may be half of a swap. */
    if (parcel->hurried && look->attended && (!receive || receive->claim.blocker))
        find_spot(parcel, look);
    parcel->ready = parcel->spot || can_take(parcel->pair, receive);
    if (parcel->ready && !parcel->pair->leads)
        tell(parcel, SW_RIDE_PLACED);
    return true;
}

void sw_parcels_look(sw_pair_t *pair, bool attended, int64_t now)
{
    bool usable = sw_pair_check(pair) == SW_OK && pair->group->state == SW_GROUP_OPEN;
    look_t look = {.attended = attended, .now = now};
    SW_FOR_EACH (sw_parcel_t, parcel, in_pair, &pair->parcels) {
        if (!parcel->boarded &&
            !(usable && !parcel->unwanted &&
              (parcel->sending ? look_at_send : look_at_receive)(parcel, &look)))
            release(parcel);
    }
}

bool sw_parcels_give_up_for(const sw_caller_t *caller)
{
    bool any = false;
    SW_FOR_EACH (const sw_pair_t, pair, in_all, &sw_pairs) {
        SW_FOR_EACH (sw_parcel_t, parcel, in_pair, &pair->parcels) {
            const sw_message_t *message = parcel->sending ? NULL : find_message(pair, parcel->id);
            const sw_request_t *part = message ? message->request : parcel->request;
            if (part && !parcel->unwanted &&
                (part->whole == caller->request ||
                 (part->whole->queue && part->whole->queue == caller->request->queue)))
                any = parcel->unwanted = true;
        }
    }
    return any;
}

/* ---- Frames ---- */

static void on_produced(sw_group_t *group, int rank, uint64_t id)
{
    sw_pair_t *pair = group->state == SW_GROUP_OPEN ? sw_pair_get(group, rank) : NULL;
    const sw_message_t *message = pair ? find_message(pair, id) : NULL;
    if (sw_parcel_find(pair, id, false))
        return;
    if (!message || message->header.group != group ||
        !may_ride(message->header.path, message->header.channel) ||
        !new_parcel(pair, id, message->header.layout.size, false))
        sw_ride_post_about(group, rank, SW_RIDE_REFUSED, id);
}

static void take_frame(sw_group_t *group, int rank, sw_ride_step_t step, uint64_t id)
{
    if (step == SW_RIDE_PRODUCED) {
        on_produced(group, rank, id);
        return;
    }
    sw_parcel_t *parcel = sw_parcel_find(sw_pair_find(group, rank), id, step >= SW_RIDE_PLACED);
    if (!parcel)
        return;
    parcel->hurried |= step == SW_RIDE_HURRY;
    parcel->ready_there |= step == SW_RIDE_PLACED;
    parcel->wanted |= step == SW_RIDE_WANTED;
    parcel->starved_since = sw_now();
    /* With no room on either way, it may as well wait for its receive, and ride then. */
    parcel->unwanted |=
        step == SW_RIDE_RELEASED || step == SW_RIDE_REFUSED ||
        (step == SW_RIDE_NO_ROOM && !sw_request_has(parcel->request, SW_NEEDS_RECEIVE));
}

/* A sender may be done joining before we know who the members are. */
typedef struct early_frame {
    sw_list_t node;
    uint64_t group_key, id;
    int rank;
    sw_ride_step_t step;
} early_frame_t;

static SW_STATE sw_list_t early_frames = SW_LIST_INIT(early_frames);

bool sw_parcels_take_early_frames(void)
{
    SW_FOR_EACH (early_frame_t, frame, node, &early_frames) {
        sw_group_t *group = sw_group_find(frame->group_key);
        if (group && group->state == SW_GROUP_JOINING)
            continue;
        if (group)
            take_frame(group, frame->rank, frame->step, frame->id);
        sw_wake_waiters();
        sw_list_remove(&frame->node);
        free(frame);
    }
    return !sw_list_empty(&early_frames);
}

void sw_parcel_on_frame(sw_group_t *group, int rank, sw_ride_step_t step, uint64_t id)
{
    if (group->state != SW_GROUP_JOINING) {
        sw_parcels_take_early_frames();
        take_frame(group, rank, step, id);
        return;
    }
    early_frame_t *frame = malloc(sizeof *frame);
    if (!frame) /* its sender's idle_time runs out */
        return;
    *frame =
        (early_frame_t){.group_key = group->by_id.key[0], .id = id, .rank = rank, .step = step};
    sw_list_append(&early_frames, &frame->node);
}

/* ---- Riding ---- */

static bool board_receive(sw_parcel_t *parcel)
{
    const sw_message_t *message = find_message(parcel->pair, parcel->id);
    if (!message || !can_take(parcel->pair, message->request))
        return message && parcel->spot;
    sw_spot_free(parcel->spot);
    parcel->spot = NULL;
    borrow(parcel, message->request);
    return true;
}

bool sw_parcel_board(sw_parcel_t *parcel)
{
    if (!parcel->ready || parcel->unwanted || parcel->boarded)
        return false;
    parcel->boarded = parcel->sending ? parcel->request->failure == SW_OK : board_receive(parcel);
    parcel->unwanted = !parcel->boarded;
    return parcel->boarded;
}

void sw_parcel_unboard(sw_parcel_t *parcel)
{
    parcel->boarded = false;
    if (!parcel->sending)
        give_back(parcel);
}

char *sw_parcel_bytes(const sw_parcel_t *parcel)
{
    return parcel->spot ? sw_spot_bytes(parcel->spot) : parcel->request->data;
}

/* Its copy into pinned memory is of no use now, but reads the tensor until it ends. */
static void end_send(sw_request_t *request)
{
    if (sw_gpu_has_copied(request))
        sw_request_complete(request);
}

static void deliver_send(sw_parcel_t *parcel)
{
    static const sw_gpu_ops_t ops = {.advance = end_send};
    sw_request_t *request = parcel->request;
    add_debt(parcel, -(int64_t)(parcel->size / TCP_BYTES_PER_NS), sw_now());
    if (sw_request_has_ended(request))
        return;
    sw_gpu_transfer(request)->ops = parcel->own_ops = &ops;
    sw_send_retract(request);
    sw_gpu_mark_queued(request);
    sw_gpu_advance(request);
}

static void deliver_receive(sw_parcel_t *parcel)
{
    sw_pair_t *pair = parcel->pair;
    sw_message_t *message = find_message(pair, parcel->id);
    if (!message)
        return;
    sw_group_count_bytes(pair->group, pair->rank, SW_PATH_NCCL, parcel->size);
    sw_message_add_arrived(message, parcel->size);
    if (parcel->spot) {
        sw_spot_park(parcel->spot, message);
        parcel->spot = NULL;
        return;
    }
    sw_message_free(message, SW_FRAME_TAKEN);
    sw_request_complete(parcel->request);
}

void sw_parcel_deliver(sw_parcel_t *parcel)
{
    (parcel->sending ? deliver_send : deliver_receive)(parcel);
    free_parcel(parcel);
}
