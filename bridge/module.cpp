// The Python module torch_tpu._C, and the calls from the bridge into Python.
#include "adam.h"
#include "operator.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/headeronly/version.h>

#include <unistd.h>

#include <map>
#include <memory>

namespace torchtpu {
namespace {

py::object hook(const char *name) {
  return py::module_::import("torch_tpu._startup._hooks").attr(name);
}

py::object number_to_python(const c10::Scalar &number) {
  if (number.isBoolean()) return py::bool_(number.toBool());
  if (number.isFloatingPoint()) return py::float_(number.toDouble());
  if (number.isComplex()) return py::cast(number.toComplexDouble());
  if (number.type() == c10::kUInt64) return py::int_(number.toUInt64());
  return py::int_(number.toLong());
}

py::object to_python(const c10::IValue &value, c10::TypeKind kind) {
  if (value.isNone()) return py::none();
  if (value.isTensor()) {
    const at::Tensor &tensor = value.toTensor();
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_number ? number_to_python(tensor.item()) : py::cast(tensor);
  }
  if (value.isList()) {
    py::list items;
    for (const c10::IValue &item : value.toListRef()) items.append(to_python(item, kind));
    return items;
  }
  if (kind == c10::TypeKind::ScalarTypeType) return py::cast(value.toScalarType());
  if (kind == c10::TypeKind::MemoryFormatType) return py::cast(value.toMemoryFormat());
  if (kind == c10::TypeKind::LayoutType) {
    return py::reinterpret_borrow<py::object>(
        reinterpret_cast<PyObject *>(torch::getTHPLayout(value.toLayout())));
  }
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return py::cast(value.toDevice());
  if (value.isGenerator()) return py::cast(value.toGenerator());
  return number_to_python(value.toScalar());
}

c10::IValue from_python(py::handle object) {
  if (py::detail::make_caster<at::Tensor> tensor; tensor.load(object, /*convert=*/false)) {
    return std::move(static_cast<at::Tensor &>(tensor));
  }
  if (object.is_none()) return {};
  if (PyBool_Check(object.ptr())) return object.cast<bool>();
  if (PyLong_Check(object.ptr())) return object.cast<int64_t>();
  TORCH_CHECK_TYPE(PyFloat_Check(object.ptr()), "Expected a tensor, an int, a float or None, not ",
                   Py_TYPE(object.ptr())->tp_name);
  return object.cast<double>();
}

void flatten(py::handle object, Results &results) {
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) {
    for (const py::handle item : object) flatten(item, results);
  } else {
    results.push_back(from_python(object));
  }
}

// Passes the arguments as the schema does, by position or by keyword.
std::optional<Results> call_python(py::handle function, const c10::FunctionSchema &schema,
                                   Arguments arguments) {
  const py::gil_scoped_acquire gil;
  py::list positional;
  const py::dict keywords;
  for (size_t index = 0; index < arguments.size(); index++) {
    const c10::Argument &parameter = schema.arguments()[index];
    const py::object value = to_python(arguments[index], item_kind(parameter.real_type()));
    if (parameter.kwarg_only()) {
      keywords[py::str(parameter.name())] = value;
    } else {
      positional.append(value);
    }
  }
  const py::object returned = function(*positional, **keywords);
  if (returned.ptr() == Py_NotImplemented) return std::nullopt;
  Results results;
  flatten(returned, results);
  return results;
}

// A Python function that is traced once for each signature, and from then on is one op. It finds
// its first `lent_count` arguments by itself, and so sees those very tensors while it is traced.
class Traced {
 public:
  Traced(std::string name, py::function function, int lent_count)
      : name_(std::move(name)), function_(std::move(function)), lent_count_(lent_count) {}

  py::object call(const py::sequence &arguments) {
    Stack stack;
    stack.reserve(arguments.size());
    for (const py::object argument : arguments) stack.push_back(from_python(argument));
    Operator &op = operator_for(stack.size());
    {
      const py::gil_scoped_release no_gil;
      if (const auto refusal = record(op, stack)) {
        const auto compute = [&](Arguments values) {
          return call_python(function_, op.schema, values);
        };
        TORCH_CHECK(decompose(op, compute, *refusal, stack), name_, " returned NotImplemented");
      }
    }
    return to_python(stack.back(), c10::TypeKind::AnyType);
  }

 private:
  Operator &operator_for(size_t count) {
    if (const auto known = operators_.find(count); known != operators_.end()) return known->second;
    std::vector<c10::Argument> parameters;
    parameters.reserve(count);
    for (size_t index = 0; index < count; index++) {
      parameters.emplace_back("argument" + std::to_string(index), c10::AnyType::get());
    }
    const c10::Argument results("", c10::ListType::create(c10::AnyType::get()));
    const c10::FunctionSchema schema("traced::" + name_, "", std::move(parameters), {results});
    Operator &op = operators_.try_emplace(count, schema, /*draws=*/true).first->second;
    op.lent_count = lent_count_;
    return op;
  }

  std::string name_;
  py::function function_;
  int lent_count_;
  std::map<size_t, Operator> operators_;  // by the number of arguments; the GIL guards it
};

int raise_later(void *error) {
  const std::unique_ptr<py::error_already_set> owned(static_cast<py::error_already_set *>(error));
  owned->restore();
  return -1;
}

// An exception cannot pass through the core. It may be a signal handler's, since Python runs those
// in whatever code comes next, so the main thread raises it once the core has returned.
void log_event(int topic, const char *message) {
  const py::gil_scoped_acquire gil;
  try {
    hook("on_log_event")(topic, py::bytes(message).attr("decode")("utf-8", "replace"));
  } catch (py::error_already_set &error) {
    auto kept = std::make_unique<py::error_already_set>(error);
    if (gettid() == getpid() && Py_AddPendingCall(raise_later, kept.get()) == 0) {
      std::ignore = kept.release();
    } else {
      error.discard_as_unraisable("torchtpu's log");
    }
  }
}

}  // namespace

void hooks::lazy_init() {
  const py::gil_scoped_acquire gil;
  hook("lazy_init")();
}

void hooks::on_fallback(const std::string &name, const std::string &reason) {
  const py::gil_scoped_acquire gil;
  hook("on_fallback")(name, reason);
}

std::string hooks::user_location() {
  const py::gil_scoped_acquire gil;
  return hook("user_location")().cast<std::string>();
}

void hooks::handle_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) throw py::error_already_set();
}

Sharding hooks::sharding_of(const at::Tensor &query) {
  const py::gil_scoped_acquire gil;
  return static_cast<Sharding>(hook("sharding_of")(query).cast<int>());
}

Decomposition hooks::decomposition(const c10::FunctionSchema &schema) {
  const py::gil_scoped_acquire gil;
  py::object found = hook("decomposition")(schema.name(), schema.overload_name());
  if (found.is_none()) return nullptr;
  // Like its operator, the function is kept for good.
  return [function = found.release(), &schema](Arguments arguments) {
    return call_python(function, schema, arguments);
  };
}

}  // namespace torchtpu

PYBIND11_MODULE(_C, module) {
  using torchtpu::Traced;
  torchtpu::register_rules();
  module.attr("torch_version") = TORCH_VERSION;
  module.attr("device_index") = static_cast<int>(torchtpu::the_device().index());
  module.attr("device_count") = static_cast<int>(torchtpu::device_count());
  module.def("is_device_index", torchtpu::is_device_index);
  module.def("set_late_conversions", torchtpu::set_late_conversions);
  torchtpu::bind_distributed(module.ptr());
  module.def("default_generator", [] { return torchtpu::default_generator(); });
  torchtpu::bind_adam(module);
  module.def(
      "set_log_topics",
      [](int topics) { tt_set_logger(topics, topics != 0 ? torchtpu::log_event : nullptr); },
      py::call_guard<py::gil_scoped_release>());
  py::class_<Traced>(module, "Traced")
      .def(py::init<std::string, py::function, int>(), py::arg("name"), py::arg("function"),
           py::arg("lent_count") = 0)
      .def("__call__", [](Traced &self, const py::sequence &arguments) {
        HANDLE_TH_ERRORS
        return self.call(arguments);
        END_HANDLE_TH_ERRORS_PYBIND
      });
}
