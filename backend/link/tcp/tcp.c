#include "link/tcp/tcp.h"

#include "base/crc32c.h"
#include "base/list.h"
#include "link/tcp/acceptor.h"
#include "link/tcp/interface.h"
#include "link/tcp/proxy_dial.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>

#include <sys/ioctl.h>
#include <sys/socket.h>

/* The most that one call sums and copies, so the second of those finds it in the cache. */
enum { PIECE_SIZE = 512 << 10 };

/* Bytes that are read ahead get copied twice, so reads into the buffer are short when a bulk
 * payload may be next. */
enum { BUFFER_SIZE = 2 * SW_LINK_MAX_FRAME, READ_AHEAD = 16 << 10, READ_AHEAD_AFTER_BULK = 256 };

static bool on_inbound_event(sw_watch_t *watch)
{
    SW_CONTAINER(watch, sw_tcp_t, in_watch)->readable = true;
    return false;
}

static bool on_outbound_event(sw_watch_t *watch)
{
    sw_tcp_t *tcp = SW_CONTAINER(watch, sw_tcp_t, out_watch);
    sw_tcp_dial_advance(&tcp->link);
    return tcp->state == SW_TCP_IDLE;
}

static void init_link(sw_link_t *link)
{
    sw_tcp_t *tcp = sw_tcp(link);
    tcp->out_socket = -1;
    tcp->in_watch.ready = on_inbound_event;
    tcp->out_watch.ready = on_outbound_event;
}

static void forget_unwritten(sw_link_t *link)
{
    sw_tcp_t *tcp = sw_tcp(link);
    free(tcp->spill);
    tcp->spill = NULL;
    tcp->spill_size = tcp->spill_done = tcp->borrowed_size = tcp->sum_size = tcp->unsummed = 0;
    link->unwritten = false;
}

static void close_link(sw_link_t *link)
{
    sw_tcp_t *tcp = sw_tcp(link);
    sw_link_end(link, SW_LINK_DIED);
    sw_poller_remove(link->endpoint->poller.traffic, &tcp->out_socket);
    sw_poller_remove(link->endpoint->poller.traffic, &link->in_socket);
    forget_unwritten(link);
    free(tcp->buffer);
    tcp->buffer = NULL;
    tcp->begin = tcp->end = 0;
    tcp->state = SW_TCP_SHUT;
}

/* Bytes that stay unread would otherwise keep the progress thread awake. */
static void pause_reading(sw_link_t *link, bool paused)
{
    struct epoll_event event = {.events = paused ? EPOLLIN | EPOLLET : EPOLLIN,
                                .data.ptr = &sw_tcp(link)->in_watch};
    epoll_ctl(link->endpoint->poller.traffic, EPOLL_CTL_MOD, link->in_socket, &event);
}

/* ---- Writing ---- */

/* Returns how many bytes the kernel took. */
static size_t send_parts(sw_link_t *link, struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent = sendmsg(sw_tcp(link)->out_socket, &message, MSG_NOSIGNAL);
    if (sent >= 0)
        return (size_t)sent;
    sw_tcp(link)->writable = false;
    if (errno != EAGAIN)
        sw_tcp_fail_outbound(link, errno);
    return 0;
}

static void count_written(sw_link_t *link, size_t sent)
{
    sw_tcp_t *tcp = sw_tcp(link);
    size_t from_spill = SW_MIN(sent, tcp->spill_size - tcp->spill_done);
    tcp->spill_done += from_spill;
    size_t from_borrowed = SW_MIN(sent - from_spill, tcp->borrowed_size);
    if (from_borrowed > 0) {
        tcp->borrowed += from_borrowed;
        tcp->borrowed_size -= from_borrowed;
    }
    tcp->sum_size -= sent - from_spill - from_borrowed;
    if (tcp->spill_done == tcp->spill_size && tcp->borrowed_size == 0 && tcp->sum_size == 0)
        forget_unwritten(link);
}

/* A frame that stops halfway would garble all that follow, so failing here ends the link. */
static void spill(sw_link_t *link, const void *bytes, size_t size)
{
    sw_tcp_t *tcp = sw_tcp(link);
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
    return sw_tcp(link)->writable && !link->end;
}

static sw_tcp_header_t header_of(const sw_frame_t *frame, sw_tcp_sum_t so_far)
{
    size_t inline_size = frame->flags & SW_LINK_BULK ? 0 : frame->payload_size;
    sw_tcp_header_t header = {.length = (uint32_t)(frame->head_size + inline_size)};
    header.length_sum = sw_crc32c(so_far, &header.length, sizeof header.length);
    header.frame_sum = sw_crc32c(header.length_sum, frame->head, frame->head_size);
    header.frame_sum = sw_crc32c(header.frame_sum, frame->payload, inline_size);
    return header;
}

static bool write_frame(sw_link_t *link, const sw_frame_t *frame)
{
    sw_tcp_t *tcp = sw_tcp(link);
    if (link->unwritten || !may_have_room(link))
        return false;
    sw_tcp_header_t header = header_of(frame, tcp->out_sum);
    bool bulk = frame->flags & SW_LINK_BULK;
    size_t summed = SW_MIN(frame->payload_size, PIECE_SIZE);
    sw_tcp_sum_t sum =
        bulk ? sw_crc32c(header.frame_sum, frame->payload, summed) : header.frame_sum;
    size_t sum_size = bulk ? sizeof sum : 0;
    struct iovec parts[] = {{&header, sizeof header},
                            {(void *)frame->head, frame->head_size},
                            {(void *)frame->payload, summed},
                            {&sum, sum_size}};
    size_t sent = send_parts(link, parts, bulk && summed == frame->payload_size ? 4 : 3);
    if (sent == 0)
        return false;
    tcp->out_sum = sum;
    if (sent == sizeof header + frame->head_size + frame->payload_size + sum_size)
        return true;
    link->unwritten = true;
    spill(link, &header, sizeof header);
    spill(link, frame->head, frame->head_size);
    tcp->borrowed = frame->payload;
    tcp->borrowed_size = frame->payload_size;
    tcp->unsummed = frame->payload_size - summed;
    tcp->sum_size = sum_size;
    if (!link->end)
        count_written(link, sent);
    return true;
}

static void sum_borrowed(sw_tcp_t *tcp, size_t size)
{
    if (size > 0)
        tcp->out_sum =
            sw_crc32c(tcp->out_sum, tcp->borrowed + tcp->borrowed_size - tcp->unsummed, size);
    tcp->unsummed -= size;
}

static size_t flush(sw_link_t *link)
{
    sw_tcp_t *tcp = sw_tcp(link);
    if (!may_have_room(link))
        return 0;
    if (tcp->unsummed == tcp->borrowed_size)
        sum_borrowed(tcp, SW_MIN(tcp->unsummed, PIECE_SIZE));
    struct iovec parts[] = {
        {tcp->spill + tcp->spill_done, tcp->spill_size - tcp->spill_done},
        {(void *)tcp->borrowed, tcp->borrowed_size - tcp->unsummed},
        {(char *)&tcp->out_sum + sizeof tcp->out_sum - tcp->sum_size, tcp->sum_size}};
    size_t sent = send_parts(link, parts, tcp->unsummed ? 2 : 3);
    count_written(link, sent);
    return sent;
}

static void give_back(sw_link_t *link)
{
    sw_tcp_t *tcp = sw_tcp(link);
    sum_borrowed(tcp, tcp->unsummed);
    if (tcp->borrowed_size > 0)
        spill(link, tcp->borrowed, tcp->borrowed_size);
    tcp->borrowed_size = 0;
}

/* Some kernels, such as gVisor's, will not say. */
static int unacknowledged(const sw_link_t *link)
{
    int queued = 0;
    if (sw_tcp(link)->state == SW_TCP_OPEN &&
        ioctl(sw_tcp(link)->out_socket, SIOCOUTQ, &queued) != 0)
        return -1;
    return queued;
}

/* ---- Reading ---- */

/* Reads into `to`, and then up to `ahead` bytes into the buffer. Returns how many went to `to`. */
static size_t receive(sw_link_t *link, void *to, size_t size, size_t ahead)
{
    sw_tcp_t *tcp = sw_tcp(link);
    if (!tcp->readable || link->end)
        return 0;
    size_t unread = tcp->end - tcp->begin;
    if (unread == 0 || tcp->end + ahead > BUFFER_SIZE) {
        memmove(tcp->buffer, tcp->buffer + tcp->begin, unread);
        tcp->begin = 0;
        tcp->end = unread;
    }
    struct iovec parts[] = {{to, size}, {tcp->buffer + tcp->end, ahead}};
    ssize_t got = recvmsg(link->in_socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    tcp->readable = got == (ssize_t)(size + ahead); /* otherwise epoll says when */
    if (got == 0 || (got < 0 && errno != EAGAIN))
        sw_tcp_end(link, got == 0 ? 0 : errno);
    if (got <= 0)
        return 0;
    size_t direct = SW_MIN((size_t)got, size);
    tcp->end += (size_t)got - direct;
    return direct;
}

static sw_tcp_header_t next_header(const sw_tcp_t *tcp)
{
    sw_tcp_header_t header;
    memcpy(&header, tcp->buffer + tcp->begin, sizeof header);
    return header;
}

static bool has_sound_length(const sw_tcp_t *tcp, sw_tcp_header_t header)
{
    return sw_crc32c(tcp->in_sum, &header.length, sizeof header.length) == header.length_sum;
}

/* A header with a bad length counts as a whole frame, so that it is noticed at once. */
static size_t missing_bytes(const sw_tcp_t *tcp)
{
    size_t unread = tcp->end - tcp->begin;
    if (unread < sizeof(sw_tcp_header_t))
        return sizeof(sw_tcp_header_t) - unread;
    sw_tcp_header_t header = next_header(tcp);
    size_t needed = sizeof header + header.length;
    if (needed <= unread || header.length > SW_LINK_MAX_FRAME || !has_sound_length(tcp, header))
        return 0;
    return needed - unread;
}

static bool has_frame(const sw_link_t *link, bool urgent_only)
{
    (void)urgent_only;
    return !link->paused && (sw_tcp(link)->readable || missing_bytes(sw_tcp(link)) == 0);
}

static const void *peek(sw_link_t *link, size_t *size_out)
{
    sw_tcp_t *tcp = sw_tcp(link);
    if (link->paused || link->end)
        return NULL;
    for (size_t missing; (missing = missing_bytes(tcp)) > 0;) {
        if (!tcp->readable || link->end)
            return NULL;
        receive(link, NULL, 0, missing + READ_AHEAD);
    }
    sw_tcp_header_t header = next_header(tcp);
    const char *frame = tcp->buffer + tcp->begin + sizeof header;
    bool sound = has_sound_length(tcp, header);
    if (sound && header.length > SW_LINK_MAX_FRAME) {
        *size_out = 0;
        return frame;
    }
    if (!sound || sw_crc32c(header.length_sum, frame, header.length) != header.frame_sum) {
        sw_tcp_end_damaged(link);
        return NULL;
    }
    tcp->in_sum = header.frame_sum;
    *size_out = header.length;
    return frame;
}

static void release(sw_link_t *link, size_t size)
{
    sw_tcp(link)->begin += sizeof(sw_tcp_header_t) + size;
}

static bool has_bulk(const sw_link_t *link)
{
    const sw_tcp_t *tcp = sw_tcp(link);
    return tcp->readable || (tcp->begin < tcp->end && !tcp->awaits_sum);
}

static size_t take_buffered(sw_tcp_t *tcp, char *to, size_t size)
{
    size_t taken = SW_MIN(size, tcp->end - tcp->begin);
    tcp->in_sum = sw_crc32c(tcp->in_sum, tcp->buffer + tcp->begin, taken);
    if (to)
        memcpy(to, tcp->buffer + tcp->begin, taken);
    tcp->begin += taken;
    return taken;
}

static size_t take_bytes(sw_link_t *link, char *to, size_t size)
{
    sw_tcp_t *tcp = sw_tcp(link);
    if (tcp->begin == tcp->end && to) {
        size_t taken = receive(link, to, size, READ_AHEAD_AFTER_BULK);
        tcp->in_sum = sw_crc32c(tcp->in_sum, to, taken);
        return taken;
    }
    if (tcp->begin == tcp->end)
        receive(link, NULL, 0, BUFFER_SIZE);
    return take_buffered(tcp, to, size);
}

/* A payload's last byte waits in the buffer for the sum, so nobody sees a damaged payload end. */
static bool take_last_byte(sw_link_t *link, char *to)
{
    sw_tcp_t *tcp = sw_tcp(link);
    sw_tcp_sum_t sum;
    if (tcp->end - tcp->begin <= sizeof sum)
        receive(link, NULL, 0, READ_AHEAD_AFTER_BULK);
    tcp->awaits_sum = tcp->end - tcp->begin <= sizeof sum;
    if (tcp->awaits_sum)
        return false;
    take_buffered(tcp, to, 1);
    memcpy(&sum, tcp->buffer + tcp->begin, sizeof sum);
    tcp->begin += sizeof sum;
    if (sum != tcp->in_sum)
        sw_tcp_end_damaged(link);
    return sum == tcp->in_sum;
}

static size_t read_bulk(sw_link_t *link, void *to, size_t left)
{
    if (link->end)
        return 0;
    size_t taken = left > 1 ? take_bytes(link, to, SW_MIN(left - 1, PIECE_SIZE)) : 0;
    if (taken == left - 1 && take_last_byte(link, to ? (char *)to + taken : NULL))
        return left;
    return taken;
}

/* ---- In words ---- */

static sw_text_t address_text(const sw_link_t *link)
{
    sw_inet_t inet = sw_inet_of(&link->listener);
    return sw_inet_text(&inet);
}

static void describe(sw_link_t *link, sw_text_t *text)
{
    sw_text_append(text, "TCP to %s (%s), because %s", address_text(link).chars, link->host_name,
                   link->why_chosen.chars);
}

static void locate(const sw_link_t *link, sw_text_t *text)
{
    char buffer[128];
    sw_text_append(text, " (on %s, %s", link->host_name, address_text(link).chars);
    if (link->end && sw_tcp(link)->error)
        sw_text_append(text, ": %s", strerror_r(sw_tcp(link)->error, buffer, sizeof buffer));
    sw_text_append(text, ")");
}

/* ---- The transport ---- */

bool sw_tcp_admit(const sw_endpoint_t *endpoint, uint64_t sender_id, int socket)
{
    sw_link_t *link = endpoint->link_to(&sw_tcp_transport, &(sw_address_t){.id = sender_id});
    if (!link || link->end)
        return false;
    sw_tcp_t *tcp = sw_tcp(link);
    if (!tcp->buffer && !(tcp->buffer = malloc(BUFFER_SIZE)))
        return false;
    if (sw_tcp_watch(link, socket, EPOLLIN, &tcp->in_watch) != SW_OK)
        return false;
    link->in_socket = socket;
    sw_tcp_limit_unanswered_data(link);
    link->endpoint->accepted(link);
    return true;
}

const sw_transport_t sw_tcp_transport = {
    .name = "tcp",
    .link_size = sizeof(sw_tcp_t),
    .descriptors = 2,
    .piece_size = PIECE_SIZE,
    .inline_path = SW_PATH_TCP,
    .piece_path = SW_PATH_TCP,
    .open = sw_tcp_open,
    .close = sw_tcp_close,
    .accept = sw_tcp_accept,
    .find_place = sw_tcp_find_place,
    .listen = sw_tcp_listen,
    .init_link = init_link,
    .close_link = close_link,
    .dial = sw_tcp_dial,
    .write = write_frame,
    .may_have_room = may_have_room,
    .has_frame = has_frame,
    .peek = peek,
    .release = release,
    .describe = describe,
    .flush = flush,
    .give_back = give_back,
    .unacknowledged = unacknowledged,
    .pause = pause_reading,
    .locate = locate,
    .dial_for_proxy = sw_tcp_dial_for_proxy,
    .read_bulk = read_bulk,
    .has_bulk = has_bulk,
};
