# Adapts, in about a minute on a CPU, the agent of: --config ad3_synthetic_as --module Dreamer --data.distractors "[]"
include: large
module: SCMA
env_steps: 9000
data:
  task: synthetic_reach
  distractors: [procedural_clutter]
  image_size: 16
  num_envs: 20
  workers: 1
  prefill_steps: 4000
  cycle_steps: 1000
  batch_size: 12
  sequence_length: 8
evaluation:
  every: 2000
  episodes: 20
model:
  width: 16
  blocks: 1
  warm_start_updates: 1000
  warm_start_lr: 2e-3
  lr: 1e-3
  # These also undo changes that defeat the warm start, such as swapped colours or a decoy.
  self_consistency_weight: 1
  noisy_weight: 5
  noisy_fade_updates: 400
  reward_weight: 160
  kl_weight: 8
  inverse_dynamics_weight: 160
  anchor_weight: 1
  transplant_weight: 0
  embedding_weight: 0
  exploration_noise: 0.3
  random_prefill: true
trainer:
  precision: 32-true
