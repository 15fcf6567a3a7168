#include "values.hpp"

#include <torch/csrc/autograd/python_variable.h>

#include <sys/mman.h>

#include <cstring>

#include "errors.hpp"
#include "tensors.hpp"

namespace stagewire {
namespace {

py::object owned(PyObject *object)
{
    if (!object)
        throw py::error_already_set();
    return py::reinterpret_steal<py::object>(object);
}

// Lone surrogates are legal in a str, and file names have them.
constexpr const char *kAnyString = "surrogatepass";
// Steps that lead to no element of a container.
constexpr Py_ssize_t kTheKeyItself = -1, kIntoObject = -2;

// Gives an object's (name, contents, context), or the reason why it cannot travel.
py::object takeApart(py::handle object)
{
    static auto *const function = new py::object; // never destroyed: Python may be gone by then
    if (!*function)
        *function = py::module_::import("stagewire._types").attr("take_apart");
    return (*function)(object);
}

} // namespace

// ---- From Python ----

Flattened::Flattened(py::handle value, const char *name, bool forSending)
    : name_(name), forSending_(forSending)
{
    add(value);
}

std::string Flattened::place() const
{
    std::string text = name_;
    for (const Step &step : path_) {
        if (step.position == kTheKeyItself)
            return "a key of " + text;
        if (step.position == kIntoObject)
            continue;
        text += "[" + (step.key ? std::string(py::repr(step.key)) : std::to_string(step.position)) +
                "]";
    }
    return text;
}

sw_item_t &Flattened::addItem(sw_kind_t kind)
{
    if (items_.size() == SW_MAX_VALUE_ITEMS)
        throw py::value_error(c10::str("stagewire: ", name_, " has more than ", SW_MAX_VALUE_ITEMS,
                                       " items; put long runs of numbers in a tensor"));
    sw_item_t &item = items_.emplace_back();
    item.kind = kind;
    return item;
}

// Exact types only: a subclass, such as a named tuple, is an object.
void Flattened::add(py::handle object)
{
    PyObject *raw = object.ptr();
    if (mark_ && THPVariable_Check(raw) && THPVariable_Unpack(raw).requires_grad()) {
        py::handle mark = std::exchange(mark_, {});
        addObject(mark(object));
        mark_ = mark;
    } else if (THPVariable_CheckExact(raw)) {
        addTensor(object);
    } else if (object.is_none()) {
        addItem(SW_KIND_NONE);
    } else if (PyBool_Check(raw)) {
        addItem(SW_KIND_BOOL).integer = raw == Py_True;
    } else if (PyLong_CheckExact(raw)) {
        addInteger(object);
    } else if (PyFloat_CheckExact(raw)) {
        addItem(SW_KIND_FLOAT).real[0] = PyFloat_AS_DOUBLE(raw);
    } else if (PyComplex_CheckExact(raw)) {
        sw_item_t &item = addItem(SW_KIND_COMPLEX);
        item.real[0] = PyComplex_RealAsDouble(raw);
        item.real[1] = PyComplex_ImagAsDouble(raw);
    } else if (PyUnicode_CheckExact(raw) && PyUnicode_IS_COMPACT_ASCII(raw)) { // is UTF-8 already
        addItem(SW_KIND_STRING).bytes = {static_cast<const char *>(PyUnicode_DATA(raw)),
                                         static_cast<size_t>(PyUnicode_GET_LENGTH(raw))};
        borrowed_.push_back(py::reinterpret_borrow<py::object>(object));
    } else if (PyUnicode_CheckExact(raw)) {
        addBytes(SW_KIND_STRING, owned(PyUnicode_AsEncodedString(raw, "utf-8", kAnyString)));
    } else if (PyBytes_CheckExact(raw)) {
        addBytes(SW_KIND_BYTES, py::reinterpret_borrow<py::object>(object));
    } else if (PyList_CheckExact(raw) || PyTuple_CheckExact(raw)) {
        addSequence(PyList_CheckExact(raw) ? SW_KIND_LIST : SW_KIND_TUPLE, object);
    } else if (PyDict_CheckExact(raw)) {
        addDict(object);
    } else {
        addOther(object);
    }
}

void Flattened::addOther(py::handle object)
{
    if (py::isinstance<Marked>(object)) {
        const auto &marked = object.cast<const Marked &>();
        py::handle outer = std::exchange(mark_, marked.mark);
        add(marked.value);
        mark_ = outer;
        return;
    }
    py::object parts = takeApart(object);
    if (py::isinstance<py::str>(parts))
        throw py::type_error(c10::str("stagewire: ", place(), " is of type ",
                                      Py_TYPE(object.ptr())->tp_name, ", which cannot travel. ",
                                      parts.cast<std::string>()));
    addObject(parts);
}

// One with no name arrives as its contents alone.
void Flattened::addObject(const py::tuple &parts)
{
    py::object name = parts[0];
    if (!name.is_none())
        addBytes(SW_KIND_OBJECT, owned(PyUnicode_AsEncodedString(name.ptr(), "utf-8", kAnyString)));
    descend({{}, kIntoObject}, parts[1]);
    if (!name.is_none())
        descend({{}, kIntoObject}, parts[2]);
}

void Flattened::addBytes(sw_kind_t kind, py::object bytes)
{
    // The library checks this too, but each mention of a string is encoded anew before that.
    if ((bytesHeld_ += PyBytes_GET_SIZE(bytes.ptr())) > SW_MAX_VALUE_BYTES)
        fail("strings and bytes may total 1 GiB; send more as a tensor");
    addItem(kind).bytes = {PyBytes_AS_STRING(bytes.ptr()),
                           static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
    borrowed_.push_back(std::move(bytes));
}

void Flattened::addInteger(py::handle object)
{
    int overflow = 0;
    int64_t integer = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    if (overflow)
        addBytes(SW_KIND_BIG_INT, owned(PyNumber_ToBase(object.ptr(), 16)).attr("encode")());
    else
        addItem(SW_KIND_INT).integer = integer;
}

void Flattened::addTensor(py::handle object)
{
    const at::Tensor &tensor = THPVariable_Unpack(object.ptr());
    const char *problem = keysEntered_ ? "a tensor cannot be a key" : whyUnsupported(tensor);
    if (problem)
        throw py::type_error(c10::str("stagewire: ", place(), ": ", problem));
    if (forSending_)
        check(checkUse(tensor, isDense(tensor) ? SW_USE_SEND : SW_USE_READ));
    tensors_.push_back(!forSending_ || isDense(tensor) ? tensor : pack(tensor));
    sw_item_t &item = addItem(SW_KIND_TENSOR);
    if (forSending_)
        item.tensor = describe(tensors_.back(), false);
}

void Flattened::descend(Step step, py::handle object)
{
    if (path_.size() == SW_MAX_VALUE_DEPTH)
        throw py::value_error(c10::str("stagewire: ", name_, " is nested more than ",
                                       SW_MAX_VALUE_DEPTH, " deep, or contains itself"));
    path_.push_back(step);
    add(object);
    path_.pop_back();
}

// Both walk a copy, since packing a tensor can run Python code that changes the container.
void Flattened::addSequence(sw_kind_t kind, py::handle object)
{
    py::tuple elements = owned(PySequence_Tuple(object.ptr()));
    addItem(kind).length = elements.size();
    for (Py_ssize_t position = 0; py::handle element : elements)
        descend({{}, position++}, element);
}

void Flattened::addDict(py::handle object)
{
    py::dict entries = owned(PyDict_Copy(object.ptr()));
    addItem(SW_KIND_DICT).length = entries.size();
    for (auto [key, element] : entries) {
        keysEntered_++;
        descend({{}, kTheKeyItself}, key);
        keysEntered_--;
        descend({key, 0}, element);
    }
}

// ---- To Python ----

namespace {

struct Rebuilder {
    const sw_item_t *nextItem;
    const at::Tensor *nextTensor;
    py::handle makeObject;

    static py::object text(const sw_item_t &item)
    {
        return owned(PyUnicode_DecodeUTF8(item.bytes.data, static_cast<Py_ssize_t>(item.bytes.size),
                                          kAnyString));
    }

    // Most of a large one's cost is page faults, so it asks for huge pages, as numpy's arrays do.
    static py::object bytes(const sw_item_t &item)
    {
        constexpr size_t kHugePage = 2 << 20;
        const size_t size = item.bytes.size;
        if (size < 2 * kHugePage)
            return py::bytes(item.bytes.data, size);
        py::object made = owned(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
        char *start = PyBytes_AS_STRING(made.ptr());
        size_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
        madvise(start + skipped, (size - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
        std::memcpy(start, item.bytes.data, size);
        return made;
    }

    py::object object(const sw_item_t &item)
    {
        py::object contents = next();
        py::object context = next();
        return makeObject(text(item), contents, context);
    }

    py::object container(const sw_item_t &item)
    {
        if (item.kind == SW_KIND_DICT) {
            py::dict dict;
            for (size_t i = 0; i < item.length; i++) {
                py::object key = next();
                dict[key] = next();
            }
            return dict;
        }
        py::list list(item.length);
        for (size_t i = 0; i < item.length; i++)
            list[i] = next();
        return item.kind == SW_KIND_LIST ? py::object(list) : py::tuple(list);
    }

    py::object next()
    {
        const sw_item_t &item = *nextItem++;
        switch (item.kind) {
        case SW_KIND_NONE:
            return py::none();
        case SW_KIND_BOOL:
            return py::bool_(item.integer != 0);
        case SW_KIND_INT:
            return py::int_(item.integer);
        case SW_KIND_BIG_INT:
            return owned(PyLong_FromString(std::string(item.bytes.data, item.bytes.size).c_str(),
                                           nullptr, 16));
        case SW_KIND_FLOAT:
            return py::float_(item.real[0]);
        case SW_KIND_COMPLEX:
            return owned(PyComplex_FromDoubles(item.real[0], item.real[1]));
        case SW_KIND_STRING:
            return text(item);
        case SW_KIND_OBJECT:
            return object(item);
        case SW_KIND_BYTES:
            return bytes(item);
        case SW_KIND_TENSOR:
            return owned(THPVariable_Wrap(*nextTensor++));
        default:
            return container(item);
        }
    }
};

} // namespace

py::object rebuild(const sw_value_t &value, const std::vector<at::Tensor> &tensors,
                   py::handle makeObject)
{
    return Rebuilder{value.items, tensors.data(), makeObject}.next();
}

void defineValues(py::module_ &module)
{
    py::class_<Marked>(module, "Marked").def(py::init<py::object, py::object>());
    module.def("hand_over", [](py::handle value, py::handle makeObject) {
        Flattened flattened(value, "value", false);
        return rebuild(flattened.value(), flattened.tensors(), makeObject);
    });
}

} // namespace stagewire
