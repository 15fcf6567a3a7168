#include "engine/status.h"

#include "base/system.h"
#include "engine/describe.h"
#include "engine/liveness.h"
#include "engine/nccl_lane.h"
#include "engine/outbox.h"
#include "engine/peer.h"
#include "engine/wait.h"
#include "link/interface.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_WAITS_SHOWN = 16 };

sw_counters_t sw_status_count(const sw_group_t *group, int rank)
{
    const sw_member_t *member = &group->members[rank];
    sw_counters_t counters = {.messages_sent = member->messages_sent,
                              .bytes_sent = member->bytes_sent,
                              .messages_received = member->messages_received};
    for (int path = 0; path < SW_PATH_COUNT; path++)
        counters.bytes_received += member->bytes_received[path];
    SW_LIST_EACH (node, &group->transfers) {
        const sw_request_t *request = SW_CONTAINER(node, sw_request_t, in_group);
        counters.pending_sends += request->rank == rank && request->kind == SW_SEND;
        counters.pending_receives += request->rank == rank && request->kind == SW_RECEIVE;
    }
    SW_LIST_EACH (node, &group->messages) {
        const sw_message_t *message = SW_CONTAINER(node, sw_message_t, in_group);
        if (message->heading.source == rank && !message->request) {
            counters.unreceived_messages++;
            counters.unreceived_bytes += message->heading.layout.size;
        }
    }
    return counters;
}

/* ---- Paths ---- */

static void describe_cpu_path(sw_peer_t *peer, sw_text_t *text)
{
    if (sw_peer_is_remote(peer)) {
        sw_text_append(text, "TCP to %s (%s), because %s", sw_inet_text(&peer->link.tcp.inet).chars,
                       peer->host_name, peer->why_tcp);
        return;
    }
    sw_text_append(text, "shared memory");
    if (sw_engine.settings.single_copy == SW_CHOICE_OFF)
        sw_text_append(text, ", without the single copy, because STAGEWIRE_SINGLE_COPY is 0");
    else if (peer->link.shm.in.ring && !sw_shm_try_reading(&peer->link))
        sw_text_append(text, ", without the single copy, because this process may not read that "
                             "one's memory (Yama, seccomp or a PID namespace)");
}

sw_text_t sw_status_describe_link(sw_group_t *group, int rank, sw_memory_t memory)
{
    sw_peer_t *peer = group->members[rank].peer;
    sw_text_t text = {""};
    const char *why_not;
    if (memory == SW_MEMORY_CPU)
        describe_cpu_path(peer, &text);
    else if (sw_peer_is_remote(peer) && (why_not = sw_nccl_why_not(group, rank)))
        sw_text_append(&text, "pinned host memory and TCP, and not NCCL, because %s", why_not);
    else if (sw_peer_is_remote(peer))
        sw_text_append(&text,
                       "NCCL for tag 0, and otherwise pinned host memory and TCP, because %s",
                       peer->why_tcp);
    else if ((why_not = sw_outbox_why_not_ipc(peer)))
        sw_text_append(&text, "pinned host memory, and not CUDA IPC, because %s", why_not);
    else
        sw_text_append(&text, "CUDA IPC");
    return text;
}

/* ---- The snapshot ---- */

#define FIELD(key, format, ...) fprintf(out, key "=" format "%c", __VA_ARGS__, 0)
#define COUNTER(name) FIELD(#name, "%" PRIu64, counters.name)

static void write_link(FILE *out, sw_group_t *group, int rank)
{
    const sw_member_t *member = &group->members[rank];
    sw_counters_t counters = sw_status_count(group, rank);
    if (!counters.messages_sent && !counters.messages_received && !counters.pending_receives)
        return;
    FIELD("link", "%d", member->job_rank);
    FIELD("peer_process", "%016" PRIx64, sw_peer_id(member->peer));
    FIELD("path", "%s", sw_status_describe_link(group, rank, SW_MEMORY_CPU).chars);
    FIELD("departure", "%s", sw_liveness_check_member(group, rank) ? sw_last_error() : "");
    COUNTER(messages_sent);
    COUNTER(bytes_sent);
    COUNTER(messages_received);
    COUNTER(bytes_received);
    COUNTER(pending_sends);
    COUNTER(pending_receives);
    COUNTER(unreceived_messages);
    COUNTER(unreceived_bytes);
    for (int path = 0; path < SW_PATH_COUNT; path++) {
        if (member->bytes_received[path])
            FIELD("by %s", "%" PRIu64, sw_path_name((sw_path_t)path), member->bytes_received[path]);
    }
}

static void write_group(FILE *out, sw_group_t *group)
{
    FIELD("group", "%016" PRIx64, group->id);
    FIELD("name", "%s", group->name);
    FIELD("rank", "%d", group->members[group->rank].job_rank);
    FIELD("size", "%d", group->size);
    FIELD("joining", "%d", group->state == SW_GROUP_JOINING);
    for (int rank = 0; group->state != SW_GROUP_JOINING && rank < group->size; rank++) {
        if (group->members[rank].in_touch)
            write_link(out, group, rank);
    }
}

static void write_snapshot(FILE *out)
{
    int64_t now = sw_now();
    FIELD("process", "%016" PRIx64, sw_engine.endpoint.address.id);
    FIELD("version", "%s", SW_VERSION);
    FIELD("absent_ns", "%" PRId64, now - SW_MAX(sw_engine.posted_at, sw_engine.waited_at));
    int shown = 0;
    SW_LIST_EACH (node, &sw_engine.waits) {
        const sw_request_t *wait = SW_CONTAINER(node, sw_request_t, in_waits);
        if (sw_wait_is_active(wait, now) && shown++ < MOST_WAITS_SHOWN) {
            FIELD("wait", "%s", sw_request_summary(sw_wait_first_part(wait)).chars);
            FIELD("waited_ns", "%" PRId64, now - wait->waited_since);
        }
    }
    SW_LIST_EACH (node, &sw_engine.groups)
        write_group(out, SW_CONTAINER(node, sw_group_t, in_groups));
}

void sw_status_answer(int socket)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return;
    write_snapshot(out);
    int fds[SW_PACKET_FDS] = {-1, -1};
    if (fclose(out) == 0 && sw_shared_create("stagewire-status", 0, &fds[0]) == SW_OK &&
        pwrite(fds[0], text, size, 0) == (ssize_t)size)
        sw_socket_send(socket, SW_STATUS_QUERY, 1, fds);
    sw_fd_close(&fds[0]);
    free(text);
}
