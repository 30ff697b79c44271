# Gymnasium's CartPole from its rendered frames, with DreamerV3's parts at sizes for a CPU. Needs the gym extra.
include: large
module: Dreamer
env_steps: 20_000
data:
  task: gym:CartPole-v1
  num_envs: 2
  prefill_steps: 3000
  cycle_steps: 1000
  updates_per_step: 0.25
  batch_size: 8
  sequence_length: 12
  chained_sequences: 1
  overlap: false
evaluation:
  every: 4000
only_for:
  Dreamer:
    model:
      cnn_depth: 8
      deter_size: 128
      stoch_size: 8
      stoch_classes: 16
      mlp_width: 128
      mlp_depth: 2
      normed_layers: true
      two_hot: true
      kl_weight: 0.05
      prior_kl_weight: 0.25
      free_nats: 1
      reward_weight: 0.5
      continuation_weight: 5  # The reward is constant, so termination is the only learning signal.
      learn_at_start: false
      subtract_baseline: false
      horizon: 12
      discount: 0.97
      entropy_weight: 3e-3
      normalise_returns: true
      slow_critic_rate: 0.02
      exploration_noise: 0
      model_lr: 1e-3
      actor_lr: 3e-4
      critic_lr: 3e-4
      grad_clip: 500
