// Detects changes to tensors by value. A write through `.data` or NumPy changes no version counter.
#pragma once

#include "bindings/tensors.h"

namespace otflow::bindings {

// A copy of a list of float32 or float64 CPU tensors, each of at most two dimensions.
class TensorSnapshot {
public:
  explicit TensorSnapshot(const py::list &tensors) {
    for (const py::handle tensor : tensors)
      visit_values(tensor, [&](const Layout &layout, std::string_view bytes) {
        entries_.push_back({layout, std::string(bytes)});
      });
  }

  // Returns whether `tensors` have the shapes, dtypes and bit patterns of the copy.
  bool matches(const py::list &tensors) const {
    bool is_equal = tensors.size() == entries_.size();
    for (std::size_t i = 0; is_equal && i < entries_.size(); ++i)
      visit_values(py::object(tensors[i]), [&](const Layout &layout, std::string_view bytes) {
        is_equal = layout == entries_[i].layout && bytes == entries_[i].bytes;
      });
    return is_equal;
  }

private:
  using Layout = std::array<Index, 4>; // the item size, the rank and two sizes

  struct Entry {
    Layout layout;
    std::string bytes;
  };

  template <class Visit> static void visit_values(py::handle tensor, Visit visit) {
    TensorScope scope(py::reinterpret_borrow<py::object>(tensor));
    const TensorView &view = scope.get_like();
    if (!scope.is_cpu())
      raise_value_error("expected a tensor on the CPU; got one on {}", scope.get_device());
    const Layout layout{scope.get_item_size(), view.rank, view.get_size(0), view.get_size(1)};
    Shape shape;
    for (int i = std::min(view.rank, 2) - 1; i >= 0; --i)
      shape = shape.prepend(view.get_size(i));
    const std::size_t byte_count = shape.get_element_count() * scope.get_item_size();
    visit(layout, byte_count ? std::string_view(
                                   static_cast<const char *>(scope.read("a weight", tensor, shape)),
                                   byte_count)
                             : std::string_view());
  }

  std::vector<Entry> entries_;
};

} // namespace otflow::bindings
