# Dreamer on the task's state and no camera, with a budget of minutes. The rates were chosen on walker_walk.
module: Dreamer
env_steps: 180_000
data:
  observation_key: state
  updates_per_step: 0.05
  replay_capacity: 15_000
evaluation:
  every: 180_000
model:
  model_lr: 3e-3
  actor_lr: 2.4e-3
  critic_lr: 3e-3
  cool_after: 140_000
  fast: {compile: true}
