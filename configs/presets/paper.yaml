# Each paper's losses, parts, sizes and schedule, with every addition of ours off.
# A report gives a run the paper's name only if it has every `model` setting here, apart from the sizes.
data:
  action_repeat: 2
  replay_capacity: 1_000_000
  fast_render: false
  blend_edges: false
  held_out_clips: 0  # Neither paper holds clips out.
  video_frames: 1000
  num_envs: 1
  overlap: false
  cycle_steps: null  # One episode, then its updates.
  updates_per_step: 0.1
  batch_size: 50
  sequence_length: 50
  chained_sequences: 1
only_for:
  Dreamer:
    model:
      cnn_depth: 32
      deter_size: 200
      stoch_size: 30
      stoch_classes: null
      mlp_width: 400
      mlp_depth: null
      vision: conv
      normed_layers: false
      two_hot: false
      actor: squashed
      reference_size: null
      sampled_pixels: null
      kl_weight: 1
      prior_kl_weight: null
      free_nats: 3
      reward_weight: 1
      inverse_dynamics_weight: 0
      horizon: 15
      imagine_last: null
      learn_at_start: false
      subtract_baseline: false
      discount: 0.99
      entropy_weight: 0
      target_entropy: null
      normalise_returns: false
      normalise_rewards: false
      slow_critic_rate: null
      exploration_noise: 0.3
      model_lr: 6e-4
      actor_lr: 8e-5
      critic_lr: 8e-5
      cool_after: null
  AD3:
    relabelling: {every: 10_000, updates: 1000, batch_size: 64, sequence_length: 6}
    model:
      cnn_depth: 26
      distractor_input: implicit
      distractor_inverse_weight: 0
      range_weight: 0
      mask_weight: 0
      mask_relief: 0
      barlow_weight: 0
      still_weight: 1
      distractor_scale: 1
      image_warm_up: 0
      mask_from: both
      iag: &iag
        networks: residual
        bottleneck: categorical
        agent_action: true
        cycle_weight: 1
        difference_weight: 1
        image_weight: 1
        antisymmetric: false
        independence_weight: 0
        augment: true
  IAG:
    data: {batch_size: 64, sequence_length: 6}
    model: {iag: *iag}
  TIA:
    model: {cnn_depth: 26, adversary_updates: 20, dissociation_weight: 20_000}
  InverseDynamics:
    model: {cnn_depth: 32, mlp_width: 400}
  SCMA:
    env_steps: 100_000  # The paper takes 400,000 under video_hard, and 500,000 on robosuite.
    data: {batch_size: 55}
    model:
      backbone: resnet
      width: 64
      blocks: 6
      clean_floors: false
      self_consistency_weight: 1
      noisy_weight: 1
      noisy_fade_updates: null
      reward_weight: 1
      kl_weight: 0
      inverse_dynamics_weight: 0
      anchor_weight: 0
      transplant_weight: 0
      embedding_weight: 0
      choose_by: null
      random_prefill: false
      memory: false
      patch_size: 2
      exploration_noise: 0.3
      warm_start_updates: 0
      lr: 1e-4
