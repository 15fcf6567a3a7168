#include "graph/captured.h"

#include "engine/connection.h"
#include "path/staged/inbox.h"

#include <stdlib.h>
#include <string.h>

static SW_STATE sw_table_t by_id[2]; /* receives and sends, since a rank may send to itself */

sw_captured_t *sw_captured_new(const sw_message_header_t *header, bool sending)
{
    sw_captured_t *captured =
        calloc(1, sizeof *captured + (size_t)header->layout.ndim * sizeof *captured->shape);
    if (!captured)
        return NULL;
    captured->references = 1;
    captured->sending = sending;
    captured->group_key = header->group->by_id.key[0];
    captured->header = *header;
    captured->header.group = NULL;
    captured->header.layout = sw_layout_copy(&header->layout, captured->shape);
    sw_list_init(&captured->in_unanswered);
    sw_list_init(&captured->in_graph);
    sw_engine_hold_for_graph();
    return captured;
}

void sw_captured_register(sw_captured_t *captured, uint64_t id)
{
    sw_table_insert(&by_id[captured->sending], &captured->by_id, id,
                    sw_peer_id(captured->header.peer));
}

void sw_captured_take_over(sw_captured_t *captured, sw_captured_t *offered)
{
    sw_table_remove(&by_id[false], &offered->by_id);
    sw_captured_register(captured, sw_captured_id(offered));
    captured->slot = offered->slot;
    if (sw_captured_failure(offered) != SW_OK)
        sw_captured_fail(captured, offered->failure);
}

sw_captured_t *sw_captured_find(const sw_peer_t *peer, uint64_t id, bool sending)
{
    return SW_TABLE_FIND(&by_id[sending], id, sw_peer_id(peer), sw_captured_t, by_id);
}

sw_captured_t *sw_captured_hold(sw_captured_t *captured)
{
    captured->references++;
    return captured;
}

void sw_captured_put(sw_captured_t *captured)
{
    if (--captured->references > 0)
        return;
    sw_table_remove(&by_id[captured->sending], &captured->by_id);
    sw_list_remove(&captured->in_unanswered);
    if (captured->inbox)
        sw_inbox_put(captured->inbox);
    free(captured->cause);
    free(captured);
    sw_engine_release_for_graph();
}

sw_group_t *sw_captured_group(const sw_captured_t *captured)
{
    sw_group_t *group = sw_group_find(captured->group_key);
    return group && group->state != SW_GROUP_CLOSED ? group : NULL;
}

void sw_captured_post(const sw_captured_t *captured, sw_graph_step_t step, sw_control_t frame)
{
    frame.type = SW_FRAME_GRAPH;
    frame.flags = (uint8_t)step;
    frame.subject = sw_captured_id(captured);
    sw_peer_post_control(captured->header.peer, frame);
}

void sw_captured_post_end(sw_peer_t *peer, uint64_t id, bool sending, sw_status_t status)
{
    sw_control_t frame = {.type = SW_FRAME_GRAPH,
                          .flags = sending ? SW_GRAPH_SEND_ENDED : SW_GRAPH_RECEIVE_ENDED,
                          .subject = id,
                          .detail = status == SW_ERR_MISMATCH};
    sw_text_t cause = sw_error_save();
    sw_connection_fence(peer); /* the last replay still counts */
    sw_peer_post_with_body(peer, frame, cause.chars, strcspn(cause.chars, "\n"));
}

void sw_captured_fail(sw_captured_t *captured, sw_status_t status)
{
    if (captured->failure != SW_OK)
        return;
    captured->failure = status;
    captured->cause = strdup(sw_last_error());
}

sw_status_t sw_captured_failure(const sw_captured_t *captured)
{
    if (captured->failure == SW_OK)
        return SW_OK;
    return SW_FAIL(captured->failure, "%s",
                   captured->cause ? captured->cause : sw_status_text(captured->failure));
}

static void stop(void)
{
    sw_table_clear(&by_id[false]);
    sw_table_clear(&by_id[true]);
}

const sw_module_t sw_captured_module = {.stop = stop};
