#include "link/endpoint.h"

#include "base/error.h"
#include "base/system.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

sw_status_t sw_endpoint_watch(sw_endpoint_t *endpoint, int fd, void *owner)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLRDHUP | EPOLLET, .data.ptr = owner};
    if (epoll_ctl(endpoint->epoll, EPOLL_CTL_ADD, fd, &event) != 0)
        return SW_FAIL_ERRNO("cannot watch a descriptor");
    return SW_OK;
}

void sw_endpoint_unwatch(sw_endpoint_t *endpoint, int *fd)
{
    if (*fd >= 0)
        epoll_ctl(endpoint->epoll, EPOLL_CTL_DEL, *fd, NULL);
    sw_fd_close(fd);
}

static sw_status_t open_parts(sw_endpoint_t *endpoint)
{
    SW_TRY(sw_random(&endpoint->address, sizeof endpoint->address));
    SW_TRY(sw_shared_create("stagewire-doorbell", sizeof(sw_doorbell_t), &endpoint->doorbell_fd));
    SW_TRY(
        sw_shared_map(endpoint->doorbell_fd, sizeof(sw_doorbell_t), (void **)&endpoint->doorbell));
    if ((endpoint->epoll = sw_fd_own(epoll_create1(EPOLL_CLOEXEC))) < 0)
        return SW_FAIL_ERRNO("cannot create an epoll set");
    if ((endpoint->listener = sw_socket_listen(endpoint->address.id)) < 0)
        return SW_FAIL_ERRNO("cannot listen on a Unix socket");
    return sw_endpoint_watch(endpoint, endpoint->listener, endpoint);
}

sw_status_t sw_endpoint_open(sw_endpoint_t *endpoint, sw_admit_fn admit, sw_inspect_fn inspect)
{
    *endpoint = (sw_endpoint_t){
        .doorbell_fd = -1, .listener = -1, .epoll = -1, .admit = admit, .inspect = inspect};
    sw_status_t status = open_parts(endpoint);
    if (status != SW_OK)
        sw_endpoint_close(endpoint);
    return status;
}

/* Returns the visitor's socket, which the caller now owns. */
static int dismiss(sw_endpoint_t *endpoint, int visitor)
{
    int *place = &endpoint->visitors[visitor], socket = *place;
    epoll_ctl(endpoint->epoll, EPOLL_CTL_DEL, socket, NULL);
    endpoint->visitor_count--;
    memmove(place, place + 1, (size_t)(endpoint->visitor_count - visitor) * sizeof *place);
    return socket;
}

void sw_endpoint_close(sw_endpoint_t *endpoint)
{
    while (endpoint->visitor_count > 0)
        sw_fd_close(&endpoint->visitors[--endpoint->visitor_count]);
    sw_fd_close(&endpoint->listener);
    sw_fd_close(&endpoint->epoll);
    sw_fd_close(&endpoint->doorbell_fd);
    if (endpoint->doorbell)
        munmap(endpoint->doorbell, sizeof(sw_doorbell_t));
    endpoint->doorbell = NULL;
}

static sw_status_t hear(sw_endpoint_t *endpoint, int visitor)
{
    /* For kernels that do not report the descriptors that they drop. */
    if (!sw_fd_has_room(endpoint->epoll, SW_PACKET_FDS))
        return SW_FAIL_ERRNO("cannot accept a connection");
    sw_hello_t hello;
    int fds[SW_PACKET_FDS];
    ssize_t size = sw_socket_receive(endpoint->visitors[visitor], &hello, sizeof hello, fds);
    if (size < 0 && (errno == EAGAIN || errno == EMFILE))
        return errno == EAGAIN ? SW_OK : SW_FAIL_ERRNO("cannot accept a connection");
    int socket = dismiss(endpoint, visitor);
    if (size == sizeof SW_STATUS_QUERY - 1 && memcmp(&hello, SW_STATUS_QUERY, (size_t)size) == 0)
        endpoint->inspect(socket);
    const uint64_t *key = endpoint->address.key;
    if (size == sizeof hello && ((hello.key[0] ^ key[0]) | (hello.key[1] ^ key[1])) == 0)
        endpoint->admit(&hello.sender, socket, fds);
    else
        sw_fd_close(&socket);
    sw_socket_close_fds(fds);
    return SW_OK;
}

sw_status_t sw_endpoint_accept(sw_endpoint_t *endpoint)
{
    for (int visitor = endpoint->visitor_count - 1; visitor >= 0; visitor--)
        SW_TRY(hear(endpoint, visitor));
    for (int socket; (socket = sw_socket_accept(endpoint->listener)) >= 0;) {
        if (sw_socket_peer(socket) < 0 || sw_endpoint_watch(endpoint, socket, endpoint) != SW_OK) {
            sw_fd_close(&socket);
            continue;
        }
        if (endpoint->visitor_count == SW_MAX_VISITORS)
            sw_fd_close(&(int){dismiss(endpoint, 0)});
        endpoint->visitors[endpoint->visitor_count++] = socket;
        SW_TRY(hear(endpoint, endpoint->visitor_count - 1));
    }
    return sw_socket_check_accept(endpoint->listener);
}
