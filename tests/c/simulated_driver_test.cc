// The simulated driver's own tests: it must be as strict as CUDA, and each control must work.
#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <future>

#include "job.h"
#include "sim/sim.h"

#define EXPECT_CU(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace {

using namespace std::chrono_literals;

constexpr size_t kPage = 2 * kMiB;

CUcontext use(int gpu)
{
    CUcontext context = nullptr;
    EXPECT_CU(cuInit(0));
    EXPECT_CU(cuDevicePrimaryCtxRetain(&context, gpu));
    EXPECT_CU(cuCtxSetCurrent(context));
    return context;
}

// In a process of its own, with GPU 0's context current.
void onGpu(Environment environment, const std::function<void()> &body)
{
    Job{.size = 1, .environment = std::move(environment), .join = false}.run([&](Rank &) {
        use(0);
        body();
    });
}

CUstream newStream(unsigned flags = CU_STREAM_NON_BLOCKING)
{
    CUstream stream = nullptr;
    EXPECT_CU(cuStreamCreate(&stream, flags));
    return stream;
}

std::shared_ptr<CUevent_st> newEvent()
{
    CUevent event = nullptr;
    EXPECT_CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    return {event, cuEventDestroy};
}

CUdeviceptr newWord()
{
    CUdeviceptr word = 0;
    EXPECT_CU(cuMemAlloc(&word, sizeof(uint32_t)));
    return word;
}

uint32_t valueAt(CUdeviceptr word)
{
    uint32_t value = 0;
    sim::copy(&value, reinterpret_cast<void *>(word), sizeof value);
    return value;
}

std::future<CUresult> onAnotherThread(const std::function<CUresult()> &call)
{
    return std::async(std::launch::async, [=] {
        use(0);
        return call();
    });
}

bool isHeld(const std::future<CUresult> &call)
{
    return call.wait_for(30ms) == std::future_status::timeout;
}

CUresult create(CUmemGenericAllocationHandle *handle, size_t size = kPage)
{
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, {0}};
    return cuMemCreate(handle, size, &properties, 0);
}

CUresult map(CUmemGenericAllocationHandle handle, CUdeviceptr *address)
{
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, {0}}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    EXPECT_CU(cuMemAddressReserve(address, kPage, 0, 0, 0));
    EXPECT_CU(cuMemMap(*address, kPage, 0, handle, 0));
    return cuMemSetAccess(*address, kPage, &access, 1);
}

TEST(SimulatedDriver, StreamsEventsAndMemoryBelongToTheirGpu)
{
    onGpu({}, [] {
        CUstream first = newStream();
        CUdeviceptr word = newWord();
        auto event = newEvent();
        use(1);
        EXPECT_EQ(cuEventRecord(event.get(), newStream()), CUDA_ERROR_INVALID_HANDLE);
        EXPECT_EQ(cuStreamWriteValue32(newStream(), word, 1, 0), CUDA_ERROR_INVALID_VALUE);
        EXPECT_EQ(cuStreamWriteValue32(first, word, 1, 0), CUDA_ERROR_INVALID_CONTEXT);
        EXPECT_CU(cuCtxSetCurrent(nullptr));
        EXPECT_EQ(cuMemAlloc(&word, 1), CUDA_ERROR_INVALID_CONTEXT);
        EXPECT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_INVALID_CONTEXT);
    });
}

TEST(SimulatedDriver, TheLegacyStreamTakesTurnsWithBlockingStreamsOnly)
{
    onGpu({}, [] {
        CUdeviceptr word = newWord();
        for (uint32_t value = 0; CUstream blocking : {newStream(0), CU_STREAM_PER_THREAD}) {
            CUstream apart = newStream();
            Gate gate(nullptr);
            EXPECT_CU(cuStreamWriteValue32(blocking, word, value + 2, 0));
            EXPECT_CU(cuStreamWriteValue32(apart, word, value + 1, 0));
            EXPECT_CU(cuStreamSynchronize(apart));
            sleepMs(20);
            EXPECT_EQ(valueAt(word), value + 1);
            gate.open();
            EXPECT_CU(cuStreamSynchronize(CU_STREAM_LEGACY));
            EXPECT_EQ(valueAt(word), value += 2);
        }
    });
}

TEST(SimulatedDriver, AnEventOnAnIdleStreamNeedNotPassThroughItsQueue)
{
    for (bool passes : {true, false}) {
        onGpu({{"SIM_IDLE_EVENT", passes ? "passed" : "queued"}}, [=] {
            auto event = newEvent();
            simStall(0);
            EXPECT_CU(cuEventRecord(event.get(), newStream()));
            EXPECT_EQ(cuEventQuery(event.get()), passes ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY);
            simResume(0);
        });
    }
}

TEST(SimulatedDriver, ACaptureIsBrokenByWhatCudaForbids)
{
    onGpu({}, [] {
        CUstream stream = newStream(0), other = newStream();
        CUdeviceptr word = newWord();
        auto event = newEvent();
        auto outcome = [&](CUstreamCaptureMode mode, const std::function<void()> &during) {
            CUgraph graph = nullptr;
            EXPECT_CU(cuStreamBeginCapture(stream, mode));
            during();
            return cuStreamEndCapture(stream, &graph);
        };
        auto allocateElsewhere = [&] { onAnotherThread([&] { return cuMemAlloc(&word, 4); }); };
        const auto global = CU_STREAM_CAPTURE_MODE_GLOBAL, relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
        const auto broken = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        EXPECT_EQ(outcome(global, allocateElsewhere), broken);
        EXPECT_CU(outcome(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, allocateElsewhere));
        EXPECT_EQ(outcome(global, [&] { cuEventQuery(event.get()); }), broken);
        EXPECT_CU(outcome(relaxed, [&] { cuEventQuery(event.get()); }));
        EXPECT_EQ(outcome(relaxed, [] { cuCtxSynchronize(); }), broken);
        EXPECT_EQ(outcome(relaxed, [&] { cuStreamWriteValue32(nullptr, word, 1, 0); }), broken);
        EXPECT_CU(outcome(global, [] {
            CUstreamCaptureStatus status{};
            EXPECT_EQ(cuStreamIsCapturing(nullptr, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        }));
        auto forkWithoutJoining = [&] {
            EXPECT_CU(cuEventRecord(event.get(), stream));
            EXPECT_CU(cuStreamWaitEvent(other, event.get(), 0));
            EXPECT_CU(cuStreamWriteValue32(other, word, 1, 0));
        };
        EXPECT_EQ(outcome(global, forkWithoutJoining), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    });
}

TEST(SimulatedDriver, SomeCallsWaitForTheGpu)
{
    onGpu({{"SIM_WAITING_CALLS", "cuMemCreate"}}, [] {
        static char host[64];
        CUstream stream = newStream();
        CUdeviceptr word = newWord();
        CUmemGenericAllocationHandle handle = 0;
        EXPECT_CU(cuMemHostRegister(host, sizeof host, 0));
        CUdeviceptr mapped = 0;
        EXPECT_CU(create(&handle));
        EXPECT_CU(map(handle, &mapped));
        auto overfill = [&, own = newWord()] {
            for (int i = 0; i < 2000; i++)
                cuStreamWriteValue32(stream, own, i, 0);
            return CUDA_SUCCESS;
        };
        for (const auto &call : std::vector<std::function<CUresult()>>{
                 [&] { return cuMemFree(word); }, [] { return cuMemHostUnregister(host); },
                 [&] { return cuMemUnmap(mapped, kPage); }, [&] { return create(&handle); },
                 overfill}) {
            Gate gate(stream);
            auto result = onAnotherThread(call);
            EXPECT_TRUE(isHeld(result));
            gate.open();
            EXPECT_CU(result.get());
        }
    });
}

TEST(SimulatedDriver, AStalledGpuResumesAndAFaultedOneNeverDoes)
{
    onGpu({}, [] {
        CUstream stream = newStream();
        CUdeviceptr word = newWord();
        simStall(0);
        EXPECT_CU(cuStreamWriteValue32(stream, word, 1, 0));
        auto waiting = onAnotherThread([&] { return cuStreamSynchronize(stream); });
        EXPECT_TRUE(isHeld(waiting));
        simResume(0);
        EXPECT_CU(waiting.get());

        simStall(0);
        EXPECT_CU(cuStreamWriteValue32(stream, word, 2, 0));
        waiting = onAnotherThread([&] { return cuStreamSynchronize(stream); });
        simFault(0);
        simResume(0);
        EXPECT_EQ(waiting.get(), CUDA_ERROR_ILLEGAL_ADDRESS);
        EXPECT_EQ(cuStreamCreate(&stream, 0), CUDA_ERROR_ILLEGAL_ADDRESS);
        sleepMs(20);
        EXPECT_EQ(valueAt(word), 1U);
        use(1);
        EXPECT_CU(cuCtxSynchronize());
    });
}

TEST(SimulatedDriver, ANamedCallCanBeCountedDelayedFailedAndBlocked)
{
    onGpu({}, [] {
        simDelayCall("cuCtxSynchronize", 100);
        auto start = std::chrono::steady_clock::now();
        EXPECT_CU(cuCtxSynchronize());
        EXPECT_GE(std::chrono::steady_clock::now() - start, 100ms);
        simFailCall("cuCtxSynchronize", CUDA_ERROR_UNKNOWN);
        EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_UNKNOWN);
        EXPECT_EQ(simCallCount("cuCtxSynchronize"), 2);

        CUdeviceptr word = 0;
        simBlockCall("cuMemAlloc_v2");
        auto blocked = onAnotherThread([&] { return cuMemAlloc(&word, 1); });
        EXPECT_TRUE(eventually([] { return simBlockedThreads("cuMemAlloc") == 1; }));
        EXPECT_CU(cuStreamSynchronize(newStream()));
        EXPECT_TRUE(isHeld(blocked));
        simReleaseCall("cuMemAlloc");
        EXPECT_CU(blocked.get());
    });
}

TEST(SimulatedDriver, MemoryRunsOutAndPinningCanFail)
{
    onGpu({{"SIM_MEMORY_MIB", "8"}, {"SIM_HOST_REGISTER", "fails"}}, [] {
        CUmemGenericAllocationHandle handle = 0;
        CUdeviceptr address = 0;
        EXPECT_EQ(create(&handle, 5 * kPage), CUDA_ERROR_OUT_OF_MEMORY);
        simFillMemory(0, kPage);
        EXPECT_CU(create(&handle));
        EXPECT_CU(map(handle, &address));
        EXPECT_CU(cuMemRelease(handle));
        EXPECT_EQ(create(&handle), CUDA_ERROR_OUT_OF_MEMORY);
        EXPECT_CU(cuMemUnmap(address, kPage));
        EXPECT_CU(cuMemAlloc(&address, kPage));
        EXPECT_EQ(cuMemHostRegister(&address, sizeof address, 0), CUDA_ERROR_OUT_OF_MEMORY);
    });
}

TEST(SimulatedDriver, AttributesFollowTheSettings)
{
    onGpu({}, [] {
        for (auto [lacking, has102, has103] :
             {std::tuple{"nothing", 1, 1}, {"export", 1, 0}, {"virtual-memory", 0, 0}}) {
            simSet("SIM_DRIVER_LACKS", lacking);
            int mapping = -1, exporting = -1;
            CUmemGenericAllocationHandle handle = 0;
            EXPECT_CU(cuDeviceGetAttribute(&mapping, CUdevice_attribute(102), 0));
            EXPECT_CU(cuDeviceGetAttribute(&exporting, CUdevice_attribute(103), 0));
            EXPECT_EQ(std::pair(mapping, exporting), std::pair(has102, has103)) << lacking;
            EXPECT_EQ(create(&handle), has103 ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED);
        }
        for (std::string link : {"nvlink", "pcie", "none"}) {
            simSet("SIM_PEER_ACCESS", link.c_str());
            int access = -1;
            EXPECT_CU(cuDeviceCanAccessPeer(&access, 0, 1));
            EXPECT_EQ(access, link != "none") << link;
        }
    });
}

TEST(SimulatedDriver, AGpuKeepsItsIdentityUnderAnyOrdinal)
{
    for (auto [visible, ordinal] : {std::pair{"0,1", 1}, {"1", 0}, {"GPU-a1a1,7,0", 0}}) {
        onGpu({{"CUDA_VISIBLE_DEVICES", visible}}, [last = ordinal] {
            int count = 0;
            char bus[16] = "";
            CUuuid uuid{};
            EXPECT_CU(cuDeviceGetCount(&count));
            EXPECT_CU(cuDeviceGetPCIBusId(bus, sizeof bus, last));
            EXPECT_CU(cuDeviceGetUuid(&uuid, last));
            EXPECT_EQ(count, last + 1);
            EXPECT_STREQ(bus, "0000:11:00.0");
            EXPECT_EQ(std::string(uuid.bytes, 16), std::string(16, '\xa1'));
        });
    }
}

constexpr uint32_t kPattern = 0x5eed;
constexpr int kExportedFd = 200;

// Rank 0 exports a word of GPU 0. Rank 1 sees only GPU 1, and says what comes of importing it.
void expectImport(const Environment &settings, const std::string &expected)
{
    Job job{.environment = settings, .join = false};
    job.rankEnvironment[1] = {{"CUDA_VISIBLE_DEVICES", "1"}};
    job.run([&](Rank &me) {
        const auto type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        CUmemGenericAllocationHandle handle = 0;
        CUdeviceptr address = 0;
        use(0);
        if (int fd = -1; me.rank == 0) {
            EXPECT_CU(create(&handle));
            EXPECT_CU(map(handle, &address));
            sim::copy(reinterpret_cast<void *>(address), &kPattern, sizeof kPattern);
            EXPECT_CU(cuMemExportToShareableHandle(&fd, handle, type, 0));
            dup2(fd, kExportedFd);
        }
        me.meet();
        if (me.rank == 1) {
            auto path =
                "/proc/" + std::to_string(me.pidOf(0)) + "/fd/" + std::to_string(kExportedFd);
            auto *fd = reinterpret_cast<void *>(intptr_t{open(path.c_str(), O_RDWR)});
            CUresult imported = cuMemImportFromShareableHandle(&handle, fd, type);
            EXPECT_EQ(imported                       ? "error " + std::to_string(imported)
                      : map(handle, &address)        ? "no access"
                      : valueAt(address) == kPattern ? "right bytes"
                                                     : "wrong bytes",
                      expected);
        }
        me.meet();
    });
}

TEST(SimulatedDriver, AHiddenGpusMemoryCanBeImportedUnlessASettingSaysOtherwise)
{
    expectImport({}, "right bytes");
    expectImport({{"SIM_ISOLATED", "1"}}, "error 101");
    expectImport({{"SIM_IMPORT", "fails"}}, "error 101");
    expectImport({{"SIM_IMPORT", "garbles"}}, "wrong bytes");
    expectImport({{"SIM_PEER_ACCESS", "none"}}, "no access");
}

TEST(SimulatedDriver, AMistakeInATestEndsItsProcess)
{
    EXPECT_DEATH(simSet("SIM_IMPROT", "fails"), "there is no setting SIM_IMPROT");
    EXPECT_DEATH(simSet("SIM_IMPORT", "no"), "SIM_IMPORT must be one of");
}

} // namespace
