#include "link/link.h"

#include "base/clock.h"
#include "base/system.h"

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

typedef struct parcel {
    sw_list_t node;
    int fds[SW_PACKET_FDS];
} parcel_t;

_Static_assert((int)SW_LINK_MAX_FRAME <= (int)SW_RING_MAX_FRAME, "any frame fits in a ring");

void sw_shm_init(sw_link_t *link, sw_endpoint_t *endpoint, const sw_address_t *address)
{
    *link =
        (sw_link_t){.ops = &sw_shm_ops,
                    .address = *address,
                    .shm = {.endpoint = endpoint, .out_socket = -1, .in_socket = -1, .pidfd = -1}};
    sw_list_init(&link->shm.parcels);
}

static void close_outbound(sw_link_t *link)
{
    sw_endpoint_unwatch(link->shm.endpoint, &link->shm.out_socket);
    sw_endpoint_unwatch(link->shm.endpoint, &link->shm.pidfd);
    if (link->shm.out.ring)
        munmap(link->shm.out.ring, sizeof(sw_ring_t));
    link->shm.out.ring = NULL;
}

static void close_link(sw_link_t *link)
{
    sw_link_end(link, SW_LINK_DIED);
    close_outbound(link);
    sw_endpoint_unwatch(link->shm.endpoint, &link->shm.in_socket);
    if (link->shm.in.ring)
        munmap(link->shm.in.ring, sizeof(sw_ring_t));
    if (link->shm.doorbell)
        munmap(link->shm.doorbell, sizeof(sw_doorbell_t));
    link->shm.in.ring = NULL;
    link->shm.doorbell = NULL;
    link->shm.pid = 0;
    while (!sw_list_empty(&link->shm.parcels)) {
        int fds[SW_PACKET_FDS];
        sw_shm_take_fds(link, fds);
        sw_socket_close_fds(fds);
    }
}

/* ---- Opening ---- */

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* headers from before Linux 5.3 lack it */
#endif

static void look_for_exit(sw_link_t *link)
{
    struct pollfd signs[] = {{.fd = link->shm.out_socket, .events = POLLRDHUP},
                             {.fd = link->shm.pidfd, .events = POLLIN}};
    if (poll(signs, 2, 0) > 0)
        sw_link_end(link, SW_LINK_DIED);
}

/* The pidfd sees a death even if a child of the peer holds its sockets. Before Linux 5.3, and
 * across PID namespaces, there is none, and the socket alone tells. */
static sw_status_t connect_to_peer(sw_link_t *link)
{
    link->shm.out_socket = sw_socket_connect(link->address.id);
    if (link->shm.out_socket < 0) {
        if (errno != ECONNREFUSED)
            return errno == EAGAIN ? SW_PENDING : SW_FAIL_ERRNO("cannot connect");
        sw_link_end(link, SW_LINK_DIED);
        return SW_OK;
    }
    pid_t pid = sw_socket_peer(link->shm.out_socket);
    link->shm.pid = SW_MAX(pid, 0);
    if (pid < 0)
        sw_link_end(link, "runs as another user");
    if (pid > 0 && (link->shm.pidfd = sw_fd_own((int)syscall(SYS_pidfd_open, pid, 0))) < 0) {
        if (errno == EMFILE || errno == ENFILE)
            return SW_FAIL_ERRNO("cannot connect");
        if (errno == ESRCH)
            sw_link_end(link, SW_LINK_DIED);
    }
    look_for_exit(link);
    return SW_OK;
}

void sw_shm_probe(sw_link_t *link)
{
    if (link->end || link->dialled)
        return;
    connect_to_peer(link);
    close_outbound(link);
}

static sw_status_t say_hello(sw_link_t *link, int ring_fd)
{
    sw_endpoint_t *endpoint = link->shm.endpoint;
    SW_TRY(sw_shared_map(ring_fd, sizeof(sw_ring_t), (void **)&link->shm.out.ring));
    SW_TRY(connect_to_peer(link));
    if (link->end)
        return SW_OK;
    SW_TRY(sw_endpoint_watch(endpoint, link->shm.out_socket, link));
    if (link->shm.pidfd >= 0)
        SW_TRY(sw_endpoint_watch(endpoint, link->shm.pidfd, link));
    sw_hello_t hello = {{link->address.key[0], link->address.key[1]}, endpoint->address};
    int fds[SW_PACKET_FDS] = {ring_fd, endpoint->doorbell_fd};
    if (sw_socket_send(link->shm.out_socket, &hello, sizeof hello, fds) < 0)
        return errno == EPIPE || errno == ECONNRESET ? SW_PENDING : SW_FAIL_ERRNO("cannot connect");
    return SW_OK;
}

static sw_status_t dial(sw_link_t *link)
{
    if (link->dialled || link->end)
        return SW_OK;
    int ring_fd;
    SW_TRY(sw_shared_create("stagewire-ring", sizeof(sw_ring_t), &ring_fd));
    sw_status_t status = say_hello(link, ring_fd);
    sw_fd_close(&ring_fd);
    if (status != SW_OK)
        close_outbound(link);
    link->dialled = status == SW_OK;
    return status;
}

static void wake_progress_thread(sw_link_t *link)
{
    /* If the socket is full, the thread has wake-ups enough. */
    sw_socket_send(link->shm.out_socket, &(char){PACKET_WAKE}, 1, NULL);
}

void sw_shm_admit(sw_link_t *link, int socket, const int fds[SW_PACKET_FDS])
{
    if (link->shm.in_socket >= 0) {
        sw_fd_close(&socket);
        return;
    }
    link->shm.in_socket = socket;
    link->shm.pid = sw_socket_peer(socket);
    if (sw_shared_map(fds[0], sizeof(sw_ring_t), (void **)&link->shm.in.ring) != SW_OK ||
        sw_shared_map(fds[1], sizeof(sw_doorbell_t), (void **)&link->shm.doorbell) != SW_OK ||
        sw_endpoint_watch(link->shm.endpoint, socket, link) != SW_OK)
        sw_link_cut_off(link);
    /* Frames that we wrote before we had the doorbell woke nobody. */
    if (link->shm.out.ring)
        wake_progress_thread(link);
}

/* ---- The socket ---- */

/* False if a packet is left, for lack of room for its descriptors. */
static bool read_packets(sw_link_t *link)
{
    while (link->shm.in_socket >= 0) {
        char kind;
        parcel_t arrived, *parcel;
        ssize_t size = sw_socket_receive(link->shm.in_socket, &kind, 1, arrived.fds);
        if (size <= 0) {
            if (size == 0 || (errno != EAGAIN && errno != EMFILE))
                sw_link_end(link, SW_LINK_DIED);
            return size == 0 || errno != EMFILE;
        }
        if (kind == PACKET_FDS && (parcel = malloc(sizeof *parcel))) {
            *parcel = arrived;
            sw_list_append(&link->shm.parcels, &parcel->node);
            continue;
        }
        if (kind == PACKET_FDS)
            sw_link_cut_off(link);
        sw_socket_close_fds(arrived.fds);
    }
    return true;
}

void sw_shm_on_event(sw_link_t *link)
{
    read_packets(link);
    look_for_exit(link);
}

sw_status_t sw_shm_send_fds(sw_link_t *link, const int fds[SW_PACKET_FDS])
{
    if (!link->shm.out.ring ||
        sw_socket_send(link->shm.out_socket, &(char){PACKET_FDS}, 1, fds) < 0)
        return SW_PENDING;
    return SW_OK;
}

sw_status_t sw_shm_fetch_fds(sw_link_t *link)
{
    return read_packets(link) || !sw_list_empty(&link->shm.parcels)
               ? SW_OK
               : SW_FAIL_ERRNO("cannot take a peer's staging memory");
}

void sw_shm_take_fds(sw_link_t *link, int fds_out[SW_PACKET_FDS])
{
    sw_list_t *node = sw_list_pop(&link->shm.parcels);
    parcel_t *parcel = node ? SW_CONTAINER(node, parcel_t, node) : NULL;
    for (int i = 0; i < SW_PACKET_FDS; i++)
        fds_out[i] = parcel ? parcel->fds[i] : -1;
    free(parcel);
}

/* ---- Frames ---- */

static uint32_t await_caller(const sw_link_t *link)
{
    return sw_doorbell_await_caller(link->shm.doorbell, link->shm.endpoint->doorbell);
}

static bool needs_waking(const sw_link_t *link, uint32_t state, bool urgent)
{
    sw_attention_t attention = sw_doorbell_attention(state);
    return attention != SW_POLLING && (attention != SW_WAKE_FOR_URGENT || urgent) &&
           state != link->shm.woken_in_state;
}

void sw_shm_notify(sw_link_t *link, bool urgent)
{
    if (!link->shm.doorbell || !link->shm.out.ring)
        return;
    /* Pairs with sw_doorbell_set(): either we see that the peer sleeps, or it sees our frame. */
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t state = atomic_load_explicit(&link->shm.doorbell->state, memory_order_relaxed);
    if (!needs_waking(link, state, urgent))
        return;
    /* A thread that is woken just as its caller starts to wait only takes a core from one of us. */
    state = await_caller(link);
    if (!needs_waking(link, state, urgent))
        return;
    link->shm.woken_in_state = state;
    if (sw_doorbell_attention(state) == SW_CALLER_ASLEEP)
        sw_doorbell_ring(link->shm.doorbell);
    else
        wake_progress_thread(link);
}

void *sw_shm_reserve(sw_link_t *link, size_t size)
{
    return link->shm.out.ring && !link->end ? sw_ring_reserve(&link->shm.out, size) : NULL;
}

static bool write_frame(sw_link_t *link, const sw_frame_t *frame)
{
    sw_ring_writer_t *out = &link->shm.out;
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
    return link->shm.out.ring && sw_ring_drained_some(&link->shm.out);
}

static bool has_frame(const sw_link_t *link, bool urgent_only)
{
    if (!link->shm.in.ring || link->paused)
        return false;
    return urgent_only ? sw_ring_has_urgent_frame(&link->shm.in) : sw_ring_has_frame(&link->shm.in);
}

static const void *peek(sw_link_t *link, size_t *size_out)
{
    return link->shm.in.ring && !link->paused ? sw_ring_peek(&link->shm.in, size_out) : NULL;
}

static void release(sw_link_t *link, size_t size)
{
    if (sw_ring_release(&link->shm.in, size))
        sw_shm_notify(link, true);
}

const sw_link_ops_t sw_shm_ops = {.dial = dial,
                                  .close = close_link,
                                  .write = write_frame,
                                  .may_have_room = may_have_room,
                                  .has_frame = has_frame,
                                  .peek = peek,
                                  .release = release};

/* ---- Looking into the peer ---- */

bool sw_shm_peer_is_waiting(const sw_link_t *link)
{
    return link->shm.doorbell && sw_doorbell_has_caller(await_caller(link));
}

bool sw_shm_peer_is_stopped(const sw_link_t *link)
{
    sw_text_t path = {""};
    sw_text_append(&path, "/proc/%d/status", link->shm.pid);
    return strcasestr(sw_read_text(path.chars).chars, "\nState:\tT") != NULL;
}

bool sw_shm_may_read(const sw_link_t *link)
{
    return !sw_link_is_tcp(link) && link->shm.pid > 0 && !link->shm.reads_refused;
}

bool sw_shm_read(sw_link_t *link, const sw_loan_t *loan, uint64_t guard, size_t offset, void *to,
                 size_t size)
{
    if (!sw_shm_may_read(link))
        return false;
    /* The guard is read after the data. If it still holds, the sender had not let go of the buffer,
     * and the pid had not passed to another process. */
    uint64_t found = ~guard;
    struct iovec local[] = {{to, size}, {&found, sizeof found}};
    struct iovec remote[] = {{(void *)(loan->address + offset), size},
                             {(void *)loan->guard_address, sizeof found}};
    ssize_t copied = process_vm_readv(link->shm.pid, local, 2, remote, 2, 0);
    if (copied < 0 && errno != EFAULT && errno != ENOMEM)
        link->shm.reads_refused = true; /* Yama or seccomp: do not ask again */
    return copied == (ssize_t)(size + sizeof found) && found == guard;
}

bool sw_shm_try_reading(sw_link_t *link)
{
    char byte; /* permission is checked before the address */
    sw_shm_read(link, &(sw_loan_t){0}, 0, 0, &byte, 1);
    return sw_shm_may_read(link);
}
