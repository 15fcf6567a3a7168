#include "link/link.h"

#include "base/error.h"
#include "base/system.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static const char died[] = "died, or exited without closing the group";

/* After the hello, packets are one byte long. */
enum { PACKET_WAKE = 'w', PACKET_FDS = 'f' };

typedef struct parcel {
    sw_list_t node;
    int fds[SW_PACKET_FDS];
} parcel_t;

void sw_link_init(sw_link_t *link, sw_endpoint_t *endpoint, const sw_address_t *address)
{
    *link = (sw_link_t){
        .endpoint = endpoint, .address = *address, .out_socket = -1, .in_socket = -1, .pidfd = -1};
    sw_list_init(&link->parcels);
}

void sw_link_end(sw_link_t *link, const char *cause)
{
    if (!link->end)
        link->end = cause;
}

void sw_link_cut_off(sw_link_t *link)
{
    sw_link_end(link, "was cut off: this process ran out of memory or descriptors");
}

static void close_outbound(sw_link_t *link)
{
    sw_endpoint_unwatch(link->endpoint, &link->out_socket);
    sw_endpoint_unwatch(link->endpoint, &link->pidfd);
    if (link->out.ring)
        munmap(link->out.ring, sizeof(sw_ring_t));
    link->out.ring = NULL;
}

void sw_link_close(sw_link_t *link)
{
    sw_link_end(link, died);
    close_outbound(link);
    sw_endpoint_unwatch(link->endpoint, &link->in_socket);
    if (link->in.ring)
        munmap(link->in.ring, sizeof(sw_ring_t));
    if (link->doorbell)
        munmap(link->doorbell, sizeof(sw_doorbell_t));
    link->in.ring = NULL;
    link->doorbell = NULL;
    link->pid = 0;
    while (!sw_list_empty(&link->parcels)) {
        int fds[SW_PACKET_FDS];
        sw_link_take_fds(link, fds);
        sw_socket_close_fds(fds);
    }
}

/* ---- Opening ---- */

static void look_for_exit(sw_link_t *link)
{
    struct pollfd signs[] = {{.fd = link->out_socket, .events = POLLRDHUP},
                             {.fd = link->pidfd, .events = POLLIN}};
    if (poll(signs, 2, 0) > 0)
        sw_link_end(link, died);
}

/* The pidfd sees a death even if a child of the peer holds its sockets. Before Linux 5.3, and
 * across PID namespaces, there is none, and the socket alone tells. */
static sw_status_t connect_to_peer(sw_link_t *link)
{
    link->out_socket = sw_socket_connect(link->address.id);
    if (link->out_socket < 0) {
        if (errno != ECONNREFUSED)
            return errno == EAGAIN ? SW_PENDING : SW_FAIL_ERRNO("cannot connect");
        sw_link_end(link, died);
        return SW_OK;
    }
    pid_t pid = sw_socket_peer(link->out_socket);
    if (pid < 0)
        sw_link_end(link, "runs as another user");
    if (pid > 0 && (link->pidfd = sw_fd_own((int)syscall(SYS_pidfd_open, pid, 0))) < 0 &&
        errno == ESRCH)
        sw_link_end(link, died);
    look_for_exit(link);
    return SW_OK;
}

void sw_link_probe(sw_link_t *link)
{
    if (link->end || link->out.ring)
        return;
    connect_to_peer(link);
    close_outbound(link);
}

static sw_status_t say_hello(sw_link_t *link, int ring_fd)
{
    sw_endpoint_t *endpoint = link->endpoint;
    SW_TRY(sw_shared_map(ring_fd, sizeof(sw_ring_t), (void **)&link->out.ring));
    SW_TRY(connect_to_peer(link));
    if (link->end)
        return SW_OK;
    SW_TRY(sw_endpoint_watch(endpoint, link->out_socket, link));
    if (link->pidfd >= 0)
        SW_TRY(sw_endpoint_watch(endpoint, link->pidfd, link));
    sw_hello_t hello = {{link->address.key[0], link->address.key[1]}, endpoint->address};
    int fds[SW_PACKET_FDS] = {ring_fd, endpoint->doorbell_fd};
    if (sw_socket_send(link->out_socket, &hello, sizeof hello, fds) < 0)
        return errno == EPIPE || errno == ECONNRESET ? SW_PENDING : SW_FAIL_ERRNO("cannot connect");
    return SW_OK;
}

sw_status_t sw_link_dial(sw_link_t *link)
{
    if (link->out.ring || link->end)
        return SW_OK;
    int ring_fd;
    SW_TRY(sw_shared_create("stagewire-ring", sizeof(sw_ring_t), &ring_fd));
    sw_status_t status = say_hello(link, ring_fd);
    sw_fd_close(&ring_fd);
    if (status != SW_OK)
        close_outbound(link);
    return status;
}

static void wake_progress_thread(sw_link_t *link)
{
    /* If the socket is full, the thread has wake-ups enough. */
    sw_socket_send(link->out_socket, &(char){PACKET_WAKE}, 1, NULL);
}

void sw_link_admit(sw_link_t *link, int socket, const int fds[SW_PACKET_FDS])
{
    if (link->in_socket >= 0) {
        sw_fd_close(&socket);
        return;
    }
    link->in_socket = socket;
    link->pid = sw_socket_peer(socket);
    if (sw_shared_map(fds[0], sizeof(sw_ring_t), (void **)&link->in.ring) != SW_OK ||
        sw_shared_map(fds[1], sizeof(sw_doorbell_t), (void **)&link->doorbell) != SW_OK ||
        sw_endpoint_watch(link->endpoint, socket, link) != SW_OK)
        sw_link_cut_off(link);
    /* Frames that we wrote before we had the doorbell woke nobody. */
    if (link->out.ring)
        wake_progress_thread(link);
}

/* ---- The socket ---- */

static void read_packets(sw_link_t *link)
{
    while (link->in_socket >= 0) {
        char kind;
        parcel_t arrived, *parcel;
        ssize_t size = sw_socket_receive(link->in_socket, &kind, 1, arrived.fds);
        if (size <= 0) {
            if (size == 0 || errno != EAGAIN)
                sw_link_end(link, died);
            return;
        }
        if (kind == PACKET_FDS && (parcel = malloc(sizeof *parcel))) {
            *parcel = arrived;
            sw_list_append(&link->parcels, &parcel->node);
            continue;
        }
        if (kind == PACKET_FDS)
            sw_link_cut_off(link);
        sw_socket_close_fds(arrived.fds);
    }
}

void sw_link_service(sw_link_t *link)
{
    read_packets(link);
    look_for_exit(link);
}

sw_status_t sw_link_send_fds(sw_link_t *link, const int fds[SW_PACKET_FDS])
{
    if (!link->out.ring || sw_socket_send(link->out_socket, &(char){PACKET_FDS}, 1, fds) < 0)
        return SW_PENDING;
    return SW_OK;
}

void sw_link_take_fds(sw_link_t *link, int fds_out[SW_PACKET_FDS])
{
    read_packets(link);
    sw_list_t *node = sw_list_pop(&link->parcels);
    parcel_t *parcel = node ? SW_CONTAINER(node, parcel_t, node) : NULL;
    for (int i = 0; i < SW_PACKET_FDS; i++)
        fds_out[i] = parcel ? parcel->fds[i] : -1;
    free(parcel);
}

/* ---- Frames ---- */

static void notify(sw_link_t *link, bool urgent)
{
    if (!link->doorbell || !link->out.ring)
        return;
    /* Pairs with sw_doorbell_set(): either we see that the peer sleeps, or it sees our frame. */
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t state = atomic_load_explicit(&link->doorbell->state, memory_order_relaxed);
    sw_attention_t attention = sw_doorbell_attention(state);
    if (attention == SW_POLLING || (attention == SW_WAKE_FOR_URGENT && !urgent) ||
        state == link->woken_in_state)
        return;
    link->woken_in_state = state;
    if (attention == SW_CALLER_ASLEEP)
        sw_doorbell_ring(link->doorbell);
    else
        wake_progress_thread(link);
}

void *sw_link_reserve(sw_link_t *link, size_t size)
{
    if (!link->out.ring || link->end)
        return NULL;
    void *frame = sw_ring_reserve(&link->out, size);
    if (!frame) {
        sw_ring_mark_urgent(&link->out);
        notify(link, true);
    }
    return frame;
}

void sw_link_commit(sw_link_t *link, size_t size, bool urgent)
{
    sw_ring_commit(&link->out, size);
    if (urgent)
        sw_ring_mark_urgent(&link->out);
    notify(link, urgent);
}

bool sw_link_may_have_room(const sw_link_t *link)
{
    return link->out.ring && sw_ring_drained_some(&link->out);
}

bool sw_link_peer_is_waiting(const sw_link_t *link)
{
    return link->doorbell &&
           sw_doorbell_attention(atomic_load(&link->doorbell->state)) <= SW_CALLER_ASLEEP;
}

bool sw_link_has_frame(const sw_link_t *link, bool urgent_only)
{
    if (!link->in.ring)
        return false;
    return urgent_only ? sw_ring_has_urgent_frame(&link->in) : sw_ring_has_frame(&link->in);
}

const void *sw_link_peek(sw_link_t *link, size_t *size_out)
{
    return link->in.ring ? sw_ring_peek(&link->in, size_out) : NULL;
}

void sw_link_release(sw_link_t *link, size_t size)
{
    if (sw_ring_release(&link->in, size))
        notify(link, true);
}

/* ---- The single copy ---- */

bool sw_link_read(sw_link_t *link, const sw_loan_t *loan, uint64_t guard, size_t offset, void *to,
                  size_t size)
{
    if (link->pid <= 0)
        return false;
    /* The guard is read after the data. If it still holds, the sender had not let go of the buffer,
     * and the pid had not passed to another process. */
    uint64_t found = ~guard;
    struct iovec local[] = {{to, size}, {&found, sizeof found}};
    struct iovec remote[] = {{(void *)(loan->address + offset), size},
                             {(void *)loan->guard_address, sizeof found}};
    ssize_t copied = process_vm_readv(link->pid, local, 2, remote, 2, 0);
    if (copied < 0 && errno != EFAULT && errno != ENOMEM)
        link->pid = 0; /* Yama or seccomp: do not ask again */
    return copied == (ssize_t)(size + sizeof found) && found == guard;
}
