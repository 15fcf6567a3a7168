#include "errors.hpp"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>
#include <sysexits.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

namespace stagewire {
namespace {

thread_local std::exception_ptr raisedBySignal;

int runSignalHandlers()
{
    // Python runs handlers on its main thread alone, so others need not queue for the GIL.
    if (gettid() != getpid() || !Py_IsInitialized())
        return 0;
    pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0)
        return 0;
    raisedBySignal = std::make_exception_ptr(pybind11::error_already_set());
    return 1;
}

// No exit handler runs: CUDA's would wait for the stream, and Python's could save a checkpoint.
[[noreturn]] void exitWithStreamHeld(const char * = nullptr) noexcept
{
    warn("ending this process, so that its GPU computes nothing from data that never came");
    _exit(EX_SOFTWARE);
}

} // namespace

std::exception_ptr makeError(const std::string &message)
{
    return std::make_exception_ptr(c10::DistBackendError("stagewire: " + message));
}

void fail(const std::string &message)
{
    std::rethrow_exception(makeError(message));
}

void warn(const char *message) noexcept
{
    std::fprintf(stderr, "stagewire: %s\n", message);
}

void endProcess(const std::string &cause) noexcept
{
    warn(cause.c_str());
    exitWithStreamHeld();
}

void check(sw_status_t status)
{
    if (status != SW_OK)
        check(status, sw_last_error());
}

void check(sw_status_t status, const std::string &cause)
{
    // A signal during an NCCL launch fails the transfers, and so surfaces with their error.
    if (status != SW_OK && raisedBySignal)
        std::rethrow_exception(std::exchange(raisedBySignal, nullptr));
    if (status != SW_OK)
        fail(cause);
}

bool hasEnded(const sw_request_t *request)
{
    sw_status_t status = sw_request_status(request);
    return status != SW_PENDING && status != SW_ERR_FORKED;
}

std::string currentErrorText()
{
    try {
        throw;
    } catch (const c10::Error &error) {
        return error.what_without_backtrace();
    } catch (const std::exception &error) {
        return error.what();
    }
}

void installHooks()
{
    sw_set_fatal_hook(exitWithStreamHeld);
    sw_set_interrupt_hook(runSignalHandlers);
}

void throwIfInterrupted()
{
    if (runSignalHandlers())
        check(SW_ERR_INTERRUPTED);
}

} // namespace stagewire
