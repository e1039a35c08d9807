#include "ops/lib/panels.h"

bool suits_panels(const Builder *b, Value x, int64_t steps) {
  return steps > 64 || (steps > 32 && numel_of(b, x) > 1 << 15);
}

Stages plan_stages(int64_t steps, int64_t elements) {
  int64_t width = steps > 1536 ? 64 : steps > 256 ? 32 : 16, panels = (steps + width - 1) / width;
  /* Each stage is compiled by itself, which only much work repays. */
  double work = (double)elements * (double)steps;
  int count = work > 0x1p32 ? 3 : work > 0x1p27 ? 2 : 1;
  return (Stages){steps, panels * width, width, count < panels ? count : (int)panels};
}

int64_t stage_start(Stages stages, int stage) {
  return stages.padded / stages.width * stage / stages.count * stages.width;
}

int64_t stage_panels(Stages stages, int stage) {
  return (stage_start(stages, stage + 1) - stage_start(stages, stage)) / stages.width;
}

Value padded_for(Builder *b, Value x, Stages stages) {
  int64_t rows = row_count(b, x), columns = column_count(b, x), least = stages.padded;
  return resized(b, x, rows < least ? least : rows, columns < least ? least : columns);
}

Value corner_of(Builder *b, Value x, int64_t row, int64_t column) {
  x = ir_narrow(b, x, ROW_AXIS, row, row_count(b, x) - row);
  return ir_narrow(b, x, COLUMN_AXIS, column, column_count(b, x) - column);
}

Value with_corner(Builder *b, Value x, Value corner) {
  int64_t row = row_count(b, x) - row_count(b, corner);
  int64_t column = column_count(b, x) - column_count(b, corner);
  Value left = resized(b, corner_of(b, x, row, 0), row_count(b, corner), column);
  Value parts[] = {ir_narrow(b, x, ROW_AXIS, 0, row),
                   ir_concat(b, (Value[]){left, corner}, 2, COLUMN_AXIS)};
  return ir_concat(b, parts, 2, ROW_AXIS);
}
