/* A finished function of IR: plain nodes in an array, each after its operands. Immutable, so any
 * thread may read it. */
#ifndef TT_IR_GRAPH_H
#define TT_IR_GRAPH_H

#include "base/dims.h"
#include "base/dtype.h"
#include "base/status.h"

/* The index of a node. Zero is no value, and the poison that a failed builder returns. */
typedef uint32_t Value;

typedef struct Graph Graph;

void graph_release(Graph *graph);
int graph_node_count(const Graph *graph);
int graph_parameter_count(const Graph *graph);
int graph_output_count(const Graph *graph);

/* Whether it holds a dot or a convolution that the matmul precision setting governs. */
bool graph_uses_precision(const Graph *graph);

/* Whether its first output is plainly zero in every bit. */
bool graph_gives_zeros(const Graph *graph);

/* Checks every node's operands, types and scope. A failure is TT_INTERNAL. */
TtStatus graph_verify(const Graph *graph);

/* Which compiler will read the text. Each refuses, or is slow on, some forms. */
typedef enum Backend { BACKEND_CPU, BACKEND_TPU, BACKEND_OTHER } Backend;

enum { NOT_DONATED = -1, DONATED_TO_ANY = -2 };

/* Rewrites the graph for the back end and prints it as a module with a @main. `donations`, if
 * given, has for each parameter the output that takes over its buffer, or one of the two above.
 * The text depends on nothing but these arguments. The caller frees it with memory_free. */
TtStatus graph_print(const Graph *graph, Backend backend, const int *donations, char **out_text);

/* Also gives each op of origin N, counting from 1, the location names[N - 1]. If asked, it
 * tells whether the CPU's older emitters, which compile sooner, would make the program as fast. */
TtStatus graph_print_named(const Graph *graph, Backend backend, const int *donations,
                           const char *const *names, char **out_text, bool *out_is_small);

#endif
