#include "link/socket.h"

#include "base/system.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(SW_PACKET_FDS * sizeof(int))];
} control_t;

static int open_socket(uint64_t endpoint_id, bool listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
                          "stagewire-%016" PRIx64, endpoint_id);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    int fd = sw_fd_own(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return -1;
    const struct sockaddr *name = (const struct sockaddr *)&address;
    if (listening ? bind(fd, name, size) || listen(fd, SOMAXCONN) : connect(fd, name, size)) {
        int error = errno;
        sw_fd_close(&fd);
        errno = error;
    }
    return fd;
}

int sw_socket_listen(uint64_t endpoint_id)
{
    return open_socket(endpoint_id, true);
}

int sw_socket_connect(uint64_t endpoint_id)
{
    return open_socket(endpoint_id, false);
}

int sw_socket_accept(int listener)
{
    return sw_fd_own(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

/* The kernel looks for a free descriptor before it looks for a connection. */
sw_status_t sw_socket_check_accept(int listener)
{
    int error = errno;
    if (error == EAGAIN || poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) == 0)
        return SW_OK;
    errno = error;
    return SW_FAIL_ERRNO("cannot accept a connection");
}

pid_t sw_socket_peer(int socket)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
        return -1;
    return peer.pid;
}

ssize_t sw_socket_send(int socket, const void *packet, size_t size, const int fds[SW_PACKET_FDS])
{
    struct iovec body = {(void *)packet, size};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    control_t control = {.bytes = {0}};
    size_t count = 0;
    while (fds && count < SW_PACKET_FDS && fds[count] >= 0)
        count++;
    if (count) {
        control.header.cmsg_len = CMSG_LEN(count * sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), fds, count * sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(count * sizeof(int));
    }
    ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == ETOOMANYREFS) /* descriptors in flight count against the same limit */
        errno = EMFILE;
    return sent;
}

ssize_t sw_socket_receive(int socket, void *packet, size_t capacity, int fds_out[SW_PACKET_FDS])
{
    struct iovec body = {packet, capacity};
    control_t control;
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    for (int i = 0; i < SW_PACKET_FDS; i++)
        fds_out[i] = -1;
    /* A plain read would discard the descriptors that find no room. A peek takes copies. */
    ssize_t size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_PEEK);
    if (size < 0)
        return size;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS) {
        memcpy(fds_out, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
        for (int i = 0; i < SW_PACKET_FDS; i++)
            fds_out[i] = sw_fd_own(fds_out[i]);
    }
    if (message.msg_flags & MSG_CTRUNC && fds_out[SW_PACKET_FDS - 1] < 0) {
        sw_socket_close_fds(fds_out);
        errno = EMFILE;
        return -1;
    }
    recv(socket, packet, capacity, 0);
    return size;
}

void sw_socket_close_fds(int fds[SW_PACKET_FDS])
{
    for (int i = 0; i < SW_PACKET_FDS; i++)
        sw_fd_close(&fds[i]);
}
