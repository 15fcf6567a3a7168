#include "path/host/proxied.h"

#include "engine/connection.h"
#include "engine/group.h"

#include <stdlib.h>

/* ---- Sending: the job is the request's `path_state` ---- */

void sw_proxied_send(sw_request_t *request, uint64_t window)
{
    sw_proxied_end_send(request);
    sw_peer_t *peer = sw_request_peer(request);
    sw_job_t *job = request->path_state = peer->connection ? malloc(sizeof *job) : NULL;
    if (!job) {
        sw_link_cut_off(&peer->link);
        return;
    }
    *job = (sw_job_t){.size = request->layout.size,
                      .window = window,
                      .word = SW_NO_WORD,
                      .flow = sw_request_flow(request)};
    if (!request->claim.blocker)
        sw_proxied_unblock(request);
}

bool sw_proxied_unblock(sw_request_t *request)
{
    sw_job_t *job = request->path_state;
    if (job && !job->connection) {
        job->bytes = request->data;
        sw_proxy_post(job, sw_request_peer(request)->connection);
    }
    return job;
}

void sw_proxied_repoint(sw_request_t *request)
{
    if (request->path_state)
        sw_proxy_repoint(request->path_state, request->data);
}

void sw_proxied_end_send(sw_request_t *request)
{
    if (!request->path_state)
        return;
    sw_proxy_withdraw(request->path_state);
    free(request->path_state);
    request->path_state = NULL;
}

/* ---- Receiving ---- */

/* A message's `path_state`. */
typedef struct fetch {
    sw_window_t window;
    sw_message_t *message;
    void (*arrived)(sw_message_t *message);
} fetch_t;

static void on_filled(sw_result_t *result)
{
    const fetch_t *fetch = SW_CONTAINER(result, fetch_t, window.filled);
    fetch->arrived(fetch->message);
}

bool sw_proxied_fetch(sw_message_t *message, char *to, void (*arrived)(sw_message_t *message))
{
    sw_peer_t *peer = message->header.peer;
    size_t size = message->header.layout.size;
    fetch_t *fetch = message->path_state;
    if (fetch)
        sw_proxy_close_window(&fetch->window);
    else if (!sw_suits_proxy(peer, size) || !peer->connection || !peer->connection->can_receive ||
             !(fetch = message->path_state = malloc(sizeof *fetch)))
        return false;
    *fetch = (fetch_t){{.size = size, .filled.take = on_filled}, message, arrived};
    fetch->window.bytes = to;
    sw_proxy_open_window(&fetch->window, peer->connection);
    message->flow = SW_FLOW_PROXIED;
    sw_peer_post_control(peer, (sw_control_t){.type = SW_FRAME_CLEAR,
                                              .subject = message->offer.id,
                                              .detail = fetch->window.key});
    return true;
}

const char *sw_proxied_place(const sw_message_t *message)
{
    const fetch_t *fetch = message->path_state;
    return fetch ? fetch->window.bytes : NULL;
}

void sw_proxied_end_fetch(sw_message_t *message)
{
    fetch_t *fetch = message->path_state;
    if (!fetch)
        return;
    sw_proxy_close_window(&fetch->window);
    free(fetch);
    message->path_state = NULL;
}
