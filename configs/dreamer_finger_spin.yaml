module: Dreamer
data:
  task: finger_spin
  action_repeat: 2
