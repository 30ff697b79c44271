module: Dreamer
data:
  task: walker_walk
  action_repeat: 4
