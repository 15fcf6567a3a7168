#include "link/network.h"

#include "base/clock.h"
#include "base/system.h"
#include "link/interface.h"
#include "link/link.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/epoll.h>

/* A member answers within a round trip, and dials again if it is dropped. */
#define SILENCE_ALLOWED (10 * SW_SECOND)
#define SILENCE_ALLOWED_IN_A_CROWD (250 * SW_MS)
#define ACCEPT_RETRY (20 * SW_MS)
enum { MAX_EVENTS = 64, MAX_PROBES = 127 };

void sw_network_init(sw_network_t *network, const sw_address_t *self, int outer_epoll,
                     int64_t host_timeout, sw_network_admit_fn admit)
{
    *network = (sw_network_t){.self = self,
                              .outer_epoll = outer_epoll,
                              .host_timeout = host_timeout,
                              .admit = admit,
                              .epoll = -1,
                              .listeners = {-1, -1, -1}};
}

void sw_network_close(sw_network_t *network)
{
    while (network->stranger_count > 0)
        sw_fd_close(&network->strangers[--network->stranger_count].socket);
    sw_fd_close(&network->listeners[SW_REACH_LOOPBACK]);
    sw_fd_close(&network->listeners[SW_REACH_NETWORK]);
    sw_fd_close(&network->epoll);
}

/* ---- The epoll set ---- */

static sw_status_t add(int epoll, int fd, uint32_t events, void *owner)
{
    struct epoll_event event = {.events = events, .data.ptr = owner};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) ? SW_FAIL_ERRNO("cannot watch a socket")
                                                       : SW_OK;
}

/* The kernel answers these for a process that computes or is stopped. They give up after three
 * quarters of the timeout, since its timers run up to an eighth late. */
static void keep_alive(int socket, int64_t timeout)
{
    int total = (int)(timeout / SW_SECOND * 3 / 4), idle = SW_MAX(1, total / 3);
    int interval = (total - idle + MAX_PROBES - 1) / MAX_PROBES, count = (total - idle) / interval;
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &idle, sizeof idle);
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &interval, sizeof interval);
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPCNT, &count, sizeof count);
}

sw_status_t sw_network_watch(sw_network_t *network, int socket, uint32_t events, void *owner)
{
    keep_alive(socket, network->host_timeout);
    return add(network->epoll, socket, events, owner);
}

void sw_network_unwatch(sw_network_t *network, int *socket)
{
    if (*socket >= 0)
        epoll_ctl(network->epoll, EPOLL_CTL_DEL, *socket, NULL);
    sw_fd_close(socket);
}

void sw_network_arm(sw_network_t *network, bool armed)
{
    if (network->epoll < 0 || network->armed == armed)
        return;
    struct epoll_event event = {.events = armed ? EPOLLIN : 0, .data.ptr = network};
    epoll_ctl(network->outer_epoll, EPOLL_CTL_MOD, network->epoll, &event);
    network->armed = armed;
}

bool sw_network_poll(sw_network_t *network)
{
    struct epoll_event events[MAX_EVENTS];
    bool work_left = false;
    for (int i = epoll_wait(network->epoll, events, MAX_EVENTS, 0); i-- > 0;) {
        char *owner = events[i].data.ptr;
        bool outbound = (uintptr_t)owner & 1;
        work_left |=
            owner == (char *)network || sw_tcp_on_event((sw_link_t *)(owner - outbound), outbound);
    }
    return work_left;
}

/* ---- Listening ---- */

static sw_status_t open_epoll(sw_network_t *network)
{
    if ((network->epoll = sw_fd_own(epoll_create1(EPOLL_CLOEXEC))) < 0)
        return SW_FAIL_ERRNO("cannot create an epoll set");
    sw_status_t status = add(network->outer_epoll, network->epoll, 0, network);
    if (status != SW_OK)
        sw_fd_close(&network->epoll);
    return status;
}

sw_status_t sw_network_listen(sw_network_t *network, sw_reach_t reach, const sw_inet_t *inet)
{
    if (network->reach >= reach)
        return SW_OK;
    if (network->epoll < 0)
        SW_TRY(open_epoll(network));
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sw_inet_to_socket(inet, &storage);
    int fd = sw_fd_own(socket(inet->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    bool listening = fd >= 0 && bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0 &&
                     getsockname(fd, address, &size) == 0;
    sw_status_t status = listening ? add(network->epoll, fd, EPOLLIN | EPOLLET, network)
                                   : SW_FAIL_ERRNO("cannot listen");
    if (status != SW_OK) {
        sw_fd_close(&fd);
        return SW_FAIL(status, "%s, on %s", sw_last_error(), sw_inet_text(inet).chars);
    }
    network->listeners[reach] = fd;
    network->reach = reach;
    network->inet = sw_inet_from_socket(address);
    return SW_OK;
}

/* ---- Strangers ---- */

/* A new socket has room for a few bytes. */
static bool say(int socket, const void *message, size_t size)
{
    return send(socket, message, size, MSG_NOSIGNAL) == (ssize_t)size;
}

/* False once the stranger is admitted or dropped. */
static bool hear(sw_network_t *network, sw_stranger_t *stranger, bool overdue)
{
    /* To the end, since a hang-up behind the bytes gives no event of its own. */
    char *response = (char *)&stranger->response;
    size_t *heard = &stranger->response_size;
    ssize_t size = 1;
    while (*heard < sizeof stranger->response &&
           (size = recv(stranger->socket, response + *heard, sizeof stranger->response - *heard,
                        0)) > 0)
        *heard += (size_t)size;
    bool whole = size > 0;
    if (!overdue && size < 0 && errno == EAGAIN)
        return true;
    epoll_ctl(network->epoll, EPOLL_CTL_DEL, stranger->socket, NULL);
    sw_proof_t welcome;
    if (whole &&
        sw_handshake_verify(network->self, &stranger->challenge, &stranger->response, &welcome) &&
        network->admit(stranger->response.greeting.id, stranger->socket))
        say(stranger->socket, &welcome, sizeof welcome);
    else
        sw_fd_close(&stranger->socket);
    return false;
}

static bool is_crowded(const sw_network_t *network)
{
    return network->stranger_count == SW_MAX_STRANGERS;
}

static int64_t silence_allowed(const sw_network_t *network)
{
    return is_crowded(network) ? SILENCE_ALLOWED_IN_A_CROWD : SILENCE_ALLOWED;
}

static void hear_all(sw_network_t *network, int64_t now)
{
    int64_t overdue_since = now - silence_allowed(network);
    int kept = 0;
    for (int i = 0; i < network->stranger_count; i++) {
        sw_stranger_t *stranger = &network->strangers[i];
        if (hear(network, stranger, stranger->came_at <= overdue_since))
            network->strangers[kept++] = *stranger;
    }
    network->stranger_count = kept;
}

/* False if connections may be left in the kernel's queue. */
static bool challenge_new(sw_network_t *network, int listener, int64_t now)
{
    for (int tries = 0; tries < SW_MAX_STRANGERS && !is_crowded(network); tries++) {
        sw_stranger_t stranger = {
            .socket = sw_fd_own(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)),
            .came_at = now};
        if (stranger.socket < 0 && sw_socket_check_accept(listener) == SW_OK)
            return true;
        if (stranger.socket < 0) {
            network->accepting = SW_ERR_SYSTEM;
            return false;
        }
        if (sw_handshake_greet(network->self->id, &stranger.challenge) == SW_OK &&
            add(network->epoll, stranger.socket, EPOLLIN | EPOLLET, network) == SW_OK &&
            say(stranger.socket, &stranger.challenge, sizeof stranger.challenge))
            network->strangers[network->stranger_count++] = stranger;
        else
            sw_network_unwatch(network, &stranger.socket);
    }
    return false;
}

int64_t sw_network_accept(sw_network_t *network)
{
    int64_t now = sw_now(), again_at = SW_NEVER;
    network->accepting = SW_OK;
    hear_all(network, now);
    for (sw_reach_t reach = SW_REACH_LOOPBACK; reach <= SW_REACH_NETWORK; reach++) {
        if (network->listeners[reach] >= 0 &&
            !challenge_new(network, network->listeners[reach], now))
            again_at = now + ACCEPT_RETRY;
    }
    if (network->stranger_count == 0)
        return again_at;
    return SW_MIN(again_at, network->strangers[0].came_at + silence_allowed(network));
}
