#include "engine/launch/checks.h"

/* Messages hold sizes, so there is no end to them. */
enum { MAX_MESSAGES = 1 << 16 };

TtStatus checks_remember(Checks *checks, const Batch *batch) {
  for (int i = 0; batch->has_checks && i < batch->end.record; i++) {
    const Fragment *fragment = batch_fragment(batch, i);
    for (int j = 0; j < fragment->checks.count; j++) {
      const Check *check = &fragment->checks.items[j];
      void **place = map_insert(&checks->messages, &check->id, sizeof check->id);
      if (!place) return status_no_memory();
      if (!*place) *place = status_create(check->code, "%s", check->message);
      if (checks->messages.count > MAX_MESSAGES)
        tt_status_free(map_remove_oldest(&checks->messages));
    }
  }
  return NULL;
}

TtStatus checks_input(Checks *checks, Device *device, Buffer **out_word) {
  const uint32_t zero = 0;
  if (!checks->zero_word) TRY(buffer_create(device, TT_U32, 0, NULL, &zero, &checks->zero_word));
  *out_word = checks->latest_word ? checks->latest_word : checks->zero_word;
  return NULL;
}

Buffer *checks_exchange(Checks *checks, Buffer *word) {
  Buffer *old = checks->latest_word;
  checks->latest_word = word;
  return old;
}

TtStatus checks_report(Checks *checks, InFlight *work, Buffer *word, bool is_at_call) {
  if (!word) return NULL;
  uint32_t id = 0;
  TtStatus status = in_flight_await_peers(work, word, NULL);
  if (!status) status = buffer_read(work->heap->device, word, &id, sizeof id);
  buffer_release(work->heap->device, word);
  if (status || !id) return status;
  TtStatus known = map_peek(&checks->messages, &id, sizeof id);
  if (known && (is_at_call || tt_status_code(known) == TT_LINALG_ERROR)) return status_copy(known);
  return status_create(
      known ? tt_status_code(known) : TT_RUNTIME_ERROR,
      "%s\nThe device found this after the op's call had returned. With TORCH_TPU_EAGER_MODE=debug "
      "it is raised at the op's own line.",
      known ? tt_status_message(known) : "an op found a bad value on the device");
}
