/* The cache that takes a batch straight to its executable, with no IR and no text. */
#ifndef TT_ENGINE_LAUNCH_PLANS_H
#define TT_ENGINE_LAUNCH_PLANS_H

#include "base/map.h"
#include "engine/policy/effort.h"
#include "engine/program/program.h"

/* Run-time scalars as they were last uploaded. Most steps of most loops repeat them. */
typedef struct UploadedScalars {
  Buffer *buffer;
  void *bytes;
} UploadedScalars;

/* Tells apart the sets of peers, and the worlds that a process joins in turn. Zero for none. */
uint64_t peers_key(const Batch *batch);

/* One way to launch the batches that have some key. */
typedef struct Plan {
  struct Plan *next;
  TtProgram *program;
  Executable *executable; /* that of peers is asked for only once they have conferred */
  bool is_ready;          /* its compile has been settled, and has succeeded */
  bool is_uncounted;      /* its executable is new, and Compiles has not been told */
  bool is_promotion;      /* it takes over from blocks, or from a quick program */
  Effort effort;
  int launch_count;       /* while it is quick */
  struct Plan *successor; /* the same with full effort, once that is compiling */
  uint64_t peers, fingerprint;
  UploadedScalars words, doubles;
  bool liveness[]; /* that which it was made for */
} Plan;

/* With its program, and no executable yet. `liveness` is as for program_create. */
TtStatus plan_create(const Batch *batch, const bool *liveness, Plan **out_plan);
void plan_release(Plan *plan, Device *device);

typedef struct PlanKey {
  const uint32_t *words;
  int count;
} PlanKey;

/* Zero is empty. */
typedef struct Plans {
  Map lists; /* from a key to its plans, oldest first */
  int64_t count, node_count;

  /* Whole programs that compile while their blocks still run, by the hash in their Tier. They are
   * kept apart, since one may be large enough to displace all the other plans. */
  Map upcoming;
} Plans;

Plan *plans_find(Plans *plans, PlanKey key, const Batch *batch);       /* borrowed, or NULL */
bool plans_add(Plans *plans, PlanKey key, Plan *plan, Device *device); /* takes it, if true */
void plans_add_upcoming(Plans *plans, uint64_t hash, Plan *plan, Device *device); /* takes it */
Plan *plans_take_upcoming(Plans *plans, uint64_t hash);                           /* or NULL */
void plans_clear(Plans *plans, Device *device);

#endif
