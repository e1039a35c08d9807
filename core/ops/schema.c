#include "ops/schema.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/map.h"
#include "families.h"

#define DECLARE_FAMILY(rules) extern const Rule rules[];
#define LIST_FAMILY(rules) rules,
RULE_FAMILIES(DECLARE_FAMILY)
static const Rule *const families[] = {RULE_FAMILIES(LIST_FAMILY)};

/* Open addressing in a fixed table, since importing torch asks about every op that there is. */
enum { TABLE_SIZE = 4096, LONGEST_NAME = 128 };
static const Rule *table[TABLE_SIZE];
static pthread_once_t table_once = PTHREAD_ONCE_INIT;

static const Rule **place_of(const char *name) {
  size_t i = hash_bytes(name, strlen(name)) % TABLE_SIZE;
  while (table[i] && strcmp(table[i]->name, name) != 0) i = (i + 1) % TABLE_SIZE;
  return &table[i];
}

static void fill_table(void) {
  for (int i = 0; i < COUNT_OF(families); i++)
    for (const Rule *rule = families[i]; rule->name; rule++) *place_of(rule->name) = rule;
}

/* "add_" gives "add", and "__ilshift__" gives "__lshift__". False for any other kind of name. */
static bool strip_in_place(const char *name, char plain[LONGEST_NAME]) {
  int length = (int)strlen(name);
  if (length < 2 || name[length - 1] != '_') return false;
  if (name[length - 2] != '_') return snprintf(plain, LONGEST_NAME, "%.*s", length - 1, name) > 0;
  return strncmp(name, "__i", 3) == 0 && snprintf(plain, LONGEST_NAME, "__%s", name + 3) > 0;
}

const Rule *rule_find(const char *name) {
  pthread_once(&table_once, fill_table);
  const Rule *rule = *place_of(name);
  char plain[LONGEST_NAME];
  return !rule && strip_in_place(name, plain) ? *place_of(plain) : rule;
}

bool tt_has_rule(const char *name) { return rule_find(name) != NULL; }

static bool copy_schema(TtOp *op, const TtSchema *schema) {
  Arena *arena = &op->arena;
  TtParameter *parameters =
      arena_copy(arena, schema->parameters, (size_t)schema->parameter_count * sizeof *parameters);
  size_t size = strlen(schema->name) + strlen(schema->overload) + 2;
  char *qualified = arena_allocate(arena, size);
  op->schema = *schema;
  op->schema.name = arena_copy_string(arena, schema->name);
  op->schema.overload = arena_copy_string(arena, schema->overload);
  op->schema.parameters = parameters;
  if (!parameters || !qualified || !op->schema.name || !op->schema.overload) return false;
  (void)snprintf(qualified, size, "%s%s%s", schema->name, *schema->overload ? "." : "",
                 schema->overload);
  op->qualified_name = qualified;
  for (int i = 0; i < schema->parameter_count; i++) {
    parameters[i].name = arena_copy_string(arena, parameters[i].name);
    if (!parameters[i].name) return false;
  }
  return true;
}

TtStatus tt_op_create(const TtSchema *schema, TtOp **out_op) {
  static atomic_uint_fast64_t last_id;
  TtOp *op = memory_zeroed(sizeof *op);
  if (!op || !copy_schema(op, schema)) {
    tt_op_release(op);
    return status_no_memory();
  }
  char plain[LONGEST_NAME];
  op->id = ++last_id;
  op->rule = rule_find(schema->name);
  op->is_in_place = strip_in_place(schema->name, plain) && schema->parameter_count &&
                    schema->parameters[0].is_written;
  *out_op = op;
  return NULL;
}

void tt_op_release(TtOp *op) {
  if (!op) return;
  arena_deinitialize(&op->arena);
  memory_free(op);
}
