module: Dreamer
data:
  task: walker_stand
  action_repeat: 4
