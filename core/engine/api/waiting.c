/* Waiting for the device and for its copies, and asking whether they are done. */
#include "engine/api/cutting.h"
#include "engine/api/offloading.h"

TtStatus tt_synchronize(void) {
  if (!tt_is_open()) return NULL;
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = cut_all(engine, TT_CUT_SYNC, "the host waits for the device");
  if (!status) status = finish_late_reads(engine);
  return engine_leave(engine, status ? status : wait_for_all(engine));
}

TtStatus tt_poll(bool *out_idle) {
  *out_idle = true;
  if (!tt_is_open()) return NULL;
  Engine *engine;
  TRY(engine_enter(&engine));
  TtStatus status = cut_all(engine, TT_CUT_SYNC, "the host asks whether the device is idle");
  InFlight *work = engine_in_flight(engine);
  downloads_start(&engine->downloads, work);
  *out_idle = in_flight_is_empty(work) && downloads_are_ready(&engine->downloads, work);
  if (*out_idle && !status) status = finish_late_reads(engine);
  return engine_leave(engine, status);
}
