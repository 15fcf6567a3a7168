#include "pipeline/stage.h"

#include "path/gpu/stream_wait.h"
#include "pipeline/agreement.h"
#include "pipeline/value_transfer.h"
#include "transfer/withdraw.h"

sw_status_t sw_stage_check_placement(const sw_group_t *group, const sw_placement_t *placement)
{
    SW_TRY(sw_placement_final_rank(placement, &(int){0}));
    if (placement->ranks != group->size)
        return SW_FAIL(SW_ERR_INVALID, "the placement has %d ranks, but the group has %d",
                       placement->ranks, group->size);
    return SW_OK;
}

static sw_status_t check_stage(const sw_stage_t *stage)
{
    const sw_group_t *group = stage->group;
    int rank;
    SW_TRY(sw_placement_rank(&stage->placement, stage->index, &rank));
    SW_TRY(sw_stage_check_placement(group, &stage->placement));
    if (rank != group->rank)
        return SW_FAIL(SW_ERR_INVALID, "stage %d is on rank %d, not on rank %d", stage->index, rank,
                       group->rank);
    return SW_OK;
}

/* A verb as it is drafted. */
typedef struct verb {
    sw_draft_t draft;
    uint64_t pipeline;
    const sw_stage_t *stage;
} verb_t;

typedef enum side { PREVIOUS = -1, NEXT = 1 } side_t;

/* False past the end of a line. A neighbour on our own rank is reached like any other. */
static bool find_route(const verb_t *verb, side_t side, sw_channel_t direction, sw_route_t *route)
{
    const sw_stage_t *stage = verb->stage;
    const sw_placement_t *placement = &stage->placement;
    int count = placement->ranks * placement->stages_per_rank, neighbour = stage->index + side,
        owner;
    if (!placement->ring && (neighbour < 0 || neighbour == count))
        return false;
    neighbour = (neighbour + count) % count;
    sw_placement_rank(placement, neighbour, &route->rank);
    if (side == NEXT)
        sw_placement_link(placement, stage->index, neighbour, &owner);
    else
        sw_placement_link(placement, neighbour, stage->index, &owner);
    route->channel = direction;
    route->tag = sw_stage_tag(verb->pipeline, owner);
    return true;
}

static sw_status_t draft_send(verb_t *verb, side_t side, sw_channel_t direction,
                              const sw_outgoing_t *outgoing)
{
    sw_route_t route;
    if (outgoing->tensor && outgoing->value)
        return SW_FAIL(SW_ERR_INVALID, "a send has both a tensor and a value");
    if (!(outgoing->tensor || outgoing->value) || !find_route(verb, side, direction, &route))
        return SW_OK;
    return outgoing->value ? sw_value_draft_send(&verb->draft, outgoing->value, route)
                           : sw_draft_add(&verb->draft, SW_SEND, outgoing->tensor, route, NULL);
}

static sw_status_t draft_receive(verb_t *verb, side_t side, sw_channel_t direction,
                                 const sw_incoming_t *incoming)
{
    sw_route_t route;
    if (incoming->tensor && incoming->placer)
        return SW_FAIL(SW_ERR_INVALID, "a receive has both a tensor and a placer");
    if (!(incoming->tensor || incoming->placer) || !find_route(verb, side, direction, &route))
        return SW_OK;
    return incoming->placer ? sw_value_draft_receive(&verb->draft, incoming->placer, route)
                            : sw_draft_add(&verb->draft, SW_RECEIVE, incoming->tensor, route, NULL);
}

static sw_status_t draft_all(verb_t *verb, const sw_transfers_t *transfers)
{
    SW_TRY(check_stage(verb->stage));
    SW_TRY(draft_send(verb, NEXT, SW_CHANNEL_FORWARD, &transfers->send_forward));
    SW_TRY(draft_send(verb, PREVIOUS, SW_CHANNEL_BACKWARD, &transfers->send_backward));
    SW_TRY(draft_receive(verb, PREVIOUS, SW_CHANNEL_FORWARD, &transfers->recv_forward));
    return draft_receive(verb, NEXT, SW_CHANNEL_BACKWARD, &transfers->recv_backward);
}

sw_status_t sw_stage_post(uint64_t pipeline, const sw_stage_t *stage,
                          const sw_transfers_t *transfers, sw_request_t **request_out)
{
    verb_t verb = {.pipeline = pipeline, .stage = stage};
    sw_draft_init(&verb.draft, stage->group);
    verb.draft.check = sw_agreement_check;
    return sw_draft_post(&verb.draft, draft_all(&verb, transfers), request_out);
}

sw_status_t sw_stage_draft_microbatch(sw_draft_t *draft, sw_group_t *group, int rank,
                                      const sw_microbatch_t *microbatch, sw_route_t *route_out)
{
    if (microbatch->link < 0 || microbatch->link >> SW_STAGE_BITS || microbatch->index < 0)
        return SW_FAIL(SW_ERR_INVALID, "there is no microbatch %d on link %d", microbatch->index,
                       microbatch->link);
    sw_draft_init(draft, group);
    draft->check = sw_agreement_check;
    draft->microbatch = microbatch->index < UINT16_MAX ? (uint16_t)(microbatch->index + 1) : 0;
    *route_out = (sw_route_t){rank, microbatch->backward ? SW_CHANNEL_BACKWARD : SW_CHANNEL_FORWARD,
                              sw_stage_tag(microbatch->pipeline, microbatch->link)};
    return SW_OK;
}

sw_status_t sw_stage_finish(const sw_stage_t *stage, sw_request_t *request)
{
    sw_status_t status = sw_request_await_stream(request, SW_OWN_STREAMS, stage->timeout_ms);
    if (status != SW_ERR_TIMEOUT && status != SW_ERR_INTERRUPTED)
        return status;
    sw_text_t error = sw_error_save();
    sw_withdraw_for_good(request, true);
    SW_EACH_PART (part, &request->compound.parts) {
        if (!sw_request_has(part, SW_GPU_ENQUEUED))
            sw_group_halt(stage->group, SW_FAIL(status, "%s", error.chars));
    }
    /* Only a placer on another thread can keep this waiting. */
    do
        sw_request_await_stream(request, SW_OWN_STREAMS, SW_FOREVER);
    while (request->compound.holds > 0);
    return SW_FAIL(status, "%s", error.chars);
}
