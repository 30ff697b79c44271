module: Dreamer
data:
  task: cartpole_swingup
  action_repeat: 8
