#include "trace/kin.h"

#include <limits.h>

#include "base/map.h"
#include "trace/engine.h"
#include "trace/marks.h"
#include "trace/pieces.h"
#include "trace/stock.h"

enum {
  /* One op at a time, the layers of a fixed model look like one op of many sizes. So those modes
   * bound an op only once it has had this many exact programs. */
  FEWEST_EXACT_PER_OP = 12,
  MOST_MEMBERS = 24,
  MOST_NUMBERS = 1 << 23,
  MOST_INFLATION = 8,
  /* Sizes that recur among this few are steady, and earn an exact program. */
  RECENT_OCCASIONS = 8,
  NEGLIGIBLE_ELEMENTS = 1 << 16,
};

typedef struct Account {
  uint64_t occasion;
  double waste;
} Account;

struct Member {
  Member *next;
  Bounds *bounds; /* with no variables, it only remembers an exact batch */
  uint32_t id;
  bool is_given_up;
  double loose_waste; /* on occasions that lower bounds would have served */
  Account accounts[RECENT_OCCASIONS];
  int next_account;
};

typedef struct Family {
  Member *members; /* newest first */
  int64_t exact_count;
} Family;

static Map families;
static int64_t number_count;

const Bounds *member_bounds(const Member *member) { return member->bounds; }
uint32_t member_id(const Member *member) { return member->id; }
void member_give_up(Member *member) { member->is_given_up = true; }

static void drop_members(Member *member) {
  for (Member *next; member; member = next) {
    next = member->next;
    number_count -= member->bounds->count;
    bounds_release(member->bounds);
    memory_free(member);
  }
}

static void drop_family(void *family) {
  if (family) drop_members(((Family *)family)->members);
  memory_free(family);
}

void kin_clear(void) {
  map_clear(&families, drop_family);
  pieces_clear();
  marks_clear();
}

/* Takes over the bounds. */
static TtStatus add_member(Family *family, Bounds *bounds) {
  static uint32_t last_id;
  Member *member = memory_allocate(sizeof *member);
  if (!member) {
    bounds_release(bounds);
    return status_no_memory();
  }
  *member = (Member){family->members, bounds, ++last_id};
  family->members = member;
  number_count += bounds->count;
  for (int kept = 1; kept < MOST_MEMBERS && member->next; kept++) member = member->next;
  drop_members(member->next);
  member->next = NULL;
  return NULL;
}

static bool varies(const Member *member) { return member->bounds->variables.count > 1; }

/* ---- Reckoning ---- */

/* Of all the batch's values: at the bounds if given, and otherwise at these numbers. */
static double count_elements(const Batch *batch, const Bounds *bounds, const Number *numbers) {
  double total = 0;
  for (int i = 0; i < batch->inputs.count + batch->end.output; i++) {
    int output = i - batch->inputs.count;
    const Cell *cell =
        output < 0 ? batch->inputs.items[i] : batch->recording->outputs.items[output];
    int first = output < 0 ? batch->survey.inputs.items[i] : batch->survey.outputs.items[output];
    double elements = 1;
    for (int at = first; at < first + cell->type.rank; at++)
      elements *= (double)(bounds ? bounds_padded_size(bounds, bounds_extent(bounds, at))
                                  : numbers[at].value);
    total += elements;
  }
  return total;
}

/* Elements that would have to pass through the host, to be padded another way. */
static double count_repadded(const Batch *batch, const Bounds *bounds, bool only_padded) {
  double total = 0;
  for (int i = 0; i < batch->inputs.count; i++) {
    const Cell *cell = batch->inputs.items[i];
    Dims wanted = bounds_padded_shape(bounds, batch->survey.inputs.items[i], cell->type.rank);
    if ((cell->padded || !only_padded) && !dims_equal(wanted, cell_buffer_shape(cell)))
      total += (double)dims_product(wanted);
  }
  return total;
}

/* The CPU plugin does 2^25 units of work for a price of one. An accelerator is taken to work 256
 * times as fast. */
double work_price(double work) {
  return work / (engine_is_on_cpu() && !engine.assumes_accelerator ? 0x1p25 : 0x1p33);
}

static double waste_of(const Batch *batch, const Bounds *bounds) {
  double exact = count_elements(batch, NULL, batch->survey.numbers.items);
  double work = batch->survey.work * (count_elements(batch, bounds, NULL) - exact) / (exact + 1);
  return work_price(work) + (count_repadded(batch, bounds, false) + 0x1p12) * REPAD_PRICE;
}

static Account *account_for(Member *member, const Number *numbers) {
  uint64_t occasion = 0;
  for (int i = 1; i < member->bounds->variables.count; i++)
    occasion = hash_combine(occasion,
                            (uint64_t)numbers[member->bounds->variables.items[i].position].value);
  for (int i = 0; i < RECENT_OCCASIONS; i++)
    if (member->accounts[i].occasion == occasion) return &member->accounts[i];
  Account *account = &member->accounts[member->next_account];
  member->next_account = (member->next_account + 1) % RECENT_OCCASIONS;
  *account = (Account){occasion, 0};
  return account;
}

/* ---- Choosing ---- */

typedef struct Choice {
  Member *nearest;  /* to grow new bounds from */
  Member *admitter; /* the best of those that serve as they are */
  bool was_exact;   /* these very numbers were compiled exactly */
} Choice;

static bool is_better(const Batch *batch, const Member *member, const Member *best) {
  if (!best || member->is_given_up != best->is_given_up) return !best || best->is_given_up;
  double repadded =
      count_repadded(batch, member->bounds, true) - count_repadded(batch, best->bounds, true);
  if (repadded != 0) return repadded < 0;
  return count_elements(batch, member->bounds, NULL) < count_elements(batch, best->bounds, NULL);
}

static Choice compare_members(const Family *family, const Batch *batch) {
  const Number *numbers = batch->survey.numbers.items;
  Choice choice = {0};
  int fewest = INT_MAX;
  for (Member *member = family->members; member; member = member->next) {
    int misfits = bounds_count_misfits(member->bounds, numbers);
    if (misfits < fewest) {
      fewest = misfits;
      choice.nearest = member;
    }
    if (misfits || !bounds_admit(member->bounds, numbers)) continue;
    if (!varies(member))
      choice.was_exact = true;
    else if (is_better(batch, member, choice.admitter))
      choice.admitter = member;
  }
  return choice;
}

static bool settle_within_reason(Bounds *bounds, const Batch *batch, const Number *at_least) {
  double most = count_elements(batch, NULL, batch->survey.numbers.items);
  if (at_least) most += count_elements(batch, NULL, at_least);
  return bounds_settle(bounds, at_least) &&
         count_elements(batch, bounds, NULL) <= MOST_INFLATION * most + NEGLIGIBLE_ELEMENTS &&
         waste_of(batch, bounds) <= compile_price(batch);
}

static bool settle(Bounds *bounds, const Batch *batch, const Bounds *earlier, bool covers_it) {
  const Number *at_least = covers_it ? earlier->numbers : NULL;
  if (marks_apply(bounds, earlier)) return bounds_settle(bounds, at_least);
  return (at_least && settle_within_reason(bounds, batch, at_least)) ||
         settle_within_reason(bounds, batch, NULL);
}

/* Gives NULL where padding would be out of all proportion. */
static TtStatus grow(Family *family, const Batch *batch, const Member *from, bool covers_it,
                     Member **out_member) {
  const Survey *survey = &batch->survey;
  Bounds *bounds = NULL;
  TRY(bounds_create(survey->numbers.items, survey->numbers.count, from->bounds, &bounds));
  TtStatus status = NULL;
  for (int i = 0; i < batch->end.record && !status; i++)
    status = bounds_find_factors(bounds, batch->recording->records.items[i].fragment->graph,
                                 survey->records.items[i]);
  if (status || !settle(bounds, batch, from->bounds, covers_it)) {
    bounds_release(bounds);
    return status;
  }
  TRY(add_member(family, bounds));
  *out_member = family->members;
  return NULL;
}

static TtStatus choose(Family *family, const Batch *batch, Choice choice, Member **out_member) {
  const Number *numbers = batch->survey.numbers.items;
  Member *member = choice.admitter;
  if (!member) {
    bool is_due = engine.bounding == TT_BOUNDING_EAGER ||
                  family->exact_count >= FEWEST_EXACT_PER_OP || !engine_cuts_each_op() ||
                  marks_concern(numbers, batch->survey.numbers.count);
    return choice.nearest && is_due ? grow(family, batch, choice.nearest, true, out_member) : NULL;
  }
  if (!member->is_given_up && marks_chose(member->bounds, numbers)) {
    *out_member = member;
    return NULL;
  }
  Account *account = account_for(member, numbers);
  double price = compile_price(batch), waste = waste_of(batch, member->bounds);
  if (member->is_given_up || account->waste > price) return NULL;
  account->waste += waste;
  if (bounds_are_loose(member->bounds, numbers)) {
    member->loose_waste += waste;
    if (member->loose_waste > price) {
      member->loose_waste = 0;
      return grow(family, batch, member, false, out_member);
    }
  }
  if (waste <= price) *out_member = member;
  return NULL;
}

/* Whatever else the family has met, so that the library has the program. Takes over the bounds. */
static TtStatus choose_stock(Family *family, const Batch *batch, Bounds *bounds,
                             Member **out_member) {
  Member *member = family->members;
  while (member && !bounds_are_alike(member->bounds, bounds)) member = member->next;
  if (member) {
    bounds_release(bounds);
  } else {
    TRY(add_member(family, bounds));
    member = family->members;
  }
  Account *account = account_for(member, batch->survey.numbers.items);
  if (member->is_given_up || account->waste > compile_price(batch)) return NULL;
  account->waste += waste_of(batch, member->bounds);
  *out_member = member;
  return NULL;
}

TtStatus kin_choose(Batch *batch, Member **out_member) {
  *out_member = NULL;
  if (engine.bounding == TT_BOUNDING_OFF) return NULL;
  TRY(survey_take(batch));
  const Survey *survey = &batch->survey;
  void **place = map_insert(&families, survey->key.items,
                            (size_t)survey->key.count * sizeof *survey->key.items);
  if (place && !*place) *place = memory_zeroed(sizeof(Family));
  Family *family = place ? *place : NULL;
  if (!family) return status_no_memory();
  while (families.count > 1 && number_count + (int64_t)(families.count << 8) > MOST_NUMBERS)
    drop_family(map_remove_oldest(&families));

  Bounds *stock = NULL;
  TRY(stock_bounds(batch, &stock));
  if (stock) return choose_stock(family, batch, stock, out_member);

  Choice choice = compare_members(family, batch);
  if (choice.was_exact) return NULL;
  TRY(choose(family, batch, choice, out_member));
  if (*out_member || (choice.admitter && choice.admitter->is_given_up)) return NULL;
  Bounds *exact = NULL;
  TRY(bounds_create(survey->numbers.items, survey->numbers.count, NULL, &exact));
  family->exact_count++;
  return add_member(family, exact);
}
