// Sockets on loopback, with which a test plays the other end.
#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>

#include "job.h"

inline sockaddr_in loopback(uint16_t port)
{
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

inline uint16_t portOf(int fd)
{
    sockaddr_in address{};
    socklen_t size = sizeof address;
    getsockname(fd, reinterpret_cast<sockaddr *>(&address), &size);
    return address.sin_family == AF_INET ? ntohs(address.sin_port) : 0;
}

class Socket {
public:
    explicit Socket(int opened = socket(AF_INET, SOCK_STREAM, 0)) : fd(opened)
    {
        timeval idle_time{kPatience / 1000, 0};
        EXPECT_EQ(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &idle_time, sizeof idle_time), 0);
    }
    ~Socket() { close(fd); }
    Socket(const Socket &) = delete;
    Socket &operator=(const Socket &) = delete;

    bool listenOn(uint16_t port) const
    {
        sockaddr_in address = loopback(port);
        return bind(fd, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0 &&
               listen(fd, 1) == 0;
    }

    void connectTo(uint16_t port) const
    {
        sockaddr_in address = loopback(port);
        EXPECT_EQ(connect(fd, reinterpret_cast<sockaddr *>(&address), sizeof address), 0);
    }

    // The other end may hang up at any point.
    void say(const std::string &bytes) const { send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL); }

    // Gives less only if the other end has hung up.
    std::string hear(size_t size, int flags = MSG_WAITALL) const
    {
        std::string bytes(size, '\0');
        ssize_t got = recv(fd, bytes.data(), size, flags);
        EXPECT_TRUE(got >= 0 || errno == ECONNRESET) << "neither bytes nor a hang-up came";
        bytes.resize(static_cast<size_t>(std::max<ssize_t>(got, 0)));
        return bytes;
    }

    bool isDropped() const { return hear(1).empty(); }

    const int fd;
};

// The library's listener in this process, or 0.
inline uint16_t ownPort(int notThisSocket = -1)
{
    for (const auto &entry : std::filesystem::directory_iterator("/proc/self/fd")) {
        int fd = std::stoi(entry.path().filename()), listening = 0;
        socklen_t size = sizeof listening;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size);
        if (listening && fd != notThisSocket && portOf(fd))
            return portOf(fd);
    }
    return 0;
}
