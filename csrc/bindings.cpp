// One Python function per kernel, which fills in its struct and its Launch once:
//
//   call = kernel(**fields)
//   needed = call(*values)
//
// A field may be given as
//   a constant;
//   a function, which each call asks for its value, unless it is_brief();
//   `...`, or for an array its dtype or None. Such fields are a call's `values`, in their order.
// An array's value is a tensor, its address or None.
// A call returns 0, or else does nothing and returns the bytes of scratch that it needs.
//
// Spectral norm takes a list of layers: `kernel(*others, **fields)`, with a dict of fields for each
// further one. Their values follow the first's. A backward passes over a layer with no gradient.
// Only the first is given `saved`. The others use that array, from their `saved_offset` in bytes.
//
// ddpnorm/backends/native is the only caller, and all that it passes has been checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <optional>
#include <type_traits>

#include "kernels.h"

namespace py = pybind11;

namespace ddpnorm {
namespace {

// A call uses Python's own API, since pybind11's conversions cost more than a small kernel does.

template <class T>
T checked(T result) {
  if (result == T(-1) && PyErr_Occurred()) throw py::error_already_set();
  return result;
}

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The methods of torch.Tensor, which are looked up when the first kernel is prepared.
struct {
  PyObject *data_ptr, *storage_offset, *element_size, *numel;
} methods;

void find_methods() {
  const py::object tensor = py::module_::import("torch").attr("Tensor");
  const auto find = [&](const char* name) { return py::object(tensor.attr(name)).release().ptr(); };
  methods = {find("data_ptr"), find("storage_offset"), find("element_size"), find("numel")};
}

int64_t ask(PyObject* tensor, PyObject* method) {
  return checked(PyLong_AsLong(owned(PyObject_CallOneArg(method, tensor)).ptr()));
}

void* address_of(PyObject* tensor) {
  if (tensor == Py_None) return nullptr;
  if (PyLong_CheckExact(tensor)) return PyLong_AsVoidPtr(tensor);
  const int64_t address = ask(tensor, methods.data_ptr);
  // Without storage, as between FSDP's uses, the address is just the offset, and so it is low.
  if (address < (int64_t{1} << 40) &&
      address == ask(tensor, methods.storage_offset) * ask(tensor, methods.element_size) &&
      ask(tensor, methods.numel) > 0) {
    throw std::runtime_error("expected a tensor with data, but its storage has been freed");
  }
  return reinterpret_cast<void*>(address);
}

DType dtype_of(py::handle dtype) {
  const py::module_ torch = py::module_::import("torch");
  int index = 0;
  for (const char* name : {"float32", "float64", "bfloat16", "float16", "int64", "bool"}) {
    if (dtype.is(torch.attr(name))) return static_cast<DType>(index);
    ++index;
  }
  throw py::type_error("no kernel takes " + std::string(py::str(dtype)));
}

// None leaves a number at its default.
template <class T>
void assign(T& field, PyObject* value) {
  if constexpr (std::is_same_v<T, Array>) {
    field.data = address_of(value);
  } else if constexpr (std::is_pointer_v<T>) {
    field = reinterpret_cast<T>(checked(PyLong_AsUnsignedLong(value)));
  } else if constexpr (std::is_same_v<T, double>) {
    if (value != Py_None) field = checked(PyFloat_AsDouble(value));
  } else if constexpr (std::is_same_v<T, bool>) {
    field = checked(PyObject_IsTrue(value));
  } else {
    if (value != Py_None) field = static_cast<T>(checked(PyLong_AsLong(value)));
  }
}

// Sets `samples` and `spatial` from a tensor's shape. It must come after `channels_last`.
void assign_shape(Batch& batch, PyObject* shape) {
  if (!PyTuple_Check(shape) || PyTuple_GET_SIZE(shape) < 2) throw py::type_error("not a shape");
  assign(batch.samples, PyTuple_GET_ITEM(shape, 0));
  batch.spatial = 1;
  for (Py_ssize_t dim = 2; dim < PyTuple_GET_SIZE(shape); ++dim) {
    batch.spatial *= checked(PyLong_AsLong(PyTuple_GET_ITEM(shape, dim)));
  }
  batch.channels_last |= batch.spatial == 1;
}

template <class P>
struct Call {
  P parameters;
  Launch launch;
  size_t saved_offset = 0;
};

template <class P>
struct Field {
  void (*assign)(Call<P>&, PyObject*);
  Array* (*array)(Call<P>&);  // gives null unless the field is one
};

Array* as_array(Array* field) { return field; }
Array* as_array(void*) { return nullptr; }

#define MEMBER(part, name)                                                                \
  fields[#name] = {[](Call<P>& call, PyObject* value) { assign(call.part.name, value); }, \
                   [](Call<P>& call) { return as_array(&call.part.name); }}
#define FIELD(name) MEMBER(parameters, name)
#define LAUNCH(name) MEMBER(launch, name)
#define TAG(name) MEMBER(parameters.tag, name)

template <class P>
std::map<std::string, Field<P>> fields_of() {
  std::map<std::string, Field<P>> fields;
  LAUNCH(threads), LAUNCH(instruction_set);
  LAUNCH(device), LAUNCH(stream), LAUNCH(scratch_memory), LAUNCH(scratch_bytes);

  if constexpr (std::is_base_of_v<Matrix, P>) {
    FIELD(weight), FIELD(outer), FIELD(rows), FIELD(inner), FIELD(channels), FIELD(saved);
    fields["saved_offset"] = {
        [](Call<P>& call, PyObject* value) { assign(call.saved_offset, value); },
        [](Call<P>& call) { return as_array(&call); }};
  }
  if constexpr (std::is_same_v<SpectralNormForward, P>) {
    FIELD(u), FIELD(v), FIELD(iterations), FIELD(u_first), FIELD(eps), FIELD(target), FIELD(clip);
    FIELD(output);
  }
  if constexpr (std::is_same_v<SpectralNormBackward, P>) FIELD(grad_output), FIELD(grad_weight);

  if constexpr (std::is_base_of_v<Batch, P>) {
    FIELD(input), FIELD(mask), FIELD(channels), FIELD(channels_last);
    fields["shape"] = {[](Call<P>& call, PyObject* value) { assign_shape(call.parameters, value); },
                       [](Call<P>& call) { return as_array(&call); }};
  }
  if constexpr (std::is_base_of_v<Transform, P>) {
    FIELD(weight), FIELD(bias), FIELD(per_sample), FIELD(residual);
    FIELD(activation), FIELD(negative_slope), FIELD(statistics);
  }
  if constexpr (std::is_base_of_v<BatchNormGradient, P>) {
    FIELD(grad_output), FIELD(grad_weight), FIELD(grad_bias), FIELD(sums);
  }
  if constexpr (std::is_same_v<BatchNormStatistics, P>) {
    FIELD(moments), TAG(phase), TAG(layer), TAG(requires_grad), TAG(call);
  }
  if constexpr (std::is_same_v<BatchNormGradientSums, P>) TAG(phase), TAG(layer), FIELD(call);
  if constexpr (std::is_same_v<BatchNormNormalize, P>) {
    FIELD(training), FIELD(eps), FIELD(moments), FIELD(ranks), FIELD(verdict), FIELD(output);
    FIELD(running_mean), FIELD(running_var), FIELD(batches), FIELD(momentum), FIELD(cumulative);
    FIELD(stage), FIELD(affine);
  }
  if constexpr (std::is_same_v<BatchNormInputGradient, P>) {
    FIELD(training), FIELD(ranks), FIELD(verdict), FIELD(grad_input), FIELD(grad_residual);
  }
  return fields;
}

// Never changed once it is made, so threads may share it.
template <class P>
struct Prepared {
  using Assign = void (*)(Call<P>&, PyObject*);

  // Takes its values from `values`, which it moves past them.
  Call<P> fill(PyObject* const*& values) const {
    Call<P> call = constants;
    for (const Assign assign : given) assign(call, *values++);
    return call;
  }

  void ask_functions(Call<P>& call) const {
    for (const auto& [assign, function] : asked) {
      assign(call, owned(PyObject_CallNoArgs(function.ptr())).ptr());
    }
  }

  Call<P> constants;
  std::vector<Assign> given;
  std::vector<std::pair<Assign, py::object>> asked;
};

template <class P>
struct PreparedList {
  std::vector<Prepared<P>> layers;  // the first has the Launch
  size_t values = 0;
};

int64_t elements_of(const Matrix& p) { return p.outer * p.rows * p.inner; }
int64_t elements_of(const Batch& p) { return p.samples * p.channels * p.spatial; }

template <class P>
void run_all(List<P> layers, const Launch& launch) {
  if constexpr (std::is_base_of_v<Matrix, P>) {
    if (layers.size) run(layers, launch);
  } else {
    run(*layers.items, launch);
  }
}

template <class P>
std::vector<P> fill_list(const PreparedList<P>& prepared, const Call<P>& first,
                         PyObject* const* values) {
  std::vector<P> layers;
  layers.reserve(prepared.layers.size());
  for (size_t i = 0; i < prepared.layers.size(); ++i) {
    Call<P> call = i ? prepared.layers[i].fill(values) : first;
    Array& saved = call.parameters.saved = first.parameters.saved;
    if (saved.data) saved.data = static_cast<char*>(saved.data) + call.saved_offset;
    if constexpr (std::is_same_v<SpectralNormBackward, P>) {
      if (!call.parameters.grad_output.data) continue;
    }
    layers.push_back(call.parameters);
  }
  return layers;
}

template <class P>
size_t run_with(const PreparedList<P>& prepared, PyObject* const* values, size_t count) {
  if (count != prepared.values) throw py::type_error("wrong number of values");
  Call<P> first = prepared.layers[0].fill(values);
  List<P> list{&first.parameters, 1};
  std::vector<P> layers;
  if constexpr (std::is_base_of_v<Matrix, P>) {
    if (prepared.layers.size() > 1) {
      layers = fill_list(prepared, first, values);
      list = {layers.data(), layers.size()};
    }
  }
  int64_t elements = 0;
  for (const P& layer : list) elements += elements_of(layer);
  try {
    std::optional<py::gil_scoped_release> released;
    if (!is_brief(elements)) {
      prepared.layers[0].ask_functions(first);
      released.emplace();
    }
    run_all(list, first.launch);
  } catch (const NeedsScratch& needs) {
    return needs.bytes;
  }
  return 0;
}

template <class P>
PyObject* call(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  try {
    const auto* prepared = static_cast<PreparedList<P>*>(PyCapsule_GetPointer(capsule, nullptr));
    return PyLong_FromSize_t(run_with(*prepared, arguments, count));
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <class P>
Prepared<P> prepare_layer(const py::dict& keywords) {
  static const auto fields = fields_of<P>();
  Prepared<P> prepared;
  for (const auto [name, value] : keywords) {
    const auto found = fields.find(py::str(name));
    if (found == fields.end()) throw py::type_error("no field " + std::string(py::str(name)));
    const Field<P>& field = found->second;
    Array* const array = field.array(prepared.constants);
    if (array && !value.is_none()) array->dtype = dtype_of(value);
    if (array || value.ptr() == Py_Ellipsis) {
      prepared.given.push_back(field.assign);
    } else if (PyCallable_Check(value.ptr())) {
      prepared.asked.emplace_back(field.assign, py::reinterpret_borrow<py::object>(value));
    } else {
      field.assign(prepared.constants, value.ptr());
    }
  }
  return prepared;
}

template <class P>
py::object prepare(const py::args& others, const py::kwargs& keywords) {
  if (!methods.data_ptr) find_methods();
  if (!std::is_base_of_v<Matrix, P> && !others.empty()) throw py::type_error("takes one layer");
  auto* list = new PreparedList<P>;
  const py::capsule owner(list, [](void* dead) { delete static_cast<PreparedList<P>*>(dead); });
  list->layers.push_back(prepare_layer<P>(keywords));
  for (const py::handle other : others) {
    list->layers.push_back(prepare_layer<P>(other.cast<py::dict>()));
  }
  for (const Prepared<P>& layer : list->layers) list->values += layer.given.size();
  static PyMethodDef method{"call", reinterpret_cast<PyCFunction>(call<P>), METH_FASTCALL, nullptr};
  return owned(PyCFunction_New(&method, owner.ptr()));
}

}  // namespace
}  // namespace ddpnorm

PYBIND11_MODULE(DDPNORM_MODULE, module) {
  using namespace ddpnorm;
  module.attr("fingerprint") = DDPNORM_FINGERPRINT;
  module.def("targets", targets);
  module.def("spectral_norm_forward", prepare<SpectralNormForward>);
  module.def("spectral_norm_backward", prepare<SpectralNormBackward>);
  module.def("batch_norm_statistics", prepare<BatchNormStatistics>);
  module.def("batch_norm_normalize", prepare<BatchNormNormalize>);
  module.def("batch_norm_gradient_sums", prepare<BatchNormGradientSums>);
  module.def("batch_norm_input_gradient", prepare<BatchNormInputGradient>);
}
