// Which kernel serves scaled_dot_product_attention.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

namespace at::native {
namespace {

// The plain path widens half types to float32, whose products cost a TPU six times as much. So they
// take the fused op wherever the CPU would. Other types keep the plain path, which can be
// differentiated twice and which XLA fuses as well.
int64_t choose_attention(const Tensor &query, const Tensor &key, const Tensor &value,
                         const std::optional<Tensor> &mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  const bool is_half = query.scalar_type() == kBFloat16 || query.scalar_type() == kHalf;
  // The CPU's choice fails if it may not fall back on the plain path.
  if (!is_half || !globalContext().userEnabledMathSDP())
    return static_cast<int64_t>(SDPBackend::math);
  return _fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale, enable_gqa);
}

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)

}  // namespace at::native
