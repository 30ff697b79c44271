# The parts of the DreamerV3 of 2023, with its sizes and replay ratio for the Control Suite from pixels.
# SCMA takes its parts from the pretrained agent, so this changes nothing there.
only_for:
  Dreamer:
    data:
      action_repeat: 2
      batch_size: 16
      sequence_length: 64
      chained_sequences: 1
      updates_per_step: 0.25
      cycle_steps: 1000
      replay_capacity: 1_000_000
    model:
      cnn_depth: 32
      deter_size: 512
      stoch_size: 32
      stoch_classes: 32
      mlp_width: 512
      mlp_depth: 2
      normed_layers: true
      two_hot: true
      vision: conv
      actor: clipped
      learn_at_start: true
      subtract_baseline: true
      # Half of DreamerV3's loss weights, because our image loss is half of DreamerV3's.
      kl_weight: 0.05
      prior_kl_weight: 0.25
      reward_weight: 0.5
      continuation_weight: 0.5
      free_nats: 1
      horizon: 15
      discount: 0.997
      entropy_weight: 3e-4
      target_entropy: null
      normalise_returns: true
      slow_critic_rate: 0.02
      exploration_noise: 0
      model_lr: 1e-4
      actor_lr: 3e-5
      critic_lr: 3e-5
      grad_clip: 500
      reference_size: 64
      sampled_pixels: null
      inverse_dynamics_weight: 0
      imagine_last: null
      normalise_rewards: false
      cool_after: null
  AD3:
    model: {inverse_dynamics_weight: 10}
  TIA:
    model: {adversary_updates: 20, dissociation_weight: 20_000}
