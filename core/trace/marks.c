#include "trace/marks.h"

#include <stdlib.h>

#include "trace/engine.h"

enum { MOST_MARKS = 16 };

/* Sizes are told apart by value, as variables are. A wrong guess only costs padding. */
typedef struct Mark {
  int64_t size, bound;
  uint64_t epoch;
} Mark;

static Mark marks[MOST_MARKS];
static int next_mark;

void marks_clear(void) {
  for (int i = 0; i < MOST_MARKS; i++) marks[i] = (Mark){0};
}

static void add_mark(int64_t size, int64_t bound) {
  for (int i = 0; i < MOST_MARKS; i++)
    if (marks[i].size == size) marks[i] = (Mark){0};
  marks[next_mark] = (Mark){size, bound, engine.epoch};
  next_mark = (next_mark + 1) % MOST_MARKS;
}

void tt_mark_dynamic(int64_t size, int64_t bound) {
  engine_lock();
  for (int i = 0; i < MOST_MARKS; i++) /* these were for an earlier step */
    if (marks[i].epoch < engine.epoch && llabs(marks[i].bound - bound) <= NEIGHBOURHOOD)
      marks[i] = (Mark){0};
  add_mark(size, bound);
  engine_unlock();
}

static int64_t marked_bound(Number number) {
  for (int i = 0; number.kind == NUMBER_SIZE && i < MOST_MARKS; i++)
    if (marks[i].size == number.value && marks[i].bound >= number.value) return marks[i].bound;
  return 0;
}

bool marks_concern(const Number *numbers, int count) {
  for (int i = 0; i < count; i++)
    if (marked_bound(numbers[i])) return true;
  return false;
}

bool marks_chose(const Bounds *bounds, const Number *numbers) {
  for (int i = 1; i < bounds->variables.count; i++) {
    const Variable *variable = &bounds->variables.items[i];
    for (int j = 0; variable->given_bound && j < MOST_MARKS; j++)
      if (marks[j].bound &&
          llabs(marks[j].size - numbers[variable->position].value) <= NEIGHBOURHOOD)
        return true;
  }
  return false;
}

/* Of the variables that have the marked size, the one that had a mark before. A batch size may
 * equal a length by chance. */
static int find_marked(const Bounds *bounds, const Bounds *earlier, int64_t size) {
  int found = -1;
  for (int i = 1; i < bounds->variables.count; i++) {
    int position = bounds->variables.items[i].position;
    if (bounds->numbers[position].kind != NUMBER_SIZE || bounds->numbers[position].value != size)
      continue;
    if (found < 0 || earlier->variables.items[earlier->variable_at[position]].given_bound)
      found = position;
  }
  return found;
}

/* A length less one, or with a prefix, is as far from its bound as the marked length is. It becomes
 * a mark too, for the programs that see only it. */
static void give_bounds(Bounds *bounds, const Bounds *earlier, int marked, int64_t bound) {
  int64_t size = bounds->numbers[marked].value, step = size - earlier->numbers[marked].value;
  for (int i = 1; i < bounds->variables.count; i++) {
    Variable *variable = &bounds->variables.items[i];
    Number now = bounds->numbers[variable->position];
    int64_t surplus = now.value - size;
    bool follows = now.kind == NUMBER_SIZE &&
                   now.value - earlier->numbers[variable->position].value == step &&
                   (step || llabs(surplus) <= NEIGHBOURHOOD);
    if (!follows) continue;
    int64_t own = marked_bound(now);
    variable->given_bound = own ? own : bound + (surplus > 0 ? surplus : 0);
    if (!own && llabs(surplus) <= NEIGHBOURHOOD) add_mark(now.value, variable->given_bound);
  }
}

bool marks_apply(Bounds *bounds, const Bounds *earlier) {
  bool any = false;
  for (int i = 0; i < MOST_MARKS; i++) {
    Mark mark = marks[i];
    int position =
        mark.size && mark.size <= mark.bound ? find_marked(bounds, earlier, mark.size) : -1;
    if (position >= 0) give_bounds(bounds, earlier, position, mark.bound);
    any |= position >= 0;
  }
  return any;
}
