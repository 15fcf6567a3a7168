// Waiting for, stopping, restricting and overhearing a test's processes.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

constexpr int64_t kPatience = 60'000;

// Returns once it has stopped. SIGCONT resumes it.
void stopProcess(pid_t pid);
// As _exit(), for a process whose threads are in mid-work, and so may not have been joined.
[[noreturn]] void exitAbruptly(int status);
void sleepMs(int milliseconds);
// A clock in seconds that stands still while the process's main thread is waiting for a core. So a
// bound on it is one on the library's own delays, however busy the machine is.
double unloadedClock(pid_t pid = getpid());
bool eventually(const std::function<bool()> &condition);
// Of a directory such as /proc/self/fd.
size_t countEntries(const char *directory);

// Standard error of this process and its children, from now until it is destroyed.
class Log {
public:
    Log();
    ~Log();
    Log(const Log &) = delete;
    Log &operator=(const Log &) = delete;

    std::string text() const;
    int count(const std::string &words) const;

private:
    const int file_, saved_;
};

// Makes a system call of this process fail, or only an ioctl() with that request.
void forbidSystemCall(int number, int error, std::optional<unsigned> request = {});
