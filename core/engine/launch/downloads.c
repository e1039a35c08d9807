#include "engine/launch/downloads.h"

#include <string.h>

#include "engine/launch/repadding.h"
#include "engine/record/recording.h"

static TtStatus start_copy(Download *download, InFlight *work) {
  const Cell *cell = download->cell;
  size_t bytes = (size_t)cell_buffer_bytes(cell);
  download->buffer_shape = cell_buffer_shape(cell);
  if (cell->padded || cell->bytes != download->bytes) {
    download->whole = memory_allocate(bytes + 1);
    if (!download->whole) return status_no_memory();
  }
  return buffer_read_later(work->heap->device, cell->buffer,
                           download->whole ? download->whole : download->data, bytes,
                           &download->copied);
}

static void start(Download *download, InFlight *work) {
  if (download->has_started || !download->cell->buffer) return;
  download->has_started = true;
  download->failure = start_copy(download, work);
}

void downloads_start(Downloads *downloads, InFlight *work) {
  for (int i = 0; i < downloads->count; i++) start(&downloads->items[i], work);
}

/* A copy that is under way keeps the memory that it writes to. */
static void let_go(Download *download, InFlight *work) {
  TtLoan written = download->loan;
  if (download->whole) {
    written = (TtLoan){memory_free, download->whole};
    download->loan.release(download->loan.context);
  }
  in_flight_add_loan(work, download->copied, written);
  tt_status_free(download->failure);
  cell_release(download->cell);
}

void downloads_drop(Downloads *downloads, InFlight *work, bool only_unwanted) {
  int kept = 0;
  for (int i = 0; i < downloads->count; i++) {
    Download *download = &downloads->items[i];
    if (!only_unwanted || !download->is_wanted(download->loan.context))
      let_go(download, work);
    else if (kept++ < i)
      downloads->items[kept - 1] = *download;
  }
  downloads->count = kept;
}

int downloads_find(const Downloads *downloads, const void *data, int64_t bytes) {
  int first = 0;
  for (; first < downloads->count; first++) {
    const Download *download = &downloads->items[first];
    uintptr_t ours = (uintptr_t)download->data, theirs = (uintptr_t)data;
    if (ours < theirs + (uintptr_t)bytes && theirs < ours + (uintptr_t)download->bytes) break;
  }
  return first;
}

/* A storage that is larger than its cell ends in zeros. */
static void fill_from(const Download *download, const void *value) {
  int64_t held = download->cell->bytes < download->bytes ? download->cell->bytes : download->bytes;
  memcpy(download->data, value, (size_t)held);
  memset(download->data + held, 0, (size_t)(download->bytes - held));
}

static TtStatus receive(Download *download, InFlight *work) {
  const Cell *cell = download->cell;
  if (!download->has_started && cell->loss) return cell_loss(cell);
  if (!download->has_started) {
    if (!cell->host_copy) return stand_in_error();
    fill_from(download, cell->host_copy);
    return NULL;
  }
  if (download->failure) return status_copy(download->failure);
  Fence *copied = download->copied;
  download->copied = NULL;
  TtStatus status = copied ? fence_wait(work->heap->device, copied) : NULL;
  fence_release(work->heap->device, copied);
  if (status) in_flight_forget(work, status);
  if (status || !download->whole) return status;
  repad_strip(cell, download->buffer_shape, download->whole);
  fill_from(download, download->whole);
  return NULL;
}

TtStatus downloads_finish(Downloads *downloads, InFlight *work, int index) {
  Download *download = &downloads->items[index];
  tt_status_free(cell_await(download->cell)); /* a failure loses the cell */
  start(download, work);
  TRY(in_flight_await_peers(work, download->cell->buffer, NULL));
  TtStatus status = receive(download, work);
  if (status) memset(download->data, 0xff, (size_t)download->bytes);
  let_go(download, work);
  memmove(download, download + 1, (size_t)(--downloads->count - index) * sizeof *download);
  return status;
}

bool downloads_are_ready(const Downloads *downloads, InFlight *work) {
  for (int i = 0; i < downloads->count; i++) {
    Fence *copied = downloads->items[i].copied;
    if (copied && !fence_is_ready(work->heap->device, copied)) return false;
  }
  return true;
}
