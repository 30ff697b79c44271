# The synthetic world, at a tenth of a second a cycle.
module: AD3
env_steps: 300
data:
  task: synthetic_reach
  distractors: [shifted_agent]
  image_size: 16
  num_envs: 2
  workers: 1
  prefill_steps: 100
  cycle_steps: 100
  updates_per_step: 0.03
  batch_size: 5
  sequence_length: 6
evaluation: {every: 200, episodes: 3}
trainer: {precision: 32-true}
only_for:
  Dreamer:
    model: {cnn_depth: 4, deter_size: 12, stoch_size: 4, mlp_width: 16, horizon: 4, fast: {compile: false}}
  AD3:
    relabelling: {every: 200, updates: 2, batch_size: 5, sequence_length: 3}
    model: &iag
      iag: {size: 3}
  IAG:
    model: *iag
  TIA:
    model: {adversary_updates: 2}
  InverseDynamics:
    model: {cnn_depth: 4, mlp_width: 16}
  SCMA:
    model: {width: 4, blocks: 1, warm_start_updates: 2, noisy_fade_updates: 7}
