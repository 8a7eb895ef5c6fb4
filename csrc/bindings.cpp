// One Python function per kernel: `kernel(launch, **fields)`, where the keywords are the fields of
// its parameter struct. ddpnorm/backends/native.py, the only caller, has checked them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <type_traits>

#include "kernels.h"

namespace py = pybind11;

// pybind11's own keywords build a string for each argument of each call. Small layers notice.
#define INTERNED(text)                                              \
  [] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }()
#define READ(field) fields.read(INTERNED(#field), p.field)

namespace ddpnorm {
namespace {

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

DType dtype_of(py::handle tensor) {
  static std::array<PyObject*, 6> known{};  // torch's dtype objects, in the order of DType
  const py::object dtype = checked(PyObject_GetAttr(tensor.ptr(), INTERNED("dtype")));
  if (!known.back()) {
    const py::module_ torch = py::module_::import("torch");
    size_t i = 0;
    for (const char* name : {"float32", "float64", "bfloat16", "float16", "int64", "bool"}) {
      known[i++] = py::object(torch.attr(name)).release().ptr();
    }
  }
  for (size_t i = 0; i < known.size(); ++i) {
    if (dtype.ptr() == known[i]) return static_cast<DType>(i);
  }
  throw py::type_error("no kernel takes " + std::string(py::str(dtype)));
}

void* address_of(py::handle tensor) {
  const py::object address = checked(PyObject_CallMethodNoArgs(tensor.ptr(), INTERNED("data_ptr")));
  void* data = PyLong_AsVoidPtr(address.ptr());
  // Without storage, as between FSDP's uses, the address is just the offset, and so it is low.
  const auto is_zero = [](const py::object& method) { return method().cast<uintptr_t>() == 0; };
  if (reinterpret_cast<uintptr_t>(data) < (1ull << 40) &&
      is_zero(tensor.attr("untyped_storage")().attr("data_ptr")) &&
      !is_zero(tensor.attr("numel"))) {
    throw std::runtime_error("expected a tensor with data, but its storage has been freed");
  }
  return data;
}

class Fields {
 public:
  explicit Fields(const py::kwargs& keywords) : keywords_(keywords), unread_(keywords.size()) {}

  // A field that is missing or None keeps its default.
  template <class T>
  void read(PyObject* name, T& field) {
    const py::handle value = PyDict_GetItem(keywords_.ptr(), name);
    if (!value) return;
    --unread_;
    if (value.is_none()) return;
    if constexpr (std::is_same_v<T, Array>) {
      field = {address_of(value), dtype_of(value)};
    } else if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(value.cast<int>());
    } else {
      field = value.cast<T>();
    }
  }

  void finish() const {
    if (unread_) throw py::type_error("a keyword is not a field of this kernel");
  }

 private:
  const py::kwargs& keywords_;
  size_t unread_;
};

void read_matrix(Fields& fields, Matrix& p) {
  READ(weight), READ(outer), READ(rows), READ(inner), READ(channels);
}

void read_batch(Fields& fields, Batch& p) {
  READ(input), READ(mask), READ(samples), READ(channels), READ(spatial), READ(channels_last);
}

void read_transform(Fields& fields, Transform& p) {
  READ(weight), READ(bias), READ(per_sample), READ(residual);
  READ(activation), READ(negative_slope);
}

void read_gradient(Fields& fields, BatchNormGradient& p) {
  read_batch(fields, p);
  read_transform(fields, p);
  READ(grad_output), READ(statistics), READ(grad_weight), READ(grad_bias);
}

void read(Fields& fields, SpectralNormForward& p) {
  read_matrix(fields, p);
  READ(u), READ(v), READ(iterations), READ(u_first), READ(eps), READ(target), READ(clip);
  READ(output), READ(saved);
}

void read(Fields& fields, SpectralNormBackward& p) {
  read_matrix(fields, p);
  READ(grad_output), READ(saved), READ(grad_weight);
}

void read(Fields& fields, BatchNormStatistics& p) {
  read_batch(fields, p);
  READ(moments);
}

void read(Fields& fields, BatchNormNormalise& p) {
  read_batch(fields, p);
  read_transform(fields, p);
  READ(training), READ(eps), READ(moments), READ(ranks);
  READ(running_mean), READ(running_var), READ(batches), READ(momentum), READ(cumulative);
  READ(output), READ(statistics);
}

void read(Fields& fields, BatchNormGradientSums& p) {
  read_gradient(fields, p);
  READ(sums);
}

void read(Fields& fields, BatchNormInputGradient& p) {
  read_gradient(fields, p);
  READ(training), READ(sums), READ(ranks), READ(grad_input), READ(grad_residual);
}

// `where` is (threads, instruction set, device, stream, allocate), and allocate(bytes) is a tensor.
template <class Parameters>
void call(const py::tuple& where, const py::kwargs& keywords) {
  Parameters parameters;
  Fields fields(keywords);
  read(fields, parameters);
  fields.finish();

  std::vector<py::object> scratch;
  Launch launch;
  launch.threads = where[0].cast<int>();
  launch.instruction_set = where[1].cast<int>();
  launch.device = where[2].cast<int>();
  launch.stream = reinterpret_cast<void*>(where[3].cast<uintptr_t>());
  launch.scratch = [&](size_t bytes) {
    const py::gil_scoped_acquire gil;
    return address_of(scratch.emplace_back(where[4](bytes)));
  };

  const py::gil_scoped_release released;
  run(parameters, launch);
}

}  // namespace
}  // namespace ddpnorm

PYBIND11_MODULE(DDPNORM_MODULE, module) {
  using namespace ddpnorm;
  module.attr("fingerprint") = DDPNORM_FINGERPRINT;
  module.def("targets", targets);
  module.def("spectral_norm_forward", call<SpectralNormForward>);
  module.def("spectral_norm_backward", call<SpectralNormBackward>);
  module.def("batch_norm_statistics", call<BatchNormStatistics>);
  module.def("batch_norm_normalise", call<BatchNormNormalise>);
  module.def("batch_norm_gradient_sums", call<BatchNormGradientSums>);
  module.def("batch_norm_input_gradient", call<BatchNormInputGradient>);
}
