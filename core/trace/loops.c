#include "trace/loops.h"

enum { FEWEST_PASSES = 4, FEWEST_OPS_PER_CHUNK = 128 };

static int round_up(int number, int multiple) {
  return (number + multiple - 1) / multiple * multiple;
}

/* Knuth, Morris and Pratt's failure function, read from the last record backwards, gives the
 * shortest period of every tail. */
Repetition loops_find(const Record *records, int count) {
  int *borders = memory_zeroed((size_t)count * sizeof *borders);
  if (!borders) return (Repetition){0};
  const Record *last = records + count - 1;
  int period = 0, covered = 0;
  for (int i = 1, border = 0; i < count; i++) {
    while (border && last[-i].habit != last[-border].habit) border = borders[border - 1];
    border += last[-i].habit == last[-border].habit;
    borders[i] = border;
    int length = i + 1;
    if (2 * length >= count && length >= FEWEST_PASSES * (length - border)) {
      period = length - border;
      covered = length;
    }
  }
  memory_free(borders);
  if (!period) return (Repetition){0};
  int pass_ops = records_op_count(records + count - period, period);
  int chunk = round_up(FEWEST_OPS_PER_CHUNK, pass_ops) / pass_ops * period;
  return (Repetition){period, covered == count ? chunk : round_up(count - covered, chunk), chunk};
}
