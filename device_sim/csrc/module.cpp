#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "planner.h"
#include "tiles.h"

namespace py = pybind11;
using namespace py::literals;
using namespace tilegrad;

namespace {

using Table = py::array_t<Count, py::array::c_style | py::array::forcecast>;

py::tuple account_table(const Table& table, Count tiles, Count steps) {
  if (table.ndim() != 2 || table.shape(1) != 5)
    throw py::value_error("An allocation is a row of five numbers.");
  std::vector<Allocation> allocations;
  const auto at = table.unchecked<2>();
  for (py::ssize_t i = 0; i < at.shape(0); ++i)
    allocations.push_back({at(i, 0), at(i, 1), at(i, 2), at(i, 3), at(i, 4)});
  const Usage usage = account(allocations, tiles, steps);
  const auto array = [](const std::vector<Count>& x) { return Table(x.size(), x.data()); };
  return py::make_tuple(array(usage.tile_peak), array(usage.tile_peak_step),
                        array(usage.step_worst), array(usage.step_total));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Machine>(module, "Machine")
      .def(py::init<Count, Count, Count, Count, Count, Count, Count, Count, Count, double, double,
                    double, double, double, double, double, double, double>(),
           "tiles"_a, "workers"_a, "bus_tiles"_a, "interleaved_bytes"_a, "element_bytes"_a,
           "partial_bytes"_a, "panel_inputs"_a, "panel_outputs"_a, "row_cycles"_a, "panel_cycles"_a,
           "run_cycles"_a, "launch_cycles"_a, "sync_cycles"_a, "fragment_cycles"_a, "vector_macs"_a,
           "exchange_bytes"_a, "copy_bytes"_a, "reduction_bytes"_a)
      .def_readonly("panel_inputs", &Machine::panel_inputs)
      .def_readonly("panel_outputs", &Machine::panel_outputs);
  py::enum_<Resident>(module, "Resident")
      .value("nothing", Resident::nothing)
      .value("weights", Resident::weights)
      .value("result", Resident::result);
  py::class_<Product>(module, "Product")
      .def(py::init<Count, Count, Count, Count, Pair, Pair, Pair, bool, bool, Resident>());
  py::class_<Plan>(module, "Plan")
      .def_readonly("matrix_unit", &Plan::matrix_unit)
      .def_readonly("swapped", &Plan::swapped)
      .def_readonly("expanded", &Plan::expanded)
      .def_readonly("group_split", &Plan::group_split)
      .def_readonly("row_split", &Plan::row_split)
      .def_readonly("input_split", &Plan::input_split)
      .def_readonly("output_split", &Plan::output_split)
      .def_readonly("serial_inputs", &Plan::serial_inputs)
      .def_readonly("serial_outputs", &Plan::serial_outputs)
      .def_readonly("exchange", &Plan::exchange)
      .def_readonly("multiply", &Plan::multiply)
      .def_readonly("reduce", &Plan::reduce)
      .def_readonly("sync", &Plan::sync)
      .def_readonly("most", &Plan::most)
      .def_readonly("result", &Plan::result)
      .def_readonly("scratch", &Plan::scratch)
      .def_property_readonly("cycles", &Plan::cycles)
      .def_property_readonly("tiles", &Plan::tiles);
  module.def("matrix_unit_cycles", &matrix_unit_cycles);
  module.def("plan_product", &plan_product);
  module.def("account", &account_table);
}
