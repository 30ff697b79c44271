# The Dreamer that SCMA's paper adapts (its Table 7). Give it to the clean run, after `paper`.
only_for:
  Dreamer:
    data: {batch_size: 55}
    model: {mlp_width: 200, model_lr: 1e-3}
