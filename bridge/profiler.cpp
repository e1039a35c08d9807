// Puts the core's spans on torch.profiler's timeline, and tells the core where each op comes from.
#include "bridge.h"

#include <ATen/record_function.h>
#include <torch/csrc/utils/pybind.h>

#define USE_KINETO
#define KINETO_NAMESPACE libkineto
#define FMT_HEADER_ONLY
#include <libkineto.h>
#include <output_base.h>

#include <array>
#include <atomic>
#include <map>
#include <string_view>

#include "torchtpu_profile.h"
#include "versions.h"

namespace torchtpu {
namespace {

using libkineto::ActivityType;

constexpr size_t kMaxSpans = size_t{1} << 21;
constexpr size_t kMaxForwardScopes = size_t{1} << 16;

// The caller holds the GIL.
py::object hook(const char *name) {
  return py::module_::import("torch_tpu._reports._profiling").attr(name);
}

// ---- Scopes ----

// Where one thread is in the user's program.
struct Place {
  uint64_t profile = 0;
  int op_depth = 0;
  // The open record_function blocks and backward nodes, outermost first.
  std::vector<std::pair<const at::RecordFunction *, std::string>> labels;
  std::string scope;                              // of the op at hand
  std::map<int64_t, std::string> forward_scopes;  // by autograd's sequence number
};

std::atomic<uint64_t> profile_count;
py::handle running_module_hook;  // its module keeps it alive

Place &this_place() {
  thread_local Place place;
  if (place.profile != profile_count) (place = {}).profile = profile_count;
  return place;
}

void extend(std::string &path, const std::string &part) {
  if (!path.empty() && !part.empty()) path += '/';
  path += part;
}

std::string running_module() {
  const py::gil_scoped_acquire gil;
  return running_module_hook().cast<std::string>();
}

void enter_op(Place &place, const at::RecordFunction &op) {
  if (!tt_is_open()) return;
  if (place.op_depth == 1) {
    place.scope.clear();
    for (const auto &[_, label] : place.labels) extend(place.scope, label);
    extend(place.scope, running_module());
    tt_profile_set_scope(place.scope.c_str());
  }
  if (op.seqNr() < 0) return;
  place.forward_scopes[op.seqNr()] = place.scope;
  if (place.forward_scopes.size() > kMaxForwardScopes) {
    place.forward_scopes.erase(place.forward_scopes.begin());
  }
}

std::string label_of(const Place &place, const at::RecordFunction &range) {
  if (range.scope() == at::RecordScope::USER_SCOPE) {
    return std::string_view(range.name()).starts_with("ProfilerStep#") ? "" : range.name();
  }
  std::string label = "backward";
  const auto forward = place.forward_scopes.find(range.seqNr());
  if (forward != place.forward_scopes.end()) extend(label, forward->second);
  return label;
}

bool is_op(const at::RecordFunction &range) { return range.operator_name().has_value(); }

std::unique_ptr<at::ObserverContext> on_enter(const at::RecordFunction &range) {
  Place &place = this_place();
  if (range.scope() != at::RecordScope::FUNCTION) {
    place.labels.emplace_back(&range, label_of(place, range));
  } else if (is_op(range)) {
    place.op_depth++;
    enter_op(place, range);
  }
  return nullptr;
}

void on_exit(const at::RecordFunction &range, at::ObserverContext * /*context*/) {
  Place &place = this_place();
  if (range.scope() != at::RecordScope::FUNCTION) {
    std::erase_if(place.labels, [&](const auto &label) { return label.first == &range; });
  } else if (is_op(range) && place.op_depth > 0) {
    place.op_depth--;
  }
}

// ---- Spans ----

struct Sighting {
  TtSpan span;
  int32_t thread;
  int32_t op;  // the correlation id of the op that it lies in, or zero
};

std::vector<Sighting> sightings;  // the core's calls come one at a time
thread_local std::vector<uint64_t> open_ops;

void on_span(const TtSpan *span) noexcept {
  if (sightings.size() == kMaxSpans) return;
  const auto op = static_cast<int32_t>(open_ops.empty() ? 0 : open_ops.back());
  sightings.push_back({*span, libkineto::systemThreadId(), op});
}

void describe(const Sighting &seen, libkineto::CpuTraceBuffer &buffer) {
#define SPAN_NAMES(name, label, amount) \
  std::pair<const char *, const char *>{"tpu::" label, amount},
  static constexpr std::array kNames{TT_SPANS(SPAN_NAMES)};
  const TtSpan &span = seen.span;
  const auto [name, amount_name] = kNames.at(span.kind);
  const bool is_run = span.kind == TT_SPAN_RUN;
  buffer.emplace_activity(
      buffer.span, is_run ? ActivityType::CONCURRENT_KERNEL : ActivityType::PRIVATEUSE1_RUNTIME,
      name);
  libkineto::GenericTraceActivity &activity = *buffer.activities.back();
  activity.startTime = span.start;
  activity.endTime = span.end;
  activity.device = is_run ? 0 : libkineto::processId();
  activity.resource = activity.threadId = is_run ? 0 : seen.thread;
  if (amount_name != nullptr) activity.addMetadata(amount_name, span.amount);
  if (span.reason != nullptr) activity.addMetadataQuoted("reason", span.reason);
  if (!is_run && span.kind != TT_SPAN_LAUNCH) return;
  activity.id = static_cast<int32_t>(span.amount);
  activity.flow.id = static_cast<uint32_t>(span.amount);
  activity.flow.type = libkineto::kLinkAsyncCpuGpu;
  activity.flow.start = is_run ? 0 : 1;
}

// Kineto calls these with its lock held, so failures become warnings.
class Session final : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(std::string config) : config_(std::move(config)) {}

  void start() override {
    const std::string options = [&] {
      const py::gil_scoped_acquire gil;
      running_module_hook = hook("running_module");
      return hook("begin")(config_).cast<std::string>();
    }();
    sightings.clear();
    if (TtStatus failure = tt_profile_begin(on_span, options.data(), options.size())) {
      TORCH_WARN("The profile will show nothing of the tpu device: ", take_message(failure));
      return;
    }
    profile_count++;
    using enum at::RecordScope;
    observer_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_enter, on_exit)
                                               .scopes({FUNCTION, BACKWARD_FUNCTION, USER_SCOPE}));
  }

  void stop() override {
    if (!observer_) return;
    at::removeCallback(*std::exchange(observer_, std::nullopt));
    char *bytes = nullptr;
    size_t size = 0;
    TtStatus status = tt_profile_end(&bytes, &size);
    const std::unique_ptr<char, void (*)(char *)> trace(bytes, tt_text_free);
    const std::string failure = status != nullptr ? take_message(status) : "";
    const py::gil_scoped_acquire gil;
    hook("end")(config_, py::bytes(trace ? trace.get() : "", size), failure,
                sightings.size() == kMaxSpans);
  }

  void processTrace(libkineto::ActivityLogger &logger) override {
    processTrace(logger, [](int32_t) { return nullptr; }, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger &logger, libkineto::getLinkedActivityCallback find_op,
                    int64_t /*start*/, int64_t /*end*/) override {
    std::map<int64_t, int32_t> launching_ops;
    for (const Sighting &seen : std::exchange(sightings, {})) {
      const TtSpan &span = seen.span;
      if (span.kind == TT_SPAN_LAUNCH) launching_ops[span.amount] = seen.op;
      const int32_t op = span.kind == TT_SPAN_RUN ? launching_ops[span.amount] : seen.op;
      describe(seen, *buffer_);
      if (op != 0) buffer_->activities.back()->linked = find_op(op);
      buffer_->activities.back()->log(logger);
    }
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    TtDeviceInfo info;
    if (TtStatus closed = tt_device_info(&info)) {
      tt_status_free(closed);
      return nullptr;
    }
    return std::make_unique<libkineto::DeviceInfo>(libkineto::DeviceInfo{
        0, libkineto::kExceedMaxPid, "tpu:0", std::string("platform ") + info.platform});
  }

  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    if (!tt_is_open()) return {};
    return {{0, 0, 0, "programs"}};
  }

  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::exchange(buffer_, std::make_unique<libkineto::CpuTraceBuffer>());
  }

  std::vector<std::string> errors() override { return {}; }
  void pushCorrelationId(uint64_t id) override { open_ops.push_back(id); }
  void pushUserCorrelationId(uint64_t id) override { pushCorrelationId(id); }
  void popUserCorrelationId() override { popCorrelationId(); }

  void popCorrelationId() override {
    if (!open_ops.empty()) open_ops.pop_back();
  }

 private:
  std::string config_;
  std::optional<at::CallbackHandle> observer_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  [[nodiscard]] const std::string &name() const override { return name_; }
  [[nodiscard]] const std::set<ActivityType> &availableActivities() const override {
    return activities_;
  }

  // A profile of the CPU alone asks for the first of our activities too.
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType> &wanted, const libkineto::Config &config) override {
    if (!wanted.contains(ActivityType::CONCURRENT_KERNEL)) return nullptr;
    return std::make_unique<Session>(config.getCustomConfig());
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*start_ms*/, int64_t /*duration_ms*/, const std::set<ActivityType> &wanted,
      const libkineto::Config &config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "torchtpu";
  std::set<ActivityType> activities_{ActivityType::PRIVATEUSE1_RUNTIME,
                                     ActivityType::CONCURRENT_KERNEL};
};

REGISTER_PRIVATEUSE1_PROFILER(Profiler);

}  // namespace
}  // namespace torchtpu
