#include "job.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include "sim/sim.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

using Clock = std::chrono::steady_clock;

constexpr int kFatalExit = 70;

struct Shared {
    pthread_barrier_t barrier;
    std::atomic<pid_t> pids[256];
    std::atomic<Clock::time_point> diedAt;
};

testing::AssertionResult failedWith(sw_status_t actual, sw_status_t expected,
                                    const std::string &text)
{
    std::string message = actual > SW_PENDING ? sw_last_error() : "";
    if (actual == expected && message.find(text) != std::string::npos)
        return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "expected \"" << sw_status_text(expected) << "\" with \"" << text << "\", got \""
           << sw_status_text(actual) << "\": " << message;
}

void sleepMs(int milliseconds)
{
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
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

Gate::Gate(void *stream)
{
    sim::launch(stream, [open = open_] {
        EXPECT_TRUE(eventually([&] { return open->load(); }))
            << "something waited for a gated stream";
    });
}

// ---- Links ----

const std::vector<Link> &allLinks()
{
    static const std::vector<Link> links = {
        {.name = "Default", .environment = {}},
        {.name = "SingleCopy", .environment = {{"STAGEWIRE_SINGLE_COPY", "1"}}},
        {.name = "Ring", .environment = {{"STAGEWIRE_SINGLE_COPY", "0"}}},
        {.name = "ReadsForbidden",
         .environment = {{"STAGEWIRE_SINGLE_COPY", "1"}},
         .readsForbidden = true},
        {.name = "Tcp", .environment = {{"STAGEWIRE_LINK", "tcp"}}},
        {.name = "CudaTcp",
         .environment = {{"STAGEWIRE_LINK", "tcp"}, {"STAGEWIRE_NCCL", "0"}},
         .cuda = true},
        {.name = "Cuda", .environment = {}, .cuda = true},
        {.name = "CudaProven", .environment = {}, .cuda = true, .devices = 2, .proven = true},
        {.name = "CudaOneQueue",
         .environment = {{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}},
         .cuda = true,
         .devices = 2},
        {.name = "CudaNoPeerAccess",
         .environment = {{"SIM_PEER_ACCESS", "none"}},
         .cuda = true,
         .devices = 2},
    };
    return links;
}

const Link &linkNamed(const std::string &name)
{
    return *std::ranges::find(allLinks(), name, &Link::name);
}

std::string linkName(const testing::TestParamInfo<Link> &info)
{
    return info.param.name;
}

Environment Link::budget(int mebibytes) const
{
    return {{cuda ? "STAGEWIRE_CUDA_STAGING" : "STAGEWIRE_SEND_BUDGET",
             std::to_string(mebibytes) + "MiB"}};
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

// ---- Buffers ----

// Its period is a prime, so that a piece in the wrong place shows. A longer buffer repeats the
// result, since fresh memory is slow under the sanitizers.
static std::string pattern(int seed, int64_t length)
{
    std::string bytes(std::min<size_t>(length, size_t{32} * 4099), '\0');
    const size_t period = std::min<size_t>(4099, bytes.size());
    auto state = static_cast<uint32_t>(seed) * 2654435761U;
    for (size_t i = 0; i < period; i++, state = state * 1664525U + 1013904223U)
        bytes[i] = static_cast<char>(state >> 24);
    for (size_t done = period; done < bytes.size(); done *= 2)
        std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
    return bytes;
}

Buffer::Buffer(size_t size, sw_memory_t memory, int device, void *stream)
    : length(static_cast<int64_t>(size)),
      tensor{memory == SW_MEMORY_CUDA ? sim::allocate(size, device) : new char[size],
             &length,
             1,
             SW_UINT8,
             memory,
             device,
             stream}
{
}

Buffer::~Buffer()
{
    if (tensor.memory == SW_MEMORY_CPU) {
        delete[] static_cast<char *>(tensor.data);
        return;
    }
    sim::synchronize(tensor.stream);
    sim::release(tensor.data);
}

void Buffer::fill(int seed, void *stream)
{
    bool onGpu = tensor.memory == SW_MEMORY_CUDA;
    auto write = [onGpu, to = static_cast<char *>(tensor.data), size = static_cast<size_t>(length),
                  bytes = pattern(seed, length)] {
        for (size_t at = 0; at < size; at += bytes.size()) {
            size_t count = std::min(bytes.size(), size - at);
            if (onGpu)
                sim::copy(to + at, bytes.data(), count);
            else
                bytes.copy(to + at, count);
        }
    };
    if (onGpu)
        sim::launch(stream, write);
    else
        write();
}

bool Buffer::holds(int seed, void *stream) const
{
    bool onGpu = tensor.memory == SW_MEMORY_CUDA, same = true;
    std::string expected = pattern(seed, length), copied(onGpu ? expected.size() : 0, '\0');
    auto compare = [&] {
        for (size_t at = 0, size = static_cast<size_t>(length); at < size; at += expected.size()) {
            size_t count = std::min(expected.size(), size - at);
            const char *found = static_cast<char *>(tensor.data) + at;
            if (onGpu)
                sim::copy(copied.data(), found, count);
            same &= std::memcmp(onGpu ? copied.data() : found, expected.data(), count) == 0;
        }
    };
    if (onGpu) {
        sim::launch(stream, compare);
        sim::synchronize(stream);
    } else {
        compare();
    }
    return same;
}

// ---- Ranks ----

Rank::Rank(int number, int count, const Link &chosen, Shared &shared, std::string directory)
    : rank(number), size(count), peer(1 - number), link(chosen),
      device(std::getenv("CUDA_VISIBLE_DEVICES") ? 0 : number % chosen.devices),
      storeDirectory(std::move(directory)),
      stream(chosen.cuda ? sim::createStream(device) : nullptr), shared_(shared)
{
}

sw_status_t Rank::tryJoin(Group &joined, int64_t timeoutMs, const char *name)
{
    sw_store_t *store = nullptr;
    EXPECT_OK(sw_file_store_open(storeDirectory.c_str(), &store));
    sw_group_config_t config{sizeof config, store,     name,    rank,   size,
                             nullptr,       timeoutMs, nullptr, nullptr};
    sw_group_t *made = nullptr;
    sw_status_t status = sw_group_create(&config, &made);
    sw_file_store_close(store);
    joined = Group(made, sw_group_destroy);
    return status;
}

Group Rank::join(const char *name)
{
    Group joined;
    EXPECT_OK(tryJoin(joined, kPatience, name));
    return joined;
}

void Rank::meet()
{
    pthread_barrier_wait(&shared_.barrier);
}

pid_t Rank::pidOf(int other) const
{
    return shared_.pids[other];
}

void Rank::outlive(int other) const
{
    EXPECT_TRUE(eventually([&] { return kill(pidOf(other), 0) != 0; }));
}

void Rank::die()
{
    if (testing::Test::HasFailure())
        _exit(1);
    shared_.diedAt = Clock::now();
    for (;;)
        kill(getpid(), SIGKILL);
}

double Rank::secondsSinceDeath() const
{
    return std::chrono::duration<double>(Clock::now() - shared_.diedAt.load()).count();
}

void Rank::expectFatal(std::vector<std::string> words)
{
    static std::vector<std::string> expected;
    expected = std::move(words);
    sw_set_fatal_hook([](const char *report) {
        for (const std::string &each : expected)
            EXPECT_TRUE(std::strstr(report, each.c_str())) << each << " is not in: " << report;
        std::fflush(nullptr);
        _exit(testing::Test::HasFailure() ? 1 : kFatalExit);
    });
}

void Rank::leaveStreamHeld()
{
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
}

Buffer &Rank::buffer(size_t bytes, int seed)
{
    auto made =
        std::make_shared<Buffer>(bytes, link.cuda ? SW_MEMORY_CUDA : SW_MEMORY_CPU, device, stream);
    made->fill(seed);
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    return *buffers_.emplace_back(made);
}

Request Rank::isend(const Buffer &buffer, int to, int64_t tag, const Group &in)
{
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_isend((in ? in : group).get(), &buffer.tensor, to, tag, &request));
    return {request, sw_request_free};
}

Request Rank::irecv(const Buffer &buffer, int from, int64_t tag, const Group &in)
{
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_irecv((in ? in : group).get(), &buffer.tensor, from, tag, &request));
    return {request, sw_request_free};
}

Request Rank::ibarrier()
{
    sw_request_t *request = nullptr;
    EXPECT_OK(sw_ibarrier(group.get(), &request));
    return {request, sw_request_free};
}

sw_status_t Rank::wait(const Request &request, int64_t timeoutMs)
{
    return sw_request_wait_stream(request.get(), stream, timeoutMs);
}

void Rank::send(size_t bytes, int seed, int to, int64_t tag, const Group &in)
{
    Buffer &sent = buffer(bytes, seed);
    ASSERT_OK(wait(isend(sent, to, tag, in)));
    sent.fill(kBlank); // a completed send must not depend on it
}

void Rank::expect(size_t bytes, int seed, int from, int64_t tag, const Group &in)
{
    Buffer &received = buffer(bytes);
    ASSERT_OK(wait(irecv(received, from, tag, in)));
    EXPECT_TRUE(received.holds(seed)) << bytes << " bytes from rank " << from << ", seed " << seed;
}

uint64_t Rank::bytesBy(int source, sw_path_t path) const
{
    uint64_t bytes = 0;
    EXPECT_OK(sw_group_bytes_received(group.get(), source, path, &bytes));
    return bytes;
}

std::string Rank::cudaPathTo(int other) const
{
    char text[1000] = "";
    EXPECT_OK(sw_group_describe_path(group.get(), other, SW_MEMORY_CUDA, text, sizeof text));
    return text;
}

void Rank::provePaths()
{
    proving_ = join("proving");
    for (int other = 0; other < size; other++)
        send(kSmall, rank, other, 1, proving_);
    for (int other = 0; other < size; other++)
        expect(kSmall, other, other, 1, proving_);
    for (int other = 0; other < size; other++)
        EXPECT_TRUE(eventually([&] { return !cudaPathTo(other).ends_with("yet to be proven"); }));
    meet();
}

// ---- Jobs ----

static void setEnvironment(const Job &job, int rank)
{
    // NCCL carries tensors only between hosts, and refuses two ranks on one GPU of one host.
    Environment machine{{"SIM_GPUS", std::to_string(std::max(job.link.devices, 2))},
                        {"NCCL_HOSTID", std::to_string(rank)}};
    Environment own =
        job.rankEnvironment.contains(rank) ? job.rankEnvironment.at(rank) : Environment{};
    unsetenv("CUDA_VISIBLE_DEVICES"); // it names the machine's real GPUs
    for (const Environment &variables : {machine, job.link.environment, job.environment, own}) {
        for (const auto &[name, value] : variables)
            setenv(name.c_str(), value.c_str(), 1);
    }
}

// An engine that outlasted its groups stops on a thread, whose join an exit would cut short.
static bool engineIsStopping()
{
    for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        if (std::ifstream(task.path() / "comm") >> name && name == "sw-stop")
            return true;
    }
    return false;
}

[[noreturn]] static void runRank(const Job &job, int rank, Shared &shared,
                                 const std::string &directory,
                                 const std::function<void(Rank &)> &body)
{
    shared.pids[rank] = getpid();
    setEnvironment(job, rank);
    if (job.link.readsForbidden)
        forbidSystemCall(SYS_process_vm_readv, EPERM);
    {
        SCOPED_TRACE("rank " + std::to_string(rank));
        Rank me(rank, job.size, job.link, shared, directory);
        if (job.join)
            me.group = me.join();
        if (job.join && job.link.proven)
            me.provePaths();
        body(me);
    }
    EXPECT_TRUE(eventually([] { return !engineIsStopping(); }));
    bool failed = testing::Test::HasFailure();
#ifdef __SANITIZE_ADDRESS__
    failed |= __lsan_do_recoverable_leak_check() != 0;
#endif
    std::fflush(nullptr);
    _exit(failed ? 1 : 0);
}

void Job::run(const std::function<void(Rank &)> &body) const
{
    void *memory =
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    auto &shared = *new (memory) Shared{};
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared.barrier, &attributes, static_cast<unsigned>(size));
    std::string directory = std::filesystem::temp_directory_path() / "stagewire-test-XXXXXX";
    ASSERT_TRUE(mkdtemp(directory.data()));

    std::map<pid_t, int> running;
    std::fflush(nullptr);
    for (int rank = 0; rank < size; rank++) {
        pid_t pid = fork();
        ASSERT_GE(pid, 0);
        if (pid == 0)
            runRank(*this, rank, shared, directory, body);
        running[pid] = rank;
    }
    for (auto deadline = Clock::now() + std::chrono::milliseconds(2 * kPatience);
         !running.empty() && !testing::Test::HasFailure(); sleepMs(2)) {
        std::erase_if(running, [&](const auto &entry) {
            int status = 0;
            if (waitpid(entry.first, &status, WNOHANG) == 0)
                return false;
            EXPECT_EQ(status, killed.contains(entry.second)  ? SIGKILL
                              : fatal.contains(entry.second) ? W_EXITCODE(kFatalExit, 0)
                                                             : 0)
                << "rank " << entry.second;
            return true;
        });
        EXPECT_TRUE(Clock::now() < deadline) << "the job hung";
    }
    for (const auto &[pid, rank] : running) {
        kill(pid, SIGKILL);
        waitpid(pid, nullptr, 0);
    }
    std::filesystem::remove_all(directory);
    munmap(memory, sizeof(Shared));
}
