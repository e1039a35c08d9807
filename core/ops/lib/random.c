#include "ops/lib/random.h"

#include "ops/lib/maths.h"

/* Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". Thirteen rounds
 * are the fewest with which it passes BigCrush. */
enum { ROUNDS = 13, ROUNDS_PER_KEY = 4, KEY_PARITY = 0x1BD11BDA };
static const int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};

static Value word(Builder *b, int64_t number) { return ir_int(b, TT_U32, number); }

static Value rotate_left(Builder *b, Value x, int distance) {
  return ir_or(b, ir_shl(b, x, word(b, distance)), ir_shr(b, x, word(b, 32 - distance)));
}

static RandomBits threefry(Builder *b, RandomBits key, RandomBits counter) {
  Value parity = ir_xor(b, ir_xor(b, key.first, key.second), word(b, KEY_PARITY));
  Value schedule[] = {key.first, key.second, parity};
  Value x = ir_add(b, counter.first, key.first);
  Value y = ir_add(b, counter.second, key.second);
  for (int round = 1; round <= ROUNDS; round++) {
    x = ir_add(b, x, y);
    y = ir_xor(b, rotate_left(b, y, rotations[(round - 1) % COUNT_OF(rotations)]), x);
    if (round % ROUNDS_PER_KEY != 0) continue;
    int injection = round / ROUNDS_PER_KEY;
    x = ir_add(b, x, schedule[injection % 3]);
    y = ir_add(b, y, ir_add(b, schedule[(injection + 1) % 3], word(b, injection)));
  }
  return (RandomBits){x, y};
}

/* A sum of iotas, since reshaping a flat one would move data on a TPU. */
static Value flat_positions(Builder *b, DType dtype, Dims shape) {
  Value positions = 0;
  for (int axis = 0; axis < shape.count; axis++) {
    if (shape.at[axis] == 1) continue;
    Value index = ir_iota(b, dtype, shape, axis);
    Value size = ir_int(b, dtype, shape.at[axis]);
    positions = positions ? ir_add(b, ir_mul(b, positions, size), index) : index;
  }
  return positions ? positions : ir_full(b, dtype, shape, 0);
}

/* Spreads a small number over a key's word, so that it does not turn one small seed into another.
 */
static Value mix_into(Builder *b, Value key_word, Value number, int64_t odd_multiplier) {
  return ir_add(b, key_word, ir_mul(b, ir_convert(b, number, TT_U32), word(b, odd_multiplier)));
}

/* The counter holds the low words of the position and of the offset. Their high words, nearly
 * always zero, change the key. */
RandomBits random_bits(Builder *b, RandomKey key, Dims shape) {
  RandomBits words = {key.seed[0], mix_into(b, key.seed[1], key.offset[1], 0x9E3779B9)};
  bool is_huge = dims_product(shape) > INT32_MAX;
  /* Not of the cipher's dtype: a size of 13 would share a node with that rotation, and so could
   * not share a bounded program with other sizes. */
  Value positions = flat_positions(b, is_huge ? TT_U64 : TT_I32, shape);
  if (is_huge) {
    words.first = mix_into(b, words.first, ir_shr(b, positions, ir_int(b, TT_U64, 32)), 0x6A09E667);
  }
  return threefry(b, words, (RandomBits){ir_convert(b, positions, TT_U32), key.offset[0]});
}

RandomKey random_key_for_step(Builder *b, RandomKey key, Value step) {
  key.seed[1] = mix_into(b, key.seed[1], step, 0xBB67AE85);
  return key;
}

/* The top `count` bits, fewer than 32, as a float. Signed integers convert faster. */
static Value top_bits(Builder *b, Value bits, int count, DType dtype) {
  return ir_convert(b, ir_convert(b, ir_shr(b, bits, word(b, 32 - count)), TT_I32), dtype);
}

static int significant_bits(DType dtype) { return dtype == TT_F64 ? 53 : 24; }

/* A whole number below 2^count, as a float that holds it exactly. */
static Value random_whole(Builder *b, RandomKey key, DType dtype, Dims shape, int count) {
  enum { LOW_BITS = 26 };
  RandomBits bits = random_bits(b, key, shape);
  if (count < 32) return top_bits(b, bits.second, count, dtype);
  Value high = times(b, top_bits(b, bits.second, count - LOW_BITS, dtype), 1 << LOW_BITS);
  return ir_add(b, high, top_bits(b, bits.first, LOW_BITS, dtype));
}

Value random_uniform(Builder *b, RandomKey key, DType dtype, Dims shape) {
  int count = significant_bits(dtype);
  return times(b, random_whole(b, key, dtype, shape, count), ldexp(1, -count));
}

Value random_open_uniform(Builder *b, RandomKey key, DType dtype, Dims shape) {
  int count = significant_bits(dtype) - 1;
  return times(b, plus(b, random_whole(b, key, dtype, shape, count), 0.5), ldexp(1, -count));
}

Value random_normal(Builder *b, RandomKey key, DType dtype, Dims shape) {
  return normal_quantile(b, random_open_uniform(b, key, dtype, shape));
}

/* With 31 bits, the threshold for a probability of one still fits a word. */
static double threshold_for(double probability) { return rint(ldexp(probability, 31)); }

static Value compare_with_chance(Op *op, Prim comparison, Arg *probability, Dims shape) {
  Builder *b = op->b;
  Value bits = ir_shr(b, random_bits(b, random_key(op), shape).second, word(b, 1));
  Value mask = ir_binary(b, comparison, bits, load_mapped(op, probability, threshold_for, TT_U32));
  /* A mask is used again in backward. The TPU compiler would draw it anew for each use. */
  ir_barrier(b, &mask, 1, &mask);
  return mask;
}

Value random_true_with(Op *op, Arg *probability, Dims shape) {
  return compare_with_chance(op, PRIM_LT, probability, shape);
}

Value random_false_with(Op *op, Arg *probability, Dims shape) {
  return compare_with_chance(op, PRIM_GE, probability, shape);
}
