/* Causal attention over a paged cache, for serving.
 *
 *   query    [token, head, feature]: the tokens of each request follow each other
 *   cache    [page, token, ...]: a row of keys and then one of values, and so on in turn
 *   table    [request, page]
 *   bounds   [request + 1]: the first token of each, and from then on the number of tokens
 *   lengths  [request]: its keys, with those of its queries; 0 for padding, which comes last
 *
 * A row is one head. But a cache of [page, token, row, width] has as many heads in a row as fit. It
 * is laid out for the tuned kernel, which is then offered. The plain form is a loop that reads one
 * chunk of keys at a time, so its work follows the tokens present and its program fits any lengths.
 * Tokens past the last bound give zeros. */
#include <math.h>
#include <string.h>

#include "ops/lib/layers.h"
#include "ops/lib/ordering.h"

enum {
  CHUNK_KEYS = 64,       /* that one turn reads for each request, if a page is no longer */
  LONE_QUERIES = 4,      /* of different requests, side by side in a turn */
  RUN_OF_QUERIES = 64,   /* of one request in a turn */
  MAX_WITHOUT_RUNS = 16, /* tokens in a step */
};

typedef struct Paged {
  Builder *b;
  Value query, cache, table, bounds, lengths;
  DType stored; /* the cache may hold its bits as integers */
  int64_t key_heads, row_width;
  int64_t window; /* this and the cap are 0 for none */
  float scale, cap;
} Paged;

/* Each field is a vector over the step's tokens. */
typedef struct Tokens {
  Value request;
  Value seen;      /* the keys up to its own; 0 for padding */
  Value before;    /* the tokens of its request in this step that come before it */
  Value remaining; /* and the others, with itself */
} Tokens;

/* Some tiles that are attended at once. A tile is queries of one request that follow each other. */
typedef struct Group {
  Value queries; /* [tile, key head, query * heads that share it, feature] */
  Value seen;    /* [tile, query] */
  Value pages;   /* [tile, page] */
} Group;

enum { CHUNK, PEAK, TOTAL, MIXED, SUM_COUNT };

static Value number(Builder *b, int64_t value) { return ir_int(b, TT_I32, value); }

static Value at_least_zero(Builder *b, Value x) { return ir_max(b, x, number(b, 0)); }

static int64_t pages_in_chunk(const Paged *paged) {
  int64_t page = size_of(paged->b, paged->cache, 1), most = size_of(paged->b, paged->table, 1);
  int64_t pages = page < CHUNK_KEYS ? CHUNK_KEYS / page : 1;
  return pages < most ? pages : most;
}

static Tokens describe_tokens(const Paged *paged) {
  Builder *b = paged->b;
  Value rows = ir_iota(b, TT_I32, DIMS(size_of(b, paged->query, 0)), 0);
  Value ends = ir_narrow(b, paged->bounds, 0, 1, size_of(b, paged->lengths, 0));
  Value is_past = ir_ge(b, ir_unsqueeze(b, rows, 1), ends);
  Value request = ir_reduce(b, PRIM_ADD, ir_convert(b, is_past, TT_I32), DIMS(1));
  Value remaining = at_least_zero(b, ir_sub(b, ir_take(b, ends, 0, request), rows));
  Value seen = ir_sub(b, ir_take(b, paged->lengths, 0, request), remaining);
  seen =
      ir_select(b, ir_gt(b, remaining, number(b, 0)), ir_add(b, seen, number(b, 1)), number(b, 0));
  return (Tokens){request, seen, ir_sub(b, rows, ir_take(b, paged->bounds, 0, request)), remaining};
}

/* ---- The loop over a group's chunks ---- */

/* The keys, or with `part` 1 the values, of these pages, as [tile, head, key, feature]. */
static Value read_pages(const Paged *paged, Value pages, int part) {
  Builder *b = paged->b;
  int64_t tiles = size_of(b, pages, 0), features = size_of(b, paged->query, 2);
  int64_t keys = size_of(b, pages, 1) * size_of(b, paged->cache, 1);
  int64_t pairs = paged->key_heads * features / paged->row_width;
  Value both = ir_reshape(b, ir_take(b, paged->cache, 0, pages),
                          DIMS(tiles, keys, pairs, 2, paged->row_width));
  Value own =
      ir_reshape(b, ir_narrow(b, both, 3, part, 1), DIMS(tiles, keys, paged->key_heads, features));
  own = ir_swap_axes(b, own, 1, 2);
  return ir_convert(b, ir_bitcast(b, own, paged->stored), dtype_of(b, paged->query));
}

static Value multiply(Builder *b, Value left, Value right, int right_axis) {
  DotAxes axes = {DIMS(0, 1), DIMS(0, 1), DIMS(3), DIMS(right_axis)};
  return ir_dot(b, left, right, &axes, TT_F32);
}

/* `positions` are the keys'. A hidden score is minus infinity. */
static Value scores_of(const Paged *paged, const Group *group, Value keys, Value positions) {
  Builder *b = paged->b;
  Value scores = multiply(b, group->queries, keys, 3);
  scores = ir_mul(b, scores, ir_like(b, scores, paged->scale));
  if (paged->cap != 0) {
    Value cap = ir_like(b, scores, paged->cap);
    scores = ir_mul(b, cap, ir_tanh(b, ir_div(b, scores, cap)));
  }
  Dims shape = shape_of(b, scores), by_query = shape_of(b, group->seen);
  Value seen =
      ir_broadcast(b, group->seen, dims_append(by_query, shape.at[2] / by_query.at[1]), DIMS(0, 1));
  Value ages = ir_sub(b, ir_reshape(b, seen, DIMS(shape.at[0], 1, shape.at[2], 1)), positions);
  Value is_seen = ir_gt(b, ages, number(b, 0));
  if (paged->window) is_seen = ir_and(b, is_seen, ir_le(b, ages, number(b, paged->window)));
  return ir_select(b, is_seen, scores, ir_like(b, scores, -INFINITY));
}

static void add_chunk(const Paged *paged, const Group *group, Value *sums) {
  Builder *b = paged->b;
  int64_t tiles = size_of(b, group->pages, 0), count = pages_in_chunk(paged);
  int64_t span = count * size_of(b, paged->cache, 1);
  Value starts[] = {number(b, 0), ir_mul(b, sums[CHUNK], number(b, count))};
  Value pages = ir_dynamic_slice(b, group->pages, starts, DIMS(tiles, count));
  Value positions =
      ir_add(b, ir_mul(b, sums[CHUNK], number(b, span)), ir_iota(b, TT_I32, DIMS(span), 0));
  Value scores = scores_of(paged, group, read_pages(paged, pages, 0), positions);

  /* Another request may have left NaN in a page, and a weight of 0 would not hide it. */
  Value written = ir_reshape(b, ir_reduce(b, PRIM_MAX, group->seen, DIMS(1)), DIMS(tiles, 1, 1, 1));
  Value values = read_pages(paged, pages, 1);
  values =
      ir_select(b, ir_lt(b, ir_unsqueeze(b, positions, 1), written), values, ir_like(b, values, 0));

  Value peak = ir_max(b, sums[PEAK], ir_reduce_keepdim(b, PRIM_MAX, scores, DIMS(3)));
  Value weights = ir_exp(b, ir_sub(b, scores, peak));
  Value decay = ir_exp(b, ir_sub(b, sums[PEAK], peak));
  sums[CHUNK] = ir_add(b, sums[CHUNK], number(b, 1));
  sums[PEAK] = peak;
  sums[TOTAL] =
      ir_add(b, ir_mul(b, sums[TOTAL], decay), ir_reduce_keepdim(b, PRIM_ADD, weights, DIMS(3)));
  sums[MIXED] = ir_add(b, ir_mul(b, sums[MIXED], decay),
                       multiply(b, ir_convert(b, weights, dtype_of(b, values)), values, 2));
}

/* A window hides the chunks before this one from all the group's queries. */
static Value first_chunk(const Paged *paged, Value seen, Value span) {
  Builder *b = paged->b;
  if (!paged->window) return number(b, 0);
  Value real = ir_select(b, ir_gt(b, seen, number(b, 0)), seen, number(b, INT32_MAX));
  Value hidden = ir_sub(b, ir_reduce(b, PRIM_MIN, real, DIMS(0, 1)), number(b, paged->window));
  return ir_div(b, at_least_zero(b, hidden), span);
}

static Value attend_group(const Paged *paged, const Group *group) {
  const double lowest = -1e30; /* finite, so that a query with no key yet makes no NaN */
  Builder *b = paged->b;
  Dims shape = shape_of(b, group->queries), by_row = dims_replace(shape, 3, 1);
  Value span = number(b, pages_in_chunk(paged) * size_of(b, paged->cache, 1));
  Value longest = ir_reduce(b, PRIM_MAX, group->seen, DIMS(0, 1)), sums[SUM_COUNT];
  Value initial[] = {[CHUNK] = first_chunk(paged, group->seen, span),
                     [PEAK] = ir_full(b, TT_F32, by_row, lowest),
                     [TOTAL] = ir_full(b, TT_F32, by_row, 0),
                     [MIXED] = ir_full(b, TT_F32, shape, 0)};
  Value condition = ir_block(b, initial, SUM_COUNT, sums);
  Value has_more = ir_lt(b, ir_mul(b, sums[CHUNK], span), longest);
  condition = ir_block_end(b, condition, &has_more, 1);
  Value body = ir_block(b, initial, SUM_COUNT, sums);
  add_chunk(paged, group, sums);
  ir_while(b, initial, SUM_COUNT, condition, ir_block_end(b, body, sums, SUM_COUNT), sums);
  return ir_convert(b, ir_div(b, sums[MIXED], sums[TOTAL]), dtype_of(b, paged->query));
}

/* ---- The loop over groups ---- */

/* `firsts` has the first token of each tile, or one past the last token for no tile. */
static Value attend_tiles(const Paged *paged, const Tokens *tokens, Value firsts, int64_t height,
                          Value output) {
  Builder *b = paged->b;
  Dims shape = shape_of(b, output);
  int64_t tiles = size_of(b, firsts, 0), sharing = shape.at[1] / paged->key_heads;
  Value none = number(b, shape.at[0]), column = ir_unsqueeze(b, firsts, 1);
  Value places = ir_iota(b, TT_I32, DIMS(height), 0);
  Value is_real =
      ir_and(b, ir_lt(b, column, none), ir_lt(b, places, ir_take(b, tokens->remaining, 0, column)));
  Value rows = ir_select(b, is_real, ir_add(b, column, places), none);

  Value queries = ir_reshape(b, ir_take(b, paged->query, 0, rows),
                             DIMS(tiles, height, paged->key_heads, sharing, shape.at[2]));
  queries = ir_swap_axes(b, queries, 1, 2);
  Value pages = ir_take(b, paged->table, 0, ir_take(b, tokens->request, 0, firsts));
  int64_t chunk = pages_in_chunk(paged), missing = (chunk - size_of(b, pages, 1) % chunk) % chunk;
  Group group = {
      ir_reshape(b, queries, DIMS(tiles, paged->key_heads, height * sharing, shape.at[2])),
      ir_select(b, is_real, ir_take(b, tokens->seen, 0, rows), number(b, 0)),
      ir_pad_axis(b, pages, number(b, 0), 1, 0, missing)};
  Value mixed = ir_reshape(b, attend_group(paged, &group), shape_of(b, queries));
  mixed =
      ir_reshape(b, ir_swap_axes(b, mixed, 1, 2), DIMS(tiles, height, shape.at[1], shape.at[2]));
  return ir_put(b, SCATTER_REPLACE, output, 0, rows, mixed);
}

/* Attends the tiles that begin at the chosen tokens, `width` at a time. They go by length, so that
 * those of a group need about as many chunks. */
static Value attend_chosen(const Paged *paged, const Tokens *tokens, Value is_chosen, int64_t width,
                           int64_t height, Value output) {
  Builder *b = paged->b;
  int64_t count = size_of(b, output, 0);
  Value none = number(b, count), firsts = ir_iota(b, TT_I32, DIMS(count), 0);
  is_chosen = ir_and(b, is_chosen, ir_gt(b, tokens->seen, number(b, 0)));
  firsts = ir_select(b, is_chosen, firsts, none);
  if (count == 1) return attend_tiles(paged, tokens, firsts, height, output);
  Value lengths = ir_select(b, is_chosen, tokens->seen, number(b, 0));
  firsts = ir_take(b, firsts, 0, sort_located(b, lengths, 0, true).positions);
  firsts = ir_pad_axis(b, firsts, none, 0, 0, width - 1);
  Value total = ir_reduce(b, PRIM_ADD, ir_convert(b, is_chosen, TT_I32), DIMS(0));

  Value initial[] = {number(b, 0), output}, carried[2];
  Value condition = ir_block(b, initial, 2, carried), has_more = ir_lt(b, carried[0], total);
  condition = ir_block_end(b, condition, &has_more, 1);
  Value body = ir_block(b, initial, 2, carried);
  Value own = ir_dynamic_slice(b, firsts, carried, DIMS(width));
  carried[0] = ir_add(b, carried[0], number(b, width));
  carried[1] = attend_tiles(paged, tokens, own, height, carried[1]);
  ir_while(b, initial, 2, condition, ir_block_end(b, body, carried, 2), carried);
  return carried[1];
}

static Value attend_plainly(const Paged *paged) {
  Builder *b = paged->b;
  Tokens tokens = describe_tokens(paged);
  int64_t count = size_of(b, paged->query, 0);
  Value output = ir_full(b, dtype_of(b, paged->query), shape_of(b, paged->query), 0);
  Value size = ir_add(b, tokens.before, tokens.remaining);
  Value is_lone = ir_le(b, size, number(b, count > MAX_WITHOUT_RUNS ? LONE_QUERIES : count));
  output = attend_chosen(paged, &tokens, is_lone, count < LONE_QUERIES ? count : LONE_QUERIES, 1,
                         output);
  if (count <= MAX_WITHOUT_RUNS) return output;
  int64_t height = count < RUN_OF_QUERIES ? count : RUN_OF_QUERIES;
  Value starts_run = ir_eq(b, ir_rem(b, tokens.before, number(b, height)), number(b, 0));
  return attend_chosen(paged, &tokens, ir_and(b, ir_not(b, is_lone), starts_run), 1, height,
                       output);
}

/* ---- The op ---- */

static int64_t bits_of(float x) {
  int32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

/* The options are as torchtpu_kernels/paged.py reads them. */
static Value attend_by_kernel(const Paged *paged) {
  Builder *b = paged->b;
  Value inputs[] = {paged->query, ir_bitcast(b, paged->cache, paged->stored), paged->table,
                    paged->bounds, paged->lengths};
  Value output = ir_full(b, dtype_of(b, paged->query), shape_of(b, paged->query), 0);
  Dims options = DIMS(paged->window, bits_of(paged->scale), bits_of(paged->cap));
  ir_kernel(b, TUNED_PAGED_ATTENTION, options, inputs, COUNT_OF(inputs), &output, 1);
  return output;
}

static void check_arguments(Op *op, DType stored) {
  Arg *query = arg(op, "query"), *cache = arg(op, "cache"), *table = arg(op, "table");
  REQUIRE(op,
          query->shape.count == 3 && (cache->shape.count == 3 || cache->shape.count == 4) &&
              table->shape.count == 2,
          "paged attention takes a query, a cache and a table of 3, 3 or 4, and 2 dimensions");
  REQUIRE(op,
          dims_product(query->shape) && dims_product(cache->shape) && dims_product(table->shape),
          "paged attention takes no empty query, cache or table");
  REQUIRE(op, dtype_is(query->dtype, KIND_FLOAT) && dtype_opmath(query->dtype) == TT_F32,
          "paged attention takes floats of up to 32 bits, not %s", dtype_name(query->dtype));
  REQUIRE(op, dtype_is(stored, KIND_FLOAT) && dtype_bytes(stored) == dtype_bytes(cache->dtype),
          "a cache of %s cannot hold %s", dtype_name(cache->dtype), dtype_name(stored));
  int64_t width = dims_product(dims_slice(cache->shape, 2, cache->shape.count));
  int64_t pair = 2 * query->shape.at[2];
  bool has_rows = cache->shape.count == 3 ||
                  (cache->shape.at[2] % 2 == 0 && cache->shape.at[3] % query->shape.at[2] == 0);
  REQUIRE(op, has_rows && width % pair == 0 && query->shape.at[1] % (width / pair) == 0,
          "a cache of shape %s does not suit queries of shape %s", dims_text(cache->shape).text,
          dims_text(query->shape).text);
  require_shape(op, arg(op, "bounds"), DIMS(table->shape.at[0] + 1));
  require_shape(op, arg(op, "lengths"), DIMS(table->shape.at[0]));
}

static void lower_paged_attention(Op *op) {
  Builder *b = op->b;
  Arg *query = arg(op, "query"), *cache = arg(op, "cache");
  DType stored = dtype_arg(op, cache->dtype);
  int64_t window = int_arg(op, "window", 0), features = query->shape.at[2];
  check_arguments(op, stored);
  REQUIRE(op, window >= 0, "the window must not be negative, got %" PRId64, window);
  Paged paged = {b,
                 load(op, query),
                 load(op, cache),
                 load_as(op, arg(op, "table"), TT_I32),
                 load_as(op, arg(op, "bounds"), TT_I32),
                 load_as(op, arg(op, "lengths"), TT_I32),
                 stored,
                 dims_product(dims_slice(cache->shape, 2, cache->shape.count)) / (2 * features),
                 cache->shape.count == 4 ? cache->shape.at[3] : features,
                 window < INT32_MAX ? window : 0,
                 (float)fixed_arg(op, "scale", 1),
                 (float)fixed_arg(op, "cap", 0)};
  if (cache->shape.count == 3 || query->dtype == TT_F16 || stored == TT_F16) {
    result(op, attend_plainly(&paged));
    return;
  }
  Choice choice = ir_if(b, ir_int(b, TT_BOOL, true));
  Value output = attend_by_kernel(&paged);
  ir_else(b, &choice, &output, 1);
  output = attend_plainly(&paged);
  ir_end_if(b, &choice, &output, 1);
  result(op, output);
}

const Rule paged_rules[] = {
    {"torchtpu::paged_attention", lower_paged_attention},
    {0},
};
