#include "trace/room.h"

#include "trace/engine.h"
#include "trace/in_flight.h"
#include "trace/spent.h"

enum {
  FEWEST_BYTES_TO_CHECK = 1 << 20,
  /* The CPU plugin allocates when a launch starts, so those ahead of it are yet to take theirs. */
  LAUNCHES_AHEAD = 2,
};

/* Before it says no, it waits for the launches in flight and gives idle memory back. */
static TtStatus find_room(int64_t bytes, int launches, bool *out_fits) {
  int64_t held = engine.memory.buffer_bytes.current;
  *out_fits =
      bytes < FEWEST_BYTES_TO_CHECK || device_has_room(engine.device, held, launches * bytes);
  if (*out_fits) return NULL;
  TRY(in_flight_finish());
  spent_release();
  device_empty_cache(engine.device);
  *out_fits = device_has_room(engine.device, held, bytes);
  return NULL;
}

TtStatus room_check(const Executable *executable) {
  int64_t bytes = executable_working_bytes(executable);
  bool fits = false;
  TRY(find_room(bytes, device_uploads_at_once(engine.device) ? 1 + LAUNCHES_AHEAD : 1, &fits));
  return fits ? NULL
              : device_out_of_memory((double)bytes, device_info(engine.device)->memory_bytes);
}

TtStatus room_for_eager_peak(bool *out_fits) {
  return find_room(engine.eager_peak_bytes - engine.memory.buffer_bytes.current, 1, out_fits);
}
