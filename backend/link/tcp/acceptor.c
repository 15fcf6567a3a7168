#include "link/tcp/acceptor.h"

#include "base/system.h"
#include "link/tcp/interface.h"
#include "link/tcp/proxy_dial.h"
#include "link/tcp/tcp.h"

#include <errno.h>
#include <netinet/in.h>

#include <stdio.h>

/* A member answers within a round trip, and dials again if it is dropped. */
#define SILENCE_ALLOWED (10 * SW_SECOND)
#define SILENCE_ALLOWED_IN_A_CROWD (250 * SW_MS)

enum { MAX_PENDING = 64 };

typedef struct pending {
    int socket;
    int64_t came_at;
    sw_greeting_t challenge;
    sw_response_t response;
    size_t response_size;
} pending_t;

static struct acceptor {
    sw_endpoint_t *endpoint;
    int listeners[SW_REACH_NETWORK + 1];
    pending_t pending[MAX_PENDING]; /* oldest first */
    int pending_count;
} acceptor;

sw_status_t sw_tcp_open(sw_endpoint_t *endpoint)
{
    acceptor = (struct acceptor){.endpoint = endpoint, .listeners = {-1, -1, -1}};
    return SW_OK;
}

void sw_tcp_close(void)
{
    sw_tcp_close_proxy_dials();
    while (acceptor.pending_count > 0)
        sw_fd_close(&acceptor.pending[--acceptor.pending_count].socket);
    sw_fd_close(&acceptor.listeners[SW_REACH_LOOPBACK]);
    sw_fd_close(&acceptor.listeners[SW_REACH_NETWORK]);
}

sw_status_t sw_tcp_find_place(const sw_listener_t *member, const char *host,
                              sw_listener_t *place_out)
{
    const sw_settings_t *settings = acceptor.endpoint->settings;
    sw_inet_t chosen = sw_inet_loopback();
    if (place_out->reach == SW_REACH_NETWORK) {
        sw_inet_t target = member ? sw_inet_of(member) : chosen;
        sw_inet_t routed = member ? sw_interface_toward(&target) : sw_interface_toward_name(host);
        if (!member && !routed.family && !settings->interfaces[0])
            return SW_PENDING;
        SW_TRY(sw_interface_choose(settings, &routed, &chosen));
    }
    *place_out = sw_inet_listener(&chosen, (sw_reach_t)place_out->reach);
    return SW_OK;
}

/* On a free port, unless a listener reaches that far already. */
sw_status_t sw_tcp_listen(const sw_listener_t *place)
{
    sw_endpoint_t *endpoint = acceptor.endpoint;
    if (endpoint->contact.listener.reach >= place->reach)
        return SW_OK;
    SW_TRY(sw_poller_open_traffic(&endpoint->poller));
    sw_inet_t inet = sw_inet_of(place);
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sw_inet_to_socket(&inet, &storage);
    int fd = sw_fd_own(socket(inet.family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    bool listening = fd >= 0 && bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0 &&
                     getsockname(fd, address, &size) == 0;
    sw_status_t status = listening ? sw_poller_add_pending(acceptor.endpoint->poller.traffic, fd)
                                   : SW_FAIL_ERRNO("cannot listen");
    if (status != SW_OK) {
        sw_fd_close(&fd);
        return SW_FAIL(status, "%s, on %s", sw_last_error(), sw_inet_text(&inet).chars);
    }
    acceptor.listeners[place->reach] = fd;
    inet = sw_inet_from_socket(address);
    endpoint->contact.listener = sw_inet_listener(&inet, (sw_reach_t)place->reach);
    snprintf(endpoint->listener_text.chars, sizeof endpoint->listener_text.chars, "%.47s",
             sw_inet_text(&inet).chars);
    return SW_OK;
}

/* A new socket has room for a few bytes. */
static bool send_handshake(int socket, const void *message, size_t size)
{
    return send(socket, message, size, MSG_NOSIGNAL) == (ssize_t)size;
}

/* Takes over `socket`, unless it returns false. */
static bool admit(const sw_greeting_t *greeting, int socket)
{
    if (greeting->purpose == SW_FOR_LINK)
        return sw_tcp_admit(acceptor.endpoint, greeting->id, socket);
    const sw_link_t *link = acceptor.endpoint->accepted_for_proxy(greeting->id, socket);
    if (link)
        sw_tcp_keep_alive(link, socket);
    return link;
}

/* False once the connection is admitted or dropped. */
static bool advance_handshake(pending_t *connection, bool overdue)
{
    /* Read until the socket is empty, since a hang-up behind the bytes gives no event of its own.
     */
    char *response = (char *)&connection->response;
    size_t *heard = &connection->response_size;
    ssize_t size = 1;
    while (*heard < sizeof connection->response &&
           (size = recv(connection->socket, response + *heard, sizeof connection->response - *heard,
                        0)) > 0)
        *heard += (size_t)size;
    bool whole = size > 0;
    if (!overdue && size < 0 && errno == EAGAIN)
        return true;
    epoll_ctl(acceptor.endpoint->poller.traffic, EPOLL_CTL_DEL, connection->socket, NULL);
    sw_proof_t welcome;
    if (whole &&
        sw_handshake_verify(&acceptor.endpoint->contact.address, &connection->challenge,
                            &connection->response, &welcome) &&
        admit(&connection->response.greeting, connection->socket))
        send_handshake(connection->socket, &welcome, sizeof welcome);
    else
        sw_fd_close(&connection->socket);
    return false;
}

static bool is_crowded(void)
{
    return acceptor.pending_count == MAX_PENDING;
}

static int64_t silence_allowed(void)
{
    return is_crowded() ? SILENCE_ALLOWED_IN_A_CROWD : SILENCE_ALLOWED;
}

static void advance_handshakes(int64_t now)
{
    int64_t overdue_since = now - silence_allowed();
    int kept = 0;
    for (int i = 0; i < acceptor.pending_count; i++) {
        pending_t *connection = &acceptor.pending[i];
        if (advance_handshake(connection, connection->came_at <= overdue_since))
            acceptor.pending[kept++] = *connection;
    }
    acceptor.pending_count = kept;
}

/* SW_PENDING if connections may be left in the kernel's queue. */
static sw_status_t challenge_new(int listener, int64_t now)
{
    for (int tries = 0; tries < MAX_PENDING && !is_crowded(); tries++) {
        pending_t connection = {.socket = sw_socket_accept(listener), .came_at = now};
        if (connection.socket < 0)
            return sw_socket_check_accept(listener);
        if (sw_handshake_greet(acceptor.endpoint->contact.address.id, &connection.challenge) ==
                SW_OK &&
            sw_poller_add_pending(acceptor.endpoint->poller.traffic, connection.socket) == SW_OK &&
            send_handshake(connection.socket, &connection.challenge, sizeof connection.challenge))
            acceptor.pending[acceptor.pending_count++] = connection;
        else
            sw_poller_remove(acceptor.endpoint->poller.traffic, &connection.socket);
    }
    return SW_PENDING;
}

sw_status_t sw_tcp_accept(void)
{
    int64_t now = sw_now();
    advance_handshakes(now);
    sw_tcp_advance_proxy_dials();
    sw_status_t worst = SW_OK;
    for (sw_reach_t reach = SW_REACH_LOOPBACK; reach <= SW_REACH_NETWORK; reach++) {
        int listener = acceptor.listeners[reach];
        sw_status_t status = listener < 0 ? SW_OK : challenge_new(listener, now);
        worst = SW_MAX(worst, status);
    }
    return worst == SW_OK && acceptor.pending_count ? SW_PENDING : worst;
}
