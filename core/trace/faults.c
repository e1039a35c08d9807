#include "trace/faults.h"

#include "base/map.h"
#include "trace/engine.h"
#include "trace/in_flight.h"

/* Messages hold sizes, so there is no end to them. */
enum { MOST_MESSAGES = 1 << 16 };

static Map messages;
static Buffer *zero_word, *latest_word;

TtStatus faults_remember(const Check *check) {
  void **place = map_insert(&messages, &check->id, sizeof check->id);
  if (!place) return status_no_memory();
  if (!*place) *place = status_create(check->code, "%s", check->message);
  if (messages.count > MOST_MESSAGES) tt_status_free(map_remove_oldest(&messages));
  return NULL;
}

TtStatus faults_input(Buffer **out_word) {
  static const uint32_t zero;
  if (!zero_word) TRY(buffer_create(engine.device, TT_U32, 0, NULL, &zero, &zero_word));
  *out_word = latest_word ? latest_word : zero_word;
  return NULL;
}

void faults_replace(Buffer *word) {
  if (latest_word) buffer_release(engine.device, latest_word);
  latest_word = word;
}

Buffer *faults_take(void) {
  Buffer *word = latest_word;
  latest_word = NULL;
  return word;
}

TtStatus faults_report(Buffer *word) {
  if (!word) return NULL;
  uint32_t id = 0;
  TtStatus status = in_flight_await_peers(word, false);
  if (!status) status = buffer_read(engine.device, word, &id, sizeof id);
  buffer_release(engine.device, word);
  if (status || !id) return status;
  void **place = map_find(&messages, &id, sizeof id);
  status = place ? status_copy(*place)
                 : status_create(TT_RUNTIME_ERROR, "an op found a bad value on the device");
  if (engine_is_blocking() || tt_status_code(status) == TT_LINALG_ERROR) return status;
  TtStatus explained = status_create(
      tt_status_code(status),
      "%s\nThe device found this after the op's call had returned. With TORCH_TPU_EAGER_MODE=debug "
      "it is raised at the op's own line.",
      tt_status_message(status));
  tt_status_free(status);
  return explained;
}
