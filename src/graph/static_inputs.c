/* Finds out whether compiling a model takes the value of one of its inputs. */
#include "graph/ops/op.h"

bool decides_shapes(Pool *pool, const Model *model, const ModelTensor *input) {
    const ModelOp **writers = find_writers(pool, model), **sorted = sorted_ops(pool, model, writers);
    if (writers[input->index] || input->data || resolved_input(model, input).rank > 1) return false;
    bool *depends = NEW(pool, bool, model->n_tensors);
    depends[input->index] = true;
    for (int at = 0; at < model->n_ops; at++) {
        const ModelOp *op = sorted[at];
        for (int i = 0; i < op->n_inputs; i++) {
            const Op *row = op->inputs[i] && depends[op->inputs[i]->index] ? find_row(op) : NULL;
            if (!row || row->traits & (SHAPE_ONLY | COUNTS_VALUES)) continue;
            if (nth_operand(row->inputs, i).is_static) return true;
            for (int k = 0; k < op->n_outputs; k++)
                if (op->outputs[k]) depends[op->outputs[k]->index] = true;
            if (op->n_inputs > MAX_NAMED_OPERANDS) break; /* the rest repeat this one */
        }
    }
    return false;
}
