# Every phase once, in seconds. It learns nothing.
env_steps: 160
data:
  time_limit: 40
  num_envs: 2
  prefill_steps: 80
  cycle_steps: 80
  updates_per_step: 0.025
  batch_size: 4
  sequence_length: 6  # At an action repeat of 8, an episode has six frames.
evaluation:
  episodes: 2
only_for:
  Dreamer:
    model: {cnn_depth: 8, deter_size: 32, stoch_size: 8, mlp_width: 32, horizon: 4}
  AD3:
    relabelling: {every: 80, updates: 2, batch_size: 4, sequence_length: 3}
  InverseDynamics:
    model: {cnn_depth: 8, mlp_width: 32}
  SCMA:
    model: {width: 8, blocks: 1, warm_start_updates: 2}
