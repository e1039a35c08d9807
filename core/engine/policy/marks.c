#include "engine/policy/marks.h"

#include <stdlib.h>

typedef struct Mark Mark;

static void add_mark(Marks *marks, Mark mark) {
  for (int i = 0; i < MAX_MARKS; i++)
    if (marks->items[i].size == mark.size) marks->items[i] = (Mark){0};
  marks->items[marks->next] = mark;
  marks->next = (marks->next + 1) % MAX_MARKS;
}

void history_note_mark(History *history, int64_t size, int64_t bound) {
  for (Mark *mark = history->marks.items; mark < history->marks.items + MAX_MARKS; mark++)
    if (mark->step < history->step && llabs(mark->bound - bound) <= NEIGHBOURHOOD)
      *mark = (Mark){0};
  add_mark(&history->marks, (Mark){size, bound, history->step});
}

static int64_t marked_bound(const Marks *marks, Number number) {
  for (int i = 0; number.kind == NUMBER_SIZE && i < MAX_MARKS; i++)
    if (marks->items[i].size == number.value && marks->items[i].bound >= number.value)
      return marks->items[i].bound;
  return 0;
}

bool marks_concern(const Marks *marks, const Number *numbers, int count) {
  for (int i = 0; i < count; i++)
    if (marked_bound(marks, numbers[i])) return true;
  return false;
}

bool marks_chose(const Marks *marks, const Bounds *bounds, const Number *numbers) {
  for (int i = 1; i < bounds->variables.count; i++) {
    const Variable *variable = &bounds->variables.items[i];
    for (int j = 0; variable->given_bound && j < MAX_MARKS; j++)
      if (marks->items[j].bound &&
          llabs(marks->items[j].size - numbers[variable->position].value) <= NEIGHBOURHOOD)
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
static void give_bounds(Marks *marks, Mark mark, Bounds *bounds, const Bounds *earlier,
                        int marked) {
  int64_t size = bounds->numbers[marked].value, step = size - earlier->numbers[marked].value;
  for (int i = 1; i < bounds->variables.count; i++) {
    Variable *variable = &bounds->variables.items[i];
    Number now = bounds->numbers[variable->position];
    int64_t surplus = now.value - size;
    bool follows = now.kind == NUMBER_SIZE &&
                   now.value - earlier->numbers[variable->position].value == step &&
                   (step || llabs(surplus) <= NEIGHBOURHOOD);
    if (!follows) continue;
    int64_t own = marked_bound(marks, now);
    variable->given_bound = own ? own : mark.bound + (surplus > 0 ? surplus : 0);
    if (!own && llabs(surplus) <= NEIGHBOURHOOD)
      add_mark(marks, (Mark){now.value, variable->given_bound, mark.step});
  }
}

bool marks_apply(Marks *marks, uint64_t step, Bounds *bounds, const Bounds *earlier) {
  bool any = false;
  for (int i = 0; i < MAX_MARKS; i++) {
    Mark mark = marks->items[i];
    int position =
        mark.size && mark.size <= mark.bound ? find_marked(bounds, earlier, mark.size) : -1;
    mark.step = step;
    if (position >= 0) give_bounds(marks, mark, bounds, earlier, position);
    any |= position >= 0;
  }
  return any;
}
