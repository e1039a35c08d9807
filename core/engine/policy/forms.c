#include "engine/policy/forms.h"

#include "engine/policy/obstacles.h"
#include "engine/policy/padding.h"
#include "engine/policy/variation.h"

/* Set-up work says nothing of the steps to come, and a lone collective is alike on all ranks. */
static TtStatus exact_for_setup_or_one_collective(const Situation *situation, const Batch *batch,
                                                  Form *form) {
  (void)situation;
  if (batch->role == ROLE_SETUP || (batch->peers && batch->end.record == 1))
    form_choose(form, FORM_EXACT, "it is set-up work, or one collective");
  return NULL;
}

/* The first that chooses a form wins. Each one that was asked then learns of the outcome. */
static const struct {
  TtStatus (*decide)(const Situation *situation, const Batch *batch, Form *form);
  TtStatus (*note)(Situation *situation, const Batch *batch, Form *form); /* may be NULL */
} policies[] = {
    {exact_for_setup_or_one_collective},
    {padding_decide, padding_note},
    {obstacles_decide, obstacles_note},
};

TtStatus forms_decide(const Situation *situation, const Batch *batch, Form *out_form) {
  *out_form = (Form){0};
  while (!out_form->kind && out_form->policies_asked < COUNT_OF(policies))
    TRY(policies[out_form->policies_asked++].decide(situation, batch, out_form));
  /* The parts of a batch are decided on again, so one record must not be split. */
  if (!out_form->kind || (batch->end.record == 1 && out_form->kind != FORM_PADDED))
    form_choose(out_form, FORM_EXACT,
                out_form->reason ? out_form->reason : "nothing calls for padding");
  return NULL;
}

TtStatus history_note_form(Situation *situation, const Batch *batch, Form *form) {
  bool is_new = form->kind == FORM_EXACT || form->new_bounds;
  TtStatus status = is_new ? history_note_variation(&situation->history, batch) : NULL;
  for (int i = 0; i < form->policies_asked; i++)
    if (policies[i].note) status = status_first(status, policies[i].note(situation, batch, form));
  for (int i = 0; i < form->charge_count; i++)
    status = status_first(status, ledger_add(&situation->history, form->charges[i]));
  history_trim(&situation->history);
  return status;
}
