# A tiny task with a look-alike twin, which a CPU learns in a minute or two. Add --module Dreamer for Dreamer.
include: large
module: AD3
env_steps: 9000
data:
  task: synthetic_reach
  distractors: [shifted_agent]
  image_size: 16
  num_envs: 20
  workers: 1
  prefill_steps: 4000
  cycle_steps: 1000
  updates_per_step: 0.3
  batch_size: 16
  sequence_length: 8
  chained_sequences: 1
  overlap: false
evaluation:
  every: 2000
  episodes: 20
only_for:
  Dreamer:
    model:
      cnn_depth: 16
      deter_size: 48
      stoch_size: 8
      mlp_width: 64
      horizon: 6
      discount: 0.9
      reference_size: 16
      reward_weight: 10
      free_nats: 1
      kl_weight: 0.1
      model_lr: 2e-3
      actor_lr: 2e-4
      critic_lr: 1e-3
      # The first Dreamer's parts, with which this task's scores were measured.
      mlp_depth: null
      normed_layers: false
      prior_kl_weight: null
      learn_at_start: false
      subtract_baseline: false
      entropy_weight: 0
      normalise_returns: false
      slow_critic_rate: null
      exploration_noise: 0.3
  AD3:
    relabelling: {every: 3000, updates: 300, batch_size: 32, sequence_length: 3}
    model:
      mask_weight: 0
      mask_relief: 0
      still_weight: 1
      distractor_scale: 1
      distractor_inverse_weight: 3
      image_warm_up: 300
      iag: &iag {networks: residual, channels: 16, projection_size: 64, lr: 2e-3}
  IAG:
    model: {iag: *iag}
trainer:
  precision: 32-true  # Networks this small are faster without casts.
