#include "engine/nccl_lane.h"

#include "engine/cuda.h"
#include "engine/describe.h"
#include "engine/liveness.h"
#include "engine/loss.h"
#include "engine/peer.h"
#include "engine/wait.h"

#include <stdlib.h>
#include <string.h>

/* The flags of a LANE frame. Its `count` is the tag, and its `detail` the channel and direction,
 * below the lane's failure. */
typedef enum lane_news {
    ASKED, /* my caller has come; from the sender, NCCL's id follows */
    READY,
    DECLINED, /* why follows */
    ABORTED,  /* why follows */
} lane_news_t;

enum { FAILURE_SHIFT = 16 };

/* ---- Finding lanes ---- */

static uint64_t direction_of(sw_channel_t channel, bool sending)
{
    return (uint64_t)channel << 1 | sending;
}

static uint64_t key_of(sw_route_t route, bool sending)
{
    return (uint64_t)route.rank << 8 | direction_of(route.channel, sending);
}

static sw_nccl_lane_t *find_lane(sw_group_t *group, sw_route_t route, bool sending)
{
    sw_entry_t *entry =
        sw_table_find(&group->nccl_lanes, (uint64_t)route.tag, key_of(route, sending));
    return entry ? SW_CONTAINER(entry, sw_nccl_lane_t, by_key) : NULL;
}

static sw_nccl_lane_t *get_lane(sw_group_t *group, sw_route_t route, bool sending)
{
    sw_nccl_lane_t *lane = find_lane(group, route, sending);
    if (lane || !(lane = malloc(sizeof *lane)))
        return lane;
    *lane = (sw_nccl_lane_t){.group = group, .route = route, .sending = sending};
    sw_list_init(&lane->transfers);
    sw_list_append(&sw_engine.nccl_lanes, &lane->in_engine);
    sw_table_insert(&group->nccl_lanes, &lane->by_key, (uint64_t)route.tag, key_of(route, sending));
    return lane;
}

sw_nccl_lane_t *sw_nccl_lane_of(const sw_heading_t *heading)
{
    return find_lane(heading->group, (sw_route_t){heading->source, heading->channel, heading->tag},
                     false);
}

static bool has_a_lane(sw_channel_t channel, int64_t tag)
{
    return channel == SW_CHANNEL_TAGGED
               ? tag == 0
               : channel == SW_CHANNEL_FORWARD || channel == SW_CHANNEL_BACKWARD;
}

static bool is_declined(const sw_nccl_lane_t *lane)
{
    return lane->here == SW_VERDICT_DECLINED || lane->there == SW_VERDICT_DECLINED;
}

const char *sw_nccl_why_not(sw_group_t *group, int rank)
{
    if (sw_engine.why_no_nccl)
        return sw_engine.why_no_nccl;
    if (!group->members[rank].peer->has_nccl)
        return "the other rank cannot load NCCL, or has STAGEWIRE_NCCL=0";
    for (int sending = 0; sending < 2; sending++) {
        const sw_nccl_lane_t *lane = find_lane(group, (sw_route_t){.rank = rank}, sending);
        if (lane && is_declined(lane))
            return lane->cause;
    }
    return NULL;
}

/* ---- What the two ends tell each other ---- */

static void tell(const sw_nccl_lane_t *lane, lane_news_t news, const void *body, size_t size)
{
    sw_control_t frame = {.type = SW_FRAME_LANE,
                          .flags = (uint8_t)news,
                          .count = (uint64_t)lane->route.tag,
                          .detail = direction_of(lane->route.channel, !lane->sending) |
                                    (uint64_t)lane->failure << FAILURE_SHIFT};
    sw_group_tell_more(lane->group, lane->route.rank, frame, body, size);
}

/* Without the report that may follow its first line. */
static void keep_cause(sw_nccl_lane_t *lane)
{
    const char *error = sw_last_error();
    if (!lane->cause[0])
        memcpy(lane->cause, error, SW_MIN(strcspn(error, "\n"), sizeof lane->cause - 1));
}

void sw_nccl_break(sw_nccl_lane_t *lane, sw_status_t status)
{
    if (lane->failure == SW_OK)
        lane->failure = status;
    keep_cause(lane);
    sw_cuda_poll_soon();
}

sw_status_t sw_nccl_failure(const sw_nccl_lane_t *lane)
{
    bool its_own = lane->failure == SW_ERR_MISMATCH || lane->failure == SW_ERR_CUDA;
    return SW_FAIL(lane->failure, "%s%s", its_own ? "its NCCL lane has failed: " : "", lane->cause);
}

void sw_nccl_give_up(sw_nccl_lane_t *lane, sw_status_t status)
{
    lane->hopeless = true;
    sw_nccl_break(lane, status);
}

void sw_nccl_doom(sw_nccl_lane_t *lane, sw_comm_t **doomed)
{
    if (lane->group && !is_declined(lane))
        tell(lane, ABORTED, lane->cause, strlen(lane->cause));
    sw_comm_doom(&lane->comm, doomed);
}

/* This thread's error is the cause that the other end gave. */
static sw_status_t explain_abort(const sw_member_t *member, sw_status_t its_failure)
{
    if (its_failure != SW_ERR_CLOSED)
        return sw_loss_is_of_a_peer(its_failure) ? its_failure : SW_ERR_CUDA;
    sw_error_set("rank %d closed the group", member->job_rank);
    sw_loss_add_context(member);
    return SW_ERR_PEER_LEFT;
}

bool sw_nccl_on_frame(sw_group_t *group, const sw_control_t *frame, const void *body, size_t size)
{
    sw_route_t route = {frame->index, (sw_channel_t)(uint8_t)(frame->detail >> 1),
                        (int64_t)frame->count};
    bool sending = frame->detail & 1, with_id = frame->flags == ASKED && !sending;
    if (!has_a_lane(route.channel, route.tag) || frame->flags > ABORTED ||
        (with_id && size != sizeof(sw_nccl_id_t)))
        return false;
    sw_nccl_lane_t *lane = get_lane(group, route, sending);
    if (!lane)
        return false;
    if (with_id)
        memcpy(&lane->id, body, size);
    sw_error_set("%.*s", (int)SW_MIN(size, sizeof lane->cause), (const char *)body);
    if (frame->flags == ASKED) {
        lane->asked_there = true;
    } else if (frame->flags == ABORTED) {
        sw_status_t its_failure = (sw_status_t)(uint8_t)(frame->detail >> FAILURE_SHIFT);
        sw_nccl_give_up(lane, explain_abort(&group->members[route.rank], its_failure));
    } else if (lane->there == SW_VERDICT_NONE) {
        lane->there = frame->flags == READY ? SW_VERDICT_READY : SW_VERDICT_DECLINED;
        if (frame->flags == DECLINED)
            keep_cause(lane);
    }
    sw_engine.news = true;
    return true;
}

/* ---- Opening ---- */

static sw_status_t ask(sw_nccl_lane_t *lane)
{
    lane->asked_here = true;
    if (lane->sending)
        SW_TRY(SW_NCCL(ncclGetUniqueId, &lane->id));
    tell(lane, ASKED, &lane->id, lane->sending ? sizeof lane->id : 0);
    return SW_OK;
}

/* Both ends are known to be here before NCCL is, so a wait for an absent rank stays ours to
 * explain. */
static sw_status_t open_communicator(sw_nccl_lane_t *lane)
{
    if (!lane->asked_here)
        SW_TRY(ask(lane));
    if (!lane->asked_there)
        return SW_PENDING;
    if (!lane->comm.handle)
        SW_TRY(sw_comm_open(&lane->comm, &lane->id,
                            lane->sending ? SW_COMM_SENDER : SW_COMM_RECEIVER));
    sw_cuda_poll_soon();
    return sw_comm_test(&lane->comm);
}

static void advance_opening(sw_nccl_lane_t *lane)
{
    if (lane->here != SW_VERDICT_NONE)
        return;
    sw_status_t status = is_declined(lane) ? SW_ERR_CUDA : open_communicator(lane);
    if (status == SW_PENDING)
        return;
    lane->here = status == SW_OK ? SW_VERDICT_READY : SW_VERDICT_DECLINED;
    if (status != SW_OK) {
        keep_cause(lane);
        sw_cuda_poll_soon(); /* which aborts a half-made communicator */
    }
    tell(lane, status == SW_OK ? READY : DECLINED, lane->cause, strlen(lane->cause));
    if (status != SW_OK && lane->sending && sw_engine.settings.nccl != SW_CHOICE_ON)
        sw_engine_log("%s sends CUDA tensors to rank %d through host memory, since NCCL failed: %s",
                      sw_group_self_text(lane->group).chars,
                      lane->group->members[lane->route.rank].job_rank, lane->cause);
}

static sw_status_t go_without(const char *cause)
{
    if (sw_engine.settings.nccl != SW_CHOICE_ON)
        return SW_OK;
    return SW_FAIL(SW_ERR_CUDA, "STAGEWIRE_NCCL is 1, but %s", cause);
}

static sw_status_t claim_gpu(sw_nccl_lane_t *lane, const sw_request_t *part)
{
    sw_gpu_t *gpu = sw_gpu_find(part->device);
    if (lane->comm.gpu && lane->comm.gpu != gpu)
        return SW_FAIL(SW_ERR_UNSUPPORTED, "its NCCL lane is on GPU %d, and the tensor on GPU %d",
                       lane->comm.gpu->ordinal, gpu->ordinal);
    lane->comm.gpu = gpu;
    if (lane->here != SW_VERDICT_NONE)
        return SW_OK;
    int entered = sw_gpu_enter(gpu);
    sw_status_t status = sw_stream_refuse_capture(part->stream);
    sw_gpu_leave(entered);
    return status;
}

static sw_status_t claim_lane(sw_nccl_lane_t *lane, const sw_request_t *part)
{
    if (sw_engine_in_callback())
        return SW_FAIL(SW_ERR_INVALID,
                       "an NCCL transfer cannot be posted from a completion callback");
    SW_TRY(sw_liveness_check_member(part->group, part->rank));
    if (lane->failure != SW_OK)
        return SW_FAIL(lane->failure, "its NCCL lane has failed: %s", lane->cause);
    SW_TRY(claim_gpu(lane, part));
    return sw_request_reach_peer(part);
}

/* SW_PENDING until it is known which way the part goes, and that way is free. */
static sw_status_t find_way(sw_request_t *part)
{
    sw_group_t *group = part->group;
    part->lane = NULL;
    if (part->memory != SW_MEMORY_CUDA || part->layout.size == 0 ||
        !has_a_lane(part->channel, part->tag))
        return SW_OK;
    if (part->rank == SW_ANY_SOURCE && group->uses_nccl)
        return SW_FAIL(SW_ERR_UNSUPPORTED,
                       "NCCL carries tag 0 between hosts, and needs to know the "
                       "source. Use another tag, or set STAGEWIRE_NCCL=0");
    if (part->rank == SW_ANY_SOURCE || !sw_peer_is_remote(group->members[part->rank].peer))
        return SW_OK;
    if (sw_engine.why_no_nccl || !group->members[part->rank].peer->has_nccl)
        return go_without(sw_nccl_why_not(group, part->rank));
    sw_nccl_lane_t *lane =
        get_lane(group, (sw_route_t){part->rank, part->channel, part->tag}, part->kind == SW_SEND);
    if (!lane)
        return SW_FAIL_MEMORY();
    /* A rank that has declined may have sent through host memory, and left. */
    if (!is_declined(lane))
        SW_TRY(claim_lane(lane, part));
    advance_opening(lane);
    if (is_declined(lane))
        return go_without(lane->cause);
    if (lane->here == SW_VERDICT_NONE || lane->there == SW_VERDICT_NONE || lane->launching ||
        sw_engine.arenas_closing)
        return SW_PENDING;
    part->lane = lane;
    return SW_OK;
}

typedef struct opening {
    sw_group_t *group;
    sw_list_t *parts;
    sw_status_t status;
} opening_t;

/* All lanes advance together: around a ring, each rank's first is another's second. */
static sw_request_t *find_unopened(void *argument)
{
    opening_t *opening = argument;
    sw_request_t *laggard = NULL;
    if ((opening->status = sw_group_usable(opening->group)) != SW_OK)
        return NULL;
    SW_LIST_EACH (node, opening->parts) {
        sw_request_t *part = SW_CONTAINER(node, sw_request_t, in_whole);
        sw_status_t status = find_way(part);
        part->opening_lane = status == SW_PENDING;
        if (part->opening_lane && sw_loss_give_up_on_stranded(part))
            status = sw_group_usable(opening->group);
        if (status > SW_PENDING) {
            opening->status =
                SW_FAIL(status, "%s could not %s: %s", sw_group_self_text(opening->group).chars,
                        sw_request_text(part).chars, sw_last_error());
            sw_loss_note_setback(status);
            return NULL;
        }
        if (part->opening_lane && !laggard)
            laggard = part;
    }
    return laggard;
}

sw_status_t sw_nccl_open(sw_group_t *group, sw_list_t *parts)
{
    opening_t opening = {.group = group, .parts = parts};
    sw_loss_carry_on(); /* a peer must not give up on us while we wait for it here */
    SW_TRY(sw_wait_for_laggards(find_unopened, &opening, group->timeout_ms));
    return opening.status;
}

/* ---- Closing ---- */

void sw_nccl_close_group(sw_group_t *group)
{
    SW_LIST_EACH (node, &sw_engine.nccl_lanes) {
        sw_nccl_lane_t *lane = SW_CONTAINER(node, sw_nccl_lane_t, in_engine);
        if (lane->group == group) {
            lane->group = NULL;
            sw_nccl_give_up(lane, group->failure == SW_OK
                                      ? SW_FAIL(SW_ERR_CLOSED, "the group was closed")
                                      : SW_FAIL(group->failure, "%s", group->failure_text.chars));
        }
    }
    sw_table_clear(&group->nccl_lanes);
}

void sw_nccl_free_lane(sw_nccl_lane_t *lane)
{
    sw_list_remove(&lane->in_engine);
    sw_comm_close(&lane->comm);
    free(lane);
}

void sw_nccl_free_all(void)
{
    /* All at once: one abort can wait for the kernels of another lane. */
    sw_comm_t *doomed = NULL;
    SW_LIST_EACH (node, &sw_engine.nccl_lanes) {
        sw_nccl_lane_t *lane = SW_CONTAINER(node, sw_nccl_lane_t, in_engine);
        if (lane->comm.handle)
            sw_nccl_doom(lane, &doomed);
    }
    sw_comm_abort(doomed);
    for (sw_list_t *node; (node = sw_list_pop(&sw_engine.nccl_lanes));)
        sw_nccl_free_lane(SW_CONTAINER(node, sw_nccl_lane_t, in_engine));
}
