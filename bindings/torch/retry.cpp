#include "retry.hpp"

#include <frameobject.h>

#include <unordered_set>

#include "callers.hpp"

namespace stagewire::retry {
namespace {

namespace py = pybind11;

// Needs the GIL.
py::object &failures()
{
    static auto *const set = new py::object; // never destroyed, since Python may be gone by then
    if (!*set)
        *set = py::module_::import("weakref").attr("WeakSet")();
    return *set;
}

// Clearing the frame of a generator or a coroutine that is only suspended would close it.
bool belongsToGenerator(py::handle frame)
{
    auto *raw = reinterpret_cast<PyFrameObject *>(frame.ptr());
#if PY_VERSION_HEX >= 0x030B0000
    return static_cast<bool>(py::reinterpret_steal<py::object>(PyFrame_GetGenerator(raw)));
#else
    return raw->f_gen != nullptr;
#endif
}

void clearFramesOf(py::handle exception, std::unordered_set<PyObject *> &seen)
{
    if (exception.is_none() || !seen.insert(exception.ptr()).second)
        return;
    for (py::object entry = exception.attr("__traceback__"); !entry.is_none();
         entry = entry.attr("tb_next")) {
        py::object frame = entry.attr("tb_frame");
        if (belongsToGenerator(frame))
            continue;
        if (PyObject *cleared = PyObject_CallMethod(frame.ptr(), "clear", nullptr))
            Py_DECREF(cleared);
        else
            PyErr_Clear(); // it is still running
    }
    clearFramesOf(exception.attr("__cause__"), seen);
    clearFramesOf(exception.attr("__context__"), seen);
}

} // namespace

bool BlockingCall::isActive()
{
    return depth_ > 0 ||
           isCalledFrom("torch.distributed.distributed_c10d", {"send", "recv", "barrier"}, 1);
}

void Attempt::joinBatch()
{
    static thread_local c10::intrusive_ptr<Batch> current;
    bool continues = std::exchange(open_, true);
    if (!current || current->failed > 0 || !(continues || current.unique()))
        current = c10::make_intrusive<Batch>();
    batch_ = current;
}

void Attempt::fail()
{
    beginWait();
    noteFailure();
    for (State state : {State::Posted, State::Doubted}) {
        if (state_.compare_exchange_strong(state, State::Failed) && batch_)
            batch_->failed++;
    }
}

void Attempt::claim()
{
    if (state_.exchange(State::Claimed) == State::Failed && batch_)
        batch_->failed--;
}

void Attempt::doubt()
{
    noteFailure();
    State posted = State::Posted;
    state_.compare_exchange_strong(posted, State::Doubted);
}

bool Attempt::isGivenUp() const
{
    return state_ == State::Posted ? batch_ && batch_->failed > 0 : !isClaimed();
}

void noteFailure()
{
    hasFailures = true;
}

void noteFailure(py::handle exception)
{
    if (PyType_SUPPORTS_WEAKREFS(Py_TYPE(exception.ptr()))) // KeyboardInterrupt does not
        failures().attr("add")(exception);
    noteFailure();
}

void clearFinishedFrames()
{
    if (!hasFailures.exchange(false) || !Py_IsInitialized())
        return;
    py::gil_scoped_acquire gil;
    py::list exceptions(failures());
    failures().attr("clear")();
    exceptions.append(py::module_::import("sys").attr("exc_info")()[py::int_(1)]);
    std::unordered_set<PyObject *> seen;
    for (py::handle exception : exceptions)
        clearFramesOf(exception, seen);
}

} // namespace stagewire::retry
