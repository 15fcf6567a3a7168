#include "processes.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

using Clock = std::chrono::steady_clock;

size_t countEntries(const char *directory)
{
    return static_cast<size_t>(std::distance(std::filesystem::directory_iterator(directory), {}));
}

// exitAbruptly() passes TSan's last look by, so a race must fail its process when it is found.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
extern "C" __attribute__((visibility("default"))) const char *__tsan_default_options()
{
    return "halt_on_error=1";
}

void exitAbruptly(int status)
{
    for (;;)
        syscall(SYS_exit_group, status);
}

void sleepMs(int milliseconds)
{
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

double unloadedClock(pid_t pid)
{
    int64_t ranNs = 0, queuedNs = 0; // not every kernel tells
    std::ifstream("/proc/" + std::to_string(pid) + "/schedstat") >> ranNs >> queuedNs;
    auto now = Clock::now().time_since_epoch() - std::chrono::nanoseconds(queuedNs);
    return std::chrono::duration<double>(now).count();
}

bool eventually(const std::function<bool()> &condition)
{
    for (auto deadline = Clock::now() + std::chrono::milliseconds(kPatience); !condition();
         sleepMs(1)) {
        if (Clock::now() > deadline)
            return false;
    }
    return true;
}

void stopProcess(pid_t pid)
{
    kill(pid, SIGSTOP);
    EXPECT_TRUE(eventually([&] {
        std::string line;
        std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
        return line.find(") T ") != std::string::npos;
    }));
}

Log::Log() : file_(memfd_create("log", 0)), saved_(dup(STDERR_FILENO))
{
    fcntl(file_, F_SETFL, O_APPEND);
    dup2(file_, STDERR_FILENO);
}

Log::~Log()
{
    dup2(saved_, STDERR_FILENO);
    if (testing::Test::HasFailure())
        std::printf("Standard error:\n%s", text().c_str());
    close(saved_);
    close(file_);
}

std::string Log::text() const
{
    std::ifstream file("/proc/self/fd/" + std::to_string(file_));
    return {std::istreambuf_iterator<char>(file), {}};
}

int Log::count(const std::string &words) const
{
    std::string all = text();
    int found = 0;
    for (size_t at = all.find(words); at != std::string::npos; at = all.find(words, at + 1))
        found++;
    return found;
}

void forbidSystemCall(int number, int error, std::optional<unsigned> request)
{
    sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<unsigned>(number), 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, request.value_or(0), 0, request.has_value()),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<unsigned>(error)),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog program{std::size(filter), filter};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}
