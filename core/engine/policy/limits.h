/* Every number that a policy goes by, other than the costs in cost/costs.c. */
#ifndef TT_ENGINE_POLICY_LIMITS_H
#define TT_ENGINE_POLICY_LIMITS_H

/* Cuts. */
enum {
  /* Above the step of the largest models, so that they stay one program. */
  MAX_PENDING_OPS = 1 << 15,
  /* Pending work keeps its inputs alive, such as the batches of a loop that reads nothing. */
  MAX_PENDING_UPLOAD_BYTES = 1 << 30,
  /* Each step in flight holds its outputs, so running further ahead only costs memory. */
  MAX_STEPS_IN_FLIGHT = 2,
  /* A shorter pass is not worth a launch of its own. */
  MIN_OPS_PER_BACKWARD = 32,
  /* Python takes milliseconds over this many calls, in which the device could have been busy. */
  FIRST_HEAD_START = 512,
  /* Loops are looked for at this many pending ops, and at each doubling. */
  FIRST_LOOP_SEARCH = 256,
  MIN_LOOP_PASSES = 4,        /* fewer may repeat by chance */
  MIN_OPS_PER_LOOP_CUT = 128, /* so that a launch is worth its cost */
  /* A compiled graph with fewer nodes than this costs little to compile again. */
  MIN_DECODING_STEP_NODES = 100,
};

/* Offloading. */
enum {
  /* This much on its way to or from the host is worth a launch, or this share of a small device. */
  MAX_OFFLOAD_ALLOWANCE = 64 << 20,
  OFFLOAD_MEMORY_DIVISOR = 32,
  MAX_COPIES_PER_ALLOWANCE = 1024, /* which keeps their list short */
};

/* Set-up work. */
enum {
  /* A step may well make a few tensors that outlast it, such as its batch. */
  MIN_SETUP_TENSORS = 8,
  MAX_SETUP_CHAIN = 8, /* of ops, from nothing to a weight; more is real work */
  /* What comes again within this many steps is a loop's own work. */
  RECENT_STEPS = 8,
  /* Uploading this many zeros takes no longer than a compile. */
  MAX_UPLOADED_ZERO_BYTES = 256 << 20,
};

/* Blocks. Weights are those of fragment_weight. */
enum {
  /* A block begins at a call whose rank is the lowest among this many on either side. */
  BLOCK_REACH = 6,
  MAX_BLOCK_WEIGHT = 48,
  MIN_SPLIT_WEIGHT = 16, /* of a record that is worth replacing by its members */
  /* Blocks must save a third of the weight to compile, and at least this much. */
  MIN_WEIGHT_SAVED = 96,
  MIN_WEIGHT_SAVED_IN_A_LOOP = 256, /* whose cuts are bounded already, and sure to recur */
  MAX_UNEARNED_WEIGHT = 1024,       /* more never compiles as one program at first sight */
  /* Blocks that will never be replaced may lose this share of the time that their work takes. */
  LASTING_WASTE_DIVISOR = 8,
  /* A block that this many other wirings have had will come again, so it is taken to be free. */
  WIRINGS_OF_A_COMMON_BLOCK = 3,
  MIN_WEIGHT_FOR_COMMON_BLOCKS = 48,
  /* A kind of block with more sizes than this in one batch is a loop's, and not a model's. */
  MAX_SIZES_PER_BLOCK = 8,
  STEPS_OF_A_VARYING_BLOCK = 2,   /* and so is one that this many steps brought new sizes of */
  PROGRAMS_PER_VARYING_BLOCK = 4, /* a guess: an exact one, and a few bounds */
  /* A model's batch and length, each one or more, give it four structures. More are combinations,
   * if this many parts of it change at different times. */
  MAX_STRUCTURES_PER_WIRING = 4,
  MIN_INDEPENDENT_CHANGES = 3,
};

/* Effort. */
enum {
  MIN_QUICK_LAUNCHES = 4,    /* fewer would not repay a compile of their own */
  MAX_QUICK_LAUNCHES = 2048, /* so that the smallest programs settle too */
  /* Slow code loses time in every run of the user's program, and the cache pays a compile once. */
  RUNS_OF_A_PROGRAM = 2,
  /* A training step is taken to come this many times as often as it has so far. */
  STEP_RECURRENCE = 8,
};

/* Padding. */
enum {
  /* One op at a time, the layers of a fixed model look like one op of many sizes. So those modes
   * pad an op, and Fused a block, only once it has had this many exact programs. */
  MIN_EXACT_PROGRAMS_PER_OP = 12,
  /* Or this many, if its sizes grew or shrank evenly through them, as those of layers do not. */
  MIN_EXACT_PROGRAMS_IN_A_SERIES = 3,
  /* Padding may multiply the elements by the first, and add the second, so that memory is safe. */
  MAX_INFLATION = 8,
  NEGLIGIBLE_ELEMENTS = 1 << 16,
  /* Any padded launch is charged as much as repadding this many, so that even small sizes settle.
   */
  MIN_CHARGED_ELEMENTS = 1 << 12,
  /* Each one more would multiply the number of stock kernels. */
  MAX_STOCK_RANK = 2,
  MAX_STOCK_INPUTS = 4,
  /* Sizes of one, and sizes that happen to be equal, give any op a few structures. */
  MAX_STRUCTURES_PER_OP = 3,
  /* Fewer ops than this cost too little to compile again, so obstacles do not split them. */
  MIN_OPS_SPARED = 16,
};

/* Launching. */
enum {
  /* A plan may waste this much, in outputs that nobody holds and in donations that it misses,
   * rather than have a stray tensor cost a compile. Each buffer counts as at least the second. */
  MAX_WASTED_BYTES = 1 << 20,
  MIN_WASTE_PER_BUFFER = 1 << 16,
  /* Reusing a smaller buffer for an unrelated output saves nothing that matters. */
  MIN_RECYCLED_BYTES = 1 << 16,
  /* Waiting launches hold their inputs, and their outputs may take this share of the memory. */
  MAX_QUEUED_LAUNCHES = 512,
  QUEUE_MEMORY_DIVISOR = 8,
  ASSUMED_MEMORY_BYTES = 1 << 30, /* of a device that does not say */
  MAX_HOST_COPY_BYTES = 1 << 30,  /* of uploads that wait for their padding */
};

/* The history, which must not grow without end. */
enum {
  RECENT_OCCASIONS = 8, /* sizes that recur among this few are steady */
  MAX_MARKS = 16,
  MAX_NOTE_BYTES = 1 << 24,
  MAX_SIZINGS_PER_STRUCTURE = 24,
  MAX_REMEMBERED_NUMBERS = 1 << 23,
};

#endif
