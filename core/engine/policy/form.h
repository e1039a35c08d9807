/* The form in which a batch runs, if no exact program is at hand for it. */
#ifndef TT_ENGINE_POLICY_FORM_H
#define TT_ENGINE_POLICY_FORM_H

#include "engine/policy/history.h"

typedef enum FormKind {
  FORM_UNDECIDED,
  FORM_EXACT,
  FORM_PADDED,
  FORM_PIECES,
  FORM_BLOCKS
} FormKind;

typedef struct Piece {
  int count; /* of records */
  Role role;
  int repeats; /* how many other blocks of the batch are expected to share its program */
} Piece;

typedef struct Form {
  FormKind kind;
  const char *reason;
  Sizing *sizing;       /* if padded. One that is new appears here once the form has been noted */
  VECTOR(Piece) pieces; /* or blocks. The caller frees it */
  bool is_earned;       /* its program has recurred in another form, and deserves full effort */

  /* What the history is to gain. */
  int policies_asked;
  Charge charges[8];
  int charge_count;
  Bounds *new_bounds;
  bool has_new_marks, is_new_exact_size;
  Marks marks;
} Form;

static inline void form_choose(Form *form, FormKind kind, const char *reason) {
  form->kind = kind;
  form->reason = reason;
}

static inline void form_charge(Form *form, Charge charge) {
  assert(form->charge_count < COUNT_OF(form->charges));
  form->charges[form->charge_count++] = charge;
}

#endif
