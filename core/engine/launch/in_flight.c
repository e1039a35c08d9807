#include "engine/launch/in_flight.h"

#include <string.h>
#include <time.h>

#include "base/timeline.h"
#include "runtime/cpu/host.h"

typedef struct InFlightEntry Entry;

static Entry *entry_at(InFlight *work, int age) {
  return &work->entries[(work->oldest + age) % MAX_IN_FLIGHT];
}

static void return_loan(InFlight *work, Entry *entry) {
  if (!entry->loan.release) return;
  entry->loan.release(entry->loan.context);
  entry->loan.release = NULL;
  work->loans--;
}

/* A plugin may put words of its own before a failure that it passes on. */
static bool is_same_failure(TtStatus first, TtStatus second) {
  const char *one = tt_status_message(first), *other = tt_status_message(second);
  return first && second && (strstr(one, other) || strstr(other, one));
}

/* Consumes the outcome. It is dropped if it repeats `raised`, which may be NULL. */
static void retire_oldest(InFlight *work, TtStatus outcome, TtStatus raised) {
  Entry *entry = entry_at(work, 0);
  if (is_same_failure(outcome, raised))
    tt_status_free(outcome);
  else
    work->first_failure = status_first(work->first_failure, outcome);
  return_loan(work, entry);
  fence_release(work->heap->device, entry->fence);
  work->launches -= entry->is_launch;
  work->timed -= entry->timeout_milliseconds > 0;
  work->oldest = (work->oldest + 1) % MAX_IN_FLIGHT;
  work->count--;
}

static void retire_finished(InFlight *work) {
  while (work->count && fence_is_ready(work->heap->device, entry_at(work, 0)->fence))
    retire_oldest(work, fence_failure(work->heap->device, entry_at(work, 0)->fence), NULL);
}

/* ---- Waiting with a time limit, which PJRT lacks ---- */

/* Of the oldest entry that has one, since all later work waits behind it. After a timeout the
 * device is probably stuck for good, and the process should not take as long again to end. */
static int64_t current_timeout(InFlight *work) {
  enum { MILLISECONDS_AFTER_A_TIMEOUT = 1000 };
  if (work->has_timed_out) return MILLISECONDS_AFTER_A_TIMEOUT;
  for (int age = 0; work->timed && age < work->count; age++)
    if (entry_at(work, age)->timeout_milliseconds > 0)
      return entry_at(work, age)->timeout_milliseconds;
  return 0;
}

/* Sleeps for a small part of the time since `start`, which is all that the wait can overshoot. */
static void pause_briefly(int64_t start) {
  enum { PARTS = 64, MAX_NANOSECONDS = 1000000 };
  int64_t length = (host_nanoseconds() - start) / PARTS;
  nanosleep(&(struct timespec){0, length < MAX_NANOSECONDS ? length : MAX_NANOSECONDS}, NULL);
}

static TtStatus check_time(InFlight *work, int64_t start, int64_t timeout_milliseconds) {
  if ((host_nanoseconds() - start) / 1000000 < timeout_milliseconds) return NULL;
  if (work->has_timed_out)
    return status_create(TT_RUNTIME_ERROR, "the device is still in a collective that timed out");
  work->has_timed_out = true;
  return status_create(
      TT_RUNTIME_ERROR,
      "timed out after %.1f s waiting for the device to finish a collective. "
      "Another rank has died or failed, or never launched its part. Restart the job",
      (double)timeout_milliseconds / 1000);
}

/* The entry stays if it times out. */
static TtStatus wait_for_oldest(InFlight *work, TtStatus raised) {
  Fence *fence = entry_at(work, 0)->fence;
  int64_t timeout = current_timeout(work), start = host_nanoseconds(), span = span_begin();
  for (; timeout && !fence_is_ready(work->heap->device, fence); pause_briefly(start))
    TRY(check_time(work, start, timeout));
  if (timeout) span_end(TT_SPAN_WAIT, span, 0);
  retire_oldest(work, fence_wait(work->heap->device, fence), raised);
  return NULL;
}

TtStatus in_flight_await_peers(InFlight *work, Buffer *buffer, pthread_mutex_t *lock) {
  Fence *fence = buffer && current_timeout(work) ? buffer_fence(work->heap->device, buffer) : NULL;
  TtStatus status = NULL;
  for (int64_t start = host_nanoseconds(); fence && !fence_is_ready(work->heap->device, fence);) {
    int earlier = work->timed;
    retire_finished(work);
    if (work->timed < earlier) start = host_nanoseconds();
    if (!current_timeout(work)) break;
    status = check_time(work, start, current_timeout(work));
    if (status) break;
    if (lock) pthread_mutex_unlock(lock);
    pause_briefly(start);
    if (lock) pthread_mutex_lock(lock);
  }
  fence_release(work->heap->device, fence);
  return status;
}

/* ---- The list ---- */

/* We wait here, where a timeout holds, before the plugin would do so at the next launch. */
static void add(InFlight *work, Entry entry) {
  retire_finished(work);
  while (work->count == MAX_IN_FLIGHT ||
         (entry.is_launch && work->launches >= MAX_LAUNCHES_IN_FLIGHT - 1)) {
    TtStatus timeout = wait_for_oldest(work, NULL);
    if (timeout) retire_oldest(work, timeout, NULL);
  }
  *entry_at(work, work->count++) = entry;
  work->launches += entry.is_launch;
  work->loans += entry.loan.release != NULL;
  work->timed += entry.timeout_milliseconds > 0;
}

static void release_donated(InFlight *work) {
  while (work->donated.count)
    buffer_release(work->heap->device, work->donated.items[--work->donated.count]);
}

void in_flight_add_donation(InFlight *work, Cell *cell) {
  if (VECTOR_RESERVE(&work->donated, work->donated.count + 1))
    work->donated.items[work->donated.count++] = cell_take_buffer(cell);
  cell_empty(cell);
}

void in_flight_add_launch(InFlight *work, Fence *fence, int64_t timeout_milliseconds) {
  if (fence)
    add(work, (Entry){fence, .timeout_milliseconds = timeout_milliseconds, .is_launch = true});
  release_donated(work);
}

void in_flight_add_loan(InFlight *work, Fence *copied, TtLoan loan) {
  if (copied)
    add(work, (Entry){copied, loan});
  else if (loan.release)
    loan.release(loan.context);
}

void in_flight_add_upload(InFlight *work, Buffer *buffer, Fence *copied, TtLoan loan) {
  in_flight_add_loan(work, copied, loan);
  Fence *arrived =
      device_uploads_at_once(work->heap->device) ? NULL : buffer_fence(work->heap->device, buffer);
  if (arrived) add(work, (Entry){arrived});
}

TtStatus in_flight_wait(InFlight *work, int most_launches) {
  TtStatus timeout = NULL;
  while (!timeout && (most_launches ? work->launches > most_launches : work->count > 0))
    timeout = wait_for_oldest(work, NULL);
  if (!work->count) release_donated(work);
  TtStatus failure = work->first_failure;
  work->first_failure = NULL;
  return status_first(failure, timeout);
}

TtStatus in_flight_finish(InFlight *work) {
  while (work->count) TRY(wait_for_oldest(work, NULL));
  release_donated(work);
  return NULL;
}

bool in_flight_is_empty(InFlight *work) {
  retire_finished(work);
  return !work->count;
}

void in_flight_return_loans_of(InFlight *work, const void *context) {
  for (int age = 0; work->loans && age < work->count; age++) {
    Entry *entry = entry_at(work, age);
    if (!entry->loan.release || (context && entry->loan.context != context)) continue;
    work->first_failure =
        status_first(work->first_failure, fence_wait(work->heap->device, entry->fence));
    return_loan(work, entry);
  }
}

void in_flight_return_loans(InFlight *work) { in_flight_return_loans_of(work, NULL); }

void in_flight_forget(InFlight *work, TtStatus failure) {
  if (is_same_failure(work->first_failure, failure)) {
    tt_status_free(work->first_failure);
    work->first_failure = NULL;
  }
  TtStatus timeout = NULL;
  while (work->count && !timeout) timeout = wait_for_oldest(work, failure);
  work->first_failure = status_first(work->first_failure, timeout);
}

TtStatus in_flight_make_room(InFlight *work, int64_t bytes, int launches, bool *out_fits) {
  enum { MIN_BYTES_TO_CHECK = 1 << 20 };
  Device *device = work->heap->device;
  int64_t held = work->heap->memory.buffer_bytes.current;
  *out_fits = bytes < MIN_BYTES_TO_CHECK || device_has_room(device, held, launches * bytes);
  if (*out_fits) return NULL;
  TRY(in_flight_finish(work));
  device_empty_cache(device);
  *out_fits = device_has_room(device, held, bytes);
  return NULL;
}
