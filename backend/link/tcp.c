#include "link/tcp_dial.h"

#include "base/clock.h"
#include "base/system.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

/* On the wire each frame follows its length. */
typedef uint32_t length_t;

/* Bytes that are read ahead get copied twice, so reads into the buffer are short when a bulk
 * payload may be next. */
enum { BUFFER_SIZE = 2 * SW_LINK_MAX_FRAME, READ_AHEAD = 16 << 10, READ_AHEAD_AFTER_BULK = 256 };

void sw_tcp_init(sw_link_t *link, sw_network_t *network, uint64_t peer_id)
{
    *link = (sw_link_t){.ops = &sw_tcp_ops,
                        .address.id = peer_id,
                        .tcp = {.network = network, .out_socket = -1, .in_socket = -1}};
}

static void forget_unwritten(sw_link_t *link)
{
    sw_tcp_t *tcp = &link->tcp;
    free(tcp->spill);
    tcp->spill = NULL;
    tcp->spill_size = tcp->spill_done = tcp->borrowed_size = 0;
    link->unwritten = false;
}

static void close_link(sw_link_t *link)
{
    sw_tcp_t *tcp = &link->tcp;
    sw_link_end(link, SW_LINK_DIED);
    sw_network_unwatch(tcp->network, &tcp->out_socket);
    sw_network_unwatch(tcp->network, &tcp->in_socket);
    forget_unwritten(link);
    free(tcp->buffer);
    tcp->buffer = NULL;
    tcp->begin = tcp->end = 0;
    tcp->stage = SW_TCP_SHUT;
}

bool sw_tcp_admit(sw_link_t *link, int socket)
{
    sw_tcp_t *tcp = &link->tcp;
    if (link->end || tcp->in_socket >= 0)
        return false;
    if (!tcp->buffer && !(tcp->buffer = malloc(BUFFER_SIZE)))
        return false;
    if (sw_network_watch(tcp->network, socket, EPOLLIN, link) != SW_OK)
        return false;
    tcp->in_socket = socket;
    sw_tcp_limit_unanswered_data(link);
    return true;
}

bool sw_tcp_on_event(sw_link_t *link, bool outbound)
{
    if (outbound)
        sw_tcp_dial_advance(link);
    else
        link->tcp.readable = true;
    return outbound && link->tcp.stage == SW_TCP_IDLE;
}

/* Bytes that stay unread would otherwise keep the progress thread awake. */
void sw_tcp_pause(sw_link_t *link, bool paused)
{
    struct epoll_event event = {.events = paused ? EPOLLIN | EPOLLET : EPOLLIN, .data.ptr = link};
    epoll_ctl(link->tcp.network->epoll, EPOLL_CTL_MOD, link->tcp.in_socket, &event);
}

/* ---- Writing ---- */

/* Returns how many bytes the kernel took. */
static size_t send_parts(sw_link_t *link, struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent = sendmsg(link->tcp.out_socket, &message, MSG_NOSIGNAL);
    if (sent >= 0)
        return (size_t)sent;
    link->tcp.writable = false;
    if (errno != EAGAIN)
        sw_tcp_fail_outbound(link, errno);
    return 0;
}

static void count_written(sw_link_t *link, size_t sent)
{
    sw_tcp_t *tcp = &link->tcp;
    size_t from_spill = SW_MIN(sent, tcp->spill_size - tcp->spill_done);
    tcp->spill_done += from_spill;
    if (sent > from_spill) {
        tcp->borrowed += sent - from_spill;
        tcp->borrowed_size -= sent - from_spill;
    }
    if (tcp->spill_done == tcp->spill_size && tcp->borrowed_size == 0)
        forget_unwritten(link);
}

/* A frame that stops halfway would garble all that follow, so failing here ends the link. */
static void spill(sw_link_t *link, const void *bytes, size_t size)
{
    sw_tcp_t *tcp = &link->tcp;
    char *grown = link->end ? NULL : realloc(tcp->spill, tcp->spill_size + size);
    if (!grown) {
        sw_link_cut_off(link);
        return;
    }
    memcpy(grown + tcp->spill_size, bytes, size);
    tcp->spill = grown;
    tcp->spill_size += size;
}

static bool may_have_room(const sw_link_t *link)
{
    return link->tcp.writable && !link->end;
}

static bool write_frame(sw_link_t *link, const sw_frame_t *frame)
{
    if (link->unwritten || !may_have_room(link))
        return false;
    size_t bulk_size = frame->flags & SW_LINK_BULK ? frame->payload_size : 0;
    length_t length = (length_t)(frame->head_size + frame->payload_size - bulk_size);
    struct iovec parts[] = {{&length, sizeof length},
                            {(void *)frame->head, frame->head_size},
                            {(void *)frame->payload, frame->payload_size}};
    size_t sent = send_parts(link, parts, 3);
    if (sent == 0 || sent == sizeof length + length + bulk_size)
        return sent > 0;
    link->unwritten = true;
    spill(link, &length, sizeof length);
    spill(link, frame->head, frame->head_size);
    link->tcp.borrowed = frame->payload;
    link->tcp.borrowed_size = frame->payload_size;
    if (!link->end)
        count_written(link, sent);
    return true;
}

size_t sw_tcp_flush(sw_link_t *link)
{
    sw_tcp_t *tcp = &link->tcp;
    if (!may_have_room(link))
        return 0;
    struct iovec parts[] = {{tcp->spill + tcp->spill_done, tcp->spill_size - tcp->spill_done},
                            {(void *)tcp->borrowed, tcp->borrowed_size}};
    size_t sent = send_parts(link, parts, 2);
    count_written(link, sent);
    return sent;
}

void sw_tcp_give_back(sw_link_t *link)
{
    if (link->tcp.borrowed_size > 0)
        spill(link, link->tcp.borrowed, link->tcp.borrowed_size);
    link->tcp.borrowed_size = 0;
}

int sw_tcp_unacknowledged(const sw_link_t *link)
{
    int queued = 0;
    if (link->tcp.stage == SW_TCP_OPEN && ioctl(link->tcp.out_socket, SIOCOUTQ, &queued) != 0)
        return -1;
    return queued;
}

/* ---- Reading ---- */

/* Reads into `to`, and then up to `ahead` bytes into the buffer. Returns how many went to `to`. */
static size_t receive(sw_link_t *link, void *to, size_t size, size_t ahead)
{
    sw_tcp_t *tcp = &link->tcp;
    if (!tcp->readable || link->end)
        return 0;
    size_t unread = tcp->end - tcp->begin;
    if (unread == 0 || tcp->end + ahead > BUFFER_SIZE) {
        memmove(tcp->buffer, tcp->buffer + tcp->begin, unread);
        tcp->begin = 0;
        tcp->end = unread;
    }
    struct iovec parts[] = {{to, size}, {tcp->buffer + tcp->end, ahead}};
    ssize_t got = recvmsg(tcp->in_socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    tcp->readable = got == (ssize_t)(size + ahead); /* otherwise epoll says when */
    if (got == 0 || (got < 0 && errno != EAGAIN))
        sw_tcp_end(link, got == 0 ? 0 : errno);
    if (got <= 0)
        return 0;
    size_t direct = SW_MIN((size_t)got, size);
    tcp->end += (size_t)got - direct;
    return direct;
}

/* 0 until it has come. */
static size_t next_length(const sw_tcp_t *tcp)
{
    length_t length = 0;
    if (tcp->end - tcp->begin >= sizeof length)
        memcpy(&length, tcp->buffer + tcp->begin, sizeof length);
    return length;
}

/* A corrupt length counts as a whole frame, so that it is noticed at once. */
static size_t missing_bytes(const sw_tcp_t *tcp)
{
    size_t length = next_length(tcp), unread = tcp->end - tcp->begin;
    size_t needed = sizeof(length_t) + (length <= SW_LINK_MAX_FRAME ? length : 0);
    return needed - SW_MIN(needed, unread);
}

static bool has_frame(const sw_link_t *link, bool urgent_only)
{
    (void)urgent_only;
    return !link->paused && (link->tcp.readable || missing_bytes(&link->tcp) == 0);
}

static const void *peek(sw_link_t *link, size_t *size_out)
{
    sw_tcp_t *tcp = &link->tcp;
    if (link->paused)
        return NULL;
    for (size_t missing; (missing = missing_bytes(tcp)) > 0;) {
        if (!tcp->readable || link->end)
            return NULL;
        receive(link, NULL, 0, missing + READ_AHEAD);
    }
    *size_out = next_length(tcp) <= SW_LINK_MAX_FRAME ? next_length(tcp) : 0;
    return tcp->buffer + tcp->begin + sizeof(length_t);
}

static void release(sw_link_t *link, size_t size)
{
    link->tcp.begin += sizeof(length_t) + size;
}

bool sw_tcp_has_bulk(const sw_link_t *link)
{
    return link->tcp.readable || link->tcp.begin < link->tcp.end;
}

size_t sw_tcp_read_bulk(sw_link_t *link, void *to, size_t size)
{
    sw_tcp_t *tcp = &link->tcp;
    if (tcp->begin == tcp->end && to)
        return receive(link, to, size, READ_AHEAD_AFTER_BULK);
    if (tcp->begin == tcp->end)
        receive(link, NULL, 0, BUFFER_SIZE);
    size_t taken = SW_MIN(size, tcp->end - tcp->begin);
    if (to)
        memcpy(to, tcp->buffer + tcp->begin, taken);
    tcp->begin += taken;
    return taken;
}

const sw_link_ops_t sw_tcp_ops = {.dial = sw_tcp_dial,
                                  .close = close_link,
                                  .write = write_frame,
                                  .may_have_room = may_have_room,
                                  .has_frame = has_frame,
                                  .peek = peek,
                                  .release = release};
