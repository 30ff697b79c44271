# Convolutional networks on large batches, for a GPU and for scenes with fine detail. Their returns are not measured.
data:
  batch_size: 64
  sequence_length: 16
  chained_sequences: 4
  replay_capacity: 1_000_000
only_for:
  Dreamer:
    model:
      vision: conv
      cnn_depth: 32
      deter_size: 256
      mlp_width: 256
      reference_size: 64
      sampled_pixels: null
      kl_weight: 0.1
      prior_kl_weight: 0.5
      reward_weight: 30
      inverse_dynamics_weight: 0
      horizon: 12
      imagine_last: null
      discount: 0.98
      model_lr: 8e-4
      actor_lr: 4e-4
      critic_lr: 5e-4
      cool_after: null
  AD3:
    model: {inverse_dynamics_weight: 10}
  TIA:
    model: {adversary_updates: 20, dissociation_weight: 20_000}
  InverseDynamics:
    data: {sequence_length: 2, chained_sequences: 1}
    model: {cnn_depth: 32, mlp_width: 400}
  SCMA:
    env_steps: 100_000
    data: {batch_size: 16, sequence_length: 32, chained_sequences: 1}
    model: {width: 32, blocks: 2, patch_size: 2, warm_start_updates: 5000, warm_start_lr: 1e-3, lr: 3e-4}
