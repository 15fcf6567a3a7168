// Between Python objects and the library's values. Everything here needs the GIL.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/utils/pybind.h>

#include <vector>

#include "stagewire.h"

namespace stagewire {

// A value to send, in which each tensor that requires grad gives way to the object whose parts
// `mark(tensor)` returns: (name, contents, context).
struct Marked {
    py::object value, mark;
};

// A long list's items are megabytes, which would otherwise be faulted in for each value.
template <class Element>
struct RecyclingAllocator {
    using value_type = Element;

    Element *allocate(size_t count)
    {
        if (void *memory = sw_buffer_new(count * sizeof(Element)))
            return static_cast<Element *>(memory);
        throw std::bad_alloc();
    }
    void deallocate(Element *memory, size_t) { sw_buffer_free(memory); }
    bool operator==(const RecyclingAllocator &) const = default;
};

// A Python value as items, which point into objects that this keeps alive.
class Flattened {
public:
    // Raises for what cannot travel, naming where it sits within `name`. Tensors are packed and
    // their items filled in only `forSending`.
    Flattened(py::handle value, const char *name, bool forSending);

    sw_value_t value() { return {items_.data(), items_.size()}; }
    const std::vector<at::Tensor> &tensors() const { return tensors_; }

private:
    struct Step {
        py::handle key; // null unless it leads to an element of a dict
        Py_ssize_t position;
    };

    void add(py::handle object);
    void addBytes(sw_kind_t kind, py::object bytes);
    void addInteger(py::handle object);
    void addTensor(py::handle object);
    void addSequence(sw_kind_t kind, py::handle object);
    void addDict(py::handle object);
    void addOther(py::handle object);
    void addObject(const py::tuple &parts);
    sw_item_t &addItem(sw_kind_t kind);
    void descend(Step step, py::handle object);
    std::string place() const;

    const char *name_;
    bool forSending_;
    int keysEntered_ = 0;
    size_t bytesHeld_ = 0;
    py::handle mark_;
    std::vector<Step> path_;
    std::vector<sw_item_t, RecyclingAllocator<sw_item_t>> items_;
    std::vector<at::Tensor> tensors_;
    std::vector<py::object> borrowed_;
};

// `tensors` stand for the value's tensor items, in order. Each object is made by
// `makeObject(name, contents, context)`.
py::object rebuild(const sw_value_t &value, const std::vector<at::Tensor> &tensors,
                   py::handle makeObject);

// Adds Marked, and `hand_over(value, make_object)`, which gives what a receiver would get but
// copies no tensor.
void defineValues(py::module_ &module);

} // namespace stagewire
