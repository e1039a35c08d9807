/* Attention as JAX's splash kernel, for the first branch of a choice whose second is a plain form.
 *
 * The kernel takes no mask. It is told, for each query, the span of keys that it sees, and which
 * keys no query sees. That covers causal masks, windows, padding and packed documents. The spans
 * are found on the device, where it is also decided whether they say all that the mask does. */
#ifndef TT_OPS_LIB_SPLASH_H
#define TT_OPS_LIB_SPLASH_H

#include "ir/builder.h"

enum { OUTPUT, LOGSUMEXP, FORWARD_RESULTS };
enum { QUERY_GRAD, KEY_GRAD, VALUE_GRAD, BIAS_GRAD };

typedef struct Splash {
  Builder *b;
  Value queries;      /* [N, key heads, group, L, depth] */
  Value keys, values; /* [N, key heads, S, depth] */
  Value bias;         /* zero, or it broadcasts to [N, key heads, group, L, S] */
  double scale;
  bool is_causal;
  bool is_tiled; /* whether the plain form is a loop */
} Splash;

/* Whether the dtype and the shapes are among those for which the kernel is known to win. */
bool splash_suits(const Splash *splash);

/* A boolean scalar: whether the kernel gives the plain form's answers for this data. `grad` is that
 * of the output, and zero for the forward pass. */
Value splash_admits(const Splash *splash, Value grad);

/* A query that sees no key gives zeros, and a logsumexp of -inf. */
void splash_forward(const Splash *splash, Value *out_results);

/* The gradients of the queries, the keys and the values. */
void splash_backward(const Splash *splash, Value outputs, Value logsumexp, Value grad,
                     Value *out_grads);

#endif
