// What torch.use_deterministic_algorithms asks of the device.
#pragma once

#include "operator.h"

namespace torchtpu {

// Has `compute` run the call. Of several writes to one element the last then counts, and what the
// CPU refuses in this mode is refused.
void run_deterministically(const Operator &op, Stack &stack, c10::function_ref<void()> compute);

}  // namespace torchtpu
