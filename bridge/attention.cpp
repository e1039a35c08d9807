// Which kernel serves scaled_dot_product_attention.
#include "bridge.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

namespace at::native {
namespace {

using torchtpu::Sharding;

// No rule tiles fewer scores than these, for a head and in all: see core/ops/lib/tiles.c.
constexpr int64_t kMaxPlainScores = int64_t{1024} * 1024;
constexpr int64_t kMaxPlainScoresInAll = int64_t{1} << 24;
constexpr int64_t kMaxCopiedKeyElements = int64_t{1} << 22;

// PyTorch's own path widens half types to float32, whose products cost a TPU six times as much.
// Other types keep it while they are short: it can be differentiated twice, and XLA fuses it well.
bool gains_from_fusing(const Tensor &query, const Tensor &key) {
  if (query.scalar_type() == kBFloat16 || query.scalar_type() == kHalf) return true;
  c10::SymInt scores = query.sym_size(-2) * key.sym_size(-2);
  if (scores > kMaxPlainScores) return true;
  c10::SymInt heads = 1;
  for (int64_t axis = 0; axis < query.dim() - 2; axis++) heads *= query.sym_size(axis);
  if (heads * scores > kMaxPlainScoresInAll) return true;
  // That path also copies the keys for each head that shares them.
  const c10::SymInt copied = heads * key.sym_size(-2) * key.sym_size(-1);
  return copied > kMaxCopiedKeyElements && copied > key.sym_numel();
}

// What does not fit is left to PyTorch's own path, which broadcasts it or says what is wrong.
bool fits_the_rule(const Tensor &query, const Tensor &key, const Tensor &value,
                   const std::optional<Tensor> &mask, bool is_causal, bool enable_gqa) {
  const int64_t rank = query.dim();
  if (query.is_nested() || key.is_nested() || value.is_nested()) return false;
  if ((rank != 3 && rank != 4) || key.dim() != rank || value.dim() != rank) return false;
  if (query.sym_numel() == 0 || key.sym_numel() == 0 || value.sym_numel() == 0) return false;
  if (mask && (is_causal || mask->dim() > rank || mask->dim() == 0)) return false;
  const c10::SymInt heads = key.sym_size(-3);
  const bool heads_fit =
      enable_gqa || heads == 1 ? query.sym_size(-3) % heads == 0 : query.sym_size(-3) == heads;
  return heads_fit && (rank == 3 || query.sym_size(0) == key.sym_size(0)) &&
         query.sym_size(-1) == key.sym_size(-1) &&
         key.sym_sizes().slice(0, rank - 1) == value.sym_sizes().slice(0, rank - 1);
}

int64_t choose_attention(const Tensor &query, const Tensor &key, const Tensor &value,
                         const std::optional<Tensor> &mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  const auto math = static_cast<int64_t>(SDPBackend::math);
  const Context &context = globalContext();
  const bool may_fuse = context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP() ||
                        context.userEnabledCuDNNSDP() || context.userEnabledOverrideableSDP();
  if (!may_fuse || query.is_nested() || key.is_nested()) return math;
  const Sharding sharding = query.key_set().has(c10::DispatchKey::Python)
                                ? torchtpu::hooks::sharding_of(query)
                                : Sharding::kNone;
  // DTensor and its ring know only the GPUs' ops, and shard no mask for them. PyTorch's own path
  // cannot be causal on a DTensor.
  if (sharding == Sharding::kBesideRing) return math;
  TORCH_CHECK_NOT_IMPLEMENTED(sharding != Sharding::kRing || !mask,
                              "Context parallelism takes is_causal, but no attn_mask");
  if (sharding != Sharding::kNone) {
    const bool fuses =
        sharding == Sharding::kRing || (!mask && (is_causal || gains_from_fusing(query, key)));
    return fuses && query.dim() == 4 &&
                   fits_the_rule(query, key, value, mask, is_causal, enable_gqa)
               ? static_cast<int64_t>(SDPBackend::cudnn_attention)
               : math;
  }
  if (!gains_from_fusing(query, key)) return math;
  // The CPU's choice gives the CPU's strides. It fails if it may not fall back on PyTorch's path.
  if (context.userEnabledMathSDP()) {
    const int64_t choice =
        _fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale, enable_gqa);
    if (choice != math) return choice;
  }
  const bool fits = fits_the_rule(query, key, value, mask, is_causal, enable_gqa);
  return fits ? static_cast<int64_t>(SDPBackend::overrideable) : math;
}

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)

}  // namespace at::native
