#include "graph/relay.h"

#include "path/staged/staging.h"
#include "transfer/post.h"

/* A stack. A transfer is in it at most once, since its next replay needs the host to have acted. */
static SW_STATE sw_captured_t *_Atomic signalled;

static bool is_relayed(const sw_captured_t *captured)
{
    return captured->arena && sw_staging_is_mirrored(captured->header.peer);
}

/* On a thread of the driver's, while the stream waits. */
static void signal_host(void *argument)
{
    sw_captured_t *captured = argument;
    sw_captured_t *top = signalled;
    do
        captured->next_signalled = top;
    while (!atomic_compare_exchange_weak(&signalled, &top, captured));
    sw_futex_ring(&sw_graph_futex);
}

sw_status_t sw_relay_capture(sw_captured_t *captured, void *stream)
{
    return is_relayed(captured) ? SW_CU(cuLaunchHostFunc, stream, signal_host, captured) : SW_OK;
}

bool sw_relay_is_wanted(void)
{
    return signalled != NULL;
}

static void end_move(sw_captured_t *captured, sw_status_t outcome)
{
    if (outcome != SW_OK)
        sw_captured_fail(captured, outcome);
    else if (!captured->sending)
        *sw_captured_state(captured) = captured->slot.sequence;
    captured->receiving_bytes = false;
    if (captured->sending)
        captured->graph->holds--;
    sw_captured_put(captured);
}

static void on_moved(sw_request_t *request, sw_status_t outcome, void *captured)
{
    (void)request;
    sw_engine_lock();
    end_move(captured, outcome);
    sw_engine_leave(SW_OK);
}

static sw_status_t post_move(sw_captured_t *captured, sw_group_t *group, int64_t tag)
{
    sw_tensor_t bytes = {.data = sw_arena_bytes(captured->arena, &captured->slot),
                         .shape = (int64_t[]){(int64_t)captured->slot.size},
                         .ndim = 1};
    sw_request_t *request;
    SW_TRY(sw_transfer_new(captured->sending ? SW_SEND : SW_RECEIVE, group, &bytes,
                           (sw_route_t){captured->header.source, SW_CHANNEL_PART, tag}, &request));
    sw_status_t status = sw_transfer_post(request);
    if (status == SW_OK)
        sw_request_set_callback(request, on_moved, captured);
    sw_request_release(request);
    return status;
}

/* Send the slot's bytes, or receive them. */
static void move(sw_captured_t *captured, sw_group_t *group, int64_t tag)
{
    sw_captured_hold(captured);
    if (captured->sending)
        captured->graph->holds++;
    captured->receiving_bytes = !captured->sending;
    sw_status_t status = post_move(captured, group, tag);
    if (status != SW_OK)
        end_move(captured, status);
}

static void serve(sw_captured_t *captured)
{
    sw_group_t *group = sw_captured_group(captured);
    if (!captured->sending) {
        sw_captured_post(captured, SW_GRAPH_FREED, (sw_control_t){0});
    } else if (group && group->state == SW_GROUP_OPEN) {
        int64_t tag = atomic_fetch_add(&group->parts_sent, 1);
        sw_captured_post(captured, SW_GRAPH_FILLED, (sw_control_t){.count = (uint64_t)tag});
        move(captured, group, tag);
    }
}

void sw_relay_serve(void)
{
    sw_captured_t *oldest = NULL;
    for (sw_captured_t *next, *each = atomic_exchange(&signalled, NULL); each; each = next) {
        next = each->next_signalled;
        each->next_signalled = oldest;
        oldest = each;
    }
    for (sw_captured_t *next, *each = oldest; each; each = next) {
        next = each->next_signalled;
        serve(each);
    }
}

bool sw_relay_on_filled(sw_captured_t *captured, int64_t tag)
{
    if (!is_relayed(captured) || captured->receiving_bytes)
        return false;
    sw_group_t *group = sw_captured_group(captured);
    if (group)
        move(captured, group, tag);
    return true;
}

bool sw_relay_on_freed(sw_captured_t *captured)
{
    if (is_relayed(captured))
        *sw_captured_state(captured) = 0;
    return sw_staging_is_mirrored(captured->header.peer);
}
