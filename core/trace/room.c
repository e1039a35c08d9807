#include "trace/room.h"

#include "trace/engine.h"
#include "trace/in_flight.h"
#include "trace/spent.h"

enum {
  FEWEST_BYTES_TO_CHECK = 1 << 20,
  /* The CPU plugin allocates when a launch starts, so those ahead of it are yet to take theirs. */
  LAUNCHES_AHEAD = 2,
};

TtStatus room_check(const Executable *executable) {
  int64_t bytes = executable_working_bytes(executable), held = engine.memory.buffer_bytes.current;
  if (bytes < FEWEST_BYTES_TO_CHECK) return NULL;
  int launches = device_uploads_at_once(engine.device) ? 1 + LAUNCHES_AHEAD : 1;
  if (device_has_room(engine.device, held, launches * bytes)) return NULL;
  TRY(in_flight_finish());
  spent_release();
  device_empty_cache(engine.device);
  if (device_has_room(engine.device, held, bytes)) return NULL;
  return device_out_of_memory((double)bytes, device_info(engine.device)->memory_bytes);
}
