#include "trace/in_flight.h"

#include <string.h>
#include <time.h>

#include "base/timeline.h"
#include "runtime/cpu/host.h"
#include "trace/engine.h"

enum { MOST_ENTRIES = 1024 };

typedef struct Entry {
  Fence *fence;
  TtLoan loan;
  int64_t timeout_milliseconds;
  bool is_launch;
} Entry;

/* A ring, in the order in which the device was given them. */
static Entry entries[MOST_ENTRIES];
static int oldest, count;
static int launches, loans, timed; /* how many entries are of each kind */
static TtStatus first_failure;
static bool has_timed_out;

static Entry *entry_at(int age) { return &entries[(oldest + age) % MOST_ENTRIES]; }

static void return_loan(Entry *entry) {
  if (!entry->loan.release) return;
  entry->loan.release(entry->loan.context);
  entry->loan.release = NULL;
  loans--;
}

/* A plugin may put words of its own before a failure that it passes on. */
static bool is_same_failure(TtStatus first, TtStatus second) {
  const char *one = tt_status_message(first), *other = tt_status_message(second);
  return first && second && (strstr(one, other) || strstr(other, one));
}

/* Consumes the outcome. It is dropped if it repeats `raised`, which may be NULL. */
static void retire_oldest(TtStatus outcome, TtStatus raised) {
  Entry *entry = entry_at(0);
  if (is_same_failure(outcome, raised))
    tt_status_free(outcome);
  else
    first_failure = status_first(first_failure, outcome);
  return_loan(entry);
  fence_release(engine.device, entry->fence);
  launches -= entry->is_launch;
  timed -= entry->timeout_milliseconds > 0;
  oldest = (oldest + 1) % MOST_ENTRIES;
  count--;
}

static void retire_finished(void) {
  while (count && fence_is_ready(engine.device, entry_at(0)->fence))
    retire_oldest(fence_failure(engine.device, entry_at(0)->fence), NULL);
}

/* ---- Waiting with a time limit, which PJRT lacks ---- */

/* Of the oldest entry that has one, since all later work waits behind it. After a timeout the
 * device is probably stuck for good, and the process should not take as long again to end. */
static int64_t current_timeout(void) {
  enum { MILLISECONDS_AFTER_A_TIMEOUT = 1000 };
  if (has_timed_out) return MILLISECONDS_AFTER_A_TIMEOUT;
  for (int age = 0; timed && age < count; age++)
    if (entry_at(age)->timeout_milliseconds > 0) return entry_at(age)->timeout_milliseconds;
  return 0;
}

/* Sleeps for a small part of the time since `start`, which is all that the wait can overshoot. */
static void pause_briefly(int64_t start) {
  enum { PARTS = 64, MOST_NANOSECONDS = 1000000 };
  int64_t length = (host_nanoseconds() - start) / PARTS;
  nanosleep(&(struct timespec){0, length < MOST_NANOSECONDS ? length : MOST_NANOSECONDS}, NULL);
}

static TtStatus check_time(int64_t start, int64_t timeout_milliseconds) {
  if ((host_nanoseconds() - start) / 1000000 < timeout_milliseconds) return NULL;
  if (has_timed_out)
    return status_create(TT_RUNTIME_ERROR, "the device is still in a collective that timed out");
  has_timed_out = true;
  return status_create(
      TT_RUNTIME_ERROR,
      "timed out after %.1f s waiting for the device to finish a collective. "
      "Another rank has died or failed, or never launched its part. Restart the job",
      (double)timeout_milliseconds / 1000);
}

/* The entry stays if it times out. */
static TtStatus wait_for_oldest(TtStatus raised) {
  Fence *fence = entry_at(0)->fence;
  int64_t timeout = current_timeout(), start = host_nanoseconds(), span = span_begin();
  for (; timeout && !fence_is_ready(engine.device, fence); pause_briefly(start))
    TRY(check_time(start, timeout));
  if (timeout) span_end(TT_SPAN_WAIT, span, 0);
  retire_oldest(fence_wait(engine.device, fence), raised);
  return NULL;
}

TtStatus in_flight_await_peers(Buffer *buffer, bool may_unlock) {
  Fence *fence = buffer && current_timeout() ? buffer_fence(engine.device, buffer) : NULL;
  TtStatus status = NULL;
  for (int64_t start = host_nanoseconds(); fence && !fence_is_ready(engine.device, fence);) {
    int earlier = timed;
    retire_finished();
    if (timed < earlier) start = host_nanoseconds();
    if (!current_timeout()) break;
    status = check_time(start, current_timeout());
    if (status) break;
    if (may_unlock) engine_unlock();
    pause_briefly(start);
    if (may_unlock) engine_lock();
  }
  fence_release(engine.device, fence);
  return status;
}

/* ---- The list ---- */

/* We wait here, where a timeout holds, before the plugin would do so at the next launch. */
static void add(Entry entry) {
  retire_finished();
  while (count == MOST_ENTRIES || (entry.is_launch && launches >= MOST_LAUNCHES_IN_FLIGHT - 1)) {
    TtStatus timeout = wait_for_oldest(NULL);
    if (timeout) retire_oldest(timeout, NULL);
  }
  *entry_at(count++) = entry;
  launches += entry.is_launch;
  loans += entry.loan.release != NULL;
  timed += entry.timeout_milliseconds > 0;
}

void in_flight_add_launch(Fence *fence, int64_t timeout_milliseconds) {
  if (fence) add((Entry){fence, .timeout_milliseconds = timeout_milliseconds, .is_launch = true});
}

void in_flight_add_upload(Buffer *buffer, Fence *copied, TtLoan loan) {
  if (copied)
    add((Entry){copied, loan});
  else if (loan.release)
    loan.release(loan.context);
  Fence *arrived =
      device_uploads_at_once(engine.device) ? NULL : buffer_fence(engine.device, buffer);
  if (arrived) add((Entry){arrived});
}

TtStatus in_flight_wait(int most_launches) {
  TtStatus timeout = NULL;
  while (!timeout && (most_launches ? launches > most_launches : count > 0))
    timeout = wait_for_oldest(NULL);
  TtStatus failure = first_failure;
  first_failure = NULL;
  return status_first(failure, timeout);
}

TtStatus in_flight_finish(void) {
  while (count) TRY(wait_for_oldest(NULL));
  return NULL;
}

bool in_flight_is_empty(void) {
  retire_finished();
  return !count;
}

void in_flight_return_loans(void) {
  for (int age = 0; loans && age < count; age++) {
    Entry *entry = entry_at(age);
    if (!entry->loan.release) continue;
    first_failure = status_first(first_failure, fence_wait(engine.device, entry->fence));
    return_loan(entry);
  }
}

void in_flight_forget(TtStatus failure) {
  if (is_same_failure(first_failure, failure)) {
    tt_status_free(first_failure);
    first_failure = NULL;
  }
  TtStatus timeout = NULL;
  while (count && !timeout) timeout = wait_for_oldest(failure);
  first_failure = status_first(first_failure, timeout);
}
