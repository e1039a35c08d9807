#include "ops/lib/sliding.h"

static void check_setting(Op *op, const char *name, Dims items, int count, int64_t lowest) {
  REQUIRE(op, items.count == count, "%s: expected %s to have %d values, but got %s", op->rule->name,
          name, count, dims_text(items).text);
  for (int i = 0; i < count; i++) {
    REQUIRE(op, items.at[i] >= lowest, "%s: %s should be %s, but got %s", op->rule->name, name,
            lowest ? "greater than zero" : "non-negative", dims_text(items).text);
    REQUIRE(op, items.at[i] <= INT32_MAX, "%s: %s of %s is too large", op->rule->name, name,
            dims_text(items).text);
  }
}

void check_sliding(Op *op, const Sliding *sliding) {
  int count = sliding->input.count;
  check_setting(op, "kernel size", sliding->kernel, count, 1);
  check_setting(op, "stride", sliding->stride, count, 1);
  check_setting(op, "padding", sliding->padding, count, 0);
  check_setting(op, "dilation", sliding->dilation, count, 1);
}

int64_t sliding_extent(const Sliding *sliding, int axis) {
  return (sliding->kernel.at[axis] - 1) * sliding->dilation.at[axis] + 1;
}

int64_t sliding_count(const Sliding *sliding, int axis, bool rounds_up) {
  int64_t stride = sliding->stride.at[axis], padding = sliding->padding.at[axis];
  int64_t room = sliding->input.at[axis] + 2 * padding - sliding_extent(sliding, axis);
  if (rounds_up) room += stride - 1;
  if (room < 0) return 0;
  int64_t last = room / stride;
  bool starts_in_padding = last * stride >= sliding->input.at[axis] + padding;
  return rounds_up && starts_in_padding ? last : last + 1;
}

int64_t sliding_overhang(const Sliding *sliding, int axis) {
  int64_t end =
      (sliding->output.at[axis] - 1) * sliding->stride.at[axis] + sliding_extent(sliding, axis);
  return end - sliding->padding.at[axis] - sliding->input.at[axis];
}

Window sliding_window(const Sliding *sliding, int rank) {
  int leading = rank - sliding->input.count;
  Dims ones = dims_filled(leading, 1), zeros = dims_filled(leading, 0), high = zeros;
  for (int i = 0; i < sliding->input.count; i++) {
    int64_t overhang = sliding_overhang(sliding, i);
    high = dims_append(high, overhang > 0 ? overhang : 0);
  }
  return (Window){.sizes = dims_concat(ones, sliding->kernel),
                  .strides = dims_concat(ones, sliding->stride),
                  .pad_low = dims_concat(zeros, sliding->padding),
                  .pad_high = high,
                  .dilation = dims_concat(ones, sliding->dilation)};
}
