#include "link/shm/shm.h"

#include "base/system.h"
#include "link/shm/acceptor.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* After the hello, packets are one byte long. */
enum { PACKET_WAKE = 'w', PACKET_FDS = 'f' };

typedef struct passed_fds {
    sw_list_t node;
    int fds[SW_PACKET_FDS];
} passed_fds_t;

_Static_assert((int)SW_LINK_MAX_FRAME <= (int)SW_RING_MAX_FRAME, "any frame fits in a ring");

static void take_fds(sw_link_t *link, int fds_out[SW_PACKET_FDS])
{
    sw_list_t *node = sw_list_pop(&sw_shm(link)->passed_fds);
    passed_fds_t *passed = node ? SW_CONTAINER(node, passed_fds_t, node) : NULL;
    for (int i = 0; i < SW_PACKET_FDS; i++)
        fds_out[i] = passed ? passed->fds[i] : -1;
    free(passed);
}

static sw_status_t watch(sw_link_t *link, int fd)
{
    return sw_poller_add(link->endpoint->poller.events, fd, EPOLLIN | EPOLLRDHUP | EPOLLET,
                         &sw_shm(link)->watch);
}

static void unwatch(const sw_link_t *link, int *fd)
{
    sw_poller_remove(link->endpoint->poller.events, fd);
}

static void close_outbound(sw_link_t *link)
{
    unwatch(link, &sw_shm(link)->out_socket);
    unwatch(link, &link->pidfd);
    if (sw_shm(link)->out.ring)
        munmap(sw_shm(link)->out.ring, sizeof(sw_ring_t));
    sw_shm(link)->out.ring = NULL;
}

static void close_link(sw_link_t *link)
{
    sw_link_end(link, SW_LINK_DIED);
    close_outbound(link);
    unwatch(link, &link->in_socket);
    if (sw_shm(link)->in.ring)
        munmap(sw_shm(link)->in.ring, sizeof(sw_ring_t));
    if (sw_shm(link)->doorbell)
        munmap(sw_shm(link)->doorbell, sizeof(sw_doorbell_t));
    sw_shm(link)->in.ring = NULL;
    sw_shm(link)->doorbell = NULL;
    sw_shm(link)->pid = 0;
    while (!sw_list_empty(&sw_shm(link)->passed_fds)) {
        int fds[SW_PACKET_FDS];
        take_fds(link, fds);
        sw_socket_close_fds(fds);
    }
}

/* ---- Opening ---- */

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* headers from before Linux 5.3 lack it */
#endif

static void check_for_exit(sw_link_t *link)
{
    struct pollfd signs[] = {{.fd = sw_shm(link)->out_socket, .events = POLLRDHUP},
                             {.fd = link->pidfd, .events = POLLIN}};
    if (poll(signs, 2, 0) > 0)
        sw_link_end(link, SW_LINK_DIED);
}

/* The pidfd sees a death even if a child of the peer holds its sockets. Before Linux 5.3, and
 * across PID namespaces, there is none, and the socket alone tells. */
static sw_status_t connect_to_peer(sw_link_t *link)
{
    sw_shm(link)->out_socket = sw_socket_connect(link->address.id);
    if (sw_shm(link)->out_socket < 0) {
        if (errno != ECONNREFUSED)
            return errno == EAGAIN ? SW_PENDING : SW_FAIL_ERRNO("cannot connect");
        sw_link_end(link, SW_LINK_DIED);
        return SW_OK;
    }
    pid_t pid = sw_socket_peer(sw_shm(link)->out_socket);
    sw_shm(link)->pid = SW_MAX(pid, 0);
    if (pid < 0)
        sw_link_end(link, "runs as another user");
    if (pid > 0 && (link->pidfd = sw_fd_own((int)syscall(SYS_pidfd_open, pid, 0))) < 0) {
        if (errno == EMFILE || errno == ENFILE)
            return SW_FAIL_ERRNO("cannot connect");
        if (errno == ESRCH)
            sw_link_end(link, SW_LINK_DIED);
    }
    check_for_exit(link);
    return SW_OK;
}

static void probe(sw_link_t *link)
{
    if (link->end || link->dialled)
        return;
    connect_to_peer(link);
    close_outbound(link);
}

static sw_status_t send_hello(sw_link_t *link, int ring_fd)
{
    const sw_endpoint_t *endpoint = link->endpoint;
    SW_TRY(sw_shared_map(ring_fd, sizeof(sw_ring_t), (void **)&sw_shm(link)->out.ring));
    SW_TRY(connect_to_peer(link));
    if (link->end)
        return SW_OK;
    SW_TRY(watch(link, sw_shm(link)->out_socket));
    if (link->pidfd >= 0)
        SW_TRY(watch(link, link->pidfd));
    sw_hello_t hello = {{link->address.key[0], link->address.key[1]}, endpoint->contact.address};
    int fds[SW_PACKET_FDS] = {ring_fd, endpoint->doorbell_fd};
    if (sw_socket_send(sw_shm(link)->out_socket, &hello, sizeof hello, fds) < 0)
        return errno == EPIPE || errno == ECONNRESET ? SW_PENDING : SW_FAIL_ERRNO("cannot connect");
    return SW_OK;
}

static sw_status_t dial(sw_link_t *link)
{
    if (link->dialled || link->end)
        return SW_OK;
    int ring_fd;
    SW_TRY(sw_shared_create("stagewire-ring", sizeof(sw_ring_t), &ring_fd));
    sw_status_t status = send_hello(link, ring_fd);
    sw_fd_close(&ring_fd);
    if (status != SW_OK)
        close_outbound(link);
    link->dialled = status == SW_OK;
    return status;
}

static void wake_progress_thread(sw_link_t *link)
{
    /* A full socket already holds wake-ups, so a failure does not matter. */
    sw_socket_send(sw_shm(link)->out_socket, &(char){PACKET_WAKE}, 1, NULL);
}

/* ---- The socket ---- */

/* False if a packet is left, for lack of room for its descriptors. */
static bool read_packets(sw_link_t *link)
{
    while (link->in_socket >= 0) {
        char kind;
        passed_fds_t arrived, *passed;
        ssize_t size = sw_socket_receive(link->in_socket, &kind, 1, arrived.fds);
        if (size <= 0) {
            if (size == 0 || (errno != EAGAIN && errno != EMFILE))
                sw_link_end(link, SW_LINK_DIED);
            return size == 0 || errno != EMFILE;
        }
        if (kind == PACKET_FDS && (passed = malloc(sizeof *passed))) {
            *passed = arrived;
            sw_list_append(&sw_shm(link)->passed_fds, &passed->node);
            continue;
        }
        if (kind == PACKET_FDS)
            sw_link_cut_off(link);
        sw_socket_close_fds(arrived.fds);
    }
    return true;
}

static bool on_event(sw_watch_t *watch)
{
    sw_link_t *link = &SW_CONTAINER(watch, sw_shm_t, watch)->link;
    read_packets(link);
    check_for_exit(link);
    return false;
}

static void init_link(sw_link_t *link)
{
    sw_shm(link)->out_socket = -1;
    sw_shm(link)->watch.ready = on_event;
    sw_list_init(&sw_shm(link)->passed_fds);
}

static sw_status_t send_fds(sw_link_t *link, const int fds[SW_PACKET_FDS])
{
    if (!sw_shm(link)->out.ring ||
        sw_socket_send(sw_shm(link)->out_socket, &(char){PACKET_FDS}, 1, fds) < 0)
        return SW_PENDING;
    return SW_OK;
}

static sw_status_t fetch_fds(sw_link_t *link)
{
    return read_packets(link) || !sw_list_empty(&sw_shm(link)->passed_fds)
               ? SW_OK
               : SW_FAIL_ERRNO("cannot take a peer's staging memory");
}

/* ---- Frames ---- */

static bool needs_waking(const sw_link_t *link, uint32_t state, bool urgent)
{
    sw_attention_t attention = sw_doorbell_attention(state);
    return attention != SW_POLLING && (attention != SW_WAKE_FOR_URGENT || urgent) &&
           state != sw_shm(link)->woken_in_state;
}

void sw_shm_notify(sw_link_t *link, bool urgent)
{
    if (!sw_shm(link)->doorbell || !sw_shm(link)->out.ring)
        return;
    /* Pairs with sw_doorbell_set(): either we see that the peer sleeps, or it sees our frame. */
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t state = atomic_load_explicit(&sw_shm(link)->doorbell->state, memory_order_relaxed);
    if (!needs_waking(link, state, urgent))
        return;
    /* If the peer's caller is about to start its wait, waking its progress thread would only take a
     * core from one of us. */
    if (sw_doorbell_await_look(sw_shm(link)->doorbell, link->endpoint->doorbell, state))
        return;
    sw_shm(link)->woken_in_state = state;
    if (sw_doorbell_attention(state) == SW_CALLER_ASLEEP)
        sw_futex_ring(&sw_shm(link)->doorbell->rings);
    else
        wake_progress_thread(link);
}

void *sw_shm_reserve(sw_link_t *link, size_t size)
{
    return sw_shm(link)->out.ring && !link->end ? sw_ring_reserve(&sw_shm(link)->out, size) : NULL;
}

static bool write_frame(sw_link_t *link, const sw_frame_t *frame)
{
    sw_ring_writer_t *out = &sw_shm(link)->out;
    size_t size = frame->head_size + frame->payload_size;
    char *place = sw_shm_reserve(link, size);
    if (place) {
        memcpy(place, frame->head, frame->head_size);
        sw_ring_fill(out, place + frame->head_size, frame->payload, frame->payload_size);
        sw_ring_commit(out, size);
    }
    bool urgent = !place || frame->flags & SW_LINK_URGENT;
    if (urgent && out->ring)
        sw_ring_mark_urgent(out);
    sw_shm_notify(link, urgent);
    return place;
}

static bool may_have_room(const sw_link_t *link)
{
    return sw_shm(link)->out.ring && sw_ring_drained_some(&sw_shm(link)->out);
}

static bool has_frame(const sw_link_t *link, bool urgent_only)
{
    if (!sw_shm(link)->in.ring || link->paused)
        return false;
    return urgent_only ? sw_ring_has_urgent_frame(&sw_shm(link)->in)
                       : sw_ring_has_frame(&sw_shm(link)->in);
}

static const void *peek(sw_link_t *link, size_t *size_out)
{
    return sw_shm(link)->in.ring && !link->paused ? sw_ring_peek(&sw_shm(link)->in, size_out)
                                                  : NULL;
}

void sw_shm_release(sw_link_t *link, size_t size)
{
    if (sw_ring_release(&sw_shm(link)->in, size))
        sw_shm_notify(link, true);
}

/* ---- Looking into the peer ---- */

static bool peer_is_stopped(const sw_link_t *link)
{
    sw_text_t path = sw_text_of("/proc/%d/status", sw_shm(link)->pid);
    return strcasestr(sw_read_text(path.chars).chars, "\nState:\tT") != NULL;
}

static bool may_read(const sw_link_t *link)
{
    return sw_shm(link)->pid > 0 && !sw_shm(link)->reads_refused;
}

static bool read_memory(sw_link_t *link, const sw_remote_buffer_t *buffer, uint64_t guard,
                        size_t offset, void *to, size_t size)
{
    if (!may_read(link))
        return false;
    /* The guard is read after the data. If it still holds, the sender had not let go of the buffer,
     * and the pid had not passed to another process. */
    uint64_t found = ~guard;
    struct iovec local[] = {{to, size}, {&found, sizeof found}};
    struct iovec remote[] = {{(void *)(buffer->address + offset), size},
                             {(void *)buffer->guard_address, sizeof found}};
    ssize_t copied = process_vm_readv(sw_shm(link)->pid, local, 2, remote, 2, 0);
    if (copied < 0 && errno != EFAULT && errno != ENOMEM)
        sw_shm(link)->reads_refused = true; /* Yama or seccomp: do not ask again */
    return copied == (ssize_t)(size + sizeof found) && found == guard;
}

/* The ring makes two copies, but on two cores at once and without the kernel's page pinning, so it
 * is faster while the sender waits inside the library. The single copy leaves a busy sender alone.
 */
static bool should_read(const sw_link_t *link, bool forced)
{
    return may_read(link) &&
           (forced || link->address.id == link->endpoint->contact.address.id ||
            !sw_shm(link)->doorbell ||
            !sw_doorbell_await_caller(sw_shm(link)->doorbell, link->endpoint->doorbell));
}

static void describe(sw_link_t *link, sw_text_t *text)
{
    sw_text_append(text, "shared memory");
    if (link->endpoint->settings->single_copy == SW_CHOICE_OFF) {
        sw_text_append(text, ", without the single copy, because STAGEWIRE_SINGLE_COPY is 0");
    } else if (sw_shm(link)->in.ring) {
        /* The kernel checks permission before it looks at the address. */
        read_memory(link, &(sw_remote_buffer_t){0}, 0, 0, &(char){0}, 1);
        if (!may_read(link))
            sw_text_append(text, ", without the single copy, because this process may not read "
                                 "that one's memory (Yama, seccomp or a PID namespace)");
    }
}

/* ---- The transport ---- */

void sw_shm_admit(const sw_endpoint_t *endpoint, const sw_address_t *sender, int socket,
                  const int fds[SW_PACKET_FDS])
{
    sw_link_t *link = endpoint->link_to(&sw_shm_transport, sender);
    if (!link) {
        sw_fd_close(&socket);
        return;
    }
    link->in_socket = socket;
    sw_shm(link)->pid = sw_socket_peer(socket);
    if (sw_shared_map(fds[0], sizeof(sw_ring_t), (void **)&sw_shm(link)->in.ring) != SW_OK ||
        sw_shared_map(fds[1], sizeof(sw_doorbell_t), (void **)&sw_shm(link)->doorbell) != SW_OK ||
        watch(link, socket) != SW_OK)
        sw_link_cut_off(link);
    /* Frames that we wrote before we had the doorbell woke nobody. */
    if (sw_shm(link)->out.ring)
        wake_progress_thread(link);
    link->endpoint->accepted(link);
}

static const char *why_not(const sw_host_t *a, const sw_host_t *b)
{
    if (a->boot != b->boot)
        return "it is on another host";
    if (!sw_host_shares_loopback(a, b))
        return "it is in another network namespace";
    return a->user != b->user ? "it runs as another user" : NULL;
}

const sw_transport_t sw_shm_transport = {
    .name = "shm",
    .link_size = sizeof(sw_shm_t),
    .descriptors = 3 + SW_PACKET_FDS, /* two sockets and a pidfd, and those in the peer's hello */
    .piece_size = 64 << 10,
    .frames_after_end = SW_RING_CAPACITY / SW_CACHE_LINE,
    .inline_path = SW_PATH_INLINE,
    .piece_path = SW_PATH_RING,
    .open = sw_shm_open,
    .close = sw_shm_close,
    .why_not = why_not,
    .accept = sw_shm_accept,
    .init_link = init_link,
    .close_link = close_link,
    .dial = dial,
    .write = write_frame,
    .may_have_room = may_have_room,
    .has_frame = has_frame,
    .peek = peek,
    .release = sw_shm_release,
    .describe = describe,
    .probe = probe,
    .peer_is_stopped = peer_is_stopped,
    .send_fds = send_fds,
    .fetch_fds = fetch_fds,
    .take_fds = take_fds,
    .should_read = should_read,
    .read = read_memory,
};
