#include "engine/program/kernels.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/optimizations.h"
#include "base/text.h"
#include "ir/rewrite/kernels.h"

/* The second attempt has small blocks, which need no more fast memory than any op gets. */
enum { ATTEMPTS = 2, MAX_VERDICTS = 256, MAX_SYMBOL = 64 };

typedef struct Verdict {
  char symbol[MAX_SYMBOL];
  char *definitions; /* NULL if the plain form is used */
} Verdict;

typedef struct Search {
  Kernels *kernels;
  KernelTarget target;
  bool is_interpreted;
} Search;

static void release_verdict(void *verdict) {
  if (verdict) memory_free(((Verdict *)verdict)->definitions);
  memory_free(verdict);
}

static bool same_text(const char *first, const char *second) {
  return first && second && !strcmp(first, second);
}

TtStatus kernels_configure(Kernels *kernels, const char *python, const char *script,
                           const char *interpreted_chip) {
  const char *texts[] = {python, script, interpreted_chip};
  Arena settings = {0};
  for (int i = 0; i < COUNT_OF(texts); i++) {
    if (!texts[i]) continue;
    texts[i] = arena_copy_string(&settings, texts[i]);
    if (texts[i]) continue;
    arena_deinitialize(&settings);
    return status_no_memory();
  }
  pthread_mutex_lock(&kernels->lock);
  Writer *writer = &kernels->writer;
  if (!same_text(writer->python, python) || !same_text(writer->script, script)) writer_stop(writer);
  map_clear(&kernels->verdicts, release_verdict);
  arena_deinitialize(&kernels->settings);
  kernels->settings = settings;
  writer->python = texts[0];
  writer->script = texts[1];
  kernels->interpreted_chip = texts[2];
  kernels->has_spoken = false;
  pthread_mutex_unlock(&kernels->lock);
  return NULL;
}

void kernels_after_fork(Kernels *kernels) {
  pthread_mutex_init(&kernels->lock, NULL);
  writer_disown(&kernels->writer);
}

/* ---- Requests, in JSON ---- */

static void put_types(Text *text, const Builder *b, const Value *values, int count) {
  for (int i = 0; i < count; i++)
    text_format(text, "%s[\"%s\", %s]", i ? ", " : "", dtype_mlir_name(dtype_of(b, values[i])),
                dims_text(shape_of(b, values[i])).text);
}

/* What is the same for every chip, and so may go into the symbol. */
static TtStatus describe(const KernelOffer *offer, char **out_fields) {
  Text text = {0};
  text_format(&text, "\"name\": \"%s\", \"options\": %s, \"is_padded\": %d, \"inputs\": [",
              offer->name, dims_text(offer->options).text, offer->is_padded);
  put_types(&text, offer->b, offer->values, offer->input_count);
  text_append(&text, "], \"results\": [");
  put_types(&text, offer->b, offer->values + offer->input_count, offer->result_count);
  text_append(&text, "]");
  return text_finish(&text, out_fields);
}

static TtStatus request_for(const Search *search, const char *fields, const char *symbol,
                            int attempt, char **out_request) {
  Text text = {0};
  text_format(
      &text,
      "{%s, \"symbol\": \"%s\", \"chip\": \"%s\", \"is_interpreted\": %d, \"attempt\": %d}\n",
      fields, symbol, search->target.chip, search->is_interpreted, attempt);
  return text_finish(&text, out_request);
}

/* ---- Verdicts ---- */

static TtStatus print_alone(const KernelOffer *offer, const Verdict *verdict, Backend backend,
                            char **out_text) {
  Builder *b = builder_create(TT_PRECISION_HIGHEST);
  if (!b) return status_no_memory();
  int inputs = offer->input_count, count = inputs + offer->result_count;
  Value *values = builder_scratch(b, (size_t)count * sizeof *values), *results = NULL;
  for (int i = 0; values && i < count; i++) {
    DType dtype = dtype_of(offer->b, offer->values[i]);
    Dims shape = shape_of(offer->b, offer->values[i]);
    values[i] = i < inputs ? ir_parameter(b, dtype, shape) : ir_full(b, dtype, shape, 0);
  }
  if (values) {
    results = values + inputs;
    ir_call(b, &(Callee){verdict->symbol, verdict->definitions, results, offer->result_count},
            values, inputs, results);
  }
  Graph *graph = NULL;
  TtStatus status = builder_finish(b, results, offer->result_count, NULL, &graph);
  if (!status) status = graph_print(graph, backend, NULL, out_text);
  graph_release(graph);
  builder_release(b);
  return status;
}

static TtStatus compile_alone(const Search *search, const KernelOffer *offer,
                              const Verdict *verdict) {
  char *text = NULL;
  TRY(print_alone(offer, verdict, search->target.backend, &text));
  Executable *executable = NULL;
  Origin origin = ORIGIN_MEMORY;
  Module module = {.text = text, .is_quick = search->is_interpreted};
  TtStatus status = executable_obtain(search->target.device, module, &executable, &origin);
  executable_release(executable);
  memory_free(text);
  return status;
}

static TtStatus attempt_kernel(const Search *search, const KernelOffer *offer, const char *fields,
                               int attempt, Verdict *verdict) {
  char *request = NULL;
  TRY(request_for(search, fields, verdict->symbol, attempt, &request));
  TtStatus status = writer_ask(&search->kernels->writer, request, &verdict->definitions);
  memory_free(request);
  if (verdict->definitions && search->target.device) status = compile_alone(search, offer, verdict);
  if (!status) return NULL;
  memory_free(verdict->definitions);
  verdict->definitions = NULL;
  return status;
}

static void report_refusal(const Search *search, const KernelOffer *offer, TtStatus refusal) {
  enum { MAX_SHOWN = 400 };
  Kernels *kernels = search->kernels;
  kernels->refused_count += search->target.device != NULL;
  if (kernels->has_spoken) return;
  kernels->has_spoken = true;
  const char *reason = tt_status_message(refusal);
  size_t length = strcspn(reason, "\n");
  (void)fprintf(stderr,
                "torchtpu: the tuned kernel '%s' cannot be used, so a slower form takes its place. "
                "This is said once, and stats() counts such kernels. The reason: %.*s\n",
                offer->name, length < MAX_SHOWN ? (int)length : MAX_SHOWN, reason);
}

/* A failure is one that says nothing about the kernel. */
static TtStatus reach_verdict(const Search *search, const KernelOffer *offer, const char *fields,
                              Verdict *verdict) {
  TtStatus refusal = NULL;
  for (int attempt = 0; attempt < ATTEMPTS && (!attempt || refusal); attempt++) {
    TtStatus status = attempt_kernel(search, offer, fields, attempt, verdict);
    if (is_interruption(status) || (status && status_is_no_memory(status)))
      return status_first(status, refusal);
    refusal = status_first(refusal, status);
    if (verdict->definitions) break;
  }
  if (refusal && !verdict->definitions) report_refusal(search, offer, refusal);
  search->kernels->tuned_count += verdict->definitions && search->target.device;
  tt_status_free(refusal);
  return NULL;
}

static TtStatus recall_verdict(const Search *search, const KernelOffer *offer, const char *fields,
                               const Verdict **out_verdict) {
  Verdict fresh = {0};
  (void)snprintf(fresh.symbol, sizeof fresh.symbol, "tuned_%s_%016" PRIx64, offer->name,
                 hash_bytes(fields, strlen(fields)));
  /* What a device's compiler has seen is kept apart from what was only written. */
  char *key = NULL;
  TRY(request_for(search, fields, "", search->target.device != NULL, &key));
  Map *verdicts = &search->kernels->verdicts;
  while (verdicts->count > MAX_VERDICTS) release_verdict(map_remove_oldest(verdicts));
  void **place = map_insert(verdicts, key, strlen(key));
  memory_free(key);
  if (!place) return status_no_memory();
  if (!*place) {
    Verdict *verdict = memory_allocate(sizeof *verdict);
    if (!verdict) return status_no_memory();
    *verdict = fresh;
    TtStatus status = reach_verdict(search, offer, fields, verdict);
    if (status) release_verdict(verdict);
    TRY(status);
    *place = verdict;
  }
  *out_verdict = *place;
  return NULL;
}

static TtStatus find(void *context, const KernelOffer *offer, Callee *out_callee) {
  char *fields = NULL;
  TRY(describe(offer, &fields));
  const Verdict *verdict = NULL;
  TtStatus status = recall_verdict(context, offer, fields, &verdict);
  memory_free(fields);
  if (verdict) *out_callee = (Callee){verdict->symbol, verdict->definitions};
  return status;
}

TtStatus kernels_choose(Kernels *kernels, const Graph *graph, KernelTarget target,
                        Graph **out_graph) {
  *out_graph = NULL;
  if (!kernels || !is_enabled(TT_OPTIMIZE_KERNELS) || !graph_offers_kernels(graph)) return NULL;
  pthread_mutex_lock(&kernels->lock);
  Search search = {kernels, target, target.device && kernels->interpreted_chip};
  if (search.is_interpreted)
    search.target.chip = kernels->interpreted_chip;
  else if (target.device && target.backend == BACKEND_TPU)
    search.target.chip = device_info(target.device)->kind;
  TtStatus status = NULL;
  if (search.target.chip && kernels->writer.python && kernels->writer.script)
    status = graph_choose_kernels(graph, &(KernelSource){find, &search}, out_graph);
  pthread_mutex_unlock(&kernels->lock);
  return status;
}
