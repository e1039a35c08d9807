/* The whole interface of the torchtpu core: storages, op calls, cuts and programs.
 *
 * There is one device in a process. Every function may be called from any thread. A function that
 * returns a TtStatus returns NULL on success; the caller frees anything else. Results come last,
 * as out_* arguments. Releasing NULL is harmless. */
#ifndef TORCHTPU_H
#define TORCHTPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TT_API __attribute__((visibility("default")))

/* ---- Errors ---- */

/* All but the last three name the exception that PyTorch raises for such a fault. */
typedef enum TtCode {
  TT_OK,
  TT_RUNTIME_ERROR,
  TT_VALUE_ERROR,
  TT_TYPE_ERROR,
  TT_INDEX_ERROR,
  TT_NOT_IMPLEMENTED,
  TT_LINALG_ERROR,
  TT_OUT_OF_MEMORY,
  TT_DECLINED, /* nothing happened, and the caller should compute this another way */
  TT_INTERNAL, /* a fault of ours */
  /* The process's handler of SIGINT ran while the main thread waited for the compiler, which goes
   * on. Nothing is lost, and the call may be made again. */
  TT_INTERRUPTED,
} TtCode;

typedef struct TtError *TtStatus;

TT_API TtCode tt_status_code(TtStatus status);
TT_API const char *tt_status_message(TtStatus status);
TT_API void tt_status_free(TtStatus status);

/* Frees text that the core returned. */
TT_API void tt_text_free(char *text);

/* ---- Element types ---- */

enum { TT_MAX_RANK = 32 };

/* X(name, bytes, kind, MLIR's name, PyTorch's name in messages) */
#define TT_DTYPES(X)                                       \
  X(BOOL, 1, BOOLEAN, "i1", "Bool")                        \
  X(U8, 1, UNSIGNED, "ui8", "Byte")                        \
  X(U16, 2, UNSIGNED, "ui16", "UInt16")                    \
  X(U32, 4, UNSIGNED, "ui32", "UInt32")                    \
  X(U64, 8, UNSIGNED, "ui64", "UInt64")                    \
  X(I8, 1, SIGNED, "i8", "Char")                           \
  X(I16, 2, SIGNED, "i16", "Short")                        \
  X(I32, 4, SIGNED, "i32", "Int")                          \
  X(I64, 8, SIGNED, "i64", "Long")                         \
  X(F16, 2, FLOAT, "f16", "Half")                          \
  X(BF16, 2, FLOAT, "bf16", "BFloat16")                    \
  X(F32, 4, FLOAT, "f32", "Float")                         \
  X(F64, 8, FLOAT, "f64", "Double")                        \
  X(C64, 8, COMPLEX, "complex<f32>", "ComplexFloat")       \
  X(C128, 16, COMPLEX, "complex<f64>", "ComplexDouble")    \
  X(F8E5M2, 1, FLOAT, "f8E5M2", "Float8_e5m2")             \
  X(F8E4M3FN, 1, FLOAT, "f8E4M3FN", "Float8_e4m3fn")       \
  X(F8E5M2FNUZ, 1, FLOAT, "f8E5M2FNUZ", "Float8_e5m2fnuz") \
  X(F8E4M3FNUZ, 1, FLOAT, "f8E4M3FNUZ", "Float8_e4m3fnuz") \
  X(F8E8M0FNU, 1, FLOAT, "f8E8M0FNU", "Float8_e8m0fnu")

#define TT_DTYPE_ENUMERATOR(name, ...) TT_##name,
typedef enum TtDType { TT_NO_DTYPE, TT_DTYPES(TT_DTYPE_ENUMERATOR) TT_DTYPE_COUNT } TtDType;
#undef TT_DTYPE_ENUMERATOR

/* ---- The disk cache ---- */

typedef struct TtCache TtCache;

typedef struct TtCacheOptions {
  const char *folder; /* created, as private, if it is missing */
  int64_t most_bytes;
  bool is_shared; /* trust it even if other users own it or can write to it */
  /* A borrowed stream socket to a store of entries behind the folder, or 0. A request is an entry's
   * file name, a native uint64 size, and that many bytes to store. With size 0 it asks for the
   * entry, and the answer is a size, 0 for a miss, and the bytes. */
  int bucket_socket;
} TtCacheOptions;

typedef struct TtCacheUsage {
  int64_t entries, bytes;
  bool is_writable;
} TtCacheUsage;

/* None of these needs an open device, and none touches a file that is not the cache's own. */
TT_API TtStatus tt_cache_open(const TtCacheOptions *options, TtCache **out_cache);
TT_API TtStatus tt_cache_usage(TtCache *cache, TtCacheUsage *out_usage);
TT_API TtStatus tt_cache_clear(TtCache *cache);
TT_API void tt_cache_release(TtCache *cache);

/* ---- The device ---- */

typedef struct TtOptions {
  const char *plugin_path; /* a PJRT plugin */
  bool is_libtpu;          /* the plugin drives a TPU that is on this machine */
  TtCache *cache;          /* NULL for none; it must outlive the device */
  int gpu;                 /* which one a GPU plugin opens, among those that CUDA shows */
} TtOptions;

/* Opens the device. After a failure it may be called again; after a success it does nothing. */
TT_API TtStatus tt_open(const TtOptions *options);
TT_API bool tt_is_open(void);

/* True in a child that was forked after tt_open. Releases do nothing there, and all else fails. */
TT_API bool tt_is_forked(void);

typedef struct TtDeviceInfo {
  const char *platform; /* what really runs the programs: "tpu", "cpu", "cuda" */
  const char *kind;     /* the plugin's name for the chip */
  const char *version;  /* the plugin's build */
  int api_major, api_minor;
  int64_t memory_bytes; /* the host's, where the device computes in host memory */
} TtDeviceInfo;

/* The strings live as long as the process. */
TT_API TtStatus tt_device_info(TtDeviceInfo *out_info);

typedef struct TtChips {
  int count;        /* of devices; each has its own entry on the PCI bus */
  const char *name; /* "v5e", "v6e" and so on; NULL when there is none */
  int devices_per_chip;
} TtChips;

/* The TPUs in a sysfs folder of PCI devices that have a file in a folder like /dev. NULL is the
 * machine's own folder. Opens nothing. */
TT_API TtChips tt_find_chips(const char *pci_folder, const char *device_folder);

/* Makes that function give these chips, without looking. A count of zero undoes it. Call it before
 * other threads use the core. */
TT_API void tt_declare_chips(const char *name, int chip_count);

/* ---- Modes and cuts ---- */

typedef enum TtMode { TT_MODE_DEBUG, TT_MODE_STRICT, TT_MODE_FUSED } TtMode;

/* Both cut pending work when they change something, and may be called before tt_open. */
TT_API TtStatus tt_set_mode(TtMode mode);
TT_API TtStatus tt_set_check_nans(bool enabled); /* runs ops as Debug does, whatever the mode */
TT_API TtMode tt_mode(void);
TT_API bool tt_check_nans(void);

/* When programs that differ only in sizes, offsets or constants become one program with bounds. */
typedef enum TtBounding {
  TT_BOUNDING_AUTO,  /* from the second on in Fused, and after a dozen in the other modes */
  TT_BOUNDING_EAGER, /* from the second on, in every mode */
  TT_BOUNDING_OFF,
  TT_BOUNDING_STOCK, /* as AUTO, but a small op that runs by itself starts on a stock kernel */
} TtBounding;

/* Also forgets the sizes that were seen so far, and how often each program has run. */
TT_API void tt_set_bounding(TtBounding bounding);

/* Says that a size of the coming work varies from step to step, up to `bound`. */
TT_API void tt_mark_dynamic(int64_t size, int64_t bound);

/* What can be switched off. In lower case these are the names of TORCH_TPU_DISABLE: docs/api.md. */
typedef enum TtOptimization {
  TT_OPTIMIZE_DONATION,
  TT_OPTIMIZE_REWRITES,
  TT_OPTIMIZE_BACKWARD_CUTS,
  TT_OPTIMIZE_LOOP_CUTS,
  TT_OPTIMIZE_AHEAD_CUTS,
  TT_OPTIMIZE_SETUP_SPLITS,
  TT_OPTIMIZE_OBSTACLE_SPLITS,
  TT_OPTIMIZE_BLOCKS,
  TT_OPTIMIZE_QUICK_COMPILES,
  TT_OPTIMIZE_PARALLEL_COMPILES,
  TT_OPTIMIZE_MEMORY_POOL,
  TT_OPTIMIZE_PROMOTIONS,
  TT_OPTIMIZE_KERNELS,
  TT_OPTIMIZE_LATE_STEP_CUTS,
  TT_OPTIMIZE_CHUNKED_LOSSES,
  TT_OPTIMIZE_RECOMPUTE,
  TT_OPTIMIZE_STATIC_EXPERTS,
} TtOptimization;

/* Takes a bit for each one that is to be off. Programs that were already made stay as they are. */
TT_API void tt_disable(unsigned optimizations);

/* Names the process that writes a TPU's tuned kernels: `python -c script`, started when the first
 * is wanted. Without one, every op has its plain form. If a chip is named, the open device runs
 * that chip's kernels in Pallas's interpreter. Programs that were already made stay as they are. */
TT_API TtStatus tt_set_kernel_writer(const char *python, const char *script,
                                     const char *interpreted_chip);

/* X(name, label): why pending work became a program. */
#define TT_CUTS(X)            \
  X(OP, "op")                 \
  X(READ, "read")             \
  X(SYNC, "sync")             \
  X(STEP, "step")             \
  X(BACKWARD, "backward")     \
  X(LOOP, "loop")             \
  X(CAP, "cap")               \
  X(MODE, "mode")             \
  X(CAPTURE, "capture")       \
  X(COLLECTIVE, "collective") \
  X(AHEAD, "ahead")           \
  X(OFFLOAD, "offload")

#define TT_CUT_ENUMERATOR(name, label) TT_CUT_##name,
typedef enum TtCut { TT_CUTS(TT_CUT_ENUMERATOR) TT_CUT_COUNT } TtCut;
#undef TT_CUT_ENUMERATOR

/* These three do nothing before tt_open. */
TT_API TtStatus tt_end_step(void);       /* launches pending work; cheap when there is none */
TT_API TtStatus tt_synchronize(void);    /* launches, waits, and reports failed device checks */
TT_API TtStatus tt_poll(bool *out_idle); /* launches, and tells whether all has finished */

/* In place of tt_end_step, if the caller is about to drop tensors that the step need not then
 * return. False if the step must end at once. Otherwise it ends at tt_resume_step, or else before
 * the next call, upload or cut, which then gives its errors. Resuming does nothing after those. */
TT_API bool tt_put_off_step(void);
TT_API TtStatus tt_resume_step(void);

/* Launches pending work only if, run op by op, it would have run out of memory. If it then does,
 * the error comes before the caller has built on the gradients. Does nothing before tt_open. */
TT_API TtStatus tt_end_backward(void);

/* A graph that was compiled for inference. It may be recorded as one call or as many. */
typedef struct TtGraph {
  int node_count;
  bool updates_state, gives_results;
} TtGraph;

/* Says that such a graph begins or ends here, which may call for a cut. */
TT_API TtStatus tt_pass_graph_edge(const TtGraph *graph);

/* Whether this thread's last step ran out of memory, and so put back the values that the
 * optimizer had updated. */
TT_API bool tt_step_was_undone(void);

/* Waits for the compiles that are under way, as a process should before it ends. Does nothing
 * before tt_open. */
TT_API TtStatus tt_finish_compiles(void);

/* As tt_synchronize, but launches pending work only if it may, and the work has a device check or
 * may not fit in memory. */
TT_API TtStatus tt_report_failures(bool may_launch);

/* Counts the storages whose values were lost to an error, and gives up to `most` addresses. */
TT_API int tt_lost_storages(void **out_addresses, int most);

/* Turns an exit status of 0 into 1. */
TT_API void tt_fail_at_exit(void);

/* Forgets the compiled programs that are in memory. */
TT_API void tt_clear_programs(void);

/* ---- Statistics and the log ---- */

typedef struct TtStats {
  int64_t ops, launches, compiles, memory_hits, disk_hits;
  int64_t provisional_launches; /* of blocks, and of programs that were compiled quickly */
  int64_t tuned_kernels, refused_kernels; /* for the open device, one for each set of shapes */
  int64_t recomputing_launches;           /* that run some of a forward pass twice, to fit */
  double compile_seconds;
  int64_t cuts[TT_CUT_COUNT];
} TtStats;

TT_API void tt_stats(TtStats *out_stats);
TT_API void tt_reset_stats(void);

typedef struct TtGauge {
  int64_t current, peak, added, removed;
} TtGauge;

typedef struct TtMemory {
  TtGauge storages;      /* how many are alive */
  TtGauge storage_bytes; /* their sizes, whether computed yet or not */
  TtGauge buffer_bytes;  /* what the device really holds for them and for pending work */
  int64_t pooled_bytes;  /* kept idle for later launches */
  int64_t out_of_memory_errors;
} TtMemory;

TT_API void tt_memory(TtMemory *out_memory);
TT_API void tt_reset_memory_peaks(void);

/* What the device itself says is in use, with its padding and code, plus the temporaries of the
 * largest program that ran since tt_empty_cache. Zero on the CPU plugin. */
TT_API int64_t tt_device_bytes_in_use(void);

/* Waits for the launches that were made, and gives idle memory back. */
TT_API void tt_empty_cache(void);

TT_API void tt_reset_memory_totals(void);

enum {
  TT_LOG_COMPILES = 1,
  TT_LOG_CUTS = 2,
  /* How a new program of one op, or of several, differs from a recent one that is much like it. */
  TT_LOG_OP_CHANGES = 4,
  TT_LOG_PROGRAM_CHANGES = 8,
  TT_LOG_SUSPECTS = 16, /* the op that changed last is being called in yet another way */
  TT_LOG_WORK = 32,     /* see torchtpu_check.h */
  TT_LOG_PROGRAMS = 64, /* comments on a new program, a blank line, and its text */
};

/* Runs on the thread whose call caused the event, before that call returns, with no lock held. */
typedef void (*TtLogger)(int topic, const char *message);
TT_API void tt_set_logger(int topics, TtLogger logger);

/* A logger may block or run ops, so tt_call alone holds its events back. Its caller asks for them
 * here, once it has taken the results and let go of the generator. */
TT_API void tt_deliver_log(void);

/* ---- Storages ---- */

/* A run of bytes. Its contents are an immutable, typed, shaped value, laid out row-major from byte
 * zero; a write replaces that value. Bytes that were never written read as zero. */
typedef struct TtStorage TtStorage;

/* Touches no device memory. Returns NULL when the host has none left. */
TT_API TtStorage *tt_storage_create(int64_t bytes);
TT_API void tt_storage_release(TtStorage *storage);

/* Stands for the storage's address: stable, never NULL, clear of the range of any other storage,
 * and never to be dereferenced. A resize may move it. */
TT_API void *tt_storage_address(const TtStorage *storage);
TT_API int64_t tt_storage_bytes(const TtStorage *storage);

/* The live storage that has these bytes among its own, or NULL. It searches them all. */
TT_API TtStorage *tt_storage_find(const void *address, int64_t bytes);

/* Keeps the leading bytes. Resizing to zero frees the value. */
TT_API TtStatus tt_storage_resize(TtStorage *storage, int64_t bytes);

/* Says that a copy goes to another process, which passes the descriptor to tt_storage_receive. That
 * takes it over. From then on, a write or a resize fails while any other holder is left. */
TT_API TtStatus tt_storage_send(TtStorage *storage, int *out_descriptor);
TT_API void tt_storage_receive(TtStorage *storage, int descriptor);
TT_API bool tt_storage_is_held_elsewhere(const TtStorage *storage);

/* Gives target the value of source, which has the same size. Copies and launches nothing. The
 * target must not be held elsewhere. */
TT_API void tt_storage_share(TtStorage *target, const TtStorage *source);

/* Replaces the whole value with row-major host data, which is copied before this returns. */
TT_API TtStatus tt_storage_write(TtStorage *storage, TtDType dtype, int rank, const int64_t *sizes,
                                 const void *data);

/* Host memory that is lent to the core. `release` is called once, on any thread and perhaps with
 * the core's lock held. */
typedef struct TtLoan {
  void (*release)(void *context);
  void *context;
} TtLoan;

/* The same, but the device may copy the data after this has returned. The data must not change
 * until the next plain write, read or tt_synchronize. The loan is released after a failure too. */
TT_API TtStatus tt_storage_write_later(TtStorage *storage, TtDType dtype, int rank,
                                       const int64_t *sizes, const void *data, TtLoan loan);

/* Copies all tt_storage_bytes to the host. Cuts if they are pending, waits, and reports failed
 * device checks. */
TT_API TtStatus tt_storage_read(TtStorage *storage, void *out_data);

/* Whether anyone can still look at the memory of the loan with this context. */
typedef bool (*TtIsWanted)(void *context);

/* The same, but of the present value and without a wait. The data is there after the next plain
 * write, read, tt_synchronize or tt_poll that finds the device idle. A later write from it sees it
 * at once. Loans of the same memory must have the same context, and are released after a failure
 * too. */
TT_API TtStatus tt_storage_read_later(TtStorage *storage, void *out_data, TtLoan loan,
                                      TtIsWanted is_wanted);

/* Waits for those of such reads that write to these bytes. */
TT_API TtStatus tt_await_reads(const void *data, int64_t bytes);

/* Says what untyped bytes really are, as when a checkpoint is loaded. If the value is a computed,
 * flat array of bytes of just this size, it is stored again with this type, so that programs need
 * not reinterpret it. No byte changes. */
TT_API TtStatus tt_storage_retype(TtStorage *storage, TtDType dtype, int rank,
                                  const int64_t *sizes);

/* ---- Op calls ---- */

/* Geometry over a storage, in elements. */
typedef struct TtTensor {
  TtStorage *storage;
  const int64_t *sizes, *strides;
  int64_t offset;
  int rank;
  TtDType dtype;
  bool is_conjugate, is_negative;
} TtTensor;

/* A value on the host. Booleans and integers are in `integer`, the rest in `real` and `imag`. */
typedef struct TtScalar {
  TtDType dtype;  /* for a number: BOOL, I64, U64, F64 or C128 */
  bool is_number; /* a Python number, wrapped or not; otherwise a zero-dim CPU tensor */
  int64_t integer;
  double real, imag;
} TtScalar;

typedef enum TtArgKind {
  TT_ARG_NONE,   /* None, an undefined tensor, or what the core has no use for: Device, Generator */
  TT_ARG_TENSOR, /* on the device */
  TT_ARG_SCALAR, /* Scalar, float, or a zero-dim CPU tensor */
  TT_ARG_INT,    /* int, SymInt, bool, Layout, TtMemoryFormat, and ScalarType as a TtDType */
  TT_ARG_INTS,   /* int[], SymInt[], bool[] */
  TT_ARG_STRING,
  TT_ARG_LIST, /* Tensor[], Tensor?[], Scalar[], float[]; its items are no lists */
} TtArgKind;

/* PyTorch's numbering. */
typedef enum TtMemoryFormat {
  TT_CONTIGUOUS,
  TT_PRESERVE_FORMAT,
  TT_CHANNELS_LAST,
  TT_CHANNELS_LAST_3D
} TtMemoryFormat;

typedef struct TtArg {
  TtArgKind kind;
  int count; /* of ints, characters or items */
  union {
    TtTensor tensor;
    TtScalar scalar;
    int64_t integer;
    const int64_t *ints;
    const char *string;
    const struct TtArg *items;
  };
} TtArg;

typedef struct TtParameter {
  const char *name;
  bool is_written; /* Tensor(a!) */
  bool is_out;     /* an out= argument */
} TtParameter;

typedef struct TtSchema {
  const char *name;     /* with no namespace: "add_" */
  const char *overload; /* "Tensor", or "" */
  const TtParameter *parameters;
  int parameter_count;
  int return_count;
  bool returns_list; /* one of the returns is a Tensor[] */
} TtSchema;

/* One overload of an ATen op, or any other function whose calls are traced. */
typedef struct TtOp TtOp;

/* Whether a rule in C covers ops of this name. One rule serves the functional, in-place and out=
 * forms of every overload. */
TT_API bool tt_has_rule(const char *name);

/* Copies the schema. An op needs no rule, and needs no open device. */
TT_API TtStatus tt_op_create(const TtSchema *schema, TtOp **out_op);
TT_API void tt_op_release(TtOp *op);

typedef enum TtPrecision {
  TT_PRECISION_HIGHEST,
  TT_PRECISION_HIGH,
  TT_PRECISION_MEDIUM
} TtPrecision;

/* A generator's state. A random op reads it and advances the offset by a multiple of 4. */
typedef struct TtRandom {
  uint64_t seed, offset;
} TtRandom;

typedef struct TtCall {
  TtOp *op;
  const TtArg *args; /* one for each parameter */
  TtDType default_dtype;
  TtPrecision (*matmul_precision)(void); /* asked only where it matters, with the lock held */
  TtRandom *random;                      /* the caller guards it; NULL if the op draws nothing */
  bool in_backward;                      /* autograd is running; marks where steps end */
  bool is_recomputing; /* a forward op that runs again in backward, as under checkpointing */
  bool is_inference;   /* gradients are off, outside a backward pass */
} TtCall;

typedef enum TtResultKind {
  TT_RESULT_NONE,     /* an undefined tensor */
  TT_RESULT_INT,      /* an int or a bool */
  TT_RESULT_NEW,      /* a tensor over a new storage, which the caller now owns */
  TT_RESULT_VIEW,     /* a tensor over the storage of the earlier result `index` */
  TT_RESULT_ARG_VIEW, /* a tensor over the storage of tensor argument `index` */
  TT_RESULT_ARG,      /* tensor argument `index` itself, as from an in-place or out= form */
  TT_RESULT_RESIZE,   /* see TtResults.must_resize */
} TtResultKind;

/* Tensor arguments are numbered in order, list items included, counting only TT_ARG_TENSOR. */
typedef struct TtResult {
  TtResultKind kind;
  int index;
  int64_t integer;
  TtTensor tensor; /* its storage is set only for TT_RESULT_NEW */
} TtResult;

/* The returns in order, with a list's items in its place. Valid until this thread next calls
 * tt_call, so a caller takes what it needs before it runs anything else. */
typedef struct TtResults {
  const TtResult *items;
  int count;
  /* Nothing was recorded, because out= tensors have the wrong shape. Each TT_RESULT_RESIZE item
   * gives the sizes and strides for tensor argument `index`. Resize those and call again. */
  bool must_resize;
} TtResults;

/* Records one call, and launches as the mode demands. Bad arguments fail here and change nothing.
 * TT_DECLINED means that neither a rule nor a trace covers these arguments; the message says why.
 */
TT_API TtStatus tt_call(const TtCall *call, TtResults *out_results);

/* ---- Traces: teaching the core a call that no rule covers ----
 *
 * Between begin and end, this thread's calls are gathered, not run. The caller computes the op from
 * other ops on stand-ins for its tensors, and tt_call then finds the outcome as one fragment.
 * Scalars are baked in. Whatever needs a value, such as a read, fails with TT_DECLINED. Traces may
 * nest. */
typedef struct TtTrace TtTrace;

/* Fills out_stand_ins with one storage for each tensor argument. Arguments that share a storage get
 * the same pointer, and the caller owns each distinct one. `call` must outlive the trace. The
 * caller must not hold a generator's lock: random ops in a trace leave their generator alone.
 *
 * The first `lent_count` tensor arguments are lent: until the trace ends, their own storages are
 * the stand-ins, and out_stand_ins has NULL for those. So a function can be traced that finds them
 * by itself, as a model finds its weights. Resizing one of those is refused. */
TT_API TtStatus tt_trace_begin(const TtCall *call, int lent_count, TtStorage **out_stand_ins,
                               TtTrace **out_trace);

/* Whether this thread is inside a trace. */
TT_API bool tt_is_tracing(void);

/* Ends the trace even on failure. Results are NONE, INT or TENSOR. The stand-ins must still be
 * alive: what was written to them becomes a write to the arguments. TT_DECLINED means that the work
 * cannot be one fragment, as when it was refused a read or it resized an argument. */
TT_API TtStatus tt_trace_end(TtTrace *trace, const TtArg *results, int result_count);

/* Ends the trace and keeps nothing. Returns whether it was refused something that needs a value. */
TT_API bool tt_trace_abandon(TtTrace *trace);

/* ---- Programs ---- */

typedef struct TtProgram TtProgram;
typedef struct TtCapture TtCapture;

/* Both cut pending work. In between, the capture gains a program for each launch. */
TT_API TtStatus tt_capture_begin(TtCapture **out_capture);
TT_API TtStatus tt_capture_end(TtCapture *capture);
TT_API int tt_capture_count(const TtCapture *capture);
TT_API TtProgram *tt_capture_program(const TtCapture *capture, int index); /* the caller releases */
TT_API void tt_capture_release(TtCapture *capture);
TT_API void tt_program_release(TtProgram *program);

/* Whether the compiler is told to spend less time on it. */
TT_API bool tt_program_is_quick(const TtProgram *program);

/* Succeeds for the name of a TPU target, and otherwise lists the right ones. */
TT_API TtStatus tt_check_target(const char *name);

/* StableHLO text, for the open device if target is NULL, else for a TPU such as "v6e-8". */
TT_API TtStatus tt_program_text(const TtProgram *program, const char *target, char **out_text);

/* The TPU compiler's figures for one device: estimates, never measurements. Negative is unknown. */
typedef struct TtEstimate {
  int64_t peak_bytes, argument_bytes, output_bytes, temporary_bytes;
  int64_t memory_bytes; /* what one device of the target has */
  double flops, bytes_accessed, cycles, seconds;
  int64_t collectives, overlapped_collectives; /* the latter run beside computation */
  double least_seconds;        /* without the links' time, and with unpriced work at its floor */
  double matrix_seconds;       /* what its products would take at the chip's bfloat16 peak */
  double memory_bound_seconds; /* in kernels that spend most of their time on HBM */
} TtEstimate;

/* Compiles StableHLO text for a target with libtpu. Needs no TPU and no open device. A program that
 * does not fit fails with TT_OUT_OF_MEMORY. */
TT_API TtStatus tt_compile_for(const char *text, const char *target, const char *libtpu_path,
                               TtEstimate *out_estimate);

/* Compiles in the same way, and keeps the result where the first device of such a TPU looks.
 * `is_quick` is what tt_program_is_quick said. */
TT_API TtStatus tt_precompile_for(const char *text, bool is_quick, const char *target,
                                  const char *libtpu_path, TtCache *cache);

/* ---- Exporting: see docs/export.md ---- */

/* A function's StableHLO for each compiler, and a line for each of its device checks. The caller
 * frees all three with tt_text_free. */
typedef struct TtExport {
  char *cpu_text, *tpu_text, *checks;
} TtExport;

/* A trace of no call. The ops torchtpu::export_inputs and torchtpu::export_outputs mark its ends.
 * tt_export_end ends it even on failure, and TT_DECLINED says what it was refused. */
TT_API TtStatus tt_export_begin(TtTrace **out_trace);
TT_API TtStatus tt_export_end(TtTrace *trace, TtExport *out_export);

/* ---- Running an exported model ---- */

typedef struct TtModel TtModel;

typedef struct TtModelTensor {
  const char *name;
  const int64_t *sizes;
  int rank;
  TtDType dtype;
  int64_t bytes;
} TtModelTensor;

typedef struct TtModelInfo {
  const TtModelTensor *inputs, *outputs;
  int input_count, output_count;
} TtModelInfo;

/* Checks the file, compiles its program for the open device and uploads its weights. */
TT_API TtStatus tt_model_load(const char *path, TtModel **out_model);
TT_API void tt_model_release(TtModel *model);

/* Lives as long as the model. */
TT_API const TtModelInfo *tt_model_info(const TtModel *model);

/* Takes row-major host memory for each input and each output, and waits for the results. */
TT_API TtStatus tt_model_run(const TtModel *model, const void *const *inputs, void *const *outputs);

#ifdef __cplusplus
}
#endif

#endif
