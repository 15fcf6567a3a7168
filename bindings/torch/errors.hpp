// Turns the library's statuses, and Ctrl-C, into exceptions.
#pragma once

#include <chrono>
#include <exception>
#include <string>

#include "stagewire.h"

namespace stagewire {

// A torch.distributed.DistBackendError, or the subclass that Python has for the status. For a
// peer's failure, call these before the library is called again.
std::exception_ptr makeError(const std::string &message, sw_status_t status = SW_ERR_INVALID);
[[noreturn]] void fail(const std::string &message, sw_status_t status = SW_ERR_INVALID);
// For a wait of the shim's own, such as for "a future". Following the waits takes a moment.
std::exception_ptr makeTimeout(const char *what, sw_request_t *request,
                               std::chrono::duration<double> waited);
// One line on stderr. It takes no GIL, so it is safe in a destructor and at exit.
void warn(const char *message) noexcept;
// For a CUDA stream that waits for what will never come. Letting it go would have the program
// compute on garbage, and leaving it would hang, so this logs the cause and exits.
[[noreturn]] void endProcess(const std::string &cause) noexcept;

// Throws unless the status is SW_OK; for SW_ERR_INTERRUPTED, what the signal's handler raised.
void check(sw_status_t status);
// The same, with a message that was saved before other calls into the library.
void check(sw_status_t status, const std::string &cause);

// Whether the request has completed in this process, and no longer borrows anything.
bool hasEnded(const sw_request_t *request);
// Inside a catch block: the exception's message, with no backtrace.
std::string currentErrorText();

// Lets Python's signal handlers run during the library's waits, and the library end the process.
void installHooks();
// Runs those handlers for a wait of the shim's own.
void throwIfInterrupted();

// Around one of the library's waits, which looks for signals only now and then. Python would raise
// a Ctrl-C that came just before the message, with the message already taken.
class LateSignals {
public:
    // For a wait that has ended well: SW_OK, or SW_ERR_INTERRUPTED for check() to throw.
    sw_status_t poll() const;

private:
    static long tick();

    const long began_ = tick();
};

} // namespace stagewire
